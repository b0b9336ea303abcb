"""The engine's promises, seen through the five real processes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import Server, state_of, wait_until

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    {"temperature": 0.9, "min_p": 0.05},
    {"temperature": 0.6, "repetition_penalty": 1.2, "presence_penalty": 0.5},
]


def converse(server, settings):
    """Two turns, the second of which extends the first's prompt."""
    replies = []
    for prompt in ("A coppice is cut " * 9, "A coppice is cut " * 9 + "to the stool, and regrows"):
        body = {"prompt": prompt, "max_tokens": 70, "ignore_eos": True, "seed": 7} | settings
        replies.append(server.post("/v1/completions", body | {"logprobs": 3}).json)
    return replies


def texts(conversations):
    return [[reply["choices"][0]["text"] for reply in replies] for replies in conversations]


@pytest.fixture(scope="module")
def plain(build, random_model):
    flags = ["--speculation", "off", "--prefix-cache", "off", "--threads", "1"]
    with Server(build, random_model("hybrid"), "--backend", "cpu", *flags) as server:
        return [converse(server, settings) for settings in SETTINGS]


@pytest.mark.parametrize(
    "flags",
    [
        "--draft-tree 8/2/16 --prefill-chunk 50 --threads 3 --max-batch 3",
        "--prefill-workers 2 --decode-workers 2 --max-batch 1",
    ],
)
def test_a_seed_gives_the_same_text_however_it_is_served(build, random_model, plain, flags):
    with (
        Server(build, random_model("hybrid"), "--backend", "cpu", *flags.split()) as server,
        ThreadPoolExecutor(len(SETTINGS)) as pool,
    ):
        served = list(pool.map(lambda settings: converse(server, settings), SETTINGS))
    assert texts(served) == texts(plain)
    for ours, theirs in zip(served, plain, strict=True):
        assert ours[1]["choices"][0]["logprobs"] == theirs[1]["choices"][0]["logprobs"]
    assert len({replies[0] for replies in texts(plain)}) == len(SETTINGS)
    for ours, theirs in zip(served, plain, strict=True):
        assert ours[1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 150
        assert theirs[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert theirs[1]["timings"]["draft_n"] == 0
    if "--draft-tree" in flags:  # otherwise the clock decides whether drafting pays
        assert sum(replies[1]["timings"]["draft_n_accepted"] for replies in served) > 0


def test_the_pools_are_held_once(build, random_model):
    with Server(
        build, random_model("hybrid"), "--backend", "cpu", "--decode-workers", "2"
    ) as server:
        pools = []
        for service in server.get("/health").json["services"]:
            maps = Path(f"/proc/{service['pid']}/maps").read_text().splitlines()
            inodes = {line.split()[4] for line in maps if "memfd:coppice" in line}
            if service["role"] in ("gateway", "tokenizer"):
                assert not inodes
            else:
                pools.append(inodes)
    assert len(pools[0]) == 3
    assert pools == [pools[0]] * 4


def test_every_thread_of_an_idle_worker_sleeps(build, random_model):
    """One that spun, even with yields, would always be runnable."""
    with Server(build, random_model("hybrid"), "--backend", "cpu", "--threads", "3") as server:
        converse(server, SETTINGS[0])
        pids = [*server.pids("prefill"), *server.pids("decode")]
        threads = [task.name for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()]
        assert len(threads) >= 6
        wait_until(lambda: set(map(state_of, threads)) == {"S"}, "sleep")
