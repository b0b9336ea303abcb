"""`coppice serve --model OWNER/NAME` against a hub on loopback."""

import json
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import small_gguf
import small_models
from harness import Server, free_port
from mocks import LARGE, MockHub, checksum, clean_environment, run

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = small_models.config_of("llama")
TENSORS = {name: x.astype(np.float16) for name, x in small_models.tensors_of(CONFIG).items()}
NEEDED = {
    "config.json": json.dumps(CONFIG).encode(),
    "generation_config.json": b"{}",
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"eos_token": "x"}',
    "chat_template.jinja": b"{{ messages }}",
    WEIGHTS: safetensors.numpy.save(TENSORS),
}
SIZE = len(NEEDED[WEIGHTS])
UNNEEDED = {"README.md": b"hello", "pytorch_model.bin": b"pickle", "other.safetensors": b"other"}
MODEL_FOLDER = "models--owner--model"


def index_of(*shards):
    return json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(shards)}}).encode()


def sharded(first, second, tensors=TENSORS):
    """Two files, of which the second has layer 1, and their index."""
    places = {name: second if ".1." in name else first for name in tensors}
    files = {
        file: safetensors.numpy.save({k: x for k, x in tensors.items() if places[k] == file})
        for file in (first, second)
    }
    return files | {INDEX: json.dumps({"weight_map": places}).encode()}


def configured(**changes):
    return {"config.json": json.dumps(CONFIG | changes).encode()}


@pytest.fixture(scope="module")
def stubs(build, tmp_path_factory):
    """A build whose services exit at once, so that `serve` ends after the download."""
    folder = tmp_path_factory.mktemp("stubs")
    (folder / "bin").mkdir()
    shutil.copy(build / "bin" / "coppice", folder / "bin")
    for role in ("gateway", "tokenizer", "cache", "prefill", "decode"):
        stub = folder / "bin" / f"coppice-{role}"
        stub.write_text("#!/bin/sh\nexit 42\n")
        stub.chmod(0o755)
    return folder


class Home:
    """A user's home folder, with the hub that the user is pointed at."""

    def __init__(self, stubs, hub, folder):
        self.stubs, self.hub, self.folder = stubs, hub, folder
        self.cache = folder / ".cache" / "huggingface" / "hub"
        self.model = self.cache / MODEL_FOLDER
        self.partial = self.model / "blobs" / f"{checksum(WEIGHTS, NEEDED[WEIGHTS])}.incomplete"

    def serve(self, model=MockHub.MODEL, revision=None, **environment):
        environment = {"HOME": self.folder, "HF_ENDPOINT": self.hub.url} | environment
        arguments = ["serve", "--model", model, "--port", free_port()]
        arguments += ["--revision", revision] if revision else []
        return run(self.stubs, *arguments, cwd=self.folder, **environment)

    def succeeds(self, **environment):
        log = self.serve(**environment).stderr
        assert "exited with status 42" in log
        return log

    def fails(self, message, **arguments):
        result = self.serve(**arguments)
        assert result.returncode == 1
        assert message in result.stderr.splitlines()[-1]
        assert not (self.model / "refs" / "main").exists()

    def snapshot(self):
        folder = self.model / "snapshots" / (self.model / "refs" / "main").read_text()
        files = [path for path in folder.rglob("*") if not path.is_dir()]
        return {str(path.relative_to(folder)): path.read_bytes() for path in files}

    def hub_download(self, name, **more):
        path = huggingface_hub.hf_hub_download(
            MockHub.MODEL, name, cache_dir=self.cache, endpoint=self.hub.url, token=False, **more
        )
        return Path(path).read_bytes()

    def leave_partial(self, content):
        self.partial.parent.mkdir(parents=True)
        self.partial.write_bytes(content)


@pytest.fixture
def hub():
    with MockHub(NEEDED | UNNEEDED) as mock:
        yield mock


@pytest.fixture
def home(stubs, hub, tmp_path):
    return Home(stubs, hub, tmp_path)


def test_fetches_only_what_is_needed_with_progress(home, hub):
    hub.page_size = 2
    assert "100% weights" in home.succeeds()
    assert home.snapshot() == NEEDED
    assert not any(hub.fetches(name) for name in UNNEEDED)


def test_an_embedding_model_gets_its_modules_also_after_transformers(home, hub):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": at, "type": f"sentence_transformers.models.{x}"} for at, x in kinds.items()]
    config = small_models.config_of("qwen3")
    own = {
        "config.json": json.dumps(config).encode(),
        WEIGHTS: safetensors.numpy.save(small_models.tensors_of(config)),
        "modules.json": json.dumps(modules).encode(),
        "sentence_bert_config.json": b'{"max_seq_length": 64}',
        "1_Pooling/config.json": b'{"pooling_mode_lasttoken": true}',
    }
    hub.files |= own | {"onnx/model.onnx": b"graph", "onnx/config.json": b"{}"}
    for name in [*NEEDED, "modules.json"]:
        home.hub_download(name)
    home.succeeds()
    assert home.snapshot() == NEEDED | own
    hub.requests.clear()
    home.succeeds()
    assert hub.requests == []

    shutil.rmtree(home.cache)
    hub.files["1_Pooling/config.json"] = b'{"pooling_mode_max_tokens": true}'
    home.fails('owner/model/1_Pooling/config.json: "pooling_mode_max_tokens" is not supported')


def test_fetches_the_shards_that_the_index_names(home, hub):
    del hub.files[WEIGHTS]
    shards = ["a-1.safetensors", "a-2.safetensors"]
    hub.files |= sharded(*shards)
    home.succeeds()
    assert set(home.snapshot()) == set(NEEDED) - {WEIGHTS} | {INDEX, *shards}

    (home.model / "blobs" / checksum(shards[1], hub.files[shards[1]])).unlink()
    assert "a-2.safetensors is missing" in home.serve(HF_HUB_OFFLINE=1).stderr
    home.succeeds()
    assert [len(hub.fetches(name)) for name in shards] == [1, 2]


def test_an_index_beside_one_file_counts_only_if_it_names_that_file(home, hub):
    hub.files[INDEX] = index_of("gone-1.safetensors")
    home.succeeds()
    assert set(home.snapshot()) == {*NEEDED, INDEX}

    shutil.rmtree(home.cache)
    hub.files |= sharded(WEIGHTS, "mtp.safetensors")
    home.succeeds()
    assert set(home.snapshot()) == {*NEEDED, INDEX, "mtp.safetensors"}


def test_a_modelopt_checkpoint_gets_its_list_of_formats(home, hub):
    hub.files |= configured(quantization_config={"quant_method": "modelopt"})
    hub.files["hf_quant_config.json"] = b'{"quantization": {}}'
    for name in NEEDED:
        home.hub_download(name)
    home.succeeds()
    assert home.snapshot()["hf_quant_config.json"] == b'{"quantization": {}}'


def test_a_cached_model_takes_no_network(home, hub):
    del hub.files["generation_config.json"], hub.files["chat_template.jinja"]
    home.succeeds()
    hub.requests.clear()
    home.succeeds()
    assert hub.requests == []


def test_huggingface_hub_reads_our_cache(home):
    home.succeeds()
    scan = huggingface_hub.scan_cache_dir(home.cache)
    assert scan.warnings == []
    assert [(repo.repo_id, repo.nb_files) for repo in scan.repos] == [(MockHub.MODEL, len(NEEDED))]
    assert home.hub_download(WEIGHTS, local_files_only=True) == NEEDED[WEIGHTS]


def test_we_read_the_cache_of_huggingface_hub(home, hub):
    for name in NEEDED:
        home.hub_download(name)
    hub.requests.clear()
    home.succeeds()
    assert hub.requests == []


@pytest.mark.parametrize("lacking", ["tokenizer.json", "chat_template.jinja"])
def test_completes_what_huggingface_hub_began(home, hub, lacking):
    for name in set(NEEDED) - {lacking}:
        home.hub_download(name)
    hub.requests.clear()
    home.succeeds()
    assert home.snapshot() == NEEDED
    assert [name for name in NEEDED if hub.fetches(name)] == [lacking]


def test_a_model_without_its_settings_still_starts_when_the_hub_refuses(home, hub):
    for name in set(NEEDED) - {"generation_config.json"}:
        home.hub_download(name)
    hub.gate = "secret"
    assert "may lack settings" in home.succeeds()


@pytest.mark.parametrize(
    ("environment", "cache"),
    [
        ({"XDG_CACHE_HOME": "x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "h", "HF_HUB_CACHE": "c"}, "c"),
        ({"HF_HOME": "$HOME/${DISK}2/$UNSET", "DISK": "d"}, "d2/$UNSET/hub"),
        ({"HF_HOME": "", "HF_HUB_CACHE": ""}, ".cache/huggingface/hub"),
    ],
)
def test_variables_place_the_cache(home, environment, cache):
    home.succeeds(**environment)
    assert list(home.folder.rglob("refs")) == [home.folder / cache / MODEL_FOLDER / "refs"]


@pytest.mark.parametrize("ranges", [True, False])
def test_resumes_an_earlier_download(home, hub, ranges):
    hub.ranges = ranges
    home.leave_partial(NEEDED[WEIGHTS][:1000])
    home.succeeds()
    assert [seen.headers["Range"] for seen in hub.fetches(WEIGHTS)] == ["bytes=1000-"]
    assert home.snapshot() == NEEDED


@pytest.mark.parametrize("size", [1000, SIZE, SIZE + 1000])
def test_starts_over_after_a_damaged_part(home, size):
    home.leave_partial(bytes(size))
    assert "damaged" in home.succeeds()
    assert home.snapshot() == NEEDED


def test_carries_on_over_dropped_connections(home, hub):
    hub.cut_after = 1_000_000
    home.succeeds()
    ranges = [seen.headers["Range"] for seen in hub.fetches(WEIGHTS)]
    assert ranges == [None, "bytes=1000000-", "bytes=2000000-"]
    assert home.snapshot() == NEEDED


def test_gives_up_when_tries_get_no_further_and_keeps_the_part(home, hub):
    hub.cut_after, hub.ranges = 600_000, False
    home.fails("can't download 'owner/model'")
    assert home.partial.stat().st_size == 600_000


def test_two_servers_share_one_download(home, hub):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: home.succeeds(), range(2)))
    assert len(hub.fetches(WEIGHTS)) == 1
    assert home.snapshot() == NEEDED


@pytest.mark.parametrize("name", ["config.json", WEIGHTS])
def test_refuses_wrong_bytes(home, hub, name):
    hub.sent[name] = NEEDED[name][:-1] + b"?"
    home.fails(f"{name} arrived with the wrong checksum")
    assert not list(home.model.glob(f"blobs/{checksum(name, NEEDED[name])}*"))


def test_refuses_more_bytes_than_listed(home, hub):
    hub.sent[WEIGHTS] = NEEDED[WEIGHTS] + b"x"
    home.fails(f"sent more of {WEIGHTS}")


def test_refuses_a_model_too_large_for_the_disk(home, hub):
    hub.listed[WEIGHTS] = {"size": 9 * 10**14}
    home.fails("the weights need 900000.0 GB")
    assert not hub.fetches(WEIGHTS)


@pytest.mark.parametrize(
    "name", ["../../../escape", "sub/escape", "..", "escape?x", "a\x1b[2J", ""]
)
def test_refuses_a_shard_name_that_is_not_plain(home, hub, name):
    del hub.files[WEIGHTS]
    hub.files |= {INDEX: index_of(name), name: b"x"}
    home.fails("not in a file of this folder" if "/" in name else "not a plain file name")
    assert not list(home.folder.rglob("escape*"))


def test_refuses_a_checksum_or_commit_that_is_a_path(home, hub):
    hub.listed["config.json"] = {"oid": "../../escape".ljust(40, "0")}
    home.fails("no valid checksum")
    hub.commit = "../../escape".ljust(40, "0")
    home.fails("no valid commit")
    assert not list(home.folder.rglob("escape*"))


def test_a_gated_model_takes_the_token_from_the_variable_or_the_file(home, hub):
    hub.gate = "secret"
    home.fails("is gated: accept its terms")
    (home.cache.parent / "token").write_text("secret\n")
    home.fails("check that your token has access", HF_TOKEN="another")
    home.fails("set HF_TOKEN", HF_HUB_DISABLE_IMPLICIT_TOKEN=1)
    assert "secret" not in home.succeeds()


@pytest.mark.parametrize("given", [{"HF_TOKEN_PATH": "~/t"}, {"HUGGING_FACE_HUB_TOKEN": "secret"}])
def test_other_places_of_the_token(home, hub, given):
    hub.gate = "secret"
    (home.folder / "t").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    home.succeeds(**given)


def test_variables_from_windows_work_and_a_token_in_utf16_is_named_and_not_sent(home, hub):
    hub.gate = "secret"
    (home.folder / "t").write_text("secret\r\n", encoding="utf-16")
    home.fails("t is not UTF-8 text", HF_TOKEN_PATH="~/t\r")
    home.fails("HF_HUB_OFFLINE", HF_HUB_OFFLINE="1\r")
    assert not hub.requests
    home.succeeds(HF_TOKEN="secret\r", HF_ENDPOINT=f"{hub.url}\r", HF_HUB_CACHE=f"{home.cache} \r")
    assert WEIGHTS in home.snapshot()


def test_the_token_does_not_follow_a_redirect(home, hub):
    with MockHub(NEEDED) as storage:
        hub.gate, hub.weights_at = "secret", storage.url
        home.leave_partial(NEEDED[WEIGHTS][:1000])
        home.succeeds(HF_TOKEN="secret")
    assert [seen.headers["Authorization"] for seen in storage.requests] == [None] * 3
    assert [seen.headers["Range"] for seen in storage.fetches(WEIGHTS)] == ["bytes=1000-"]
    assert home.snapshot() == NEEDED


def test_names_what_a_model_lacks(home, hub):
    home.fails("doesn't offer it", model="owner/unknown")
    del hub.files["tokenizer.json"]
    home.fails("has no tokenizer.json")
    hub.files = {"pytorch_model.bin": b"pickle"}
    home.fails("has no safetensors weights and no GGUF file")
    assert not home.cache.exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("./missing", "is not a folder"),
        ("missing", "is not a folder"),
        ("a/b/c", "is not a folder"),
        ("owner/..", "is not a folder"),
        ("models/q4.gguf", "GGUF"),
        ("owner/model:", "is not a folder"),
        ("owner/model:../x", "is not a folder"),
        ("config.json", "is a file"),
    ],
)
def test_a_model_that_can_be_no_hub_name_takes_no_network(home, hub, model, message):
    (home.folder / "config.json").write_text("{}")
    home.fails(message, model=model)
    assert hub.requests == []


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline(home, hub, variable):
    home.fails("HF_HUB_OFFLINE is set", **{variable: "True"})
    assert hub.requests == []


def test_an_unreachable_hub_is_named(home):
    with MockHub({}) as gone:
        pass
    command = [home.stubs / "bin/coppice", "download", MockHub.MODEL]
    environment = clean_environment(HOME=home.folder, HF_ENDPOINT=gone.url)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        warning = process.stderr.readline()
        process.kill()
    assert f"can't download 'owner/model': {gone.url}" in warning and "again in 1 s" in warning


def test_a_busy_hub_is_asked_again_when_it_says(home, hub):
    busy = [(status, {"Retry-After": 0}) for status in (408, 429, 500, 502, 503)]
    hub.refusals = {end: list(busy) for end in ("main", hub.commit, "config.json", WEIGHTS)}
    assert home.succeeds().count("again in 0 s") == 20
    assert home.snapshot() == NEEDED


@pytest.mark.parametrize(
    ("status", "headers", "tries", "message"),
    [
        (504, {"Retry-After": 0}, 6, "HTTP status 504"),
        (501, {}, 1, "HTTP status 501"),
        (503, {"Retry-After": 7200}, 1, "a wait of 120 minutes"),
        (429, {"RateLimit": '"api";r=0;t=5999', "Retry-After": 0}, 1, "a wait of 100 minutes"),
    ],
)
def test_tries_come_to_an_end(home, hub, status, headers, tries, message):
    hub.refusals = {"main": [(status, headers)] * 9}
    home.fails(message)
    assert len(hub.requests) == tries


def test_a_cached_model_does_not_wait_for_a_hub_that_is_down(home, hub):
    home.succeeds()
    next(home.model.glob("snapshots/*/generation_config.json")).unlink()
    hub.refusals = {hub.commit: [(503, {})]}
    log = home.succeeds()
    assert "serving the cached files" in log and "trying again" not in log


@pytest.mark.parametrize("form", ["hf.co/{}", "https://huggingface.co/{}/", "hf://{}"])
def test_a_name_may_have_the_hub_in_front(home, hub, form):
    home.succeeds(model=form.format(hub.MODEL))
    assert home.snapshot() == NEEDED


def test_the_template_for_tools_comes_too(home, hub):
    template = {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
    hub.files |= template
    home.succeeds()
    assert home.snapshot() == NEEDED | template


def test_the_services_find_a_downloaded_model_by_name(build, random_model, tmp_path):
    files = {path.name: path.read_bytes() for path in random_model("attention").iterdir()}
    with MockHub(files) as hub:
        environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_TOKEN": "none"}
        environment["HF_HUB_OFFLINE"] = "0"
        with Server(build, hub.MODEL, "--backend", "cpu", env=environment) as server:
            request = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}
            assert server.post("/v1/completions", request).json["usage"]["completion_tokens"] == 3


OLDER = "01d00000" * 5


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7", OLDER[:8], OLDER])
def test_a_revision_is_cached_as_huggingface_hub_caches_it(home, hub, revision):
    hub.revisions = {"v1.0": OLDER, "refs/pr/7": OLDER, OLDER[:8]: OLDER}
    home.succeeds(revision=revision)
    assert [path.name for path in (home.model / "snapshots").iterdir()] == [OLDER]
    assert home.hub_download(WEIGHTS, revision=revision, local_files_only=True) == NEEDED[WEIGHTS]
    assert huggingface_hub.scan_cache_dir(home.cache).warnings == []
    home.fails("at the revision 'main'", HF_HUB_OFFLINE=1)

    shutil.rmtree(home.cache)
    for name in NEEDED:
        home.hub_download(name, revision=revision)
    home.succeeds(revision=revision, HF_HUB_OFFLINE=1)


def test_a_wrong_revision_is_named(home, hub):
    home.fails("is not the name of a branch", revision="../../escape")
    assert hub.requests == []
    home.fails("has no branch, tag or commit 'v9'", revision="v9")


SHARDS = ["BF16/M-7B-BF16-00001-of-00002.gguf", "BF16/M-7B-BF16-00002-of-00002.gguf"]
Q4, MIXED_Q4, Q8, F16 = "M-7B-Q4_K_M.gguf", "M-7B-UD-Q4_K_M.gguf", "m-7b.q8_0.gguf", "M-7B-F16.gguf"
NO_MODELS = ["mmproj-N-7B-F16.gguf", "M-70B-mmproj-Q8_0.gguf", "imatrix.gguf", "config.json"]
GGUF_KEYS, GGUF_TENSORS = small_gguf.contents_of(CONFIG, TENSORS)


def gguf_of(keys, tensors):
    with tempfile.TemporaryDirectory() as folder:
        return small_gguf.save(Path(folder) / "file", GGUF_KEYS | keys, tensors).read_bytes()


def gguf_shards(tensors):
    parts = [{k: x for k, x in tensors.items() if ("blk.1." in k) == i} for i in range(2)]
    return {SHARDS[i]: gguf_of({"split.no": i, "split.count": 2}, parts[i]) for i in range(2)}


GGUFS = {name: name.encode() for name in NO_MODELS}
GGUFS |= {name: gguf_of({"general.name": name}, GGUF_TENSORS) for name in (MIXED_Q4, Q4, Q8, F16)}
GGUFS |= gguf_shards(GGUF_TENSORS)


def tagged(tag):
    return f"{MockHub.MODEL}:{tag}" if tag else MockHub.MODEL


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("Q4_K_M", [Q4]),
        ("ud-q4_k_m", [MIXED_Q4]),
        ("Q8_0", [Q8]),
        ("f16", [F16]),
        ("BF16", SHARDS),
        (Q8, [Q8]),
        ("", [Q4]),
    ],
)
def test_a_tag_fetches_its_files_alone(home, hub, tag, names):
    hub.files, hub.page_size = GGUFS, 3
    home.succeeds(model=tagged(tag))
    assert home.snapshot() == {name: GGUFS[name] for name in names}
    assert home.hub_download(names[-1], local_files_only=True) == GGUFS[names[-1]]
    hub.requests.clear()
    home.succeeds(model=tagged(tag))
    assert hub.requests == []


def test_a_tag_that_fits_none_or_several_lists_the_choices(home, hub):
    hub.files = GGUFS | {"M-1B-F16.gguf": b"small"}
    home.fails("no Q4_K, only UD-Q4_K_M, Q4_K_M, q8_0, F16, F16, BF16", model=tagged("Q4_K"))
    home.fails(f"after the colon: {F16}, M-1B-F16.gguf", model=tagged("F16"))
    hub.files = {name: GGUFS[name] for name in (Q8, F16)}
    home.fails("put one of its types after a colon: q8_0, F16")
    hub.files = NEEDED
    home.fails("no GGUF file", model=tagged("F16"))
    hub.files = {SHARDS[0]: b"alone"}
    home.fails(f"has no {SHARDS[1]}")
    assert not home.cache.exists()


def test_without_a_tag_safetensors_come_first_and_then_the_only_gguf(home, hub):
    hub.files |= GGUFS | NEEDED
    home.succeeds()
    assert home.snapshot() == NEEDED

    shutil.rmtree(home.cache)
    hub.files = {name: GGUFS[name] for name in (*NO_MODELS, Q8)}
    home.succeeds()
    assert set(home.snapshot()) == {Q8}


def test_an_mtp_file_comes_with_its_model(home, hub):
    heads = ["mtp-M-7B-F16.gguf", "mtp-M-7B-Q4_K_M.gguf", "mtp-M-70B-Q4_K_M.gguf"]
    hub.files = GGUFS | {name: name.encode() for name in heads}
    home.succeeds()
    assert set(home.snapshot()) == {Q4, heads[1]}


@pytest.mark.parametrize(
    "projectors",
    [
        ["mmproj-F16.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf"],
        ["mmproj-model-f16.gguf"],
        ["m-7b.mmproj-Q8_0.gguf", "mmproj-F16.gguf"],
    ],
)
def test_the_best_mmproj_file_comes_with_its_model(home, hub, projectors):
    hub.files = GGUFS | {name: name.encode() for name in projectors}
    home.succeeds()
    assert set(home.snapshot()) == {Q4, projectors[0]}


@pytest.mark.parametrize("projectors", [[], ["mmproj-F16.gguf"]])
def test_a_cached_vision_model_asks_once_for_its_mmproj(home, hub, tmp_path, projectors):
    config = small_models.config_of("qwen3_5_text")
    contents = small_gguf.contents_of(config, small_models.tensors_of(config))
    hub.files = {Q4: small_gguf.save(tmp_path / "file", *contents).read_bytes()}
    hub.files |= {name: name.encode() for name in projectors}
    home.hub_download(Q4)
    assert "warning" not in home.succeeds()
    assert set(home.snapshot()) == {Q4, *projectors}
    hub.requests.clear()
    home.succeeds()
    assert hub.requests == []


def test_a_cached_near_miss_does_not_stand_in_for_the_tag(home, hub):
    hub.files = GGUFS
    home.hub_download(MIXED_Q4)
    home.succeeds(model=tagged("Q4_K_M"))
    assert set(home.snapshot()) == {MIXED_Q4, Q4}


def test_completes_the_shards_that_huggingface_hub_began(home, hub):
    hub.files = GGUFS
    home.hub_download(SHARDS[0])
    assert f"{SHARDS[1]} is missing" in home.serve(tagged("BF16"), HF_HUB_OFFLINE=1).stderr
    hub.requests.clear()
    home.succeeds(model=tagged("BF16"))
    assert [len(hub.fetches(name)) for name in SHARDS] == [0, 1]


def test_a_type_stays_usable_when_another_moves_the_branch(home, hub):
    hub.files = GGUFS
    home.succeeds(model=tagged("Q8_0"))
    hub.commit = OLDER
    home.succeeds(model=tagged("F16"))
    home.succeeds(model=tagged("Q8_0"), HF_HUB_OFFLINE=1)


def test_a_folder_stands_for_its_one_gguf(home, hub):
    for name in (Q4, NO_MODELS[0]):
        (home.folder / name).touch()
    home.succeeds(model=".")
    (home.folder / Q8).touch()
    home.fails("holds 2 models in GGUF", model=".")
    assert hub.requests == []


# What can't be served is refused before its weights are downloaded.

DOWN, GGUF_DOWN = "model.layers.1.mlp.down_proj.", "blk.1.ffn_down.weight"
PACKED = {
    DOWN + "qweight": np.zeros((64, 256), np.int32),
    DOWN + "qzeros": np.zeros((4, 32), np.int32),
    DOWN + "scales": np.ones((4, 256), np.float16),
    DOWN + "g_idx": np.arange(512, dtype=np.int32) // 128,
    DOWN + "bias": np.zeros(256, np.float16),
}
GPTQ = configured(quantization_config={"quant_method": "gptq", "bits": 4})


def weights_with(changes):
    tensors = {name: x for name, x in (TENSORS | changes).items() if x is not None}
    return sharded(WEIGHTS, "b.safetensors", tensors)


def weight_bytes_served(hub):
    return sum(count for name, count in hub.served if name.endswith(LARGE))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, '"mamba" is not supported'),
        ({"head_dim": 80}, "head"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, '"bitsandbytes" is not'),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "int8 weights are not"),
    ],
)
def test_a_config_is_refused_before_any_weights(home, hub, changes, cause):
    hub.files |= configured(**changes)
    home.fails("can't be served: owner/model/config.json: ")
    home.fails(cause)
    assert weight_bytes_served(hub) == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({DOWN + "weight": np.zeros((256, 512), np.int8)}, "weight is I8"),
        ({DOWN + "weight": np.zeros((512, 256), np.float16)}, "weight has the shape [512, 256]"),
        ({DOWN + "bias": np.ones(256, np.float16)}, "bias: it would change what"),
        (PACKED | {DOWN + "qweight": np.zeros((128, 256), np.int32)}, "qweight: it holds int8"),
    ],
)
def test_a_tensor_is_refused_from_the_headers_alone(home, hub, changes, cause):
    hub.files |= GPTQ | weights_with(changes)
    scratch = home.folder / "scratch"
    scratch.mkdir()
    home.fails(f"owner/model/b.safetensors: tensor {DOWN}{cause}", TMPDIR=scratch)
    shards = [hub.files[name] for name in (WEIGHTS, "b.safetensors")]
    assert weight_bytes_served(hub) == sum(8 + int.from_bytes(x[:8], "little") for x in shards)
    assert not list(scratch.iterdir())


def test_nothing_is_refused_for_values_that_the_headers_lack(home, hub):
    scales = {f"model.layers.1.self_attn.{x}_scale": np.ones(1, np.float32) for x in "kv"}
    hub.files |= GPTQ | weights_with(PACKED | scales | {DOWN + "weight": None})
    assert "warning" not in home.succeeds(HF_HUB_CACHE="relative").lower()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({Q4: gguf_of({"general.architecture": "mamba"}, GGUF_TENSORS)}, '"mamba" is not'),
        (
            gguf_shards(GGUF_TENSORS | {GGUF_DOWN: np.zeros((256, 512), np.int32)}),
            f"00002.gguf: tensor {GGUF_DOWN}: its type, I32, is not supported",
        ),
        ({Q4: b"<html>" * 400_000}, "it is not a GGUF file"),
    ],
    ids=["architecture", "type", "no GGUF"],
)
def test_a_gguf_file_is_refused_from_its_header(home, hub, files, cause):
    hub.files = files
    home.fails(cause)
    assert weight_bytes_served(hub) < 70_000 * len(files)


def test_a_tokenizer_is_refused_too(build, home, hub):
    home.stubs = build  # whose tokenizer is the judge
    hub.files["tokenizer.json"] = b'{"model": {"type": "Unigram", "vocab": []}}'
    home.fails("can't be served: owner/model/tokenizer.json: ")
    hub.files = {Q4: gguf_of({"tokenizer.ggml.model": "t5"}, GGUF_TENSORS)}
    home.fails("the tokenizer 't5' is not supported")
    assert weight_bytes_served(hub) < 80_000
    hub.files = {Q4: GGUFS[Q4]}
    result = run(build, "download", hub.MODEL, HF_ENDPOINT=hub.url, HOME=home.folder)
    assert result.returncode == 0 and home.snapshot()[Q4] == GGUFS[Q4]


def test_a_long_gguf_header_is_fetched_in_steps(home, hub):
    keys = {"tokenizer.ggml.merges": ["a b"] * 30_000, "llama.block_count": 3}
    hub.files = {Q4: gguf_of(keys, GGUF_TENSORS)}
    home.fails("tensor blk.2.attn_norm.weight is missing")
    assert 330_000 < weight_bytes_served(hub) < 700_000


def test_headers_come_from_a_hub_without_ranges_too(home, hub):
    hub.files |= weights_with({DOWN + "weight": None})
    hub.ranges = False
    home.fails(f"tensor {DOWN}weight is missing")
    assert not hub.fetches(WEIGHTS)


def test_a_check_that_cannot_be_made_does_not_stop_the_download(home):
    assert "can't be checked before" in home.succeeds(TMPDIR=home.folder / "absent")
    assert home.snapshot() == NEEDED
