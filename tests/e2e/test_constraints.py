"""Constraints through the real server. The models are random, so only the masks keep them right."""

import json
import re

import openai
import pytest
from jsonschema import validate

from harness import Server
from scripted import Script

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "size": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 40}, {"type": "null"}]},
        "marks": {"type": "array", "items": {"$ref": "#/$defs/mark"}, "maxItems": 2},
    },
    "required": ["name", "size", "marks"],
    "$defs": {"mark": {"enum": ["up", "down"]}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": "make", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "rest"}},
]
MAKE = {"type": "function", "function": {"name": "make"}}

TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
CALL
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
<think>
{% if enable_thinking is false %}
</think>

{% endif %}{% endif %}"""
CALLS = {
    "xml": "<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>",
    "json": '{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}',
}


@pytest.fixture(scope="module")
def serve(build, random_model, tmp_path_factory):
    def server(form, *flags, model=None):
        template = tmp_path_factory.mktemp("templates") / "chat.jinja"
        template.write_text(TEMPLATE.replace("CALL", CALLS[form]))
        options = ["--chat-template", template, "--context", 1024]
        return Server(build, model or random_model("hybrid"), *options, *flags)

    return server


@pytest.fixture(scope="module", params=["xml", "json"])
def server(request, serve):
    with serve(request.param, "--backend", "cpu", "--draft-tree", "8/2/16") as running:
        yield running


def ask(server, budget=None, question="Go.", **fields):
    """Thinks only if it has a budget."""
    extra = {"chat_template_kwargs": {"enable_thinking": budget is not None}}
    extra |= {} if budget is None else {"thinking_token_budget": budget}
    extra |= fields.pop("extra_body", {})
    messages = [{"role": "user", "content": question}]
    fields = {"max_tokens": 600, "temperature": 1, "seed": 0} | fields
    return server.client.chat.completions.create(
        model="any", messages=messages, extra_body=extra, **fields
    )


def content_of(reply):
    assert reply.choices[0].finish_reason == "stop"
    return json.loads(reply.choices[0].message.content)


def only_call(reply):
    (choice,) = reply.choices
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    (call,) = choice.message.tool_calls
    return call.function.name, json.loads(call.function.arguments)


def reasoning_of(reply):
    return getattr(reply.choices[0].message, "reasoning_content", None) or ""


@pytest.mark.parametrize("budget", [None, 0, 9])
def test_an_answer_fits_its_schema(server, budget):
    for seed in range(3):
        reply = ask(server, budget, response_format=FORMAT, seed=seed)
        validate(content_of(reply), SCHEMA)
        assert bool(reasoning_of(reply)) == bool(budget)


@pytest.mark.parametrize("budget", [None, 0, 9])
def test_an_answer_matches_its_regex(server, budget):
    regex = r"\n? (<think>|é{1,3} )\d{2}\n"
    for seed in range(3):
        reply = ask(server, budget, seed=seed, extra_body={"structured_outputs": {"regex": regex}})
        assert re.fullmatch(regex, reply.choices[0].message.content)
        assert reply.choices[0].finish_reason == "stop"
        assert bool(reasoning_of(reply)) == bool(budget)


def test_a_regex_holds_a_completion_too_but_no_calls(server):
    regex = {"guided_regex": r"\n[a-c]{3}"}
    reply = server.post("/v1/completions", {"prompt": "a"} | regex).json
    assert re.fullmatch(regex["guided_regex"], reply["choices"][0]["text"])
    with pytest.raises(openai.BadRequestError, match="guided_regex.*with tools"):
        ask(server, tools=TOOLS, extra_body=regex)


def test_json_mode_gives_an_object(server):
    closers = {str(ord(byte)): 8 for byte in '"}]'}
    reply = ask(server, response_format={"type": "json_object"}, logit_bias=closers)
    assert isinstance(content_of(reply), dict)


@pytest.mark.parametrize("budget", [None, 5])
def test_required_and_named_calls_are_valid(server, budget):
    fields = {"tools": TOOLS, "parallel_tool_calls": False}
    for seed in range(2):
        name, arguments = only_call(ask(server, budget, **fields, tool_choice=MAKE, seed=seed))
        assert name == "make"
        validate(arguments, SCHEMA)
        name, arguments = only_call(
            ask(server, budget, **fields, tool_choice="required", seed=seed)
        )
        validate(arguments, {"make": SCHEMA, "rest": {"const": {}}}[name])


def test_a_constrained_call_that_is_cut_short_says_so(server):
    reply = ask(server, tools=TOOLS, tool_choice=MAKE, max_tokens=45)
    assert reply.choices[0].finish_reason == "length"


def test_a_model_that_never_stops_thinking_answers_at_the_budget(server):
    fields = {"logit_bias": {str(ord("x")): 100}, "max_tokens": 64}
    reply = ask(server, 16, **fields)
    assert reasoning_of(reply) == "x" * 16
    assert reply.choices[0].message.content == "x" * (64 - 16 - len("\n</think>\n\n"))


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": {"a": {"contains": {}}}}, "'contains' at #/properties/a"),
        ({"properties": {"a": {"pattern": r"(a)\1"}}}, "'pattern' at #/properties/a"),
        ({"not": {"multipleOf": 2}}, "'not' at #"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(server, schema, named):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    strict = tool | {"function": tool["function"] | {"strict": True}}
    for fields in (
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": schema},
            }
        },
        {"tools": [strict]},
    ):
        with pytest.raises(openai.BadRequestError, match=named):
            ask(server, **fields)
    assert ask(server, tools=[tool], tool_choice="required", max_tokens=1).choices


def replies(server, count):
    """Greedy and sampled, each with the end of thinking at another place in its rounds."""
    return [
        ask(server, budget, response_format=FORMAT, temperature=budget % 2)
        for budget in range(count)
    ]


def check_same_text(drafted, plain):
    for with_tree, without in zip(drafted, plain, strict=True):
        assert with_tree.choices[0].message == without.choices[0].message
        validate(content_of(with_tree), SCHEMA)
    assert sum(reply.timings["draft_n_accepted"] for reply in drafted) > 0
    assert sum(reply.timings["draft_n"] for reply in plain) == 0


def test_tree_speculation_leaves_constrained_text_alone(serve):
    with serve("xml", "--backend", "cpu", "--draft-tree", "8/2/16") as server:
        drafted = replies(server, 4)
    with serve("xml", "--backend", "cpu", "--speculation", "off") as server:
        check_same_text(drafted, replies(server, 4))


@pytest.fixture(scope="module")
def emulated(build):
    library = build / "tests/libcoppice-simt.so"
    return ["--backend", "cuda", "--cuda-library", library, "--quant", "nvfp4"]


@pytest.fixture(scope="module")
def brace_model(random_model, tmp_path_factory):
    """Its logits all tie, so it writes the lowest id that it may, and its head drafts the lowest
    two. Those are { and </think>."""
    folder = Script(random_model("hybrid"), tmp_path_factory.mktemp("braces"), []).folder
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    letters = {id: letter for letter, id in vocab.items()}
    vocab |= {"{": 0, letters[0]: ord("{"), "</think>": 1, letters[1]: 259}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_draft_that_spans_the_end_of_thinking_opens_one_brace(
    serve, brace_model, emulated, backend
):
    flags = emulated if backend == "cuda" else ["--backend", "cpu"]
    empty = {"type": "json_schema", "json_schema": {"name": "empty", "schema": {"const": {}}}}
    with serve("xml", *flags, "--draft-tree", "4/2/31", model=brace_model) as server:
        reply = ask(server, 2, response_format=empty, temperature=0)
    assert (reasoning_of(reply), reply.choices[0].message.content) == ("{{", "{}")
    # One round accepts the second { and adds the newline. The next accepts </think> but not the
    # { below it, which a later one accepts after the two newlines.
    assert (reply.timings["rounds"], reply.timings["draft_n_accepted"]) == (5, 3)


def test_sampling_under_masks_on_the_cuda_backend(serve, emulated):
    schema = {"type": "array", "items": {"enum": [1, 23, None]}, "minItems": 2, "maxItems": 3}
    fields = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }
    with serve("xml", *emulated, "--draft-tree", "2/2/4") as server:
        reply = ask(server, **fields, logit_bias={str(ord("\n")): -100})
    validate(content_of(reply), schema)
    assert reply.timings["draft_n"] > 0
