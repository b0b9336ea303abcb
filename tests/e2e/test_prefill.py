"""Requests that share a prefill pass."""

import json
import re
import signal
from itertools import groupby

import pytest

from harness import Response, Server, wait_until
from test_profile import started

PROMPTS = [list(range(70)), [7, 8, 9], [5] * 6]


def begin(server, prompt):
    """Returns once the gateway has asked the cache for room."""
    body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 2, "stream": True}
    return server.open("POST", "/v1/completions", body | {"ignore_eos": True})


def scores_of(opened):
    """Each token, with its log-probability."""
    choices = [choice for chunk in Response.read(opened).chunks for choice in chunk["choices"]]
    parts = [choice["logprobs"] for choice in choices if choice.get("logprobs")]
    scores = [pair for p in parts for pair in zip(p["tokens"], p["token_logprobs"], strict=True)]
    assert len(scores) == 3
    return scores


def run_together(server):
    with server.paused("prefill"):
        opened = [begin(server, prompt) for prompt in PROMPTS]
        wait_until(lambda: server.metric("coppice_pool_slots", state="leased") == 3, "the leases")
    return [scores_of(each) for each in opened]


@pytest.fixture
def serve(build, random_model):
    def server(backend, *flags, env=None):
        flags += ("--backend", backend, "--cuda-library", build / "tests/libcoppice-simt.so")
        flags += ("--context", 512, "--speculation", "off", "--prefix-cache", "off")
        return Server(build, random_model("hybrid"), *flags, "--quant", "nvfp4", env=env)

    return server


@pytest.mark.parametrize(("backend", "tolerance"), [("cpu", 0), ("cuda", 0.02)])
def test_short_prompts_share_a_pass_and_keep_their_logits(serve, tmp_path, backend, tolerance):
    """A GPU takes another GEMM for more rows, so only the CPU's bits are the same."""
    with serve(backend, "--activations", "f16") as server:
        alone = [scores_of(begin(server, prompt)) for prompt in PROMPTS]
        wait_until(lambda: server.metric("coppice_pool_slots", state="leased") == 0, "the ends")
        with started(server, tmp_path / "trace.json") as recorder:
            together = run_together(server)
            recorder.send_signal(signal.SIGINT)
            assert recorder.wait() == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    passes = [event["args"]["detail"] for event in events if event["name"] == "chunk"]
    assert passes == ["79 tokens of 3 requests"]
    assert together == [
        [(token, pytest.approx(score, abs=tolerance, rel=0)) for token, score in scores]
        for scores in alone
    ]


def test_those_in_a_pass_that_faulted_go_on_alone(serve, tmp_path):
    """The first prompt faults the GPU with or without the others, until that GEMM is given up."""
    (tmp_path / "faults").write_text("gemm fp4 of 96 tokens")
    server = serve("cuda", "--activations", "narrow", env={"SIMT_FAULTS": str(tmp_path / "faults")})
    server.expects_faults = True
    with server:
        run_together(server)
    reports = re.findall(r"prefill +error: .*", server.log)
    named = ["was working on request" in line for line in reports]
    assert [len(list(lines)) for is_named, lines in groupby(named) if is_named] == [3, 1]
