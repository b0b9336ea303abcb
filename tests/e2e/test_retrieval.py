"""Embeddings and reranking over HTTP. tests/oracle has whether the numbers are right."""

import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from harness import Server, wait_until
from pooling_models import END, LONGEST, write_embedder, write_reranker

TEXTS = ["oak", "ash and hazel", "", "é\0🌳"]
DOCUMENTS = ["oak", "ash and hazel", "a pole"]


@pytest.fixture(scope="module")
def server(build, random_model, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("pooling"), random_model("attention")
    flags = ["--model", f"ranker={write_reranker(source, folder / 'ranker')}"]
    flags += ["--backend", "cpu", "--threads", 1, "--prefill-chunk", 32]
    with Server(
        build, f"embedder={write_embedder(source, folder / 'embedder')}", *flags
    ) as running:
        yield running


def embed(server, texts, **fields):
    response = server.post("/v1/embeddings", {"input": texts} | fields)
    assert response.status == 200, response.text
    assert [item["index"] for item in response.json["data"]] == list(range(len(texts)))
    return [item["embedding"] for item in response.json["data"]]


def test_every_form_of_an_input_gives_the_same_vector(server):
    """The package asks for base64, for LlamaIndex and LangChain too, and with OpenAI's name."""
    create = server.client.embeddings.create
    whole = create(model="text-embedding-ada-002", input=TEXTS)
    vectors = [item.embedding for item in whole.data]
    ids = [[*text.encode(), END] for text in TEXTS]
    assert whole.model == "embedder" and whole.usage.prompt_tokens == sum(map(len, ids))
    assert len({tuple(vector) for vector in vectors}) == len(TEXTS)
    assert [math.hypot(*vector) for vector in vectors] == pytest.approx([1] * len(TEXTS))
    assert server.post("/tokenize", {"content": TEXTS[0]}).json["tokens"] == ids[0]
    for one in (TEXTS[1], ids[1]):
        assert create(model="any", input=one).data[0].embedding == vectors[1]
    assert embed(server, ids) == [pytest.approx(vector, rel=1e-8) for vector in vectors]
    assert embed(server, ["oak"], prompt_name="query") == embed(server, ["Q: oak"])
    short = create(model="any", input=TEXTS[0], dimensions=5).data[0].embedding
    assert short == pytest.approx([value / math.hypot(*vectors[0][:5]) for value in vectors[0][:5]])


def test_the_tiktoken_ids_that_langchain_sends_by_default_are_refused(server):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        server.client.embeddings.create(model="text-embedding-ada-002", input=[[64, 220, 16]])


def test_a_long_input_is_refused_by_its_index_or_cut_on_request(server):
    long = "abcdefg" * LONGEST
    error = server.post("/v1/embeddings", {"input": ["a"] * 200 + [long]}).json["error"]
    assert (error["param"], error["code"]) == ("input[200]", "context_length_exceeded")
    assert embed(server, [long], truncate_prompt_tokens=4) == embed(server, ["abc"])
    assert embed(server, [long], truncate="START") == embed(server, [long[1 - LONGEST :]])


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/rerank", {}),
        ("/v1/rerank", {"documents": [{"text": text, "id": "1"} for text in DOCUMENTS]}),
        ("/v2/rerank", {"model": "rerank-v3.5", "max_tokens_per_doc": 4000, "priority": 3}),
    ],
)
def test_documents_come_back_best_first_as_coheres_clients_ask(server, route, fields):
    def results(**more):
        return server.post(route, {"query": "wood", "documents": DOCUMENTS} | fields | more).json[
            "results"
        ]

    alone = [results(documents=[text])[0]["relevance_score"] for text in DOCUMENTS]
    order = sorted(range(len(DOCUMENTS)), key=lambda index: -alone[index])
    assert all(0 < score < 1 for score in alone) and len(set(alone)) == len(alone)
    assert results() == [{"index": index, "relevance_score": alone[index]} for index in order]
    [best] = results(top_n=1, return_documents=True)
    assert best["document"]["text"] == DOCUMENTS[order[0]]


@pytest.mark.parametrize(("role", "phase"), [("tokenizer", "tokenizing"), ("prefill", "prefill")])
def test_a_request_outlives_a_service(server, role, phase):
    texts = [f"passage {i}" for i in range(150)]
    expected, tokens = embed(server, texts), server.metric("coppice_prompt_tokens_total")
    with ThreadPoolExecutor(1) as pool, server.paused(role):
        vectors = pool.submit(embed, server, texts)
        wait_until(lambda: server.metric("coppice_requests_active", phase=phase), phase)
        for pid in server.pids(role):
            os.kill(pid, signal.SIGKILL)
    assert vectors.result() == expected
    assert server.metric("coppice_prompt_tokens_total") - tokens == len(" ".join(texts)) + 1
    server.wait_for_health(200)


def test_a_client_that_leaves_cancels_its_request(server):
    with server.paused("prefill"):
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", "/v1/embeddings", '{"input": "a"}')
            wait_until(lambda: server.metric("coppice_requests_active", phase="prefill"), "a pass")
        wait_until(lambda: server.metric("coppice_requests_total", outcome="cancelled"), "its end")
    assert embed(server, ["a"])
