"""Served log-probabilities against the reference backend's logits, which tests/oracle holds to
those of transformers."""

import os
import signal
import subprocess

import numpy as np
import pytest

from harness import Server
from streams import LETTERS, Stream

EXACT = ["--quant", "none", "--kv-dtype", "f16"]
TOKENS, VOCAB = 259, 320  # of the tokenizer, and of the model
PROMPT, FORCED, COUNT = list(b"A coppice"), ord("x"), 6
COMPLETIONS = "/v1/completions"
STORY = list(b"Hazel is cut to the stump in winter, and its rods have grown back in seven years.")


def reference_logprobs(build, model, folder, ids):
    """Row i is of the token after ids[i]."""
    np.array(ids, np.int32).tofile(folder / "ids")
    driver = [build / "tests/logits", "reference", folder / "ids", folder / "logits"]
    subprocess.run([*driver, *EXACT, "--model", model], check=True)
    logits = np.fromfile(folder / "logits", np.float32).reshape(-1, VOCAB)[:, :TOKENS]
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def assert_scored(served, ids, expected, bound):
    rows = len(ids) - 1
    assert served["token_logprobs"][0] is served["top_logprobs"][0] is None
    best = [max(row.values()) for row in served["top_logprobs"][1:]]
    own = expected[range(rows), ids[1:]]
    np.testing.assert_allclose(served["token_logprobs"][1:], own, 0, bound, False)
    np.testing.assert_allclose(best, expected[:rows].max(1), 0, bound, False)


@pytest.mark.parametrize(("backend", "bound"), [("cpu", 0.002), ("cuda", 0.05)])
def test_they_are_the_models_own_whatever_the_bias(build, random_model, tmp_path, backend, bound):
    model = random_model("hybrid")
    ids = PROMPT + [FORCED] * COUNT
    flags = ["--backend", backend, "--cuda-library", build / "tests/libcoppice-simt.so"]
    body = {"prompt": PROMPT, "max_tokens": COUNT, "logprobs": 1, "temperature": 0.5}
    body |= {"logit_bias": {FORCED: 100}, "repetition_penalty": 1.3, "echo": True}
    with Server(build, model, *flags, *EXACT, "--draft-tree", "1/2/3", "--context", 256) as server:
        served = server.post(COMPLETIONS, body | {"min_tokens": 3}).json["choices"][0]["logprobs"]
    assert served["tokens"] == list(bytes(ids).decode())
    assert_scored(served, ids, reference_logprobs(build, model, tmp_path, ids), bound)


# What evaluation tools send


FLAGS = [*EXACT, "--backend", "cpu", "--threads", 1, "--context", 512, "--prefill-chunk", 48]


@pytest.fixture(scope="module")
def server(build, random_model):
    with Server(build, random_model("hybrid"), *FLAGS, "--draft-tree", "2/3/6") as running:
        yield running


@pytest.fixture
def server_without_state(build, random_model):
    with Server(build, random_model("attention"), *FLAGS) as running:
        yield running


def complete(server, **fields):
    reply = server.post(COMPLETIONS, {"temperature": 0} | fields)
    assert reply.status == 200, reply.text
    return reply.json


def texts_of(reply):
    return [choice["text"] for choice in reply["choices"]]


@pytest.mark.parametrize("fixture", ["server", "server_without_state"])
def test_a_batch_is_scored_whatever_the_cache_holds(build, fixture, request, tmp_path):
    server = request.getfixturevalue(fixture)
    expected = reference_logprobs(build, server.model, tmp_path, STORY)
    prompts = [STORY, STORY[:1], STORY[:70], STORY[:9], STORY]
    complete(server, prompt=STORY)
    assert complete(server, prompt=STORY)["usage"]["prompt_tokens_details"]["cached_tokens"]
    for batch in prompts, [bytes(prompt).decode() for prompt in prompts]:
        reply = complete(server, prompt=batch, echo=True, logprobs=2, max_tokens=0, n=2)
        assert reply["usage"]["total_tokens"] == sum(map(len, prompts))
        assert [choice["index"] for choice in reply["choices"]] == list(range(10))
        for choice in reply["choices"]:
            ids = prompts[choice["index"] // 2]
            assert (choice["text"], choice["finish_reason"]) == (bytes(ids).decode(), "length")
            assert choice["logprobs"]["text_offset"] == list(range(len(ids)))
            assert_scored(choice["logprobs"], ids, expected, 0.005)
    server.wait_for_no_leases()


def test_each_prompt_of_a_list_gets_the_reply_that_it_would_alone(server):
    prompts = ["Oak", "Hazel is cut", "Ash"]
    fields = {"temperature": 1, "seed": 5, "n": 2, "logit_bias": LETTERS, "echo": True}
    alone = [text for one in prompts for text in texts_of(complete(server, prompt=one, **fields))]
    assert len(set(alone)) == 6 and alone[2].startswith("Hazel is cut")
    assert texts_of(complete(server, prompt=prompts, **fields)) == alone
    assert [text for text, _ in Stream(server, fields | {"prompt": prompts}).finish()] == alone


def test_a_reply_ends_no_sooner_than_min_tokens(server):
    def ask(**fields):
        reply = complete(server, prompt="xxxxxxxx", max_tokens=40, **fields)
        assert reply["choices"][0]["finish_reason"] == "stop"
        return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]

    end = server.post("/tokenize", {"content": "<|im_end|>"}).json["tokens"][0]
    for least in 0, 1, 2, 7, 19:
        wanted = ("x" * least, least + 1)
        assert ask(min_tokens=least, logit_bias={end: 100, FORCED: 50}) == wanted
        assert ask(min_tokens=least, logit_bias={FORCED: 100}, stop="x") == wanted
        own = {"stop_token_ids": [ord("y")], "logit_bias": {ord("y"): 100, FORCED: 50}}
        assert ask(min_tokens=least, ignore_eos=True, **own) == wanted
    eager = {"min_tokens": 9, "logit_bias": {end: 100}}
    assert ask(regex="a+", **eager) == ("a" * 9, 10)
    assert ask(regex="a{1,4}", **eager) == ("aaaa", 5)  # the constraint comes first


def test_scores_and_limits_outlast_a_workers_death(server):
    fields = {"prompt": [STORY, STORY[:60]], "echo": True, "max_tokens": 400, "min_tokens": 300}
    fields |= {"stop_token_ids": [ord("y")], "logit_bias": {ord("y"): 100, FORCED: 50}}
    expected = [(bytes(ids).decode() + "x" * 300, "stop") for ids in fields["prompt"]]
    for role in "prefill", "decode":
        server.wait_for_health(200)
        (worker,) = server.pids(role)
        if role == "prefill":
            os.kill(worker, signal.SIGSTOP)
        stream = Stream(server, fields | {"logprobs": 0, "temperature": 0})
        while role == "decode" and not any(t.endswith("xx") for t in stream.texts.values()):
            assert stream.read()
        os.kill(worker, signal.SIGKILL)
        assert stream.finish() == expected


def test_a_batch_that_cannot_be_served_is_refused_by_its_cause(server):
    for fields, status, field in [
        ({"prompt": ["a", ""]}, 400, "prompt[1]"),
        ({"prompt": ["a", "b", "c" * 512]}, 400, "prompt[2]"),
        ({"prompt": [[1], "a"]}, 400, "prompt[1]"),
        ({"prompt": ["a"] * 129}, 400, "prompt"),
        ({"prompt": ["a"] * 65, "n": 2}, 400, "n"),
        ({"prompt": "a", "min_tokens": 17}, 400, "min_tokens"),
        ({"prompt": "a", "stop_token_ids": [TOKENS]}, 400, "stop_token_ids[0]"),
        ({"prompt": "a" * 500, "n": 128, "echo": True, "logprobs": 20}, 413, None),
    ]:
        reply = server.post(COMPLETIONS, fields)
        assert (reply.status, reply.json["error"]["param"]) == (status, field)
    assert texts_of(complete(server, prompt="c" * 512, max_tokens=0)) == [""]
