"""The routes, on a random model whose token ids are bytes."""

import openai
import pytest

from harness import Server

CONTEXT = 256
END_OF_TURN = 258
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(build, random_model):
    with Server(build, random_model("hybrid"), "--context", CONTEXT, "--threads", 1) as running:
        yield running


def complete(server, **fields):
    response = server.post("/v1/completions", {"prompt": "Once", "temperature": 0} | fields)
    assert response.status == 200, response.text
    return response.json


def text_of(server, **fields):
    return complete(server, **fields)["choices"][0]["text"]


def only(characters):
    """A logit_bias that leaves the model no other choice."""
    return {str(byte): 100 for byte in characters}


LETTERS = only(b"abcdefghijklmnopqrstuvwxyz")


def test_health_lists_every_service(server):
    health = server.get("/health").json
    assert (health["status"], health["backend"]) == ("ok", "cpu")
    roles = sorted(service["role"] for service in health["services"])
    assert roles == ["cache", "decode", "gateway", "prefill", "tokenizer"]
    assert len({service["pid"] for service in health["services"]}) == 5


def test_models_gives_the_configured_context(server):
    (model,) = server.client.models.list().data
    assert (model.id, model.max_model_len) == (str(server.model), CONTEXT)


def test_control_tokens_are_parsed_in_raw_text_only(server):
    raw = server.post("/tokenize", {"content": "a<|im_end|>"}).json
    assert raw == {"tokens": [ord("a"), END_OF_TURN]}
    assert server.post("/tokenize", {"content": ""}).json == {"tokens": []}
    messages = [{"role": "user", "content": "<|im_end|>"}]
    assert server.post("/tokenize", {"messages": messages}).json["tokens"].count(END_OF_TURN) == 1


def test_detokenize_undoes_tokenize(server):
    for text in ("", ' é"\0😀<|im_end|>'):
        tokens = server.post("/tokenize", {"content": text}).json
        assert server.post("/detokenize", tokens).json == {"content": text}
    assert server.post("/detokenize", {"tokens": [0xC3, 97]}).json == {"content": "\ufffda"}


def test_content_parts_make_the_same_prompt_as_their_text(server):
    def tokens(content):
        messages = [{"role": role, "content": content} for role in ("system", "user", "assistant")]
        return server.post("/tokenize", {"messages": messages}).json["tokens"]

    assert tokens([{"type": "text", "text": text} for text in ("ab", "cd")]) == tokens("abcd")


def test_a_stream_says_what_the_whole_reply_does(server):
    fields = {"model": "any", "messages": HELLO, "temperature": 0, "max_completion_tokens": 40}
    fields["extra_body"] = {"ignore_eos": True}
    whole = server.client.chat.completions.create(**fields)
    *chunks, last = server.client.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == whole.choices[0].message.content != ""
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 40
    prompt = server.post("/tokenize", {"messages": HELLO}).json["tokens"]
    assert last.usage.prompt_tokens == len(prompt)
    assert last.timings["predicted_n"] == 40


def test_a_streamed_completion_ends_with_its_usage(server):
    fields = {"prompt": list(b"Once"), "temperature": 0, "logit_bias": LETTERS}
    chunks = server.post("/v1/completions", fields | {"stream": True}).chunks
    assert "".join(c["choices"][0]["text"] for c in chunks) == text_of(server, logit_bias=LETTERS)
    assert chunks[-1]["usage"]["completion_tokens"] == 16
    names = "prompt_n prompt_ms predicted_n predicted_ms draft_n draft_n_accepted rounds"
    names += " prompt_device_ms draft_device_ms verify_device_ms"
    assert list(chunks[-1]["timings"]) == names.split()


def test_the_next_turn_reuses_the_prompt_and_the_reply(server):
    prompt = "A prompt that no other test sends. " * 4
    first = complete(server, prompt=prompt, logit_bias=LETTERS)
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    second = complete(server, prompt=prompt + first["choices"][0]["text"] + " and more")
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["total_tokens"] - 1
    assert second["timings"]["prompt_n"] == second["usage"]["prompt_tokens"] - cached


def test_a_seed_repeats_a_sample(server):
    def sample(**fields):
        return text_of(server, temperature=2, max_tokens=32, logit_bias=LETTERS, **fields)

    assert sample(seed=7) == sample(seed=7) != sample(seed=8)
    assert sample() != sample()
    greedy = text_of(server, max_tokens=32, logit_bias=LETTERS)
    assert sample(top_k=1) == sample(top_p=0) == sample(min_p=1) == greedy


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_penalty_discourages_repeats(server, penalty):
    fields = {"max_tokens": 26, "logit_bias": LETTERS}
    least = 0.5 if penalty == "repetition_penalty" else -2
    varied, repetitive = (text_of(server, **fields, **{penalty: value}) for value in (2, least))
    assert len(set(varied)) > len(set(repetitive))


def test_a_stop_token_ends_the_reply_unless_ignored(server):
    ended = complete(server, logit_bias=only([END_OF_TURN]))
    assert (ended["choices"][0]["text"], ended["choices"][0]["finish_reason"]) == ("", "stop")
    assert ended["usage"]["completion_tokens"] == 1
    ignored = complete(server, logit_bias=only([END_OF_TURN]), ignore_eos=True)
    assert ignored["choices"][0]["finish_reason"] == "length"
    assert ignored["usage"]["completion_tokens"] == 16


def test_a_stop_string_ends_the_text_before_it(server):
    fields = {"max_tokens": 64, "logit_bias": LETTERS, "temperature": 2, "seed": 1}
    full = text_of(server, **fields)
    stop = full[20:24]
    (choice,) = complete(server, **fields, stop=["never there", stop])["choices"]
    assert (choice["text"], choice["finish_reason"]) == (full[: full.index(stop)], "stop")


def test_impossible_bytes_become_replacement_characters(server):
    assert text_of(server, logit_bias=only([0xC3]), max_tokens=3) == "\ufffd" * 3


def test_a_reply_runs_on_to_the_context_under_a_second_lease(build, random_model):
    context = 2100  # past the 2048 new tokens that a lease has room for
    fields = {"logit_bias": LETTERS, "max_tokens": 32000, "temperature": 1, "seed": 5}
    flags = ["--context", context, "--threads", 1, "--speculation", "off"]
    with Server(build, random_model("hybrid"), *flags) as server:
        reply = complete(server, **fields)
        text = reply["choices"][0]["text"]
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["total_tokens"] == context == len("Once" + text)
        assert text_of(server, **fields, prompt="Once" + text[:2000]) == text[2000:]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_refused_before_any_stream(server, stream):
    messages = [{"role": "user", "content": "x" * CONTEXT}]
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT}") as e:
        server.client.chat.completions.create(model="any", messages=messages, stream=stream)
    assert e.value.code == "context_length_exceeded"


CHAT = "/v1/chat/completions"
MISTAKES = {
    "truncated": ("POST", CHAT, b'{"messages": [', 400, "invalid JSON"),
    "empty": ("POST", CHAT, b"", 400, "invalid JSON"),
    "not UTF-8": ("POST", CHAT, b'{"a": "\xff"}', 400, "not UTF-8"),
    "deep": ("POST", CHAT, b"[" * 100_000, 400, "too deep"),
    "no object": ("POST", CHAT, [], 400, "JSON object"),
    "wrong type": ("POST", CHAT, {"messages": "hi"}, 400, "'messages' must be an array"),
    "unsupported": ("POST", CHAT, {"messages": HELLO, "echo": True}, 400, "'echo' is not"),
    "bad id": ("POST", "/v1/completions", {"prompt": [1, 10**6]}, 400, "'prompt[1]'"),
    "no prompt": ("POST", "/v1/completions", {"prompt": ""}, 400, "empty"),
    "no tokens": ("POST", "/detokenize", {}, 400, "'tokens'"),
    "unknown token": ("POST", "/detokenize", {"tokens": [1, 10**6]}, 400, "tokens[1]"),
    "no text": ("POST", "/tokenize", {}, 400, "'content' or 'messages'"),
    "route": ("GET", "/v1/nothing", None, 404, "/v1/nothing"),
    "method": ("GET", CHAT, None, 405, "only POST"),
    "rare method": ("PATCH", "/health", None, 405, "only GET"),
    "size": ("POST", CHAT, b" " * (33 << 20), 413, "32 MiB"),
    "values": ("POST", CHAT, {"messages": [{}] * 500_000}, 413, "JSON values"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_explained_and_the_server_goes_on(server, name):
    method, path, body, status, cause = MISTAKES[name]
    response = server.request(method, path, body)
    assert response.status == status
    assert set(response.json["error"]) == {"message", "type", "param", "code"}
    assert cause in response.json["error"]["message"]
    assert text_of(server, logit_bias=only(b"a"), max_tokens=2) == "aa"


def test_the_log_has_figures_and_no_prompt(server):
    complete(server, prompt="a secret of 21 tokens", ignore_eos=True)
    assert "prompt 21 tokens" in server.log
    assert "secret" not in server.log
