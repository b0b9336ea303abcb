"""The status page in Chromium. COPPICE_TEST_SCREENSHOTS names a folder for pictures of it."""

import json
import os
import shutil
import signal
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from browser import Browser
from harness import Server, wait_until
from monitoring import write_thor_sensor
from scripted import Script

KEY = "sésame"
MARKUP = "<img src=x onerror=alert(1)>"
REPLY = f"Hi {MARKUP} é & <b>bye</b>"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if not program:
        pytest.skip("chromium is not installed; run scripts/install-packages browser")
    with Browser(program) as running:
        yield running


@pytest.fixture(scope="module")
def server(build, random_model, tmp_path_factory):
    """Its name and its one reply are markup."""
    folder = tmp_path_factory.mktemp("page") / MARKUP
    folder.mkdir()
    fields = Script(random_model("hybrid"), folder, [REPLY]).fields(REPLY)
    flags = ["--context", 256, "--threads", 1, "--api-key", KEY]
    flags += ["--request-defaults", json.dumps(fields)]
    flags += ["--power-sensors", write_thor_sensor(folder.parent / "hwmon", 42.5)]
    with Server(build, folder, *flags) as running:
        running.api_key = KEY.encode().decode("latin-1")
        yield running


@pytest.fixture
def page(browser, server):
    """Unlocked. It must raise nothing, break no policy, and ask nothing of another host."""
    browser.events.clear()
    browser.open(server.url)
    wait_until(lambda: browser.texts("#state") in (["Locked"], ["Ready"]), "the page")
    if browser.texts("#lock"):
        browser.enter("#key", KEY)
    browser.wait_for("#state", "Ready")
    yield browser
    assert not browser.texts("body img")
    assert not browser.reported("Runtime.exceptionThrown")
    assert not [e for e in browser.reported("Log.entryAdded") if e["entry"]["source"] != "network"]
    urls = {event["request"]["url"] for event in browser.reported("Network.requestWillBeSent")}
    ours = {server.url + path for path in ["/", "/status", "/v1/chat/completions"]}
    assert {url for url in urls if not url.startswith("data:")} <= ours
    browser.open("about:blank")


def test_it_shows_nothing_without_the_key(page):
    page.evaluate("document.querySelector('#forget').click()")
    page.wait_for("#state", "Locked")
    page.enter("#key", "wrong")
    page.wait_for("#refusal", "That key was refused.")
    assert "onerror" not in page.evaluate("document.body.textContent")
    page.enter("#key", KEY)
    page.wait_for("#model", MARKUP)


def test_a_prompt_is_answered_and_appears_in_the_waterfall(page):
    page.enter("#prompt", "Hello")
    page.wait_for("#timings", "8 tokens")
    assert page.texts("#content") == [REPLY]
    page.wait_for("#requests tbody tr:first-child", "stop")
    assert page.texts("#requests tbody tr:first-child td:nth-child(5)") == ["8"]
    assert page.evaluate("document.querySelector('#requests i.decode').style.flexGrow > 0")
    wait_until(lambda: page.texts("#plots .legend .prefill")[0] != "0 computed", "a bar")
    page.wait_for("#tiles", "42.5 W")

    page.enter("#prompt", "long " * 100)
    page.wait_for("#failure", "maximum context length is 256")
    page.wait_for("#requests tbody tr:first-child", "error")


def test_one_of_several_models_is_chosen(browser, build, random_model):
    flags = [
        "--model",
        f"{MARKUP.replace('=', ':')} & b={random_model('attention')}",
        "--context",
        256,
    ]
    with Server(build, f"a={random_model('hybrid')}", *flags, "--threads", 1) as server:
        browser.events.clear()
        browser.open(server.url)
        browser.wait_for("#models tbody tr:last-child", "ready")
        browser.evaluate("document.querySelector('#models tr:last-child button').click()")
        browser.wait_for("#model", "& b")
        assert not browser.texts("body img") and not browser.reported("Runtime.exceptionThrown")
        browser.open("about:blank")


@contextmanager
def proxy_to(server):
    """Serves it under /llm/, and changes Host as nginx does by default. It drops the headers that a
    browser would not send to a name over plain HTTP. Any other path is an empty page."""

    class Handler(BaseHTTPRequestHandler):
        def pass_on(self):
            status, kind, text = 200, "text/html", ""
            if self.path.startswith("/llm/"):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
                kept = {k: v for k, v in self.headers.items() if not k.startswith(("Host", "Sec-"))}
                status, headers, text = server.request(self.command, self.path[4:], body, kept)
                kind = headers["Content-Type"]
            with suppress(ConnectionError):
                self.send_response_only(status)
                self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.write(text.encode())

        do_GET = do_POST = pass_on

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def test_it_works_behind_a_proxy(browser, server):
    with proxy_to(server) as url:
        browser.open(f"{url}/llm/")
        browser.wait_for("#state", "Locked")
        browser.enter("#key", KEY)
        browser.wait_for("#state", "Ready")
        browser.enter("#prompt", "Hello")
        browser.wait_for("#timings", "8 tokens")
        browser.open("about:blank")


def test_another_page_cannot_pass_for_it(browser, server):
    forbidden = server.metric("coppice_errors_total", kind="forbidden")
    with proxy_to(server) as url:
        browser.open(url)
        wait_until(lambda: browser.evaluate("location.origin") == url, "the other page")
        for mode in ["no-cors", "cors"]:
            options = {"method": "POST", "mode": mode, "headers": {"X-Coppice-Page": "1"}}
            browser.evaluate(f"void fetch('{server.url}/v1/completions', {json.dumps(options)})")
        wait_until(
            lambda: server.metric("coppice_errors_total", kind="forbidden") == forbidden + 2,
            "both refusals",
        )
        browser.open("about:blank")


def test_a_plot_gives_the_value_under_the_pointer(page):
    page.emulate(1280, "light")
    box = page.evaluate("document.querySelector('#plots svg').getBoundingClientRect().toJSON()")
    page.call("Input.dispatchMouseEvent", type="mouseMoved", x=box["right"] - 1, y=box["top"] + 9)
    page.wait_for("#plots .times", "at 0 s ago")


def test_a_reply_can_be_stopped(page, server):
    with server.paused("prefill"):
        page.enter("#prompt", "Never mind")
        page.wait_for("#requests tbody tr:first-child", "…")
        page.evaluate("document.querySelector('#stop').click()")
        page.wait_for("#timings", "Stopped.")
    page.wait_for("#requests tbody tr:first-child", "cancelled")


def test_it_fits_wide_and_narrow_in_light_and_dark(page):
    grounds = set()
    for width, scheme in [(1280, "light"), (780, "dark"), (360, "light")]:
        page.emulate(width, scheme)
        boxes = "[document.documentElement, ...document.querySelectorAll('.card')]"
        assert page.evaluate(f"{boxes}.every(box => box.scrollWidth <= box.clientWidth)"), width
        grounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        if folder := os.environ.get("COPPICE_TEST_SCREENSHOTS"):
            (Path(folder) / f"{width}-{scheme}.png").write_bytes(page.screenshot())
    assert len(grounds) == 2


def test_text_cannot_become_markup(page):
    with pytest.raises(AssertionError, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<p>'")
    page.events.clear()


def test_a_restart_and_a_stop_are_shown(page, server):
    services = server.get("/health").json["services"]
    os.kill(services[-1]["pid"], signal.SIGKILL)
    page.wait_for("#services tbody tr:last-child td:nth-child(5)", "1")
    server.stop()
    page.wait_for("#state", "No answer")
    server.start()
    page.wait_for("#state", "Ready")
