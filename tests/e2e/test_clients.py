"""What clients do beside asking for a reply: stored responses, truncation, the model routes, and
the ways in which they spell a URL or send a body."""

import gzip
import json
import socket
from http.client import HTTPConnection

import anthropic
import openai
import pytest

from dialects import Messages
from harness import TIMEOUT, Response, Server
from streams import LETTERS

CONTEXT = 1024
NAME = "acme/Gardener:2b"
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
SHORT = {"max_output_tokens": 6, "temperature": 0, "logit_bias": LETTERS}
BODY = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}).encode()


@pytest.fixture(scope="module")
def server(build, random_model):
    flags = ["--backend", "cpu", "--context", CONTEXT, "--threads", 1]
    with Server(build, f"{NAME}={random_model('attention')}", *flags) as running:
        yield running


def user(text):
    return {"role": "user", "content": text}


def create(client, **fields):
    return client.responses.create(model="any", extra_body=SHORT, **fields)


def substance(response):
    return response.output_text, response.usage.input_tokens


# Stored responses


def test_a_conversation_goes_on_from_an_id_as_from_its_whole_history(server):
    client = server.client
    first = create(client, input="Oak?", instructions="Not carried over.")
    second = list(create(client, input="Ash?", previous_response_id=first.id, stream=True))[-1]
    second = second.response
    assert second.previous_response_id == first.id
    assert client.responses.retrieve(second.id).to_dict() == second.to_dict()

    client.responses.delete(first.id)
    third = create(client, input="Elm?", previous_response_id=second.id, instructions="Be brief.")
    history = [user("Oak?"), *first.output, user("Ash?"), *second.output, user("Elm?")]
    assert substance(third) == substance(create(client, input=history, instructions="Be brief."))
    history[3] = {"type": "item_reference", "id": second.output[0].id}
    assert substance(third) == substance(create(client, input=history, instructions="Be brief."))


def test_only_its_own_key_finds_a_response_and_only_while_it_is_stored(server):
    mine, other = server.client, server.client.with_options(api_key="another")
    kept, deleted = create(mine, input="a"), create(mine, input="b")
    unstored = create(mine, input="c", store=False)
    mine.responses.delete(deleted.id)
    for client, response in (other, kept), (mine, deleted), (mine, unstored):
        with pytest.raises(openai.BadRequestError, match="not found") as refusal:
            create(client, input="d", previous_response_id=response.id)
        assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError):
            create(client, input=[{"id": response.output[0].id}])
        for ask in client.responses.retrieve, client.responses.delete:
            with pytest.raises(openai.NotFoundError):
                ask(response.id)
    assert mine.responses.retrieve(kept.id).output_text == kept.output_text
    assert kept.id[-16:] not in server.get("/status").text + server.log


# Lengths

SYSTEM = {"role": "system", "content": "Be brief."}


def turns(count):
    return [
        {"role": role, "content": f"{role} {i} " + "x" * 20}
        for i in range(count)
        for role in ("user", "assistant")
    ]


def calls(count):
    return [
        {"type": kind, "call_id": f"c{i}", "name": "f", "arguments": "{}", "output": "y" * i}
        for i in range(count)
        for kind in ("function_call", "function_call_output")
    ]


@pytest.mark.parametrize(
    ("kept", "history"),
    [([SYSTEM], turns(30) + [user("Last")]), ([SYSTEM, user("The task")], calls(30))],
    ids=["chat", "agent"],
)
def test_truncation_drops_the_oldest_turns_and_no_more_than_a_step(server, kept, history):
    client = server.client
    with pytest.raises(openai.BadRequestError, match="maximum context"):
        create(client, input=kept + history)
    cut = create(client, input=kept + history, truncation="auto")
    assert CONTEXT / 8 < cut.usage.input_tokens < CONTEXT
    counts = {
        client.responses.input_tokens.count(input=kept + history[start:]).input_tokens: start
        for start in range(0, len(history), 2)
    }
    same = create(client, input=kept + history[counts[cut.usage.input_tokens] :])
    assert substance(cut) == substance(same)
    assert same.usage.input_tokens_details.cached_tokens == same.usage.input_tokens - 1


def test_a_long_stored_conversation_is_cut_but_a_last_message_never_is(server):
    first = create(server.client, input=turns(1000) + [user("Oak?")], truncation="auto")
    second = create(server.client, input="Ash?", previous_response_id=first.id, truncation="auto")
    assert second.usage.input_tokens < CONTEXT
    with pytest.raises(openai.BadRequestError, match="maximum context"):
        create(server.client, input=turns(2) + [user("x" * CONTEXT)], truncation="auto")


def test_a_message_of_no_tokens_fills_the_cache(server):
    asked = {"model": "any", "messages": [user("Warm this prompt up.")]}
    messages = Messages(server).client.messages
    empty = messages.create(max_tokens=0, **asked)
    assert (empty.content, empty.stop_reason, empty.usage.output_tokens) == ([], "max_tokens", 0)
    assert messages.create(max_tokens=1, **asked).usage.input_tokens == 1


# Models


def test_each_vendors_client_lists_and_retrieves_the_model_by_its_given_name(server):
    vendors = [
        (server.client, openai.types.Model, openai.NotFoundError),
        (Messages(server).client, anthropic.types.ModelInfo, anthropic.NotFoundError),
    ]
    for client, shape, missing in vendors:
        (model,) = client.models.list()
        assert shape.model_validate(model.to_dict()).id == NAME
        assert client.models.retrieve(NAME) == model
        with pytest.raises(missing, match=NAME):
            client.models.retrieve("another")
    assert model.max_input_tokens == CONTEXT
    assert list(client.models.list(limit=1, after_id=NAME)) == []
    assert server.get(f"/v1/models/{NAME}/").json["id"] == NAME
    assert server.post(CHAT, BODY).json["model"] == NAME


# URLs and bodies


def test_a_sloppy_url_works_or_is_told_the_right_one(server):
    for path in CHAT + "/", "/v1//chat/completions", "/v1" + CHAT, CHAT + "?api-version=1":
        assert server.post(path, BODY).json["object"] == "chat.completion"
    assert server.post("/v1/v1/messages?beta=true", BODY).json["type"] == "message"
    for path, meant in [
        ("/chat/completions", CHAT),
        ("/" + CHAT, CHAT),
        (CHAT + "/chat/completions", CHAT),
        ("/messages", "/v1/messages"),
        ("/v1/tokenize", "/tokenize"),
        ("/v1/metrics", "/metrics"),
    ]:
        reply = server.post(path, BODY)
        assert reply.status == 404 and f"mean {meant}?" in reply.json["error"]["message"]
    assert server.post(RESPONSES + "/compact", {}).status == 404
    assert server.post(RESPONSES + "/resp_1", {}).headers["Allow"] == "GET, DELETE"


def test_a_body_is_read_however_it_is_sent_or_refused_for_its_encoding(server):
    assert server.post(CHAT, b"\xef\xbb\xbf" + BODY).status == 200
    for body, headers, cause in [
        (gzip.compress(BODY), {"Content-Encoding": "gzip"}, "gzip"),
        (BODY.decode().encode("utf-16"), {}, "UTF-16"),
        (BODY.decode().encode("utf-16-be"), {}, "UTF-16"),
    ]:
        reply = server.post(CHAT, body, headers)
        assert reply.status == 415 and cause in reply.json["error"]["message"]

    connection = HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT)
    connection.request("POST", CHAT, iter([BODY[:9], BODY[9:]]))  # chunked, and of no type
    assert Response.read(connection.getresponse()).status == 200
    connection.close()

    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(BODY)}\r\n"
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT) as raw:
        raw.sendall(f"{head}Expect: 100-continue\r\nConnection: close\r\n\r\n".encode())
        with raw.makefile("rb") as lines:
            assert b" 100 " in lines.readline()
            raw.sendall(BODY)
            assert b" 200 " in lines.read()
