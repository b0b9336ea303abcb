"""Servers on loopback for the `coppice` command to talk to, and a way to run it."""

import hashlib
import json
import os
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

from harness import TIMEOUT


def clean_environment(**added):
    """Ours, less whatever would configure Coppice or name a real hub, cache or token."""
    ours = ("COPPICE_", "HF_", "HUGGING", "TRANSFORMERS_OFFLINE", "XDG_CACHE_HOME")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return kept | {name: str(value) for name, value in added.items()}


def run(build, *arguments, stdin="", cwd=None, **environment):
    return subprocess.run(
        [build / "bin" / "coppice", *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=clean_environment(**environment),
        cwd=cwd,
        timeout=TIMEOUT,
    )


class Seen(NamedTuple):
    path: str
    headers: Any
    body: Any


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = Seen(self.path, self.headers, json.loads(body) if body else None)
        self.server.requests.append(seen)
        self.server.answer(self, seen)

    do_POST = do_HEAD = do_GET

    def send(self, status, body=b"", headers=None, length=None):
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": length or len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    """Serves inside a `with` block, and keeps the requests that it has seen."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def bash_call(command):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    return {"id": "call_0", "type": "function", "function": function}


def finish(reason="stop", **beside):
    return {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], **beside}


class MockChat(Mock):
    """Gives the next of `replies` to each request, and the last for ever after.

    A reply is a list of chunks, or an HTTP status. A chunk that is callable is called instead.
    """

    def __init__(self, *replies):
        super().__init__()
        self.replies = replies

    @property
    def chats(self):
        return [seen for seen in self.requests if seen.path == "/v1/chat/completions"]

    def answer(self, handler, seen):
        if seen.path == "/v1/models":
            return handler.send(200, {"data": [{"id": "listed"}]})
        reply = self.replies[min(len(self.chats), len(self.replies)) - 1]
        if isinstance(reply, int):
            return handler.send(reply, {"error": {"message": "refused \x1b[2J by the mock"}})
        handler.send_response(200)
        handler.end_headers()
        for chunk in reply:
            if callable(chunk):
                chunk()
            else:
                handler.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


LARGE = (".safetensors", ".gguf")


def checksum(name, content):
    if name.endswith(LARGE):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class MockHub(Mock):
    """A hub with one model. The attributes make it misbehave."""

    MODEL = "owner/model"

    def __init__(self, files):
        super().__init__()
        self.files = dict(files)
        self.commit = "c0ffee00" * 5
        self.revisions = {}  # a branch or a tag, beside main: its commit, which has the same files
        self.page_size = 1000
        self.listed = {}  # name: fields that replace those of its entry
        self.sent = {}  # name: bytes that replace its content
        self.cut_after = None  # a response breaks off after so many bytes
        self.ranges = True
        self.refusals = {}  # the end of a path: the statuses and headers of its next responses
        self.gate = None  # the token that opens the files
        self.weights_at = None  # the URL of another hub
        self.served = []  # for each response with a file: its name and the count of bytes

    def fetches(self, name):
        """The requests that go to the file's end, as those for its header don't."""
        asked = [seen for seen in self.requests if seen.path.endswith(f"{self.commit}/{name}")]
        return [seen for seen in asked if seen.headers.get("Range", "-").endswith("-")]

    def entry(self, name):
        if name not in self.files:
            return {"type": "directory", "path": name, "size": 0, "oid": self.commit}
        content = self.files[name]
        entry = {"type": "file", "path": name, "size": len(content), "oid": checksum("", content)}
        if name.endswith(LARGE):
            entry["lfs"] = {"oid": checksum(name, content), "size": len(content), "pointerSize": 1}
        return entry | self.listed.get(name, {})

    def commit_of(self, revision):
        known = self.revisions | {"main": self.commit}
        return (known | {commit: commit for commit in known.values()}).get(unquote(revision))

    def send_page(self, handler, path, query):
        recursive = query.get("recursive", "").lower() == "true"
        names = list(
            dict.fromkeys(name if recursive else name.split("/")[0] for name in self.files)
        )
        start = int(query.get("cursor", 0))
        end = start + self.page_size
        more = {"Link": f'<{self.url}{path}?{urlencode(query | {"cursor": end})}>; rel="next"'}
        page = [self.entry(name) for name in names[start:end]]
        handler.send(200, page, more if end < len(names) else None)

    def answer(self, handler, seen):
        path, _, query = seen.path.partition("?")
        for end, responses in self.refusals.items():
            if responses and path.endswith(end):
                status, headers = responses.pop(0)
                return handler.send(status, headers=headers)
        if path.startswith(f"/api/models/{self.MODEL}/revision/"):
            commit = self.commit_of(path.split("/")[6])
            if not commit:
                return handler.send(404, headers={"X-Error-Code": "RevisionNotFound"})
            handler.send(200, {"id": self.MODEL, "sha": commit})
        elif path.startswith(f"/api/models/{self.MODEL}/tree/"):
            self.send_page(handler, path, dict(parse_qsl(query)))
        elif path.startswith(f"/{self.MODEL}/resolve/"):
            self.send_file(handler, seen, path.split("/", 5)[5])
        else:
            handler.send(401, headers={"X-Error-Code": "RepoNotFound"})

    def send_file(self, handler, seen, name):
        if self.gate and seen.headers["Authorization"] != f"Bearer {self.gate}":
            return handler.send(401, headers={"X-Error-Code": "GatedRepo"})
        if self.weights_at and name.endswith(LARGE):
            return handler.send(302, b"Found", {"Location": self.weights_at + seen.path})
        content = self.sent.get(name, self.files[name])
        commit = self.commit_of(seen.path.split("/")[4])
        headers = {"ETag": f'"{checksum(name, content)}"', "X-Repo-Commit": commit}
        asked = self.ranges and seen.headers["Range"]
        start, last = (asked or "bytes=0-").removeprefix("bytes=").split("-")
        part = content[int(start) : int(last) + 1 if last else None]
        if asked:
            headers["Content-Range"] = f"bytes {start}-{int(start) + len(part) - 1}/{len(content)}"
        self.served.append((name, len(part[: self.cut_after])))
        with suppress(ConnectionError):  # a client may hang up once it has a header
            handler.send(206 if asked else 200, part[: self.cut_after], headers, len(part))
