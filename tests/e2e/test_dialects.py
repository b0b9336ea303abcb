"""Responses and Messages through their official clients, on a random model whose ids are bytes."""

import json
import re

import anthropic
import openai
import pytest

from dialects import Messages, Responses, events_of
from harness import Server

CONTEXT = 2048
KEY = "sesame"
HELLO = [{"role": "user", "content": "Hello"}]
TOO_LONG = [{"role": "user", "content": "x" * CONTEXT}]
LETTERS = {"logit_bias": {str(byte): 100 for byte in b"abcdefghijklmnopqrstuvwxyz"}}
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}, "wet": {"type": "boolean"}},
    "required": ["colour", "wet"],
    "additionalProperties": False,
}
TOOLS = [
    {"name": "wait", "parameters": {"type": "object"}},
    {"name": "paint", "parameters": COLOUR},
]

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(build, random_model):
    flags = ["--context", CONTEXT, "--threads", 1, "--api-key", KEY]
    with Server(build, random_model("hybrid"), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def messages(server):
    return Messages(server, KEY)


@pytest.fixture(scope="module", params=["responses", "messages"])
def api(request, server, messages):
    return messages if request.param == "messages" else Responses(server)


def is_colour(value):
    return value["colour"] in ("red", "blue") and isinstance(value["wet"], bool)


@both_ways
def test_the_reply_is_that_of_the_same_chat(server, api, stream):
    chat = {"messages": [{"role": "system", "content": "Be brief."}, *HELLO], "temperature": 0}
    expected = server.post("/v1/chat/completions", chat | LETTERS | {"max_tokens": 12}).json
    reply = api.ask(HELLO, stream, system="Be brief.", limit=12, **LETTERS)
    assert reply.text == expected["choices"][0]["message"]["content"]
    assert (reply.cut, reply.reply_tokens) == (True, 12)
    assert reply.prompt_tokens == expected["usage"]["prompt_tokens"]
    assert reply.prompt_tokens == api.count(HELLO, system="Be brief.")
    assert 0 < reply.cached_tokens <= reply.prompt_tokens


def test_a_forced_call_is_typed_and_its_turn_is_cached(api):
    options = {"tools": TOOLS, "parallel_tool_calls": False, **api.force("paint")}
    first = api.ask(HELLO, **options)
    ((name, arguments),) = first.calls
    assert name == "paint" and is_colour(arguments)
    assert api.ask(HELLO, True, **options).substance == first.substance
    second = api.ask(HELLO + api.follow(first, "done"), **options)
    assert second.cached_tokens >= first.prompt_tokens - 1


@both_ways
def test_a_call_cut_short_is_not_given_as_one(api, stream):
    options = {"tools": TOOLS, **api.force("paint")}
    tokens = api.ask(HELLO, **options).reply_tokens
    # In either form of call, the limit then falls within the arguments.
    reply = api.ask(HELLO, stream, limit=tokens - 30, **options)
    assert (reply.cut, reply.calls, reply.text) == (True, [], "")


@both_ways
def test_structured_output_meets_its_schema(api, stream):
    reply = api.ask(HELLO, stream, **api.schema(COLOUR))
    assert not reply.cut and is_colour(json.loads(reply.text))


def test_a_schema_that_cannot_be_enforced_is_refused_under_its_own_name(api):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as refusal:
        api.ask(HELLO, **api.schema({"$ref": "#/missing"}))
    assert re.search(r"'(text|output_config)\.format\.schema", refusal.value.message)


@both_ways
def test_a_stop_sequence_is_named(messages, stream):
    text = messages.ask(HELLO, limit=12, **LETTERS).text
    reply = messages.ask(HELLO, stream, stop_sequences=["?", text[5:7]], **LETTERS)
    assert reply.text == text[: text.index(text[5:7])]
    assert (reply.raw.stop_reason, reply.raw.stop_sequence) == ("stop_sequence", text[5:7])


def test_a_prefilled_reply_goes_on_from_its_text(messages):
    text = messages.ask(HELLO, limit=12, **LETTERS).text
    begun = [*HELLO, {"role": "assistant", "content": text[:5]}]
    assert messages.ask(begun, limit=7, **LETTERS).text == text[5:]


def test_a_nonce_in_the_billing_line_does_not_defeat_the_cache(messages):
    def ask(nonce):
        lines = [f"x-anthropic-billing-header: cc_version=2; cch={nonce};", "Be kind. " * 20]
        return messages.ask(HELLO, system=[{"type": "text", "text": t} for t in lines], limit=1)

    assert ask("aaaaa").cached_tokens < 20
    again = ask("bbbbb")
    assert again.cached_tokens >= again.prompt_tokens - 1


def test_a_moved_cache_mark_and_a_late_system_message_cost_only_what_follows(messages):
    text = "Count the sheep. " * 10
    marked = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]
    first = messages.ask([{"role": "user", "content": marked}], limit=4, **LETTERS)
    history = [
        {"role": "user", "content": text},
        {"role": "assistant", "content": first.text},
        {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "x"}}]},
        {"role": "system", "content": "It is late."},
        *HELLO,
    ]
    assert messages.ask(history, limit=1).cached_tokens >= first.prompt_tokens - 1


def test_a_tool_loaded_by_a_search_costs_only_what_follows_and_can_be_called(server):
    api = Responses(server)
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    found = {"type": "namespace", "name": "art", "tools": [{"type": "function"} | TOOLS[1]]}
    found["description"] = "Pictures."
    first = api.ask(HELLO, tools=[search], limit=1)
    common = {"call_id": "1", "execution": "client"}
    history = [
        *HELLO,
        common | {"type": "tool_search_call", "arguments": {}},
        common | {"type": "tool_search_output", "tools": [found]},
    ]
    choice = {"type": "function", "namespace": "art", "name": "paint"}
    second = api.ask(history, True, tools=[search], tool_choice=choice)
    assert second.cached_tokens >= first.prompt_tokens - 1
    (call,) = second.raw.output
    assert (call.namespace, call.name) == ("art", "paint") and is_colour(second.calls[0].arguments)


@both_ways
def test_overflow_has_the_words_that_clients_compact_on(server, messages, stream):
    with pytest.raises(openai.BadRequestError, match="maximum context length") as refusal:
        Responses(server).ask(TOO_LONG, stream)
    assert refusal.value.code == "context_length_exceeded"
    words = f"prompt is too long: {messages.count(TOO_LONG)} tokens > {CONTEXT - 1} maximum"
    with pytest.raises(anthropic.BadRequestError, match=words):
        messages.ask(TOO_LONG, stream)


def test_each_event_is_named_after_its_type(server, api):
    body = {"input": HELLO, "messages": HELLO, "max_tokens": 3, "max_output_tokens": 3}
    events = events_of(server.post(api.path, body | LETTERS | {"stream": True}))
    assert events[-1]["type"] in ("message_stop", "response.incomplete")


@pytest.mark.parametrize("limit", [32000, None])
def test_a_reply_that_fills_the_context_says_so(messages, limit):
    nearly = [{"role": "user", "content": "x" * (CONTEXT - 100)}]
    reply = messages.ask(nearly, max_tokens=limit, **LETTERS)
    assert reply.raw.stop_reason == "model_context_window_exceeded"
    assert reply.prompt_tokens + reply.reply_tokens == CONTEXT


def test_every_refusal_under_messages_has_anthropics_shape(server):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        Messages(server, "wrong").ask(HELLO)
    assert refusal.value.body["error"]["type"] == "authentication_error"
    for response, kind in [
        (server.post("/v1/messages?beta=true", b"{"), "invalid_request_error"),
        (server.post("/v1/messages/batches", {}), "not_found_error"),
    ]:
        assert (response.json["type"], response.json["error"]["type"]) == ("error", kind)


def test_silence_is_filled_with_events_that_clients_count(server, api):
    body = {"input": HELLO, "messages": HELLO, "max_tokens": 1, "max_output_tokens": 1}
    wanted, count = {
        Messages: (b"event: ping\n", 1),
        Responses: (b"event: response.in_progress\n", 2),
    }[type(api)]
    with server.paused("decode"):
        opened = server.open("POST", api.path, body | {"stream": True})
        while count:
            line = opened.readline()
            assert line
            count -= line == wanted
    with opened:
        assert re.search(rb"event: (message_stop|response\.(incomplete|completed))", opened.read())
