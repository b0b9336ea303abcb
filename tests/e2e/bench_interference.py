"""How long other work delays a request that matters.

    python tests/e2e/bench_interference.py build MODEL ENCODER [options of coppice serve]

First, an urgent request's time to its first token with every batch slot busy, against an idle
server. Then a stream's longest pause while ENCODER embeds 2,000 passages on the same server,
against the time of one prefill chunk. Prompts are cold, and of seeded random words.
"""

import contextlib
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
from bench_workers import WORDS, gaps_of, request_of, serve
from streams import Stream

SLOTS, TRIALS, PROMPT_WORDS = 4, 9, [20, 200, 1000]
CHUNK, PASSAGES = 256, 2000


def print_table(heading, rows):
    print(f"| {heading} |\n" + "|---" * len(rows[0]) + "|")
    for name, *figures in rows:
        print(f"| {name} |", *(f"{figure:,.{2 if figure < 10 else 0}f} |" for figure in figures))


def endless(server, seed):
    return contextlib.closing(Stream(server, request_of(seed, 100) | {"max_tokens": -1}).begin())


def first_token_ms(server, seed, words):
    start = time.perf_counter()
    stream = Stream(server, request_of(seed, words) | {"max_tokens": 1, "priority": -1})
    stream.read()
    elapsed = 1000 * (time.perf_counter() - start)
    stream.finish()
    return elapsed


def busy_first_token_ms(server, seed, words):
    with contextlib.ExitStack() as streams:
        for slot in range(SLOTS):
            streams.enter_context(endless(server, -2 - slot))
        time.sleep(0.3 + random.Random(seed).random() / 5)  # to arrive anywhere in a round
        assert server.metric("coppice_requests_active", phase="decode") == SLOTS
        elapsed = first_token_ms(server, seed, words)
    server.wait_for_no_leases()
    return elapsed


def time_urgent_requests(build, model, flags):
    rows = []
    with serve(build, model, "--max-batch", SLOTS, *flags) as server:
        for words in PROMPT_WORDS:
            idle, busy = [], []
            for trial in range(TRIALS):
                idle.append(first_token_ms(server, 100 * words + 2 * trial, words))
                busy.append(busy_first_token_ms(server, 100 * words + 2 * trial + 1, words))
            usual, median, most = statistics.median(idle), statistics.median(busy), max(busy)
            rows.append((words, usual, median, most, median / usual, most / usual))
    print_table(
        "prompt, words | idle, ms | busy: median, ms | max | median ÷ idle | max ÷ idle", rows
    )


def chunk_ms(server, seed):
    ids = random.Random(seed).choices(range(256), k=CHUNK)
    response = server.post("/v1/completions", {"prompt": ids, "max_tokens": 1})
    return response.json["timings"]["prompt_device_ms"]


def pauses_during(server, body):
    """The stream's pauses in ms, and the seconds that the passages take."""
    pauses, embedding = [], None
    with ThreadPoolExecutor(1) as pool:
        while not (embedding and embedding.done()):  # a stream may fill its context first
            with endless(server, -2) as stream:
                times = [time.perf_counter()]
                if not embedding:
                    start, embedding = times[0], pool.submit(server.post, "/v1/embeddings", body)
                while not embedding.done() and stream.read():
                    times.append(time.perf_counter())
            pauses += [1000 * gap for gap in gaps_of(times)]
    assert len(embedding.result().json["data"]) == PASSAGES
    return pauses, times[-1] - start


def time_pauses(build, model, encoder, flags):
    chance = random.Random(0)
    passages = [" ".join(chance.choices(WORDS, k=chance.randint(5, 120))) for _ in range(PASSAGES)]
    rows = []
    with serve(build, model, "--model", encoder, "--prefill-chunk", CHUNK, *flags) as server:
        chunk = statistics.median(chunk_ms(server, seed) for seed in range(TRIALS))
        for encoding in ("base64", "float"):
            body = json.dumps({"input": passages, "encoding_format": encoding}).encode()
            pauses, seconds = pauses_during(server, body)
            median, most = statistics.median(pauses), max(pauses)
            rows.append((encoding, chunk, median, most, most / chunk, seconds))
    print_table("format | chunk, ms | pause: median, ms | max | max ÷ chunk | passages, s", rows)


if __name__ == "__main__":
    build, model, encoder, *flags = sys.argv[1:]
    harness.TIMEOUT = 900  # on two cores, the passages take minutes beside a stream
    time_urgent_requests(Path(build).resolve(), model, flags)
    print()
    time_pauses(Path(build).resolve(), model, encoder, flags)
