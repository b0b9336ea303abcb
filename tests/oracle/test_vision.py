"""Vision models, from an image's file to the logits: whole servers against transformers."""

import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import small_vision
from harness import Server
from logits_driver import EXACT
from small_vision import QWEN, QWEN_MIXTURE, SMOLVLM, picture

pytestmark = pytest.mark.torch

# With so few tokens to choose from, drafts are accepted. Logprobs come before the bias.
REPLY = {"max_tokens": 10, "logit_bias": {"97": 100, "98": 100}}
REPLY |= {"logprobs": True, "top_logprobs": 20}
SMALL = ["--context", "1024", "--threads", "1", "--max-image-tokens", "320"]
TOLERANCE = 0.01  # in a logprob: of 16-bit keys and values

ONE_IMAGE = (picture(150, 100), "What is it?")
TWO_IMAGES = ("Is ", picture(70, 230, 1), " like ", picture(9, 5, 2), "?")
LARGE_IMAGE = (picture(330, 300, 3), "And this?")  # of several blocks, steps and chunks


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda kind: small_vision.save(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def reference_of(folder_of):
    from vision_reference import Reference

    return cache(lambda kind: Reference(folder_of(kind)))


def id_of(entry):
    is_control = entry["token"] in small_vision.CONTROLS
    return small_vision.id_of(entry["token"]) if is_control else entry["bytes"][0]


def check(server, reference, parts, tolerance=TOLERANCE):
    """Gives the reply, whose every position has the likeliest tokens' logprobs as theirs."""
    from vision_reference import request_of

    response = server.post("/v1/chat/completions", request_of(*parts, **REPLY))
    assert response.status == 200, response.text
    entries, inputs = response.json["choices"][0]["logprobs"]["content"], reference.inputs(*parts)
    assert response.json["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert len(entries) == REPLY["max_tokens"]
    reply = [entry["bytes"][0] for entry in entries]
    theirs = reference.logprobs(inputs, reply)
    ours = [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries]
    print("ERR", np.abs(ours + np.sort(-theirs)[:, :20]).max())
    assert np.abs(ours + np.sort(-theirs)[:, :20]).max() < tolerance
    chosen = [entry["logprob"] for entry in entries]
    assert np.abs(chosen - theirs[range(len(reply)), reply]).max() < tolerance
    return response.json


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("kind", "speculation"),
    [(QWEN, "off"), (QWEN, "auto"), (QWEN_MIXTURE, "mtp"), (SMOLVLM, "auto")],
)
def test_text_after_images(build, folder_of, reference_of, kind, speculation):
    flags = ["--backend", "cpu", "--speculation", speculation, "--prefill-chunk", "16"]
    flags += ["--draft-tree", "3/8/24"] * (speculation == "mtp")
    with Server(build, folder_of(kind), *EXACT, *SMALL, *flags) as server:
        cases = (ONE_IMAGE, TWO_IMAGES, LARGE_IMAGE)
        replies = [check(server, reference_of(kind), parts) for parts in cases]
        assert server.metric("coppice_images_encoded_total") == 4
        assert speculation != "mtp" or any(reply["timings"]["draft_n"] for reply in replies)
        assert cached_tokens(check(server, reference_of(kind), TWO_IMAGES)) > 30
        check(server, reference_of(kind), ("Moved: ", *ONE_IMAGE))
        assert server.metric("coppice_images_encoded_total") == 4
    assert "warning" not in server.log


@pytest.mark.parametrize(
    ("kind", "speculation"), [(QWEN, "off"), (QWEN_MIXTURE, "mtp"), (SMOLVLM, "off")]
)
def test_on_the_emulator(build, folder_of, reference_of, kind, speculation):
    flags = ["--backend", "cuda", "--cuda-library", build / "tests/libcoppice-simt.so"]
    flags += ["--speculation", speculation, "--prefill-chunk", "32"]
    flags += ["--draft-tree", "2/2/4"] * (speculation == "mtp")
    with Server(build, folder_of(kind), *EXACT, *SMALL, *flags) as server:
        check(server, reference_of(kind), TWO_IMAGES, 3 * TOLERANCE)
    assert "warning" not in server.log


# The converter knows a tokenizer by a hash of its output, and ours is too small to be known.
CONVERT = """
import runpy, sys
source, *folders = sys.argv[1:]
sys.path[:0] = [source, source + "/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "qwen2"
for folder in folders:
    for name, flags in [("small", []), ("mmproj", ["--mmproj"])]:
        output = ["--outtype", "f32", "--outfile", f"{folder}/{name}-F32.gguf"]
        sys.argv = [source + "/convert_hf_to_gguf.py", folder, *output, *flags]
        runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def converted(folder_of):
    source = os.environ.get("COPPICE_TEST_LLAMA_CPP_SOURCE")
    if not source:
        pytest.skip("COPPICE_TEST_LLAMA_CPP_SOURCE is not set")
    command = [sys.executable, "-c", CONVERT, source, folder_of(QWEN), folder_of(SMOLVLM)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return lambda kind: folder_of(kind) / "small-F32.gguf"


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", [QWEN, SMOLVLM])
def test_an_mmproj_file_of_the_converter(build, converted, reference_of, kind):
    with Server(build, converted(kind), *EXACT, *SMALL, "--backend", "cpu") as server:
        check(server, reference_of(kind), LARGE_IMAGE)
    assert "warning" not in server.log
