"""Runs `coppice quantize` and `coppice bench quality` on small models, and reads their files."""

import json
import os
import shutil
import subprocess

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn
from safetensors import deserialize

import small_models

TYPES = {"F32": np.float32, "BF16": bfloat16, "U8": np.uint8, "F8_E4M3": float8_e4m3fn}
TEXT = "Coppiced hazel is cut to the stool every 7 years; oak waits for 25, or longer still. " * 2


def write_model(folder, kind, tokenizer, change=lambda tensors: None):
    """A BF16 checkpoint with the byte-level tokenizer of that folder."""
    config = small_models.config_of(kind)
    tensors = small_models.tensors_of(config)
    change(tensors)
    small_models.save(folder, config, {name: t.astype(bfloat16) for name, t in tensors.items()})
    for path in tokenizer.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return folder


def start(build, *arguments, **popen):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("COPPICE_")}
    emulator = str(build / "tests/libcoppice-simt.so")
    backends = {"COPPICE_BACKEND": "cpu", "COPPICE_CUDA_LIBRARY": emulator}
    command = [build / "bin/coppice", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment | backends, **pipes, **popen)


def finish(process, status=0):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == status, output
    return output


def quantize(build, model, output, *flags, status=0, **popen):
    arguments = ["quantize", "--model", model, "--output", output, *flags]
    return finish(start(build, *arguments, **popen), status)


def quality(build, path, model, *flags):
    results = path.with_name("results.json")
    finish(start(build, "bench", "quality", path, "--model", model, "--json", results, *flags))
    return json.loads(results.read_text())


def read_stored(folder):
    return {
        name: np.frombuffer(tensor["data"], TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in deserialize((folder / "model.safetensors").read_bytes())
    }


def widen(stored):
    """The weights that a checkpoint stands for, by NVFP4's definition."""
    tensors = {}
    for name, tensor in stored.items():
        if tensor.dtype == np.uint8:
            codes = np.stack([tensor & 15, tensor >> 4], -1).reshape(len(tensor), -1)
            scales = stored[name + "_scale"].astype(np.float32).repeat(16, 1)
            tensor = codes.view(float4_e2m1fn).astype(np.float32) * scales
            tensor = tensor * stored[name + "_scale_2"]
        if "_scale" not in name:
            tensors[name] = tensor.astype(np.float32)
    return tensors
