"""`coppice list`, `coppice remove`, and `coppice inspect` before a download."""

import fcntl
import json
import os
import re
import stat

import huggingface_hub
import pytest

from harness import Server, wait_until
from mocks import MockHub, checksum, run
from test_download import CONFIG, GGUFS, MODEL_FOLDER, NEEDED, SIZE, WEIGHTS

MODEL = MockHub.MODEL
OLD = "abcd0123" * 5


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class Store:
    def __init__(self, build, hub, folder):
        self.build, self.hub, self.folder = build, hub, folder / "store"
        self.model, self.scratch = self.folder / MODEL_FOLDER, folder / "tmp"
        self.scratch.mkdir()

    def __call__(self, *arguments, status=0):
        where = {"HF_HUB_CACHE": self.folder, "HF_ENDPOINT": self.hub.url, "TMPDIR": self.scratch}
        result = run(self.build, *arguments, HOME=self.scratch, **where)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    def rows(self):
        return [" ".join(line.split()[2:]) for line in self("list").splitlines()[1:]]

    def put(self, files, commit=OLD, ref="v1"):
        """As huggingface_hub lays them out."""
        for folder in "blobs", "refs", f"snapshots/{commit}":
            (self.model / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            blob = f"blobs/{checksum(name, content)}"
            (self.model / blob).write_bytes(content)
            (self.model / "snapshots" / commit / name).symlink_to(f"../../{blob}")
        (self.model / "refs" / ref).write_text(commit)

    def blobs(self):
        return sorted(path.read_bytes() for path in (self.model / "blobs").iterdir())


@pytest.fixture
def store(build, tmp_path):
    with MockHub(NEEDED) as hub:
        yield Store(build, hub, tmp_path)


def test_a_revision_takes_only_its_own_blobs_with_it(store):
    assert store.rows() == []
    store.put(NEEDED | {"config.json": b"{ }"})
    store.put(NEEDED, store.hub.commit, "main")
    assert store.rows() == [f"v1 {MODEL}", f"main {MODEL}"]
    assert f"{SIZE / 1e6:.1f} MB" in store("list")
    assert "revision 'v2'" in store("remove", MODEL, "--revision", "v2", status=1)
    store("remove", MODEL, "--revision", "v1")
    assert store.rows() == [f"main {MODEL}"] and store.blobs() == sorted(NEEDED.values())
    assert not huggingface_hub.scan_cache_dir(store.folder).warnings
    store("remove", MODEL)
    assert not store.model.exists()
    assert "not there" in store("remove", MODEL, status=1)


def test_a_tag_removes_one_gguf_model(store):
    shards = {f"m-Q4_K_M-0000{i}-of-00002.gguf": b"%d" % i for i in (1, 2)}
    store.put(shards | {"m-Q8_0.gguf": b"8", "mmproj-F16.gguf": b"p"})
    assert store.rows() == [f"v1 {MODEL}:{name}" for name in (min(shards), "m-Q8_0.gguf")]
    store("remove", f"{MODEL}:Q5_K_M", status=1)
    store("remove", f"{MODEL}:q4_k_m")
    assert store.blobs() == [b"8", b"p"]
    store("remove", f"{MODEL}:m-Q8_0.gguf")
    assert not store.model.exists()


def test_a_models_converted_weights_go_with_it(store, build, random_model):
    folder = store.scratch / ".cache/coppice/weights"

    def entries_after_serving(model):
        with Server(build, model, "--backend", "cpu", "--weight-cache", folder) as server:
            wait_until(lambda: "next start" in server.log, "the save")
        return set(folder.iterdir())

    others = entries_after_serving(random_model("attention"))
    store.put(files_of(random_model("attention")))
    assert entries_after_serving(store.model / "snapshots" / OLD) > others
    store("remove", MODEL)
    assert set(folder.iterdir()) == others


def test_a_download_under_way_is_listed_and_left_alone(store):
    store.put({"config.json": b"{}"})
    (store.model / "blobs/0.incomplete").write_text("part")
    assert store.rows() == [f"v1 {MODEL} (incomplete)", f"- {MODEL} (a partial download)"]
    (store.folder / ".locks" / MODEL_FOLDER).mkdir(parents=True)
    with open(store.folder / ".locks" / MODEL_FOLDER / "0.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "being downloaded" in store("remove", MODEL, status=1)
    store("remove", MODEL)


def test_nothing_outside_the_store_is_removed(store, tmp_path):
    own = tmp_path / "own"
    own.mkdir()
    (own / "file").write_text("mine")
    store.put(NEEDED)
    (store.model / "blobs/linked").symlink_to(own / "file")
    (store.model / "snapshots" / OLD / "folder").symlink_to(own)
    (store.model / "snapshots" / ("1" * 40)).symlink_to(own)
    (store.folder / "models--a--b").symlink_to(own)
    for name in own, "../own", "a/b":
        store("remove", name, status=1)
    store("remove", MODEL, "--revision", "1" * 40)
    store("remove", MODEL)
    assert not store.model.exists() and (own / "file").read_text() == "mine"


def test_a_blob_that_models_share_goes_with_the_last(store):
    shared = store.folder / "blobs/ab" / ("ab" * 32)
    links = [f"models--owner--{name}/blobs/0" for name in "ab"]
    shared.parent.mkdir(parents=True)
    shared.write_text("weights")
    shared.with_suffix(".refs").write_text("\n".join(links))
    for link in links:
        (store.folder / link).parent.mkdir(parents=True)
        (store.folder / link).symlink_to(f"../../blobs/ab/{shared.name}")
    store("remove", "owner/a")
    assert shared.exists()
    store("remove", "owner/b")
    assert not list(shared.parent.iterdir())


@pytest.mark.parametrize(("mode", "granted"), [(0o2770, 0o060), (0o755, 0)])
def test_a_setgid_store_is_shared_with_its_group(store, random_model, mode, granted):
    store.folder.mkdir()
    store.folder.chmod(mode)
    store.hub.files = files_of(random_model("hybrid"))
    before = os.umask(0o077)
    try:
        store("download", MODEL)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o066 for path in store.folder.rglob("*")} == {
        granted
    }


def test_inspect_says_before_a_download_what_it_says_after(store, random_model):
    store.hub.files = files_of(random_model("hybrid"))
    flags = ["--backend", "cpu", "--threads", 1, "--memory", "500M"]
    before = store("inspect", MODEL, *flags).splitlines()
    assert before[0] == f"{MODEL}, not downloaded" and not store.hub.fetches(WEIGHTS)
    assert not store.folder.exists() and not list(store.scratch.iterdir())
    store("download", MODEL)
    assert store("inspect", MODEL, *flags).splitlines()[1:] == before[1:]


def test_inspect_takes_a_gguf_model_by_its_tag(store):
    store.hub.files = GGUFS
    output = store("inspect", f"hf.co/{MODEL}:Q8_0", "--backend", "cpu", "--threads", 1)
    assert "8 GB   fits" in output and not any(map(store.hub.fetches, GGUFS))


def test_inspect_names_the_model_that_it_refuses(store):
    store.hub.files["config.json"] = json.dumps(CONFIG | {"model_type": "other"}).encode()
    refusal = store("inspect", MODEL, "--backend", "cpu", status=1)
    assert MODEL in refusal and str(store.scratch) not in refusal


def test_a_larger_board_holds_more(build, tmp_path):
    """About 14B parameters, at 8.5 bits or 5.5."""
    sizes = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 40}
    heads = {"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
    config = (
        CONFIG | sizes | heads | {"max_position_embeddings": 32768, "coppice_random_weights": True}
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    output = run(build, "inspect", tmp_path, "--backend", "cpu", "--threads", 1).stdout
    boards = dict(re.findall(r"^ +(\d+) GB +(.*), in", output, re.MULTILINE))
    assert list(boards) == ["8", "16", "32", "64", "128"]
    assert boards["8"].startswith("too small") and boards["16"].startswith("fits as q5")
    assert boards["32"] == boards["128"] == "fits as q8 with 32768 tokens"
