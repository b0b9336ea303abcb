"""Starts a server on a loopback port, asks it things, and stops it."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

START_SECONDS = 600
STOP_SECONDS = 30
POLL_SECONDS = 0.01
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class RaceError(Exception):
    pass


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    began: float  # by time.monotonic()

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:  # noqa: ANN401 (JSON)
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            self.url + route, data, {"Content-Type": "application/json"}
        )
        try:
            with DIRECT.open(request) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise RaceError(f"{route} gave {error.code}: {error.read()!r}") from None
        except (OSError, HTTPException) as error:
            raise RaceError(f"{route} failed: {error}") from None

    def context(self) -> int:
        return int(self.ask("/v1/models")["data"][0]["max_model_len"])

    def is_ready(self) -> bool:
        try:
            DIRECT.open(self.url + "/health", timeout=5).close()
        except OSError:
            return False
        return True

    def memory_mib(self) -> float:
        """The proportional set size of the server and all its descendants."""
        return sum(map(proportional_kib, family(self.pid))) / 1024


def family(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from family(int(child))


def proportional_kib(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(command: Sequence[str]) -> Iterator[Server]:
    """Every server takes --port, and answers /health once it has loaded its model. It runs in a
    folder of its own, since some leave a log there."""
    port = free_port()
    with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdout=log, stderr=log, cwd=folder
        )
        try:
            server = Server(f"http://127.0.0.1:{port}", process.pid, began)
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > began + START_SECONDS:
                    log.seek(0)
                    last_words = log.read()[-1000:].decode(errors="replace").strip()
                    raise RaceError(f"{' '.join(command)} did not start:\n{last_words}")
                time.sleep(POLL_SECONDS)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
