"""What more workers buy under 4 clients, and how long a killed service stalls a stream.

    python tests/e2e/bench_workers.py build MODEL [layouts|recovery] [options of coppice serve]

Prompts are cold, and of seeded random words. A stall is the time between two events of a stream.
"""

import contextlib
import io
import os
import random
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from harness import Server
from streams import Stream, reply_to

CLIENTS, REPLY_TOKENS = 4, 192
PROMPT_WORDS = [100, 2400, 100, 600]  # each client sends each, starting at a different one
LAYOUTS = [(1, 1), (2, 1), (1, 2)]
PASSES, KILLS = 2, 7
WORDS = ["the", "of", "wood", "ash", "oak", "cut", "year", "pole", "light", "grow", "and", "then"]


@contextlib.contextmanager
def serve(build, model, *flags):
    with contextlib.redirect_stdout(io.StringIO()), Server(build, model, *flags) as server:
        reply_to(server, request_of(-1, 100))
        yield server


def request_of(seed, words):
    prompt = " ".join(random.Random(seed).choices(WORDS, k=words))
    fields = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "seed": 1}
    return fields | {"temperature": 0.8, "cache_salt": str(seed)}


def event_times(server, fields, after_event=lambda count: None):
    """In ms since the request was sent."""
    start, times = time.perf_counter(), []
    with contextlib.closing(Stream(server, fields)) as stream:
        while stream.read():
            times.append(1000 * (time.perf_counter() - start))
            after_event(len(times))
    return times


def gaps_of(times):
    return [later - earlier for earlier, later in pairwise(times)]


def load(server):
    """Gives each request's event times, and the seconds for all."""

    def client(index):
        sizes = PROMPT_WORDS[index:] + PROMPT_WORDS[:index]
        return [event_times(server, request_of(10 * index + i, n)) for i, n in enumerate(sizes)]

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = [times for turns in pool.map(client, range(CLIENTS)) for times in turns]
    return replies, time.perf_counter() - start


def compare_layouts(build, model, flags):
    """They take turns, so that a machine whose speed drifts treats them alike."""
    replies, seconds = {layout: [] for layout in LAYOUTS}, dict.fromkeys(LAYOUTS, 0)
    for turn in range(PASSES):
        for prefill, decode in LAYOUTS[:: -1 if turn % 2 else 1]:
            counts = ["--prefill-workers", prefill, "--decode-workers", decode]
            # A second decode worker gets only what the first one's batch has no room for.
            with serve(build, model, *counts, "--max-batch", CLIENTS // decode, *flags) as server:
                times, elapsed = load(server)
            replies[prefill, decode] += times
            seconds[prefill, decode] += elapsed

    print("| prefill × decode | TTFT p50, ms | TTFT max | stall p50, ms | p99 | max | tok/s |")
    print("|---|---|---|---|---|---|---|")
    for layout, all_times in replies.items():
        firsts = [times[0] for times in all_times]
        gaps = [gap for times in all_times for gap in gaps_of(times)]
        figures = [statistics.median(firsts), max(firsts), statistics.median(gaps)]
        figures += [statistics.quantiles(gaps, n=100)[-1], max(gaps)]
        figures += [len(all_times) * REPLY_TOKENS / seconds[layout]]
        print(f"| {layout[0]} × {layout[1]} |", *(f"{figure:,.0f} |" for figure in figures))


def cpu_ns(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])


def stall_of_a_kill(server, role, seed):
    server.wait_for_health(200)
    before = {pid: cpu_ns(pid) for pid in server.pids(role)}
    resumes = server.metric("coppice_resumes_total")

    def kill(events):
        if events == 10:
            busiest = max(before, key=lambda pid: cpu_ns(pid) - before[pid])
            os.kill(busiest, signal.SIGKILL)

    times = event_times(server, request_of(seed, 600), kill)
    assert server.metric("coppice_resumes_total") == resumes + 1, "the kill missed the stream"
    return max(gaps_of(times))


def time_recovery(build, model, flags):
    print("| killed | longest stall of the stream: median, ms | max |")
    print("|---|---|---|")
    for name, role, workers, kills in [
        ("the only decode worker", "decode", 1, KILLS),
        ("one of two decode workers", "decode", 2, KILLS),
        ("the cache", "cache", 1, 3),
    ]:
        with serve(build, model, "--decode-workers", workers, *flags) as server:
            stalls = [stall_of_a_kill(server, role, seed) for seed in range(kills)]
        print(f"| {name} | {statistics.median(stalls):,.0f} | {max(stalls):,.0f} |")


if __name__ == "__main__":
    parts = {"layouts": compare_layouts, "recovery": time_recovery}
    build, model, *rest = sys.argv[1:]
    for part in [parts[rest.pop(0)]] if rest and rest[0] in parts else parts.values():
        part(Path(build).resolve(), model, rest)
        print()
