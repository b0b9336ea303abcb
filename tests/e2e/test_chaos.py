"""Seeded abuse, for as long as COPPICE_TEST_CHAOS and COPPICE_TEST_SOAK say. The defaults are
short; a whole run is 200 kills and pauses, and 5000 requests."""

import ctypes
import errno
import json
import os
import random
import signal
import socket
import struct
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from harness import TIMEOUT, Server, wait_until
from pooling_models import encoder_flags
from streams import LETTERS, Stream, reply_to

BLOWS = int(os.environ.get("COPPICE_TEST_CHAOS", 20))
REQUESTS = int(os.environ.get("COPPICE_TEST_SOAK", 300))
CLIENTS = 4
BLOWS_A_ROUND = 10

SCHEMA = {
    "type": "array",
    "items": {"enum": ["ash", "hazel", "oak", 17]},
    "minItems": 12,
    "maxItems": 20,
}


def requests_of(prompt_repeats, reply_tokens):
    text = {"max_tokens": reply_tokens, "logit_bias": LETTERS, "seed": 5}
    chat = {"max_tokens": reply_tokens, "seed": 6, "temperature": 1}
    shared = "A coppice is cut to the stool. " * prompt_repeats
    return [
        text | {"prompt": shared, "temperature": 0},
        text | {"prompt": shared + "Regrow", "temperature": 0.9, "top_p": 0.9, "n": 2},
        text | {"prompt": "Once", "temperature": 0.7, "repetition_penalty": 1.01, "stop": "zq"},
        text | {"prompt": "Twice", "frequency_penalty": 0.2, "presence_penalty": 0.5},
        chat
        | {
            "messages": [{"role": "user", "content": shared}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            },
        },
    ]


POOLING = [
    {"input": [f"{count} rods " * count for count in range(1, 30)]},
    {"query": "Which tree?", "documents": ["ash " * 20, "hazel", "oak " * 5]},
]


def pooled(server, fields):
    reply = server.post("/v1/embeddings" if "input" in fields else "/v1/rerank", fields)
    assert reply.status == 200, reply.text
    return reply.json["data" if "input" in fields else "results"]


class Clients:
    """They send the requests again and again, and compare each reply with the undisturbed one."""

    def __init__(self, server, requests, expected):
        self.server, self.requests, self.expected = server, requests, expected
        self.events = self.replies = 0
        self.stopping = threading.Event()

    def run(self, seed):
        rng = random.Random(seed)
        while not self.stopping.is_set():
            index = rng.randrange(len(self.requests))
            if self.requests[index] in POOLING:
                assert pooled(self.server, self.requests[index]) == self.expected[index]
                self.replies += 1
                continue
            salt = {"cache_salt": str(rng.randrange(3))}  # so that some prompts are cold
            stream = Stream(self.server, self.requests[index] | salt)
            while stream.read():
                self.events += 1
            assert stream.finish() == self.expected[index]
            self.replies += 1


def services_now(server, model):
    """Those that are still loading or attaching too, which /health doesn't list. With no
    model, those of all."""
    pid = server.process.pid
    found = []
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with suppress(OSError):
            program, *arguments = Path(f"/proc/{child}/cmdline").read_text().split("\0")
            if not model or model in arguments:
                found.append((Path(program).name.removeprefix("coppice-"), int(child)))
    return sorted(found)


# A descriptor never names another process, as a pid may. Not every build of Python has these calls.
syscall = ctypes.CDLL(None, use_errno=True).syscall
PIDFD_SEND_SIGNAL, PIDFD_OPEN = 424, 434


def send(handle, number):
    sent = syscall(PIDFD_SEND_SIGNAL, handle, number, None, 0) == 0
    assert sent or ctypes.get_errno() == errno.ESRCH


def plan_round(rng):
    """Roles, each with the seconds of its pause, or 0 for a kill. The longest pause is a silence.
    The cache is killed only early on, since a new one would hide a leak."""
    roles = ["tokenizer", "cache", "prefill", "prefill", "decode", "decode", "decode"]
    plan = [(role, 0) for role in rng.sample(["cache", "prefill", "decode"], 3)]
    while len(plan) < BLOWS_A_ROUND:
        role, pause = rng.choice(roles), rng.choice([0, 0, 0, 0, 0.05, 0.1, 0.3, 2.5])
        if pause or role != "cache":
            plan.append((role, pause))
    return plan


def strike(server, model, role, pause, which, pool):
    """`which` of the role's processes, from 0 to 1. Gives the future of the pause's end."""

    def open_victim():
        pids = [pid for name, pid in services_now(server, model) if name == role]
        return pids and max(syscall(PIDFD_OPEN, pids[int(which * len(pids))], 0), 0)

    def end():
        time.sleep(pause)
        send(victim, signal.SIGCONT)
        os.close(victim)

    victim = wait_until(open_victim, f"a {role} service")
    send(victim, signal.SIGSTOP if pause else signal.SIGKILL)
    return pool.submit(end)


def run_round(server, clients, rng, blows, models):
    """The first three kills fall on each of the models that has the role, and the rest on any."""
    done = Counter()
    clients.stopping.clear()
    with ThreadPoolExecutor(CLIENTS + blows * len(models)) as pool:
        futures = [pool.submit(clients.run, rng.random()) for _ in range(CLIENTS)]
        try:
            wait_until(lambda: server.metric("coppice_requests_active"), "the clients")
            for number, (role, pause) in enumerate(plan_round(rng)[:blows]):
                if rng.random() < 0.7:  # or else it falls on a recovery
                    goal = clients.events + rng.randrange(
                        1, clients.requests[0]["max_tokens"] // 4 + 2
                    )
                    wait_until(
                        lambda n=goal: (
                            clients.events >= n or any(f.done() for f in futures[:CLIENTS])
                        ),
                        "the streams to move",
                    )
                time.sleep(rng.random() * 0.04)
                for model in models if number < 3 and role != "decode" else [None]:
                    futures.append(strike(server, model, role, pause, rng.random(), pool))
                done[f"{'pause' if pause else 'kill'} {role}"] += 1
        finally:
            clients.stopping.set()
    for future in futures:
        future.result()
    server.wait_for_health(200)
    server.wait_for_no_leases()
    return done


@pytest.mark.parametrize("backend", ["cpu", "three-models", "cuda"])
def test_kills_and_pauses_lose_no_token_and_leak_nothing(build, random_model, tmp_path, backend):
    flags = ["--context", 512, "--threads", 1, "--prefill-workers", 2, "--decode-workers", 2]
    flags += ["--max-batch", 2, "--prefill-chunk", 48]
    if backend == "cuda":  # the emulator repeats exactly, and these replies meet no near-tie
        flags += ["--backend", "cuda", "--cuda-library", build / "tests/libcoppice-simt.so"]
        flags += ["--quant", "nvfp4", "--activations", "f16", "--draft-tree", "1/1/2"]
        requests, blows = requests_of(0, 4)[1:4], BLOWS // 5
    else:
        flags += ["--backend", "cpu"]
        requests, blows = requests_of(5, 120), BLOWS // (2 if backend == "three-models" else 1)
    rng = random.Random(backend)
    done = Counter()
    model, models, pooling = random_model("hybrid"), [None], []
    if backend == "three-models":
        flags += encoder_flags(random_model("attention"), tmp_path)
        model, pooling = f"chat={random_model('attention')}", POOLING
        models = ["chat", "embed", "rerank"]
    room = {"SIMT_MEMORY": "8192 0 0"}  # for four workers' contexts and graphs
    with Server(build, model, *flags, env=room) as server:
        expected = [reply_to(server, fields) for fields in requests]
        expected += [pooled(server, fields) for fields in pooling]
        clients = Clients(server, requests + pooling, expected)
        for start in range(0, blows, BLOWS_A_ROUND):
            done += run_round(server, clients, rng, min(BLOWS_A_ROUND, blows - start), models)
        resumes = server.metric("coppice_resumes_total")
    print(f"chaos: {clients.replies} replies, {resumes:.0f} resumes, {sorted(done.items())}")
    assert resumes > 0 and "ended by signal 9" in server.log


def abandon_somewhere(server, number):
    """Sends a request, and leaves in the middle of it, before the reply, within it or after it."""
    rng = random.Random(number)
    text = f"{rng.randrange(50)} " + "stool " * rng.randrange(12)
    fields = {"max_tokens": rng.randrange(1, 12), "stream": rng.random() < 0.7}
    fields |= {"n": rng.choice([1, 1, 1, 2]), "messages": [{"role": "user", "content": text}]}
    if rng.random() < 0.1:
        fields["response_format"] = {"type": "json_object"}
    body = json.dumps(fields)
    request = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
    request = f"{request}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    when = rng.choice(["sending", "waiting", "reading", "reading", "never"])
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT) as connection:
        if rng.random() < 0.5:  # it leaves with a reset
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.sendall(request[: rng.randrange(len(request))] if when == "sending" else request)
        if when == "waiting":
            time.sleep(rng.random() * 0.005)
        elif when != "sending":
            with connection.makefile("rb") as response:
                received = response.read(rng.randrange(20, 900) if when == "reading" else -1)
            assert received.startswith(b"HTTP/1.1 200")


def private_kib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0])


def test_clients_that_leave_at_random_leave_memory_and_descriptors_flat(build, random_model):
    flags = ["--backend", "cpu", "--context", 256, "--threads", 1, "--log-level", "warning"]
    with Server(build, random_model("hybrid"), *flags) as server, ThreadPoolExecutor(4) as pool:
        pids = {
            service["role"]: service["pid"] for service in server.get("/health").json["services"]
        }

        def descriptors():
            return {role: len(os.listdir(f"/proc/{pid}/fd")) for role, pid in pids.items()}

        def memory_after(numbers):
            list(pool.map(lambda number: abandon_somewhere(server, number), numbers))
            server.wait_for_no_leases()
            return {role: private_kib(pid) for role, pid in pids.items()}

        idle = descriptors()
        # A whole chunk, so that the largest shared pass touches no new rows of the workspace.
        server.post("/v1/completions", {"prompt": [1] * 255, "max_tokens": 1})
        warm = memory_after(range(REQUESTS // 5))
        final = memory_after(range(REQUESTS // 5, REQUESTS))
        wait_until(lambda: all(n <= idle[role] for role, n in descriptors().items()), "descriptors")
        is_sanitized = "libasan" in Path(f"/proc/{pids['cache']}/maps").read_text()
    print(f"soak: KiB after {REQUESTS // 5} requests {warm}, after {REQUESTS} {final}")
    # ASan holds freed memory back, and finds leaks by itself.
    assert is_sanitized or all(final[role] - warm[role] < 1024 for role in pids)
