"""Many requests at once, on small pools: what is shared, who waits, and that no token changes."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness import Response, Server, wait_until
from streams import LONG, Stream, reply_to

CONTEXT = 384
MIB = 1 << 20


def ids(seed, count):
    return list(random.Random(seed).randbytes(count))


def begin(server, prompt, max_tokens=12, temperature=0, priority=0):
    """Returns once the gateway has asked the cache for room."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": temperature}
    body |= {"priority": priority, "stream": True, "ignore_eos": True}
    return server.open("POST", "/v1/completions", body)


def outcome(opened):
    """The reply's text, and the prompt tokens that were cached."""
    chunks = Response.read(opened).chunks
    text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    return text, chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]


def endings(server):
    """The outcome and prompt length of each request so far, in the order in which they ended."""
    return [(how, int(count)) for how, count in re.findall(r"(\w+): prompt (\d+) tok", server.log)]


@pytest.fixture(scope="module", params=["hybrid", "attention"])
def model(request, random_model):
    return random_model(request.param)


@pytest.fixture(scope="module")
def cold(build, model):
    flags = ["--backend", "cpu", "--speculation", "off", "--prefix-cache", "off", "--threads", 1]
    with Server(build, model, *flags) as server:
        yield lambda prompt: outcome(begin(server, prompt))[0]


@pytest.fixture(scope="module")
def server(build, model):
    with Server(build, model, "--backend", "cpu", "--threads", 1, "--prefill-chunk", 8) as started:
        yield started


@pytest.mark.parametrize("own", [0, 70])
def test_a_prefix_that_arrives_together_is_computed_once(server, cold, own):
    prompts = [ids(f"shared {own}", 300) + [i] * own for i in range(4)]
    with server.paused("prefill"):
        opened = [begin(server, prompt) for prompt in prompts]
    texts, cached = zip(*map(outcome, opened), strict=True)
    assert list(texts) == [cold(prompt) for prompt in prompts]
    assert cached[0] < 64 and cached[1:] == (300 if own else 299,) * 3


def test_those_who_wait_go_on_when_the_first_leaves(server, cold):
    prompts = [ids("leaving", 300) + [i] * 30 for i in range(3)]
    with server.paused("prefill"):
        first, *others = [begin(server, prompt) for prompt in prompts]
        first.close()
    texts, cached = zip(*map(outcome, others), strict=True)
    assert list(texts) == [cold(prompt) for prompt in prompts[1:]]
    assert cached[1] == 300
    assert ("cancelled", 330) in endings(server)


def check_that_a_short_request_passes_long_ones(server, max_tokens):
    with server.paused("prefill"):
        longs = [begin(server, ids(f"long {i}", 3000), 1) for i in range(2)]
        short = begin(server, ids("short", 21), max_tokens)
    outcome(short)
    for opened in longs:
        opened.close()
    wait_until(lambda: [count for _, count in endings(server)].count(3000) == 2, "the long ones")
    assert endings(server)[-3:] == [("length", 21), ("cancelled", 3000), ("cancelled", 3000)]


def test_a_short_request_runs_to_its_end_between_the_chunks_of_long_ones(server):
    check_that_a_short_request_passes_long_ones(server, 20)


def test_prefixes_are_shared_and_prefills_are_chunked_on_the_emulated_gpu(build, random_model):
    flags = ["--backend", "cuda", "--cuda-library", build / "tests/libcoppice-simt.so"]
    flags += ["--speculation", "off", "--prefill-chunk", 16]
    with Server(build, random_model("hybrid"), *flags) as server:
        with server.paused("prefill"):
            opened = [begin(server, ids("shared", 70) + [i] * 3, 1) for i in range(2)]
        assert outcome(opened[1])[1] == 70
        outcome(opened[0])
        check_that_a_short_request_passes_long_ones(server, 3)


def test_a_request_joins_a_running_batch_and_leaves_it(server, cold):
    prompt = ids("joining", 22)
    with begin(server, ids("running", 23), 4000, temperature=2) as running:
        while not running.readline().startswith(b"data:"):
            pass
        text, _ = outcome(begin(server, prompt))
    wait_until(lambda: endings(server)[-1][1] == 23, "the running one")
    assert endings(server)[-2:] == [("length", 22), ("cancelled", 23)]
    assert text == cold(prompt)


def test_many_choices_make_way_for_a_short_request_and_change_no_token(server, cold):
    many, prompt = LONG | {"n": 4, "max_tokens": 600}, ids("passing", 24)
    expected = reply_to(server, many)
    with server.paused("decode"):
        choices = Stream(server, many)
        wait_until(lambda: server.metric("coppice_pool_slots", state="leased") >= 4, "the leases")
        short = begin(server, prompt)
    assert outcome(short)[0] == cold(prompt)
    assert choices.finish() == expected
    assert endings(server)[-2:] == [("length", 24), ("length", 4)]
    assert server.get("/status").json["requests"][0]["output_tokens"] == 4 * 600


def test_a_long_reply_keeps_its_place_and_the_wait_behind_it_is_not_prefill(build, model):
    long = LONG | {"max_tokens": 2500}
    with Server(build, model, "--backend", "cpu", "--threads", 1, "--max-batch", 1) as server:
        with server.paused("decode"):
            running = Stream(server, long)
            waiter = begin(server, ids("waiter", 25), 1)
            wait_for_prefills(server, 2)
            before = server.get("/status").json["requests"][0]["phase_ms"]
        [(text, _)] = running.finish()
        timings = Response.read(waiter).chunks[-1]["timings"]
        after = server.get("/status").json["requests"][0]["phase_ms"]
        assert endings(server) == [("length", 4), ("length", 25)]
        assert after["prefill"] == before["prefill"] and after["waiting"] > before["waiting"]
        assert timings["prompt_ms"] < after["prefill"] + after["waiting"] - before["waiting"]
        # From a prompt that ends near the end, no lease is extended.
        tail = reply_to(server, long | {"prompt": "Once" + text[:2400], "max_tokens": 100})
        assert len(text) == 2500 and tail == [(text[2400:], "length")]
        check_that_urgent_requests_take_the_batch_slot(server, text)


def check_that_urgent_requests_take_the_batch_slot(server, long_text):
    opened = []
    with server.paused("decode"):
        for i, priority in enumerate([1, 1, 0, -1]):
            opened.append(begin(server, ids("ranked", 30 + i), 1 if i else 400, priority=priority))
            wait_for_prefills(server, len(opened))
    texts = [outcome(each)[0] for each in opened]
    assert [count for _, count in endings(server)[-4:]] == [33, 32, 30, 31]

    running = Stream(server, LONG | {"max_tokens": 1000}).begin()
    for _ in range(3):
        assert outcome(begin(server, ids("ranked", 33), 1, priority=-1))[0] == texts[3]
    assert running.finish() == [(long_text[:1000], "length")]


def wait_for_prefills(server, count):
    wait_until(lambda: server.metric("coppice_requests_awaiting_batch") == count, "prefill")


@contextmanager
def cramped_server(build, model, spare_mib):
    """With that much more --memory than the least with which it starts."""

    def server_with(mib):
        flags = ["--backend", "cpu", "--threads", 1, "--context", CONTEXT, "--prefill-chunk", 50]
        return Server(build, model, *flags, "--quant", "q8", "--memory", mib * MIB)

    def refusal(mib):
        try:
            with server_with(mib):
                return None
        except AssertionError as error:
            return float(re.search(r"the model needs ([\d.]+) GiB", str(error))[1])

    mib = int((refusal(1) - 0.005) * 1024)
    while refusal(mib):
        mib += 1
    with server_with(mib + spare_mib) as server:
        yield server


def check_that_an_urgent_request_takes_the_memory(server):
    """The pools are too small for the first six."""
    prompts = [ids(f"filling {i}", CONTEXT - 20 + i) for i in range(7)]
    before = server.metric("coppice_preemptions_total")
    with server.paused("prefill"):
        opened = [begin(server, prompt, priority=-(i == 6)) for i, prompt in enumerate(prompts)]
        wait_until(lambda: server.metric("coppice_preemptions_total") > before, "the cache to ask")
    turns = [(prompt, *outcome(each)) for prompt, each in zip(prompts, opened, strict=True)]
    ended = [count - (CONTEXT - 20) for _, count in endings(server)[-7:]]
    assert ended.index(6) < ended.index(5)
    return turns


@pytest.mark.parametrize("spare_mib", [0, 6])
def test_full_pools_change_no_token_and_fail_no_request(build, model, cold, spare_mib):
    def converse(server, seed):
        """Each prompt extends the last, until one leaves room for only its reply."""
        chance, prompt, turns = random.Random(seed), ids("system", 100), []
        while len(prompt) < CONTEXT - 12:
            prompt = (prompt + list(chance.randbytes(chance.randint(60, 140))))[: CONTEXT - 12]
            turns.append((prompt, *outcome(begin(server, prompt, priority=seed % 3))))
        return turns

    with cramped_server(build, model, spare_mib) as server, ThreadPoolExecutor(6) as pool:
        turns = [t for turns in pool.map(lambda s: converse(server, s), range(6)) for t in turns]
        if not spare_mib:
            turns += check_that_an_urgent_request_takes_the_memory(server)
    pool_tokens = int(re.search(r"(\d+) tokens; context", server.log)[1])
    assert pool_tokens < 6 * CONTEXT
    assert [text for _, text, _ in turns] == [cold(prompt) for prompt, _, _ in turns]
