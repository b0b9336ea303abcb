"""The access log, and the id that follows a request through the services."""

import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from http.client import HTTPConnection

import pytest

from harness import TIMEOUT, SeparateServices, Server, end_process, free_port, wait_until
from pooling_models import encoder_flags

KEY = "sesame"
FLAGS = ["--context", 256, "--threads", 1, "--backend", "cpu"]
SHORT = {"prompt": "secret", "max_tokens": 3}
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def server(build, random_model, tmp_path_factory):
    embedder = encoder_flags(random_model("attention"), tmp_path_factory.mktemp("encoders"))[:2]
    flags = [*FLAGS, *embedder, "--api-key", KEY, "--log-format", "json"]
    with Server(build, f"chat={random_model('hybrid')}", *flags) as running:
        yield running
    assert {"service": "serve", "message": "stopping on SIGINT"}.items() <= next(
        line for line in lines_of(running) if "stopping" in line["message"]
    ).items()
    assert KEY not in running.log and "secret" not in running.log


def lines_of(server, request_id=None):
    lines = [json.loads(line) for line in server.log.split("\n")[:-1] if line[:7] != "Serving"]
    return [line for line in lines if request_id in (None, line.get("request_id"))]


def access_line(server, request_id):
    def found():
        return [line for line in lines_of(server, request_id) if line["message"] == "access"]

    (line,) = wait_until(found, "the access line")
    return line


def headers_of(request_id):
    return {"Authorization": f"Bearer {KEY}", "X-Request-Id": request_id}


def test_one_grep_finds_a_request_in_each_service_across_a_death(build, random_model):
    with SeparateServices(build, random_model("hybrid"), *FLAGS) as server:
        server.expects_faults = True
        faulty = server.add("tokenizer", "cache", "prefill", build / "tests/faulty-worker")
        server.wait_for_health(200)
        body = SHORT | {"prompt": "\x01ab"}  # on which that worker crashes
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(server.post, "/v1/completions", body, headers_of("turn-7"))
            assert faulty.wait(TIMEOUT) == -signal.SIGSEGV
            server.add("decode")
            assert reply.result().headers["X-Request-Id"] == "turn-7"
    found = [line.split(None, 2) for line in server.log.splitlines() if "turn-7" in line]
    assert all(datetime.fromisoformat(time).tzinfo for time, _, _ in found)
    stages = ["cache", "prefill", "decode"]
    assert [role for _, role, _ in found if role != "gateway"] == ["tokenizer", *stages, *stages]
    loss, usage, access = [text for _, role, text in found if role == "gateway"]
    assert "has lost its decode service" in loss and "prompt 3 tokens" in usage
    assert access.startswith("access method=POST path=/v1/completions status=200 ")
    assert f"it was working on request {loss.split()[1]}" in server.log
    assert re.search(r"prefill +stopping on SIGINT", server.log)


def test_requests_that_share_a_pass_keep_their_ids_in_the_log_and_the_profile(server, tmp_path):
    ids = [f"{i:x>128}" for i in range(40)]  # more than one pass can name
    command = [server.build / "bin/coppice", "profile", "--run-dir", server.run_dir]
    command += ["--seconds", "600", "--output", tmp_path / "trace.json"]

    def embed(request_id):
        return server.post("/v1/embeddings", {"input": "ab"}, headers_of(request_id)).status

    def tokenized():
        return {line.get("request_id") for line in lines_of(server)} >= set(ids)

    with subprocess.Popen(command, stderr=subprocess.PIPE) as profile:
        try:
            assert b"recording for" in profile.stderr.readline()
            server.post("/v1/completions", SHORT, headers_of("profiled"))
            with ThreadPoolExecutor(len(ids)) as pool, server.paused("prefill"):
                statuses = pool.map(embed, ids)
                wait_until(tokenized, "the requests to pile up")
            assert set(statuses) == {200}
        finally:
            end_process(profile, signal.SIGINT)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    roles = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = [e for e in events if "request_id" in e.get("args", {})]
    named = {(roles[e["tid"]], i) for e in slices for i in e["args"]["request_id"].split()}
    wanted = {(role, i) for role in ("gateway", "tokenizer", "prefill") for i in ids}
    wanted |= {(role, "profiled") for role in roles.values()}
    assert named == wanted and any(" " in e["args"]["request_id"] for e in slices)
    assert {(line["service"], line.get("request_id")) for line in lines_of(server)} >= wanted


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, "[0-9a-f]{32}"),
        ({"x-request-id": "Root=1-a;b/c+d%s"}, r"Root=1-a;b/c\+d%s"),
        ({"traceparent": f"00-{TRACE}-{PARENT}-01"}, f"{TRACE}-{PARENT}"),
        ({"traceparent": f"01-{TRACE}-{PARENT[::-1]}-01-more"}, f"{TRACE}-{PARENT[::-1]}"),
        ({"traceparent": f"00-{TRACE}-{'0' * 16}-01"}, "[0-9a-f]{32}"),
        ({"traceparent": f'00-{TRACE[1:]}"-{PARENT}-01'}, "[0-9a-f]{32}"),
        *[({"X-Request-Id": bad}, "[0-9a-f]{32}") for bad in ("x" * 129, "a b", 'a"', "é", "\x1b")],
    ],
)
def test_an_id_is_taken_only_if_it_is_fit(server, headers, expected):
    request_id = server.get("/health", headers).headers["X-Request-Id"]
    assert re.fullmatch(expected, request_id)
    assert access_line(server, request_id)["status"] == 200


def test_refusals_are_logged_without_the_clients_words(server):
    traced = {"traceparent": f"00-{TRACE}-{PARENT}-00", "X-Request-Id": "no-key"}
    assert server.post("/v1/messages", {}, traced).headers["Request-Id"] == "no-key"
    server.post("/v1/completions", {"prompt": {"secret": 1}}, headers_of("bad-body"))
    server.get(f"/v1/v1/{KEY}/models?key={KEY}", headers_of("bad-url"))
    for request_id, expected in {
        "no-key": {"status": 401, "fault": "key", "trace_id": TRACE, "client": "127.0.0.1"},
        "bad-body": {"status": 400, "fault": "invalid", "method": "POST", "request_bytes": 25},
        "bad-url": {"status": 404, "path": "/v1/v1/*/models"},
    }.items():
        line = access_line(server, request_id)
        assert expected.items() <= line.items() and "end" not in line

    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nX: " + b"x" * 100_000 + b"\r\n\r\n")
        assert b" 431 " in connection.recv(100)
    wait_until(lambda: '"end":"bad_head"' in server.log, "the line")


@pytest.mark.parametrize(("stream", "status"), [(False, 499), (True, 200)])
def test_a_client_that_leaves_is_logged(server, stream, status):
    body, request_id = json.dumps(SHORT | {"stream": stream}), f"left-{status}"
    with server.paused("decode"):
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT)) as connection:
            connection.request("POST", "/v1/completions", body, headers_of(request_id))
            wait_until(lambda: len(lines_of(server, request_id)) >= 3, "its prefill")
        line = access_line(server, request_id)
    assert (line["status"], line["end"]) == (status, "disconnected")


def test_a_failed_start_is_json_too_whatever_its_cause_says(build, tmp_path):
    folder = tmp_path / os.fsdecode('a"b\\\té'.encode() + b"\xff")
    folder.mkdir()
    command = [build / "bin/coppice", "serve", "--model", folder, "--log-format", "json"]
    result = subprocess.run([*command, "--port", str(free_port())], capture_output=True)
    (line,) = map(json.loads, result.stderr.splitlines())
    assert result.returncode == 1 and line["level"] == "error"
    assert 'a"b\\\té\xff lacks config.json' in line["message"]


def test_a_log_that_nobody_reads_holds_up_nothing(build, random_model, tmp_path_factory):
    port = free_port()
    command = [build / "bin/coppice-gateway", "--model", random_model("hybrid")]
    command += ["--port", str(port), "--run-dir", tmp_path_factory.mktemp("run")]
    connection = HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)

    def ask():
        try:
            connection.request("GET", "/health", headers={"X-Request-Id": "x" * 128})
        except ConnectionRefusedError:
            return connection.close()
        return connection.getresponse().read()

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as gateway:
        try:
            wait_until(ask, "the port")
            with closing(connection):
                assert all(ask() for _ in range(2999))
            logged = 0
            for line in gateway.stderr:
                logged += "access" in line
                dropped = re.search(r"dropped (\d+) lines", line)
                logged += int(dropped[1]) if dropped else 0
                if logged >= 3000:
                    break
            gateway.terminate()
            assert "stopping on SIGTERM" in gateway.stderr.read()
        finally:
            end_process(gateway)
