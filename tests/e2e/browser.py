"""Drives a headless Chromium through its DevTools protocol, on a pair of pipes."""

import base64
import json
import os
import select
import subprocess
import tempfile

from harness import TIMEOUT, end_process, wait_until

FLAGS = [
    "--headless",
    "--no-sandbox",  # which it can't have as root
    "--disable-gpu",
    "--hide-scrollbars",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]


class Browser:
    """`with Browser(program) as browser:` gives one tab. `events` has what it has reported."""

    def __init__(self, program):
        self.program = program
        self.events = []
        self._unread, self._calls, self._session = b"", 0, {}

    def __enter__(self):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        command = [self.program, *FLAGS, f"--user-data-dir={self._profile.name}"]
        # It reads descriptor 3 and writes 4.
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        try:
            tab = self.call("Target.createTarget", url="about:blank")
            self._session = self.call("Target.attachToTarget", **tab, flatten=True)
            for domain in ["Runtime", "Log", "Network"]:
                self.call(f"{domain}.enable")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with self._profile, self._process:
            end_process(self._process)

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], TIMEOUT)[0], "Chromium is silent"
            more = os.read(self._process.stdout.fileno(), 1 << 16)
            assert more, "Chromium has exited"
            self._unread += more
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, **parameters):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": parameters} | self._session
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._calls:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def reported(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def texts(self, selector):
        """Of the elements that are shown."""
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{elements}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def wait_for(self, selector, text):
        wait_until(lambda: any(text in shown for shown in self.texts(selector)), f"{text!r}")

    def open(self, url):
        self.call("Page.navigate", url=url)

    def enter(self, selector, text):
        """Types in place of what is there, and presses Enter."""
        self.evaluate(
            f"for (const f of ['focus', 'select']) document.querySelector('{selector}')[f]()"
        )
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r")

    def emulate(self, width, scheme):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def screenshot(self):
        """A PNG of the whole page."""
        clip = self.call("Page.getLayoutMetrics")["cssContentSize"] | {"scale": 1}
        shot = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(shot["data"])
