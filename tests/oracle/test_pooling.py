"""Embeddings and rerankers, over HTTP, against sentence-transformers and transformers."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest

from harness import Server
from quantize_driver import quantize

pytestmark = pytest.mark.torch

EMBEDDERS = ["bert", "xlm-roberta", "qwen3"]
RERANKERS = ["bert-classifier", "roberta-classifier", "logit-score"]
RERANKERS += ["Qwen3-Reranker-causal", "Qwen3-Reranker-seq-cls"]

# A token a letter. With chunks of 24 rows, they are packed, split over passes, and longer than a
# page. RoBERTa's positions skip its padding token.
TEXTS = ["oak", "a", "ash and hazel " * 7, "elm<pad>yew", "poles grow from a stool", "cut"]
QUERY = "which tree"

CPU_BOUND, GPU_BOUND = 2e-3, 0.01  # of 16-bit keys and values, and of 16-bit activations


def embed(server, texts):
    reply = server.client.embeddings.create(model="any", input=texts)
    return np.array([item.embedding for item in reply.data])


def rerank(server, query, documents):
    response = server.post("/v1/rerank", {"query": query, "documents": documents})
    assert response.status == 200, response.text
    results = sorted(response.json["results"], key=lambda result: result["index"])
    return np.array([result["relevance_score"] for result in results])


def logit(scores):
    return np.log(scores) - np.log1p(-scores)


def cosines(ours, theirs):
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a model's folder, which is shared between tests, and its results for TEXTS."""
    import small_pooling

    @cache
    def of(kind):
        folder = tmp_path_factory.mktemp("pooling") / kind
        if kind in EMBEDDERS:
            return folder, small_pooling.EMBEDDERS[kind](folder)(TEXTS)
        return folder, small_pooling.RERANKERS[kind](folder)([(QUERY, text) for text in TEXTS])

    return of


def results_of(server, kind, texts):
    return embed(server, texts) if kind in EMBEDDERS else rerank(server, QUERY, texts)


def error_of(ours, theirs):
    if theirs.ndim == 1:
        return np.abs(logit(ours) - logit(theirs)).max()
    return (np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max()


@pytest.mark.parametrize("kind", EMBEDDERS + RERANKERS)
def test_on_the_cpu_with_the_same_bits_alone_and_in_a_batch(build, saved, kind):
    folder, expected = saved(kind)
    with Server(build, folder, "--quant", "none", "--prefill-chunk", 24) as server:
        together = results_of(server, kind, TEXTS)
        alone = np.concatenate([results_of(server, kind, [text]) for text in TEXTS])
        assert not server.pids("decode")
    assert error_of(together, expected) < CPU_BOUND
    assert np.array_equal(together, alone)


@pytest.mark.parametrize("kind", [*EMBEDDERS, "bert-classifier", "logit-score"])
def test_on_the_emulator(build, saved, kind):
    folder, expected = saved(kind)
    count = 1 if kind == "logit-score" else len(TEXTS)
    emulator = ["--backend", "cuda", "--cuda-library", build / "tests/libcoppice-simt.so"]
    with Server(build, folder, *emulator, "--quant", "none", "--prefill-chunk", 64) as server:
        assert error_of(results_of(server, kind, TEXTS[:count]), expected[:count]) < GPU_BOUND


@pytest.mark.parametrize(
    ("kind", "summary"),
    [
        ("xlm-roberta", "It embeds: 96 dimensions, cls pooling, normalised"),
        ("Qwen3-Reranker-causal", "It reranks, by the logits of tokens 258 and 259"),
    ],
)
def test_quantize_keeps_what_a_model_is_for(build, saved, inspect, tmp_path, kind, summary):
    folder, _ = saved(kind)
    quantize(build, folder, tmp_path / "renamed")
    for text in inspect(folder), inspect(tmp_path / "renamed"):
        assert summary in text and "inputs of up to 500 tokens" in text
    assert "nvfp4" in text


def test_the_longest_input_shrinks_to_fit_and_never_passes_the_model(saved, inspect, tmp_path):
    assert "inputs of up to 500 tokens" in inspect(saved("bert")[0], "--context", "4096")
    folder = shutil.copytree(saved("qwen3")[0], tmp_path / "large")
    config = json.loads((folder / "config.json").read_text()) | {"coppice_random_weights": True}
    config |= {"num_hidden_layers": 64, "layer_types": None, "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config))  # 32 KiB of KV a token
    (folder / "tokenizer_config.json").unlink()
    assert "inputs of up to 8192 tokens" in inspect(folder)
    assert re.search(r"inputs of up to [4-7]\d{3} tokens", inspect(folder, "--memory", "300M"))


MODULES = "modules.json"
DENSE = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
POOLING, TRANSFORMER = "1_Pooling/config.json", "sentence_bert_config.json"


@pytest.mark.parametrize(
    ("kind", "name", "change", "cause"),
    [
        ("bert", MODULES, DENSE, '"sentence_transformers.models.Dense" is not supported'),
        ("bert", MODULES, DENSE | {"path": "../x"}, "a folder's name"),
        ("bert", POOLING, {"pooling_mode": "max"}, 'pooling mode "max"'),
        ("bert", POOLING, {"pooling_mode": ["cls", "mean"]}, "pooling mode ["),
        ("bert", POOLING, {"include_prompt": False}, '"include_prompt"'),
        ("bert", TRANSFORMER, {"query_length": 32}, '"query_length" is not supported'),
        ("bert", TRANSFORMER, {"max_seq_length": "64"}, '"max_seq_length"'),
        (
            "bert",
            "config_sentence_transformers.json",
            {"model_type": "SparseEncoder"},
            "model_type",
        ),
        ("bert", "config.json", {"position_embedding_type": "alibi"}, '"alibi"'),
        ("bert", "config.json", {"hidden_act": "relu"}, '"relu"'),
        ("bert", "config.json", {"num_attention_heads": 8}, "multiples of 8"),
        ("bert-classifier", "config.json", {"id2label": {"0": "a", "1": "b"}}, "2 labels"),
        ("qwen3", POOLING, {"pooling_mode": "mean"}, 'a decoder with the pooling mode "mean"'),
        ("qwen3", "config.json", {"model_type": "qwen2"}, 'the model type "qwen2"'),
        ("logit-score", "1_LogitScore/config.json", {"true_token_id": 999}, "vocabulary of 263"),
        ("Qwen3-Reranker-seq-cls", "config.json", {}, "only with Qwen3-Reranker's prompt"),
    ],
)
def test_what_is_not_implemented_is_refused(saved, inspect, tmp_path, kind, name, change, cause):
    path = shutil.copytree(saved(kind)[0], tmp_path / "renamed") / name
    before = json.loads(path.read_text())
    path.write_text(json.dumps([*before, change] if name == MODULES else before | change))
    assert cause in inspect(tmp_path / "renamed", status=1)


# Real models

PASSAGES = [
    ".",  # where the rounding of [CLS] counts most
    "query: how much protein should a female eat",
    "Berlin is well known for its museums.",
    "Çà et là, l'ÉTÉ: naïve Straße, 柏林有多少人口? ベルリン 🌳\tok\x07",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891 km². " * 4,
]


def download(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_embeddings(build, name):
    from sentence_transformers import SentenceTransformer

    folder = download(name)
    expected = SentenceTransformer(folder).encode(PASSAGES)
    for flags, least in (["--quant", "none"], 0.9999), ([], 0.999):
        with Server(build, folder, *flags) as server:
            ours = embed(server, PASSAGES)
            assert np.array_equal(embed(server, PASSAGES[3]), ours[3:4])
        assert cosines(ours, expected).min() >= least
        lengths = np.linalg.norm(ours, axis=1) / np.linalg.norm(expected, axis=1)
        assert np.abs(lengths - 1).max() < 0.02


@pytest.mark.hub
def test_a_real_cross_encoder(build):
    from sentence_transformers import CrossEncoder

    folder, query = (
        download("cross-encoder/ms-marco-MiniLM-L6-v2"),
        "How many people live in Berlin?",
    )
    expected = CrossEncoder(folder).predict([(query, passage) for passage in PASSAGES])  # logits
    assert expected[2] == pytest.approx(-4.3201, abs=1e-3)
    for flags, bound in (["--quant", "none"], 0.01), ([], 0.15):
        with Server(build, folder, *flags) as server:
            assert np.abs(logit(rerank(server, query, PASSAGES)) - expected).max() < bound
