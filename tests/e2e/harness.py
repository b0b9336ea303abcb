"""Runs `coppice serve` for a test."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import openai

SANITIZE = os.environ.get("COPPICE_TEST_SANITIZE", "")  # make's variable, for the build under test
SLOWDOWN = 15 if SANITIZE else 1
TIMEOUT = 120 * SLOWDOWN  # seconds; only a hang gets this far

# Loopback requests must not follow a proxy variable.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    """A port left in TIME_WAIT. For a minute the kernel gives it to nobody else, yet a server that
    sets SO_REUSEADDR can bind it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return probe.getsockname()[1]


def wait_until(condition, what, timeout=TIMEOUT):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return value


def state_of(pid):
    """The kernel's letter for a process or a thread: R, S, T, Z and so on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def is_running(pid):
    try:
        return state_of(pid) != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Response(NamedTuple):
    status: int
    headers: Any
    text: str

    @classmethod
    def read(cls, opened):
        with opened:
            return cls(opened.status, opened.headers, opened.read().decode())

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def chunks(self):
        """The JSON events of a stream, which must have ended properly."""
        events = [line[6:] for line in self.text.split("\n") if line.startswith("data: ")]
        assert events[-1:] == ["[DONE]"], self.text
        return [json.loads(event) for event in events[:-1]]


class Server:
    """`with Server(build, model, "--context", "256") as server:` gives a server that is ready.

    Leaving the block stops it, and fails if it won't stop, a sanitizer has reported, or a service
    has died of anything but SIGKILL, which a restart would otherwise hide.
    """

    expects_faults = False

    def __init__(self, build, model, *flags, env=None):
        self.build, self.model = Path(build), model
        self.flags = [str(flag) for flag in flags]
        ours = ("COPPICE_", "XDG_STATE_HOME")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        patience = {"COPPICE_HANG_TIMEOUT": str(TIMEOUT), "COPPICE_DRAIN_TIMEOUT": str(TIMEOUT)}
        self.env = inherited | (patience if SANITIZE else {}) | (env or {})
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.api_key = self.env.get("COPPICE_API_KEY")
        if "--api-key" in self.flags:
            self.api_key = self.flags[self.flags.index("--api-key") + 1]
        self.process = None
        self._final_log = None

    def __enter__(self):
        # Not under pytest's folder: a socket's path must be short.
        self._folder = tempfile.TemporaryDirectory(prefix="coppice-test-")
        self.run_dir = Path(self._folder.name) / "run"
        self._log_path = Path(self._folder.name) / "log"
        self._state = Path(self._folder.name) / "state"
        try:
            self.start()
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, *_):
        self._close()
        # For a process that has an environment of its own, and so escapes conftest.py.
        assert "Sanitizer" not in self.log and "runtime error:" not in self.log
        assert self.expects_faults or not self._faults, "\n".join(self._faults)

    def _death_reports(self):
        return self._state.glob("coppice/death-*")

    def _close(self):
        try:
            self.stop()
        finally:
            self._final_log = self.log
            reports = [path.read_text() for path in self._death_reports()]
            self._faults = [
                text for text in reports if not re.search("signal 9 |\nkilled: by", text)
            ]
            print(self._final_log)  # pytest shows it when a test fails
            self._folder.cleanup()

    def spawn(self, program, *arguments, run_dir=None, prefix=(), flags=()):
        """Starts one of the build's programs with this server's options and log."""
        options = [] if "--model" in flags else ["--model", self.model]
        options += ["--port", str(self.port), "--run-dir", run_dir or self.run_dir]
        with self._log_path.open("ab") as log:
            return subprocess.Popen(
                [*prefix, self.build / "bin" / program, *arguments, *options, *self.flags, *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"XDG_STATE_HOME": str(self._state), "COPPICE_WEIGHT_CACHE": "off"} | self.env,
            )

    def start(self):
        self.process = self.spawn("coppice", "serve")
        self.wait_for_health(200)

    def wait_for_health(self, status):
        def reached():
            assert self.process.poll() is None, f"the server has exited:\n{self.log}"
            try:
                health = self.get("/health")
            except OSError:
                return False
            return health.status == status and '"degraded"' not in health.text

        wait_until(reached, f"/health to answer {status}")

    def stop(self):
        """By SIGINT, so that a request that a test has left open holds nothing up."""
        end_process(self.process, signal.SIGINT)

    def pids(self, role):
        return [s["pid"] for s in self.get("/health").json["services"] if s["role"] == role]

    def metric(self, name, **labels):
        """The sum of the series that have these labels; None if there is none."""
        series = re.findall(rf"^{name}({{.*}})? (\S+)$", self.get("/metrics").text, re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        values = [float(value) for has, value in series if all(part in has for part in wanted)]
        return sum(values) if values else None

    def wait_for_no_leases(self):
        """The cache's figures come with its Hellos, so it waits for one that is new."""

        def beat():
            return self.metric("coppice_service_cpu_seconds_total", role="cache")

        def leased():
            return [self.metric(f"coppice_pool_{of}", state="leased") for of in ("pages", "slots")]

        last = beat()
        wait_until(lambda: beat() != last and leased() == [0, 0], "every lease to end")

    @property
    def log(self):
        """What all the services have written so far."""
        if self._final_log is not None:
            return self._final_log
        return self._log_path.read_text(errors="replace")

    @contextmanager
    def paused(self, role):
        """Holds the services of that role still, so that requests pile up before them."""
        pids = self.pids(role)
        try:
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    def open(self, method, path, body=None, headers=None):
        """As request(), but gives urllib's response as soon as its headers are there."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        if headers is None:
            headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        headers = {"Content-Type": "application/json"} | headers
        request = urllib.request.Request(self.url + path, body, headers, method=method)
        try:
            return _opener.open(request, timeout=TIMEOUT)
        except urllib.error.HTTPError as error:
            return error

    def request(self, method, path, body=None, headers=None):
        """`body` is bytes, or a value to send as JSON. An error status is returned, not raised."""
        return Response.read(self.open(method, path, body, headers))

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    @cached_property
    def client(self):
        """The official OpenAI client."""
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.api_key or "none",
            max_retries=0,
            timeout=TIMEOUT,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )


class SeparateServices(Server):
    """Starts only the gateway, and then whichever services the test adds."""

    def start(self):
        self.services = []
        self.process = self.spawn("coppice-gateway")
        self.wait_for_health(503)

    def add(self, *roles, **how):
        """A role may be a program's path. Gives the last one's process."""
        for role in roles:
            self.services.append(
                self.spawn(role if isinstance(role, Path) else f"coppice-{role}", **how)
            )
        return self.services[-1]

    def stop(self):
        for process in [self.process, *reversed(self.services)]:
            end_process(process, signal.SIGINT)

    def _death_reports(self):
        return self.run_dir.glob("death-*")


def end_process(process, number=signal.SIGTERM):
    """Asks a child to stop, and fails if it has to be killed."""
    if process is None or process.poll() is not None:
        return
    process.send_signal(signal.SIGCONT)
    process.send_signal(number)
    try:
        process.wait(timeout=TIMEOUT / 4)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        raise
