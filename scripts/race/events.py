"""What is measured on a running server. Every server gets the same requests."""

import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from servers import RaceError, Server

Figures = dict[str, float]

PROMPT_TOKENS = 512
REPLY_TOKENS = 32
ROOM_TOKENS = PROMPT_TOKENS + 64  # what a request adds to its depth, at most
ORDINARY_IDS = range(33, 91)  # ASCII in a byte-level BPE; llama.cpp fails a reply that is not UTF-8

CHAT_TOKENS = 64
CHATS_AT_ONCE = [
    "Explain how a bicycle's gears make hills easier.",
    "Write a short story about a lighthouse keeper.",
    "Give me a recipe for lentil soup.",
    "Write a Python function that merges two sorted lists.",
    "What should I pack for a week of walking in the rain?",
    "Describe the water cycle to a child.",
    "Draft an email that asks to move a meeting to Friday.",
    "Compare trains and planes for a journey of 500 km.",
]
CHATS_ALONE = [
    "Explain why the moon has phases.",
    "Write a short story about a lost robot.",
    "How do I plant and look after an apple tree?",
]


def run_bench(coppice: Path, arguments: Sequence[str], seconds: float | None = None) -> Any:  # noqa: ANN401 (JSON)
    with tempfile.NamedTemporaryFile() as results:
        command = [str(coppice), "bench", *arguments, "--json", results.name]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=seconds
        )
        if done.returncode != 0:
            raise RaceError(f"{' '.join(command)} failed:\n{done.stderr[-1000:].strip()}")
        return json.loads(Path(results.name).read_text())


def complete(server: Server, prompt: str | list[int], tokens: int) -> Any:  # noqa: ANN401 (JSON)
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return server.ask("/v1/completions", body)["timings"]


def first_token(server: Server) -> float:
    """The milliseconds from the start of its process to a first token of text."""
    complete(server, CHATS_ALONE[0], 1)
    return 1000 * (time.monotonic() - server.began)


def past_of(depth: int) -> list[int]:
    return random.Random(0).choices(ORDINARY_IDS, k=depth)


def descend(server: Server, depth: int) -> None:
    """Warms the server, and brings so many tokens into its cache."""
    complete(server, past_of(depth) or CHATS_ALONE[0], 1)


def one_pass(server: Server, depth: int, lap: int) -> Figures:
    """The speeds after `depth` cached tokens, by the server's own clock."""
    first = ORDINARY_IDS[lap % len(ORDINARY_IDS)]
    rest = random.Random(f"{depth} {lap}").choices(ORDINARY_IDS, k=PROMPT_TOKENS - 1)
    timings = complete(server, [*past_of(depth), first, *rest], REPLY_TOKENS + 1)
    if not PROMPT_TOKENS - 8 <= timings["prompt_n"] <= 3 * PROMPT_TOKENS:  # from a snapshot
        raise RaceError(f"{timings['prompt_n']} tokens were prefilled, not {PROMPT_TOKENS}")
    figures = {"prefill_per_s": 1000 * timings["prompt_n"] / timings["prompt_ms"]}
    decoded = timings["predicted_n"] - 1  # the first comes of the prefill
    if decoded > 0:  # a peer may ignore only one of the stop tokens
        figures["decode_per_s"] = 1000 * decoded / timings["predicted_ms"]
    return figures


def limits(coppice: Path, model: Path, threads: int, depth: int) -> Figures:
    """The speeds that this machine's arithmetic and memory would allow one_pass()."""
    options = ["--model", str(model), "--threads", str(threads), "--speculation", "off"]
    shape = ["--prompt-tokens", str(depth + PROMPT_TOKENS), "--new-tokens", str(PROMPT_TOKENS - 1)]
    working_set = min(1000, 1 + 4 * model.stat().st_size // 10**6)
    timing = ["--seconds", "0", "--working-set", str(working_set)]
    report = run_bench(coppice, ["limits", *options, *shape, *timing])
    figures = {
        "int8_tops": report["int8_tops"],
        "read_gb_per_s": report["read_gb_per_s"],
        "prefill_limit": report["prefill_tokens_per_s"],
        "decode_limit": report["decode_tokens_per_s"],
    }
    return {name: value for name, value in figures.items() if value is not None}


def chats(server: Server, questions: Sequence[str], at_once: int) -> float:
    """The tokens generated a second, from the first request to the last reply."""

    def chat(question: str) -> int:
        messages = [{"role": "user", "content": question}]
        body = {"messages": messages, "max_tokens": CHAT_TOKENS, "temperature": 0}
        return int(server.ask("/v1/chat/completions", body)["usage"]["completion_tokens"])

    with ThreadPoolExecutor(at_once) as clients:
        began = time.monotonic()
        return sum(clients.map(chat, questions)) / (time.monotonic() - began)


def replay(
    coppice: Path, server: Server, selection: Sequence[str], seconds: float | None
) -> Figures:
    """Raises subprocess.TimeoutExpired after `seconds`."""
    report = run_bench(coppice, ["replay", *selection, "--url", server.url + "/v1"], seconds)
    if report["decode_tokens_per_s"] is None:
        raise RaceError("no reply had more than one token, so there is no decode to time")
    figures = {
        "turn_ms": report["latency_ms"]["mean"],
        "turns": report["completed_turns"],
        "prefill_tokens": report["prompt_tokens"] - report["cached_tokens"],
        "output_tokens": report["output_tokens"],
        "cache_share": report["cache_share"],
        "prefill_per_s": report["prefill_tokens_per_s"],
        "decode_per_s": report["decode_tokens_per_s"],
        "tokens_per_round": report["tokens_per_round"],
        "memory_mib": server.memory_mib(),
    }
    device_ms = [turn["device_ms"] for turn in report["turns"]]
    if None not in device_ms:  # only Coppice reports it
        figures["host_share"] = 1 - statistics.mean(device_ms) / figures["turn_ms"]
    return figures
