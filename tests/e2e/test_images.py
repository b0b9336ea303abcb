"""Images from the request to the cache, on random models."""

import base64
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jinja2
import pytest
from tokenizers import Tokenizer

import small_vision
from harness import Server, wait_until
from small_vision import QWEN, SMOLVLM, image_part, picture

FLAGS = ("--backend", "cpu", "--context", 4096, "--threads", 1)
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(build, tmp_path_factory):
    """A hybrid model."""
    with Server(build, small_vision.save(tmp_path_factory.mktemp("qwen"), QWEN), *FLAGS) as running:
        yield running


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def file_of(part):
    return base64.b64decode(part["image_url"]["url"].partition(",")[2])


def ask(server, *messages, **more):
    body = {"messages": messages, "logprobs": True} | GREEDY | more
    response = server.post("/v1/chat/completions", body)
    assert response.status == 200, response.text
    return response.json


def scores(reply):
    return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_three_apis_make_one_prompt_of_images_in_messages_and_results(server):
    wide, small = image_part(picture(192, 64), "JPEG"), image_part(picture(64, 64), "WEBP")
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat = [
        user(text("Compare"), wide),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [small, text("and"), wide]},
    ]
    reply = ask(server, *chat)
    tokens = reply["usage"]["prompt_tokens"]
    assert reply["usage"]["prompt_tokens_details"]["image_tokens"] == 12 + 4 + 12
    assert reply["timings"]["images_encoded"] == 2
    assert server.metric("coppice_image_tokens_total") >= 28
    assert server.metric("coppice_images_encoded_total") >= 2
    assert server.metric("coppice_image_encode_seconds_total") > 0
    ids = server.post("/tokenize", {"messages": chat}).json["tokens"]
    assert (len(ids), ids.count(small_vision.id_of("<|image_pad|>"))) == (tokens, 28)

    def item(part):
        return {"type": "input_image", "image_url": part["image_url"]["url"]}

    responses = GREEDY | {
        "input": [
            user(text("Compare"), item(wide)),
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [item(small), text("and"), item(wide)],
            },
        ]
    }
    usage = server.post("/v1/responses", responses).json["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["image_tokens"]) == (tokens, 28)
    assert usage["input_tokens_details"]["cached_tokens"] > tokens - 30
    assert server.post("/v1/responses/input_tokens", responses).json["input_tokens"] == tokens

    def block(part):
        data = base64.b64encode(file_of(part)).decode()
        return {"type": "image", "source": {"type": "base64", "data": data}}

    result = [block(small), text("and"), block(wide)]
    messages = GREEDY | {
        "messages": [
            user(text("Compare"), block(wide)),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]},
            user({"type": "tool_result", "tool_use_id": "1", "content": result}),
        ]
    }
    assert server.post("/v1/messages", messages).json["usage"]["input_tokens"] < 30
    assert server.post("/v1/messages/count_tokens", messages).json["input_tokens"] == tokens


def test_text_that_spells_an_image_stays_text(server):
    spelled = "<|image_pad|> \ufffc"
    body = {"messages": [user(text(spelled), image_part(picture(64, 64)), text(spelled))]}
    ids = server.post("/tokenize", body).json["tokens"]
    assert ids.count(small_vision.id_of("<|image_pad|>")) == 4
    assert ids.count(small_vision.id_of("<|vision_start|>")) == 1


@pytest.mark.parametrize("kind, name", [(QWEN, "qwen3_6"), (SMOLVLM, "smolvlm")])
def test_the_real_templates_write_what_jinja_does(build, tmp_path, kind, name):
    """SmolVLM's takes only lists of parts, and puts no space before an image."""
    if not (templates := os.environ.get("COPPICE_TEST_TEMPLATES")):
        pytest.skip("COPPICE_TEST_TEMPLATES is not set")
    template, model = Path(templates) / f"{name}.jinja", small_vision.save(tmp_path, kind)
    image = {"type": "image", "image": image_part(picture(56, 56))["image_url"]["url"]}
    messages = [user(image, text(" a "), image), {"role": "assistant", "content": [text("b")]}]
    messages += [user(text("c")), {"role": "assistant", "content": [text("d")]}]
    messages.append(user(text("e"), image))
    if kind == QWEN:
        call = {"type": "function", "function": {"name": "look", "arguments": {}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": [text("f"), image]})
    jinja = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    prompt = jinja.from_string(template.read_text()).render(
        messages=messages, add_generation_prompt=True
    )
    border = "<fake_token_around_image>"
    prompt = prompt.replace("<image>", f"{border}<global-img>{'<image>' * 4}{border}")
    prompt = prompt.replace("<|image_pad|>", "<|image_pad|>" * 4)
    expected = Tokenizer.from_file(str(model / "tokenizer.json")).encode(prompt).ids
    flags = ("--chat-template", template, "--max-image-tokens", 4)
    with Server(build, model, *FLAGS, *flags) as server:
        assert server.post("/tokenize", {"messages": messages}).json["tokens"] == expected


def test_twenty_turns_take_all_earlier_ones_from_the_cache(server):
    history, earlier = [], 0
    for turn in range(20):
        history.append(user(image_part(picture(128, 96, seed=100 + turn)), text(f"Step {turn}")))
        reply = ask(server, *history)
        assert cached(reply) >= earlier - 1 and reply["timings"]["images_encoded"] == 1
        earlier = reply["usage"]["prompt_tokens"]
        history.append({"role": "assistant", "content": "Done."})
    assert scores(reply) == scores(ask(server, *history[:-1], cache_salt="cold"))


def test_another_question_starts_after_the_picture(server):
    part = image_part(picture(320, 320, seed=1))
    ask(server, user(part, text("What is this?")))
    assert cached(ask(server, user(part, text("Where is it?")))) >= 100
    elsewhere = user(text("And here?"), part)
    assert ask(server, elsewhere)["timings"]["images_encoded"] == 0
    assert ask(server, elsewhere, cache_salt="a tenant")["timings"]["images_encoded"] == 1


def test_other_pixels_share_no_kv_in_memory_or_on_disk(build, tmp_path):
    model = small_vision.save(tmp_path / "model", SMOLVLM)
    image = picture(168, 168)
    first = user(image_part(image), text("x" * 70))
    image.putpixel((0, 0), (255, 255, 255))
    second = user(image_part(image), text("x" * 70))
    with Server(build, model, *FLAGS, "--disk-cache", tmp_path / "cache") as server:
        ids = server.post("/tokenize", {"messages": [first]}).json["tokens"]
        start = ids.index(small_vision.id_of("<image>"))
        original = ask(server, first)
        server.stop()
        server.start()  # whose first image gets the id that the other had
        changed = ask(server, second)
        assert cached(changed) == 0 and scores(changed) != scores(original)
        again = ask(server, first)
        assert cached(again) >= 128 and again["timings"]["images_encoded"] == 0
        assert scores(again) == scores(original)
        image.putpixel((1, 0), (255, 255, 255))
        assert cached(ask(server, user(image_part(image), text("x" * 70)))) == start


@pytest.mark.parametrize("stream", [False, True])
def test_an_image_that_only_decoding_shows_to_be_broken_gets_a_400(server, stream):
    whole = image_part(picture(64, 64, seed=2))
    cut = {"type": "image_url", "image_url": base64.b64encode(file_of(whole)[:-500]).decode()}
    body = {"messages": [user(whole, text("x" * 300), cut)], "stream": stream, "n": 2}
    response = server.post("/v1/chat/completions", body | GREEDY)
    assert response.status == 400
    assert response.json["error"]["param"] == "messages[0].content[2]"
    assert "ends early" in response.json["error"]["message"]
    server.wait_for_no_leases()


def test_a_history_that_is_cut_loses_the_images_of_its_oldest_turns(server):
    def shown(seed):
        return user(
            {
                "type": "input_image",
                "image_url": image_part(picture(64, 64, seed))["image_url"]["url"],
            }
        )

    def usage(*items):
        body = {"input": items, "truncation": "auto"} | GREEDY
        return server.post("/v1/responses", body).json["usage"]

    cut = usage(shown(1), {"role": "assistant", "content": "x" * 40_000}, shown(2))
    alone = usage(shown(2))
    assert cut["input_tokens"] == alone["input_tokens"]
    assert (
        alone["input_tokens_details"]["cached_tokens"]
        > alone["input_tokens_details"]["image_tokens"]
    )


def test_a_workers_death_loses_no_image(server):
    message = user(image_part(picture(640, 480, seed=3)), text("Describe it."))
    server.wait_for_no_leases()
    with ThreadPoolExecutor() as pool, server.paused("prefill"):
        (worker,) = server.pids("prefill")
        asked = pool.submit(ask, server, message)
        wait_until(lambda: server.metric("coppice_pool_slots", state="leased"), "the lease")
        os.kill(worker, signal.SIGKILL)
    assert scores(asked.result()) == scores(ask(server, message, cache_salt="undisturbed"))


def test_a_body_of_images_may_be_larger_than_one_of_text(server):
    padded = base64.b64encode(file_of(image_part(picture(64, 64))) + bytes(13 << 20)).decode()
    body = json.dumps({"messages": [user(*[{"type": "image", "data": padded}] * 2)]}).encode()
    assert len(body) > 32 << 20 and server.post("/tokenize", body).status == 200


def test_coppice_chat_attaches_images(build, server, tmp_path):
    def chat(*flags):
        command = [build / "bin/coppice", "chat", "--url", server.url, "--max-tokens", "1", *flags]
        return subprocess.run(command, input=b"What are they?", capture_output=True, check=False)

    picture(64, 64).save(tmp_path / "a b.png")
    picture(96, 64).save(tmp_path / "c.jpg")
    before = server.metric("coppice_image_tokens_total")
    assert chat("--image", tmp_path / "a b.png", "--image", tmp_path / "c.jpg").returncode == 0
    assert server.metric("coppice_image_tokens_total") == before + 4 + 6
    refused = chat("--image", __file__)
    assert refused.returncode == 1 and b"is no JPEG, PNG or WebP" in refused.stderr
