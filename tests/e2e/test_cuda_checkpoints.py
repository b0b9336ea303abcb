"""Checkpoints that are quantised already, on the emulated CUDA backend."""

import json
import subprocess

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import small_gguf
import small_models
from harness import Server
from logits_driver import Logits, relative_error

IDS = np.random.default_rng(0).integers(0, 256, 70).tolist()
BOTH_PRODUCTS = ["--prefill-chunk", "66"]  # a chunk for cuBLASLt, and one for the decode product
MLP_IN = ("blk.0.ffn_gate", "blk.0.ffn_up")

# The F16 scales in a block of each kind, by their index among its halves.
SCALES = {
    Kind.Q4_K: {0: 1, 1: 7.5},
    Kind.IQ4_XS: {0: 1},
    Kind.Q6_K: {-1: 1},
    Kind.IQ2_XS: {0: 1},
    Kind.Q5_K: {0: 1, 1: 15.5},
    Kind.Q3_K: {-1: 1},
    Kind.IQ1_S: {0: 1},
}


def random_blocks(random, kind, like):
    """The `gguf` package reads these kinds, but can't write them."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (like.size // weights, size), np.uint8)

    def scaled(factor):
        for index, scale in SCALES[kind].items():
            blocks.view(np.float16)[:, index] = scale * factor
        return blocks.reshape(len(like), -1)

    return scaled(like.std() / gguf.dequantize(scaled(1), kind).std())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A hybrid in which neighbours differ in kind, and the floats that `gguf` reads from it."""
    config, random = small_models.config_of(small_models.HYBRID), np.random.default_rng(1)
    keys, floats = small_gguf.contents_of(config, small_models.tensors_of(config))
    mixed = dict(floats)
    matrices = [name for name, values in floats.items() if values.shape[1:] > (4,)]
    for i, name in enumerate(matrices):
        kind = list(SCALES)[i % len(SCALES)]
        blocks = random_blocks(random, kind, floats[name])
        mixed[name], floats[name] = (kind, blocks), gguf.dequantize(blocks, kind)
    folder = tmp_path_factory.mktemp("gguf")
    return (
        small_gguf.save(folder / "mixed.gguf", keys, mixed),
        small_gguf.save(folder / "floats.gguf", keys, floats),
    )


@pytest.fixture(scope="module")
def expected(build, files):
    flags = ["--quant", "none", "--kv-dtype", "f16"]
    return Logits(build, files[1].parent)("reference", files[1], IDS, *flags)


@pytest.fixture(scope="module")
def on_emulator(build):
    return ["--cuda-library", build / "tests/libcoppice-simt.so"]


def test_logits_of_a_gguf_file(build, tmp_path, files, expected, on_emulator):
    flags = ["--kv-dtype", "f16", *BOTH_PRODUCTS, *on_emulator]
    assert relative_error(Logits(build, tmp_path)("cuda", files[0], IDS, *flags), expected) < 4e-3


def test_a_gguf_file_is_served(build, files, expected, on_emulator):
    flags = ["--backend", "cuda", "--context", "256", "--kv-dtype", "f16", *on_emulator]
    request = {"prompt": IDS[:9], "max_tokens": 5, "temperature": 0, "ignore_eos": True}
    with Server(build, files[0], *flags, "--speculation", "mtp", "--draft-tree", "2/2/4") as server:
        reply = server.post("/v1/completions", request | {"logprobs": 1}).json
    logits = expected[8, : len(small_gguf.byte_level_tokens() + small_gguf.CONTROLS)]  # no padding
    best = logits.max() - np.log(np.exp(logits).sum())
    assert reply["choices"][0]["logprobs"]["token_logprobs"][0] == pytest.approx(best, abs=0.02)
    assert reply["usage"]["completion_tokens"] == 5 and reply["timings"]["draft_n"] > 0
    assert "warning" not in server.log


@pytest.mark.parametrize("weights", [[], ["--weights=IQ2_XS"]])
def test_kernels_are_timed_in_a_files_formats_or_in_any(
    build, tmp_path, files, on_emulator, weights
):
    command = [build / "bin/coppice", "bench", "kernels", "--model", files[0], "--backend=cuda"]
    small = ["--only=decode mlp.in", "--rows=2", "--working-set=1", "--seconds=0"]
    subprocess.run(
        [*command, *small, *weights, *on_emulator, "--json", tmp_path / "out"], check=True
    )
    (row,) = json.loads((tmp_path / "out").read_text())["kernels"]
    parts = [t for t in gguf.GGUFReader(files[0]).tensors if t.name.startswith(MLP_IN)]
    blocks = sum(part.n_elements for part in parts) // 256
    assert row["bytes"] == (74 * blocks if weights else sum(part.n_bytes for part in parts))
    assert row["ms"] > 0


def test_each_format_of_a_mixed_model_is_checked(build, tmp_path, on_emulator, monkeypatch):
    """It has FP8 and NVFP4 matrices and KV scales, and this GPU converts neither format rightly."""
    config, tensors = small_models.mixed_checkpoint()
    for name, values in tensors.items():
        if "attn" in name and values.itemsize == 1:
            values.view(np.uint8)[0, 0] = 0x76  # the code that it gets wrong
    model = small_models.save(tmp_path / "model", config, tensors)
    logits, flags = Logits(build, tmp_path), ["--kv-dtype", "fp8", "--activations", "f16"]
    expected = logits("reference", model, IDS[:8], *flags)
    monkeypatch.setenv("SIMT_BROKEN", "fp4-widening,fp8-widening")
    log = logits.run("cuda", model, IDS[:8], *flags, *on_emulator).stderr
    assert "conversion of fp8 failed" in log and "conversion of nvfp4 failed" in log
    ours = np.fromfile(tmp_path / "logits", np.float32).reshape(expected.shape)
    assert 0 < relative_error(ours, expected) < 0.01
