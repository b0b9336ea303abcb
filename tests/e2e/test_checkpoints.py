"""Checkpoints that are quantised already, under the real programs."""

import shutil

import gguf
import pytest

import small_gguf
import small_models
from harness import Server


def write_gguf(folder, _):
    """Neighbours in the file differ in type, so that no two matrices are fused."""
    config = small_models.config_of(small_models.HYBRID)
    keys, tensors = small_gguf.contents_of(config, small_models.tensors_of(config))
    kinds = [gguf.GGMLQuantizationType[name] for name in ("Q4_0", "Q8_0", "Q5_1")]
    matrices = [name for name, values in tensors.items() if values.shape[1:] > (4,)]
    for i, name in enumerate(matrices):
        tensors[name] = kinds[i % 3], gguf.quantize(tensors[name], kinds[i % 3])
    return small_gguf.save(folder / "model.gguf", keys, tensors)


def write_modelopt(folder, random_model):
    for file in random_model("hybrid").glob("tokenizer*"):
        shutil.copy(file, folder)
    return small_models.save(folder, *small_models.mixed_checkpoint())


@pytest.mark.parametrize("write", [write_gguf, write_modelopt])
def test_drafts_and_the_cache_leave_the_answer_alone(build, random_model, tmp_path, write):
    model = write(tmp_path, random_model)
    request = {"messages": [{"role": "user", "content": "Which trees can be coppiced? " * 3}]}
    request |= {"max_tokens": 12, "temperature": 0, "logprobs": True}
    with Server(build, model, "--speculation", "mtp", "--draft-tree", "2/2/4") as server:
        cold, warm = (server.post("/v1/chat/completions", request).json for _ in range(2))
    with Server(build, model, "--speculation", "off") as server:
        plain = server.post("/v1/chat/completions", request).json
    assert cold["timings"]["draft_n"] > 0 < warm["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cold["choices"] == warm["choices"] == plain["choices"]
