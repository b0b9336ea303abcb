"""What many, large or slow requests cost the gateway, and the clients beside them."""

import json
import re
import resource
import socket
from contextlib import ExitStack
from http.client import HTTPResponse
from pathlib import Path

import pytest

from harness import SANITIZE, TIMEOUT, Response, Server, wait_until

MIB = 1 << 20
KEY = "sesame"
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
MAX_CONNECTIONS = 1024


@pytest.fixture(scope="module")
def server(build, random_model):
    flags = ["--context", 512, "--threads", 1, "--api-key", KEY]
    with Server(build, random_model("hybrid"), *flags) as running:
        yield running


class Clients(ExitStack):
    """Connections that a test writes by hand, and what they have cost the gateway."""

    def __init__(self, server):
        super().__init__()
        self.port = server.port
        self._process = Path(f"/proc/{server.pids('gateway')[0]}")
        (self._process / "clear_refs").write_text("5")  # the peak starts anew
        self._at_rest = self._mib("VmRSS")

    def _mib(self, name):
        return int(re.search(rf"{name}:\s*(\d+)", (self._process / "status").read_text())[1]) >> 10

    def assert_peak_below(self, mib):
        assert SANITIZE or self._mib("VmHWM") - self._at_rest < mib

    def leave(self):
        self.close()
        wait_until(lambda: SANITIZE or self._mib("VmRSS") - self._at_rest < 8, "the memory")

    def connect(self, data):
        connection = self.enter_context(socket.create_connection(("127.0.0.1", self.port), TIMEOUT))
        connection.sendall(data)
        return connection

    def wait_until_read(self):
        def queued():
            rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
            ours = [row for row in rows if f"0100007F:{self.port:04X}" in row[1:3]]
            # What a client has yet to send, and what the gateway has yet to read.
            return [row[4].split(":")[row[1].endswith(f"{self.port:04X}")] for row in ours]

        wait_until(lambda: not any(int(count, 16) for count in queued()), "the gateway to read")


@pytest.fixture
def clients(server):
    with Clients(server) as made:
        yield made
        made.leave()


def head(length, key=KEY, line=f"POST {CHAT}"):
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return f"{line} HTTP/1.1\r\nHost: x\r\nx-api-key: {key}\r\n{framing}\r\n\r\n".encode()


def request(fields, path=CHAT):
    body = json.dumps(fields).encode()
    return head(len(body), line=f"POST {path}") + body


def response_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return Response.read(response)


def padded(size):
    return json.dumps(HELLO).encode().rjust(size)


@pytest.mark.parametrize("line", [f"POST {CHAT}", "GET /health"])
def test_bodies_without_the_key_take_no_memory(clients, line):
    body = bytes(8 * MIB)
    connections = [clients.connect(head(31 * MIB, "wrong", line) + body) for _ in range(6)]
    clients.wait_until_read()
    clients.assert_peak_below(8)
    if "POST" in line:
        assert {response_on(connection).status for connection in connections} == {401}


@pytest.mark.parametrize(("size", "count", "chunked"), [(31 * MIB, 8, False), (MIB, 240, True)])
def test_stalled_bodies_are_bounded_and_make_way(server, clients, size, count, chunked):
    body = padded(size)
    whole = head(None) + b"%x\r\n%s\r\n0\r\n\r\n" % (size, body) if chunked else head(size) + body
    stalled = [clients.connect(memoryview(whole)[:-1]) for _ in range(count)]
    clients.wait_until_read()
    assert server.post(CHAT, HELLO).status == server.post(CHAT, body).status == 200
    clients.assert_peak_below(160 + 32)

    first, last = stalled[0], stalled[-1]
    first.sendall(whole[-1:])
    refusal = response_on(first)
    assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    assert "Too many bodies" in refusal.json["error"]["message"]
    last.sendall(whole[-1:])
    assert response_on(last).status == 200


def test_a_length_that_is_only_declared_takes_no_room(server, clients):
    body = padded(31 * MIB)
    early = [clients.connect(head(len(body)) + body[:10]) for _ in range(20)]
    assert server.post(CHAT, body).status == 200
    early[0].sendall(body[10:])
    assert response_on(early[0]).status == 200


def test_idle_connections_are_bounded_and_make_way(server, clients):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with server.paused("prefill"):
        waiting = clients.connect(request(HELLO))
        uploading = clients.connect(request(HELLO)[:-1])
        clients.wait_until_read()
        unfinished = b"GET /health HTTP/1.1\r\nFiller: " + b"x" * 60_000
        idle = [clients.connect(unfinished) for _ in range(MAX_CONNECTIONS + 200)]
        assert server.get("/status").status == 200
    clients.assert_peak_below(80 + 8)
    with pytest.raises(ConnectionError):
        response_on(idle[0])
    uploading.sendall(request(HELLO)[-1:])
    assert response_on(waiting).status == response_on(uploading).status == 200


def test_pipelined_bytes_stay_with_their_sender(server, clients):
    with server.paused("prefill"):
        connection = clients.connect(request(HELLO))
        connection.setblocking(False)
        with pytest.raises(BlockingIOError):
            for _ in range(64):
                connection.send(bytes(MIB))
                server.get("/health")
        clients.assert_peak_below(8)


def test_what_waiting_requests_hold_is_bounded(server, clients):
    """Parsed, each of these bodies of 0.5 MiB takes 100."""
    schema = {"type": "object", "examples": [{}] * 120_000}
    heavy = HELLO | {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    }
    with server.paused("tokenizer"):
        held = [clients.connect(request(heavy)) for _ in range(2)]
        wait_until(lambda: server.metric("coppice_requests_active") == 2, "both requests")
        refusal = server.post(CHAT, heavy)
        assert refusal.status == 429 and "256 MiB" in refusal.json["error"]["message"]
        small = clients.connect(request(HELLO))
    assert response_on(small).status == 200
    for response in map(response_on, held):
        assert response.json["error"]["code"] == "context_length_exceeded"
    wait_until(lambda: server.post(CHAT, heavy).status == 400, "their room")


def test_unread_responses_are_bounded(server, clients):
    """Responses repeats a request's metadata."""
    fields = {"input": "Hello", "max_output_tokens": 1, "metadata": {"a": "x" * 30 * MIB}}
    fields["store"] = False  # or the memory would rightly stay in use
    unread = []
    for _ in range(5):
        unread.append(clients.connect(request(fields, "/v1/responses")))
        assert unread[-1].recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
    assert server.log.count("128 MiB of responses unread") == 1
    assert response_on(unread[-1]).json["metadata"] == fields["metadata"]


def test_a_small_request_passes_a_large_one(server, clients):
    """The large one is refused at its last message, so the count of refusals shows the order."""
    refused = server.metric("coppice_errors_total", kind="invalid")
    large = clients.connect(request({"messages": HELLO["messages"] * 160_000 + [{"role": 1}]})[:-1])
    small = clients.connect(b"")
    clients.wait_until_read()
    large.sendall(b"}")
    metrics = f"GET /metrics HTTP/1.0\r\nx-api-key: {KEY}\r\n\r\n"
    small.sendall(request({"messages": 1}) + metrics.encode())
    with small.makefile("r") as responses:
        assert f'coppice_errors_total{{kind="invalid"}} {refused + 1:.0f}\n' in responses.read()
    assert response_on(large).json["error"]["param"] == "messages[160000].role"


def test_a_drain_finishes_a_request_that_is_being_read(build, random_model):
    with (
        Server(build, random_model("attention"), "--context", 256) as server,
        Clients(server) as clients,
    ):
        connection = clients.connect(request(HELLO | {"unknown": [{"a": 1}] * 160_000}))
        clients.wait_until_read()
        server.get("/health")
        server.process.terminate()
        assert response_on(connection).status == 200
        assert server.process.wait(TIMEOUT) == 0
