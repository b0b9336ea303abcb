"""A later start takes its weights from the disk, and answers with the same bits."""

import os
import shutil
from pathlib import Path

import pytest

from harness import Server, wait_until

HIT = "from the weight cache"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "made" / "weights"


@pytest.fixture
def answer(build, folder):
    """Starts a server, and gives its reply with every bit of the logits, and its log."""

    def run(model, *flags, backend="cpu"):
        common = ["--backend", backend, "--threads", 1, "--context", 128, "--weight-cache", folder]
        common += ["--cuda-library", build / "tests/libcoppice-simt.so", "--speculation", "off"]
        with Server(build, model, *common, *flags) as server:
            body = {"prompt": [5, 6, 7], "max_tokens": 2, "temperature": 0, "logprobs": 2}
            reply = server.post("/v1/completions", body).json["choices"][0]
            wait_until(lambda: HIT in server.log or "next start" in server.log, "the save")
        return reply, server.log

    return run


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_second_start_reads_the_entry(answer, random_model, folder, backend):
    first, log = answer(random_model("attention"), backend=backend)
    (entry,) = folder.iterdir()
    assert HIT not in log and entry.stat().st_mode & 0o077 == 0
    second, log = answer(random_model("attention"), backend=backend)
    assert HIT in log and second == first


def test_a_damaged_entry_is_made_again(answer, random_model, folder):
    first, _ = answer(random_model("hybrid"))
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for damaged in (whole[:1000] + bytes([whole[1000] ^ 1]) + whole[1001:], whole[:5000]):
        entry.write_bytes(damaged)
        reply, log = answer(random_model("hybrid"))
        assert "is damaged" in log and HIT not in log
        assert reply == first and entry.read_bytes() == whole


def test_a_changed_checkpoint_replaces_its_entry(answer, random_model, folder, tmp_path):
    """Even with its size, its time and both its ends as they were."""
    model = Path(shutil.copytree(random_model("attention"), tmp_path / "model"))
    first, _ = answer(model)
    (stale,) = folder.iterdir()
    (path,) = model.glob("*.safetensors")
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 16 * 4)
        file.write(bytes(before.st_size // 2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second, log = answer(model)
    assert HIT not in log and second != first
    assert len(list(folder.iterdir())) == 1 and not stale.exists()


def test_the_least_recently_used_makes_room(answer, random_model, folder):
    folder.mkdir(parents=True)
    old, recent = (folder / f"{digit * 16}-{digit * 16}.weights" for digit in "10")
    for time, path in enumerate([folder / "notes.weights", old, recent]):
        path.touch()
        os.truncate(path, 30 << 20)
        os.utime(path, (time, time))
    answer(random_model("attention"), "--weight-cache-size", "60M")
    assert len(list(folder.iterdir())) == 3 and recent.exists() and not old.exists()


def test_a_folder_that_cannot_be_made_costs_only_a_warning(answer, random_model, folder):
    folder.parent.touch()
    _, log = answer(random_model("attention"))
    assert "can't keep the weights for the next start" in log
