"""Vision models, from an image's file to the logits: whole servers against transformers."""

import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product

import numpy as np
import pytest
from gguf import GGUFReader
from PIL import Image

import small_gguf
import small_vision
from harness import Server
from logits_driver import EXACT
from small_vision import QWEN, QWEN_MIXTURE, SMOLVLM, picture

pytestmark = pytest.mark.torch

# With so few tokens to choose from, drafts are accepted. Logprobs come before the bias.
REPLY = {"logit_bias": {"97": 100, "98": 100}, "logprobs": True, "top_logprobs": 20}
SMALL = ["--context", "1024", "--threads", "1", "--max-image-tokens", "320"]
TOLERANCE = 2e-3  # in a logprob: of 16-bit keys and values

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


def check(server, reference, parts, tolerance=TOLERANCE, tokens=10):
    from vision_reference import request_of

    response = server.post("/v1/chat/completions", request_of(*parts, max_tokens=tokens, **REPLY))
    return compare(response, reference, parts, tolerance, tokens)


def compare(response, reference, parts, tolerance, tokens):
    """Gives the reply, at whose every position the likeliest tokens have transformers' logprobs."""
    assert response.status == 200, response.text
    entries, inputs = response.json["choices"][0]["logprobs"]["content"], reference.inputs(*parts)
    assert response.json["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert len(entries) == tokens
    reply = [entry["bytes"][0] for entry in entries]
    theirs = reference.logprobs(inputs, reply)
    ours = [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries]
    assert np.abs(ours + np.sort(-theirs)[:, :20]).max() < tolerance
    chosen = [entry["logprob"] for entry in entries]
    assert np.abs(chosen - theirs[range(len(reply)), reply]).max() < tolerance
    return response.json


def test_the_tolerance_tells_multimodal_rope_from_plain(reference_of):
    import torch

    reference = reference_of(QWEN)
    inputs = reference.inputs(*TWO_IMAGES)
    plain = {"position_ids": torch.arange(inputs["input_ids"].shape[1]).expand(3, 1, -1)}
    difference = reference.logprobs(inputs, [97]) - reference.logprobs(inputs | plain, [97])
    assert np.abs(difference).max() > 20 * TOLERANCE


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
        assert [reply["timings"]["images_encoded"] for reply in replies] == [1, 2, 1]
        assert speculation != "mtp" or any(reply["timings"]["draft_n"] for reply in replies)
        assert cached_tokens(check(server, reference_of(kind), TWO_IMAGES)) > 30
        moved = check(server, reference_of(kind), ("Moved: ", *ONE_IMAGE))
        assert not moved["timings"].get("images_encoded")
    assert "warning" not in server.log


@pytest.mark.parametrize(
    ("kind", "speculation"), [(QWEN, "off"), (QWEN_MIXTURE, "mtp"), (SMOLVLM, "off")]
)
def test_on_the_emulator(build, folder_of, reference_of, kind, speculation):
    flags = ["--backend", "cuda", "--cuda-library", build / "tests/libcoppice-simt.so"]
    flags += ["--speculation", speculation, "--prefill-chunk", "32"]
    flags += ["--draft-tree", "2/2/4"] * (speculation == "mtp")
    with Server(build, folder_of(kind), *EXACT, *SMALL, *flags) as server:
        check(server, reference_of(kind), TWO_IMAGES, 5 * TOLERANCE, tokens=3)
    assert "warning" not in server.log


@pytest.mark.parametrize(
    ("kind", "size"), [(QWEN, {"shortest_edge": 4096, "longest_edge": 24 << 10}), (SMOLVLM, None)]
)
def test_the_prompt_of_an_image_of_any_size(build, folder_of, kind, size):
    from vision_reference import Reference, request_of

    random, flags = np.random.default_rng(0), ["--max-image-tokens", "24" if size else "40"]
    sizes = np.exp(random.uniform(0, 6.5, (60, 2))).astype(int).tolist()
    reference = Reference(folder_of(kind), **{"size": size} if size else {})
    with Server(build, folder_of(kind), "--backend", "cpu", "--kv-dtype", "f16", *flags) as server:
        for width, height in [(48, 80), (112, 112), (168, 57), *sizes]:
            image = Image.new("1", (width, height))
            ours = server.post("/tokenize", request_of(image)).json["tokens"]
            assert ours.count(reference.model.config.image_token_id) <= int(flags[1])
            if not size or max(width / height, height / width) < 24:  # theirs exceed the limit
                assert ours == reference.inputs(image)["input_ids"][0].tolist(), (width, height)
        # Scaled down, and in the default 8 bits
        check(server, reference, LARGE_IMAGE, 0.25)


def test_requests_at_once_with_more_images_than_are_kept(build, folder_of):
    """The limit also leaves each image fewer tiles."""
    from vision_reference import Reference, request_of

    reference = Reference(folder_of(SMOLVLM), size={"longest_edge": 2 * 56})
    flags = ["--backend", "cpu", "--max-image-tokens", "39", "--prefill-chunk", "24"]
    cases = [[picture(90 + i, 100 - 9 * j, 3 * i + j) for j in range(3)] for i in range(4)]
    requests = [request_of(*parts, max_tokens=2, **REPLY) for parts in cases]
    with Server(build, folder_of(SMOLVLM), *EXACT, *flags) as server, ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(partial(server.post, "/v1/chat/completions"), requests))
    for response, parts in zip(responses, cases, strict=True):
        assert compare(response, reference, parts, TOLERANCE, 2)["timings"]["images_encoded"] == 3


def take_gguf_modules():
    names = [name for name in sys.modules if name.split(".")[0] in ("gguf", "conversion")]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture(scope="module")
def converted(folder_of):
    """The converter runs in this process, which has imported torch already, but with its own
    `gguf` package. It knows a tokenizer by a hash of its output, and ours is not known."""
    source = os.environ.get("COPPICE_TEST_LLAMA_CPP_SOURCE")
    if not source:
        pytest.skip("COPPICE_TEST_LLAMA_CPP_SOURCE is not set")
    ours, script = take_gguf_modules(), f"{source}/convert_hf_to_gguf.py"
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [source, f"{source}/gguf-py", *sys.path])
            patch.setattr("conversion.base.TextModel.get_vocab_base_pre", lambda *_: "qwen2")
            for folder, name in product(map(folder_of, (QWEN, SMOLVLM)), ("small", "mmproj")):
                flags = ["--outtype", "f32", "--outfile", f"{folder}/{name}-F32.gguf"]
                flags += ["--mmproj"] * (name == "mmproj")
                patch.setattr(sys, "argv", [script, str(folder), *flags])
                runpy.run_path(script, run_name="__main__")
    finally:
        take_gguf_modules()
        sys.modules.update(ours)
    return lambda kind: folder_of(kind) / "small-F32.gguf"


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", [QWEN, SMOLVLM])
def test_an_mmproj_file_of_the_converter(build, converted, reference_of, kind):
    with Server(build, converted(kind), *EXACT, *SMALL, "--backend", "cpu") as server:
        check(server, reference_of(kind), LARGE_IMAGE)
    assert "warning" not in server.log


@pytest.mark.llama_cpp
def test_an_older_mmproj_file_with_its_mlp_names_swapped(build, converted, reference_of, tmp_path):
    new = converted(SMOLVLM).with_name("mmproj-F32.gguf")
    fields = GGUFReader(new).fields.values()
    keys = {f.name: f.contents() for f in fields if f.name.startswith(("clip.", "general.arch"))}
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    tensors = {
        ".".join(other.get(part, part) for part in name.split(".")): values
        for name, values in small_gguf.read_back(new).items()
    }
    flags = ["--backend", "cpu", "--mmproj", small_gguf.save(tmp_path / "old.gguf", keys, tensors)]
    with Server(build, converted(SMOLVLM), *EXACT, *SMALL, *flags) as server:
        check(server, reference_of(SMOLVLM), ONE_IMAGE)


@pytest.mark.llama_cpp
def test_an_mmproj_file_that_does_not_fit(converted, inspect, tmp_path):
    other = converted(SMOLVLM).with_name("mmproj-F32.gguf")
    assert "is not for a qwen3_5 model" in inspect(converted(QWEN), "--mmproj", other, status=1)
    assert "no mmproj file" in inspect(converted(QWEN), "--mmproj", converted(QWEN), status=1)
    (tmp_path / "small.gguf").symlink_to(converted(QWEN))
    assert "no mmproj file lies beside it" in inspect(tmp_path / "small.gguf")
    (tmp_path / "mmproj.gguf").symlink_to(other)
    assert "serving text only" in inspect(tmp_path / "small.gguf")
