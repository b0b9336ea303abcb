"""Whether CPU time and memory grow faster than the job, and what bad clients cost a stream.

    python tests/e2e/bench_scaling.py build [SUBJECT...]

Each subject runs at its usual size and at ten times that, on a new server with a tiny random model.
CPU time is that of the whole subject. Memory is how far resident memory rose above its level at the
start, summed over the services, less the pools that they share. The model's own cost, which for
attention is quadratic in a prompt, is left out: long chats are only counted, not computed. The last
subject, `pauses`, times the gaps between the events of a stream.
"""

import contextlib
import ctypes
import io
import json
import re
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from bench_workers import event_times, gaps_of
from harness import Server, wait_until
from pooling_models import change
from streams import LETTERS, Stream

ROLES = ["gateway", "tokenizer", "cache", "prefill", "decode"]
CONTEXT = 65536  # by which the cache is sized
FLAGS = ["--backend", "cpu", "--threads", 1, "--context", CONTEXT]
REPEATS = 10  # of a subject that is one request
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it rests. "
REPLY = {"prompt": "Once", "temperature": 1, "seed": 1, "logit_bias": LETTERS, "ignore_eos": True}


def post(server, route, body):
    response = server.post(route, body)
    assert response.status == 200, response.text
    return response.json


# Subjects. Each prepares the server, and gives the work to be measured.


def repeated(server, route, body):
    encoded = json.dumps(body).encode()
    return lambda: [post(server, route, encoded) for _ in range(REPEATS)]


def schema_of(members):
    kinds = [
        {"type": "string", "maxLength": 8, "description": SENTENCE},
        {"type": "integer", "minimum": 0, "maximum": 100},
        {"enum": ["red", "green", "blue"]},
        {"type": "array", "items": {"type": "boolean"}},
    ]
    properties = {f"member_{i}": kinds[i % len(kinds)] for i in range(members)}
    return {"type": "object", "properties": properties, "required": list(properties)[::2]}


def messages(server, count):
    chat = [{"role": "user", "content": "Go"}]
    for i in range(count // 2):
        call = {"type": "tool_use", "id": f"call_{i}", "name": "read", "input": {"line": i}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": SENTENCE * 8}
        chat += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return repeated(server, "/v1/messages/count_tokens", {"messages": chat})


def calls(server, schemas):
    """The tools are enforced, but TEMPLATE keeps most of their text out of the prompt."""
    functions = [
        {"name": f"tool_{i}", "description": SENTENCE, "parameters": schema, "strict": True}
        for i, schema in enumerate(schemas)
    ]
    body = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 96, "seed": 1}
    body["tools"] = [{"type": "function", "function": function} for function in functions]
    return repeated(server, "/v1/chat/completions", body | {"tool_choice": "required"})


def tools(server, count):
    return calls(server, [schema_of(8)] * count)


def schema(server, members):
    return calls(server, [schema_of(members)])


def streams(server, count):
    def work():
        opened = [Stream(server, REPLY | {"max_tokens": 32, "seed": i}) for i in range(count)]
        assert all(stream.finish()[0][1] == "length" for stream in opened)

    return work


def conversations(server, count):
    """Each is cached by its first turn, and goes on once all are."""

    def work():
        for turn in (1, 2):
            for i in range(count):
                prompt = f"{i:06} {SENTENCE * turn}"
                reply = post(server, "/v1/completions", {"prompt": prompt, "max_tokens": 1})
                assert turn == 1 or reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64

    return work


SUBJECTS = {messages: 200, tools: 40, schema: 100, streams: 25, conversations: 100}


# Measuring


@contextlib.contextmanager
def serve(build, model, *flags):
    with contextlib.redirect_stdout(io.StringIO()), Server(build, model, *FLAGS, *flags) as server:
        post(server, "/v1/completions", REPLY | {"max_tokens": 8})
        yield server


def cpu_ms(pid):
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value) * 1000


def own_mib(pid, name):
    status = Path(f"/proc/{pid}/status").read_text()
    total, shared = (int(re.search(rf"{key}:\s*(\d+)", status)[1]) for key in (name, "RssShmem"))
    return (total - shared) / 1024


def measure(server, work):
    """The CPU time of each role, and the memory of all."""
    pids = [server.pids(role)[0] for role in ROLES]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # the peak starts anew
    before = [(cpu_ms(pid), own_mib(pid, "VmRSS")) for pid in pids]
    work()
    times = [cpu_ms(pid) - start for pid, (start, _) in zip(pids, before, strict=True)]
    rises = [own_mib(pid, "VmHWM") - start for pid, (_, start) in zip(pids, before, strict=True)]
    return times, sum(max(rise, 0) for rise in rises)


def compare_sizes(build, model, template, subjects):
    print("| subject | size | CPU, ms |", " | ".join(ROLES), "| memory, MiB |")
    print("|---" * (len(ROLES) + 4) + "|")
    for subject in subjects:
        rows = []
        for size in (SUBJECTS[subject], 10 * SUBJECTS[subject]):
            with serve(build, model, "--chat-template", template) as server:
                times, mib = measure(server, subject(server, size))
            rows.append([size, sum(times), *times, mib])
            cells = [f"{figure:,.0f}" for figure in rows[-1][:-1]]
            print(f"| {subject.__name__} |", " | ".join(cells), f"| {mib:.1f} |")
        ratios = [f"×{b / a:.1f}" if a >= 1 else "" for a, b in zip(*rows, strict=True)]
        print("| |", " | ".join(ratios), "|", flush=True)


# A stream beside bad clients. Each kind gets ready, yields, and then goes on until `is_over`.


def send(server, fields):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.port))
    body = json.dumps(REPLY | fields | {"stream": True}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + body)
    return connection


def nobody(server, is_over):
    yield


def slow_readers(server, is_over):
    """Their replies, of about 300 KB, wait in the gateway, and they take a kilobyte at a time."""
    with contextlib.ExitStack() as stack:
        fields = {"max_tokens": 400, "logprobs": 20}
        readers = [stack.enter_context(send(server, fields)) for _ in range(20)]
        wait_until(lambda: server.metric("coppice_requests_total") > len(readers), "their replies")
        yield
        while not is_over.wait(0.01):
            for reader in readers:
                reader.recv(1024)


def dropped_connections(server, is_over):
    """One after another, each is reset when its first token has come."""
    yield
    while not is_over.wait(0.005):
        with send(server, {"max_tokens": 2000}) as connection, connection.makefile("rb") as lines:
            next(line for line in lines if line.startswith(b"data:"))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def time_pauses(build, model):
    print("| beside a stream | its pauses: p99, ms | longest |")
    print("|---|---|---|")
    for neighbours in (nobody, slow_readers, dropped_connections):
        with serve(build, model) as server:
            is_over = threading.Event()
            steps = neighbours(server, is_over)
            next(steps)
            thread = threading.Thread(target=list, args=[steps])
            thread.start()
            gaps = gaps_of(event_times(server, REPLY | {"max_tokens": 4000}))
            assert thread.is_alive() or neighbours is nobody
            is_over.set()
            thread.join()
        figures = [statistics.quantiles(gaps, n=100)[-1], max(gaps)]
        print(f"| {neighbours.__name__.replace('_', ' ')} |", *(f"{ms:.2f} |" for ms in figures))


# Calls are in Hermes's format. It shows only the start of the tools, so the prompt has one size.
TEMPLATE = """{% if tools %}<tools>{{ (tools | tojson)[:200] }}</tools>{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""

if __name__ == "__main__":
    build, names = Path(sys.argv[1]).resolve(), sys.argv[2:]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([build / "tests/make-model", "attention", folder], check=True)
        change(Path(folder) / "config.json", max_position_embeddings=CONTEXT)
        template = Path(folder) / "tools.jinja"
        template.write_text(TEMPLATE)
        subjects = [subject for subject in SUBJECTS if subject.__name__ in names or not names]
        compare_sizes(build, folder, template, subjects)
        if "pauses" in names or not names:
            print()
            time_pauses(build, folder)
