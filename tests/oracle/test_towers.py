"""When a model's vision tower is loaded, and when it is left out."""

import json
import re

import pytest

import small_vision
from harness import Server
from quantize_driver import quantize
from small_vision import QWEN, SMOLVLM

SEES = "It takes images of up to 2048 tokens, through a vision tower of 2 layers"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return small_vision.save(tmp_path_factory.mktemp("qwen"), QWEN)


def needed(report):
    return float(re.search(r"(\S+) GiB needed", report)[1])


def test_with_images_off_it_takes_no_more_memory_than_with_no_tower(inspect, qwen, tmp_path):
    with_images, without = inspect(qwen), inspect(qwen, "--max-image-tokens", "0")
    text_only = inspect(small_vision.save(tmp_path, QWEN, has_tower=False))
    assert SEES in with_images and "GiB vision tower" in with_images
    assert "has turned images off" in without and "its checkpoint has no vision tower" in text_only
    assert "warning" not in with_images + without + text_only
    assert needed(text_only) == needed(without) < needed(with_images)


def test_it_takes_memory_from_the_text_model_only_if_asked(inspect, qwen):
    memory = ["--memory", f"{needed(inspect(qwen, '--max-image-tokens', '0')) + 0.02}G"]
    assert "leaves no memory for its vision tower" in inspect(qwen, *memory)
    assert "--memory allows" in inspect(qwen, *memory, "--max-image-tokens", "2048", status=1)


@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("config.json", {"depth": 3}, "blocks.2.norm1.weight is missing"),
        ("config.json", {"intermediate_size": 224}, "linear_fc1.weight"),
        ("config.json", {"hidden_act": "relu"}, '"relu" is not supported'),
        ("config.json", {"num_heads": 8}, "a multiple of 8"),
        ("preprocessor_config.json", {"patch_size": 14}, '"patch_size" of 16'),
        ("preprocessor_config.json", {"image_std": [1, 0, 1]}, '"image_std" must be'),
        ("preprocessor_config.json", {"do_normalize": False}, '"do_normalize" of false'),
    ],
)
def test_a_tower_that_cannot_be_used_leaves_a_text_model(
    inspect, qwen, tmp_path, file, change, reason
):
    for path in qwen.iterdir():
        if path.name != file:
            (tmp_path / path.name).symlink_to(path)
    settings = json.loads((qwen / file).read_text())
    settings.get("vision_config", settings).update(change)
    (tmp_path / file).write_text(json.dumps(settings))
    report = inspect(tmp_path)
    assert reason in report and "serving text only" in report and "It fits" in report


def test_a_tower_with_damaged_weights_leaves_a_text_model(build, tmp_path, monkeypatch):
    tensors = small_vision.tower_tensors(QWEN)
    tensors["model.visual.blocks.1.mlp.linear_fc1.weight"][3, 5] = float("nan")
    monkeypatch.setattr(small_vision, "tower_tensors", lambda kind: tensors)
    flags = ["--backend", "cpu", "--context", "256", "--threads", "1"]
    with Server(build, small_vision.save(tmp_path, QWEN), *flags) as server:
        text, image = (
            server.post(
                "/v1/chat/completions",
                {"messages": [{"role": "user", "content": content}], "max_tokens": 1},
            )
            for content in ("Hello", [small_vision.image_part(small_vision.picture(9, 5))])
        )
    assert text.status == 200
    assert image.status == 400 and "vision tower can't be used" in image.text
    assert "linear_fc1.weight" in server.log and "serving text only" in server.log


def test_quantize_keeps_the_tower(build, inspect, tmp_path):
    quantize(build, small_vision.save(tmp_path / "model", SMOLVLM), tmp_path / "out")
    report = inspect(tmp_path / "out")
    assert SEES in report and "nvfp4" in report and "warning" not in report
