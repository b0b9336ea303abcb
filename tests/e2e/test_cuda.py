"""The CUDA backend under the real programs, on the emulator."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import Server


@pytest.fixture(scope="module")
def emulator(build):
    return build / "tests/libcoppice-simt.so"


@pytest.fixture(scope="module")
def serve(build, random_model, emulator):
    def server(*flags, env=None):
        backend = ["--backend", "cuda", "--cuda-library", emulator, "--context", "512"]
        formats = ["--quant", "nvfp4", "--kv-dtype", "fp8"]
        return Server(build, random_model("hybrid"), *backend, *formats, *flags, env=env)

    return server


def complete(server, ids, **fields):
    request = {"prompt": ids, "max_tokens": 16, "temperature": 0, "ignore_eos": True} | fields
    response = server.post("/v1/completions", request)
    assert response.status == 200, response.text
    assert response.json["usage"]["completion_tokens"] == 16
    return response.json


def text_of(reply):
    return reply["choices"][0]["text"]


def test_cache_and_speculation_leave_the_answer_alone(serve):
    """On a GPU that holds only up to near-ties. The emulator repeats exactly, and meets none."""
    ids = np.random.default_rng(0).integers(0, 256, 70).tolist()
    sampled = {"temperature": 0.8, "seed": 7}
    with serve("--draft-tree", "8/2/16") as server:
        assert server.get("/health").json["backend"] == "cuda"
        cold = complete(server, ids)
        with ThreadPoolExecutor() as pool:
            warm, drawn = pool.map(lambda fields: complete(server, ids, **fields), [{}, sampled])
    with serve("--speculation", "off", "--prefix-cache", "off") as server:
        plain, plainly_drawn = complete(server, ids), complete(server, ids, **sampled)

    assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    assert cold["timings"]["draft_n_accepted"] > 0 == plain["timings"]["draft_n"]
    assert text_of(cold) == text_of(warm) == text_of(plain)
    assert text_of(drawn) == text_of(plainly_drawn) != text_of(plain)


def test_pools_are_held_once(serve):
    def device_files(pid):
        maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in maps if "memfd:simt" in line}

    with serve() as server:
        services = server.get("/health").json["services"]
        files = {service["role"]: device_files(service["pid"]) for service in services}
    assert len(files["cache"] & files["prefill"] & files["decode"]) == 3
    assert not files["gateway"] and not files["tokenizer"]


def test_a_gpu_that_cannot_share_memory_is_explained(serve):
    server = serve(env={"SIMT_DEVICE": "orin"})
    with pytest.raises(AssertionError, match="the server has exited"), server:
        pass
    assert "can't share memory between processes" in server.log


def test_tokens_are_the_references(build, emulator):
    """The second half of gpu-check."""
    reverse = {"SIMT_DEVICE": "ampere", "SIMT_ORDER": "reverse"}
    subprocess.run([build / "tests/check-serving", emulator], env=os.environ | reverse, check=True)


def test_gpu_check_says_when_there_is_no_gpu(build, emulator):
    result = subprocess.run(
        [build / "gpu-check", emulator],
        env=os.environ | {"SIMT_DEVICE": "no-driver"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 3
    assert "no NVIDIA driver" in result.stderr and "NOTHING was checked" in result.stderr
    assert "passed" not in result.stdout


@pytest.fixture
def tiny_logits(build, data, emulator, tmp_path):
    """Gives transformers' logits, and a function that computes ours."""
    folder = data / "data/tiny-qwen3_5"
    expected = load_file(folder / "expected.safetensors")
    expected["input_ids"].astype(np.int32).tofile(tmp_path / "ids")

    def compute(backend, *flags):
        command = [build / "tests/logits", backend, tmp_path / "ids", tmp_path / "logits", *flags]
        subprocess.run([*command, "--model", folder, "--cuda-library", emulator], check=True)
        return np.fromfile(tmp_path / "logits", np.float32).reshape(expected["logits"].shape)

    return expected["logits"], compute


# Chunks of 20 rows use the backend's own product. Those of 100 use cuBLASLt, and then it.
@pytest.mark.parametrize("chunk", ["20", "100"])
def test_logits_match_transformers(tiny_logits, chunk):
    expected, compute = tiny_logits
    ours = compute("cuda", "--quant", "none", "--kv-dtype", "f16", "--prefill-chunk", chunk)
    assert np.abs(ours - expected).max() < 0.02  # the logits have a deviation of 1


@pytest.mark.parametrize("quant", ["nvfp4", "q8"])
def test_quantised_logits_match_the_reference(tiny_logits, quant):
    _, compute = tiny_logits
    flags = ["--quant", quant, "--kv-dtype", "fp8", "--prefill-chunk", "100"]
    assert np.abs(compute("cuda", *flags) - compute("reference", *flags)).max() < 0.05
