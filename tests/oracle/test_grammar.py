"""Constraints against `jsonschema`: what they allow is valid, and what is valid they allow."""

import datetime
import decimal
import enum
import itertools
import json
import random
import re
from typing import Annotated, Literal

import pydantic
import pytest
import regex
from jsonschema import Draft202012Validator as Validator

from grammar_driver import calls_required, grammar_driver, parsed, write_call


@pytest.fixture(scope="module")
def ask(build):
    with grammar_driver(build) as asker:
        yield asker


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


def a_set(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(gt=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: float | None = pydantic.Field(None, ge=0.1, lt=90.5)


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    name: str = pydantic.Field(min_length=2, max_length=5, pattern=r"^[A-Z]")
    position: tuple[float, float]
    paint: dict[Colour, int] = {}
    notes: dict[str, list[str]] = {}
    built: datetime.date | None = None
    price: decimal.Decimal = decimal.Decimal(0)
    annex: "Home | None" = None
    tags: set[str] = set()
    rooms: dict[Annotated[str, pydantic.Field(pattern="^r[0-9]$")], set[int]] = {}


HOME = {"pet": {"kind": "cat", "lives": 9}, "name": "Lané", "position": [1e-05, -2]}
STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[a-z]{2,}$"
)

# A schema, and values that it admits.
CASES = {
    "anything": ({}, ["text"]),
    "object": ({"type": "object"}, [{}, {"a": [1, {"b": None}], "": -0.5}]),
    "string": (STRING, ["", "a\nb\n", '\t"\\é😀', 'puts("</parameter></tool_call>");', "1e5"]),
    "lengths": (STRING | {"minLength": 2, "maxLength": 3}, ["ab", "中😀\n"]),
    "pattern": (STRING | {"pattern": "^(ab|é+)[0-9]{2,3}$", "maxLength": 5}, ["ab123", "ééé12"]),
    "counted": (STRING | {"pattern": "^[^b]{2,4}$", "maxLength": 3}, ["aa", "中😀c"]),
    "search": (STRING | {"pattern": "a.?b", "minLength": 6}, ["__a_b__"]),
    "email": (STRING | {"format": "email", "pattern": EMAIL}, ["a.b@example.org"]),
    "integers": (INTEGER | {"minimum": -15, "exclusiveMaximum": 120}, [-15, 0, 119]),
    "far": (INTEGER | {"minimum": 2**53 + 1, "maximum": 2**53 + 3}, [2**53 + 1]),
    "multiples": (INTEGER | {"multipleOf": 7, "minimum": 100, "maximum": 1000}, [105, 994]),
    "quarters": (NUMBER | {"multipleOf": 0.25, "minimum": -2, "maximum": 3}, [-1.75, 3, 0.5]),
    "fractions": (NUMBER | {"exclusiveMinimum": 0.1, "maximum": 0.3}, [0.3, 0.10001]),
    "positive": (NUMBER | {"minimum": 0}, [0, 1e-05, 6.02e23, 6.6e-34]),
    "enum": ({"enum": ["a", "ab", 'q"\n', 1, 12, None, True, [1, {"k": 2}]]}, ["ab", 1, None]),
    "narrowed enum": ({"type": "string", "enum": ["a", "long", 3], "maxLength": 2}, ["a"]),
    "enum of lookalikes": ({"enum": ["none", "1", 2], "nullable": True}, ["none", "1", 2]),
    "const": ({"const": {"a": [1, 2]}}, [{"a": [1, 2]}]),
    "type list": ({"type": ["string", "null", "boolean"]}, ["nothing", None, True, False]),
    "string or not": (
        {"anyOf": [STRING, INTEGER | {"minimum": 500}, {"type": "array", "items": INTEGER}]},
        ["3 apples", "2024-01-01", "[x] done", 500, [1]],
    ),
    "array": ({"type": "array", "items": NUMBER, "minItems": 1, "maxItems": 3}, [[1], [1, 2.5, 3]]),
    "tuple": ({"type": "array", "prefixItems": [STRING, INTEGER], "items": False}, [[], ["a", 1]]),
    "optional": (record(["b"], a=INTEGER, b=STRING, ab=False), [{"b": ""}, {"a": 1, "b": "x"}]),
    "others": (
        record([], a=INTEGER) | {"additionalProperties": {"type": "boolean"}, "maxProperties": 2},
        [{"a": 1, "aa": True}, {"": False}],
    ),
    "keys": (
        {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "minProperties": 1},
        [{"a": 1}],
    ),
    "set of anything": ({"type": "array", "uniqueItems": True}, [["1", 1, None, "", 12]]),
    "set of strings": (a_set(STRING | {"maxLength": 1}, minItems=3), [["a", "\n", '"']]),
    "set of few strings": (a_set(STRING | {"pattern": "^[ab]?$"}), [["a", "", "b"]]),
    "set of integers": (
        a_set(INTEGER | {"minimum": -1, "maximum": 10}, minItems=12),
        [[*range(10, -2, -1)]],
    ),
    "set of an enum": (
        a_set({"enum": ["a", "ab", 1, 12, 0.5, None]}, minItems=5),
        [[1, 12, "ab", "a", None]],
    ),
    "key patterns": (
        record([], ab=NUMBER)
        | {
            "patternProperties": {"^a": INTEGER, "b$": {"minimum": 3}},
            "additionalProperties": STRING,
        },
        [{"ab": 3, "a": 1, "aab": 4, "c": "x"}],
    ),
    "only key patterns": (
        {"type": "object", "patternProperties": {"^[ab]{1,2}$": INTEGER}, "minProperties": 2},
        [{"a": 1, "ab": 2}],
    ),
    "enough members": (
        record([], a=INTEGER, b=False, c=INTEGER, d=INTEGER) | {"minProperties": 2},
        [{"a": 1, "d": 2}, {"c": 1, "d": 2}],
    ),
    "enough keys": ({"type": "object", "minProperties": 3}, [{"a": 1, "b": 1, "aa": 1}]),
    "dependencies": (
        record([], a=INTEGER, b=INTEGER, c=INTEGER)
        | {
            "dependentRequired": {"c": ["a"]},
            "dependentSchemas": {"a": record([], b={"minimum": 5})},
        },
        [{"b": 1}, {"a": 1, "b": 5, "c": 1}],
    ),
    "condition": (
        record(["a"], a={"enum": ["x", "y"]}, b=INTEGER)
        | {
            "if": record([], a={"const": "x"}),
            "then": {"required": ["b"]},
            "else": {"not": {"required": ["b"]}},
        },
        [{"a": "x", "b": 1}, {"a": "y"}],
    ),
    "negation": (
        STRING | {"not": {"anyOf": [{"enum": ["a", "b"]}, {"pattern": "^[^ab]"}]}},
        ["", "ab"],
    ),
    "exactly one": (
        record([], a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
    ),
    "all of": (
        {
            "allOf": [
                record(a=NUMBER | {"minimum": 1}),
                record(a=INTEGER | {"maximum": 2}, b=STRING),
            ]
        },
        [{"a": 2, "b": ""}],
    ),
    "alike": (
        {"anyOf": [record(a=STRING, b=INTEGER), record(a=STRING | {"maxLength": 1}, b=STRING)]},
        [{"a": "long", "b": 1}, {"a": "x", "b": "y"}],
    ),
    "titled": ({"oneOf": [{"const": "a", "title": "A"}, {"const": "b"}, INTEGER]}, ["b", 4]),
    "tree": (
        {
            "$ref": "#/$defs/tree",
            "$defs": {"tree": record(["n"], n=INTEGER, below={"items": {"$ref": "#/$defs/tree"}})},
        },
        [{"n": 1, "below": [{"n": 2, "below": []}, {"n": 3}]}],
    ),
    "pydantic": (
        Home.model_json_schema(),
        [
            HOME | {"tags": ["a", "ab"], "rooms": {"r1": [1, 12]}},
            HOME | {"paint": {"red": 1}, "built": None, "price": "1.50", "annex": HOME},
        ],
    ),
}


def as_parameters(schema):
    """The schema as that of a tool's one parameter."""
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    return record(v=inner) | {"$defs": schema.get("$defs", {})}


def check_walks(ask, schema, seeds):
    """False if the schema is refused."""
    parameters = as_parameters(schema)
    tools = [{"name": "f", "parameters": parameters}]
    for seed in seeds:
        options = {"seed": seed, "compare": seed % 8 == 0}
        answer = ask({"schema": schema, "in_reasoning": seed % 2 == 1}, **options)
        if "error" in answer:
            return False
        assert answer["ended"], schema
        Validator(schema).validate(json.loads(parsed(answer)[0]))
        for form in ("xml", "json", ["gemma", "granite", "gemma", "harmony"][seed % 4]):
            answer = ask(calls_required(form, tools, may_think=seed % 2 == 1), **options)
            if "admits no value" in answer.get("error", ""):
                continue  # the parser may not know the type of a raw value
            content, calls = parsed(answer)
            assert answer["ended"] and calls and not content, schema
            for name, arguments in calls:
                assert name == "f"
                assert Validator(parameters).is_valid(arguments), (schema, answer["text"])
    return True


@pytest.mark.parametrize("name", CASES)
def test_random_replies_are_valid(ask, name):
    assert check_walks(ask, CASES[name][0], range(3 if name in ("search", "email") else 12))


@pytest.mark.parametrize("name", CASES)
def test_valid_values_are_accepted_and_come_back(ask, name):
    schema, values = CASES[name]
    tools = [{"name": "f", "parameters": as_parameters(schema)}]
    for value in values:
        Validator(schema).validate(value)
        layouts = [{}, {"indent": 2}, {"separators": (",", ":")}, {"ensure_ascii": True}]
        for layout in layouts[:1] if name == "const" else layouts:
            text = json.dumps(value, **{"ensure_ascii": False} | layout)
            assert ask({"schema": schema}, text=text)["accepted"], text
        for form in ("xml", "python", "json", "granite", "gemma", "harmony"):
            answer = ask(calls_required(form, tools), text=write_call(form, "f", {"v": value}))
            assert answer["accepted"], answer["text"]
            assert parsed(answer) == ("", [("f", {"v": value})])


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1)

    def some(**choices):
        return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.4}

    bounds = [-100, -1, -0.5, 0, 0.25, 1, 7, 12.5, 1000]
    values = ["a", "ab", "", "12", "null", "\n</parameter>", 1, 12, 0.5, True, None, [], {"a": 1}]
    kind = rng.randrange(9 if depth < 3 else 4)
    if kind == 0:
        limits = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
        more = some(multipleOf=[2, 3, 0.5], **dict.fromkeys(limits, bounds))
        return rng.choice([INTEGER, NUMBER]) | (
            more | {"maximum": 999} if "multipleOf" in more else more
        )
    if kind == 1:
        patterns = ["^a*$", "b", "^[0-9]+$", "^(aa)+$", "^[^a]"]
        return STRING | some(minLength=[1, 3], maxLength=[0, 2, 40], pattern=patterns)
    if kind == 2:
        return {"enum": rng.sample(values, 3)}
    if kind == 3:
        types = rng.sample(["string", "integer", "number", "boolean", "null", "array"], 2)
        return rng.choice([{"type": types}, {"$ref": "#/$defs/shared"}, {"maxLength": 2}])
    if kind == 4:
        more = some(minItems=[1, 2], maxItems=[0, 3], prefixItems=[[inner()]], uniqueItems=[True])
        return {"type": "array", "items": inner()} | more
    if kind in (5, 6):
        properties = {name: inner() for name in rng.sample(["a", "ab", "b", 'é"'], 2)}
        more = some(additionalProperties=[True, False, inner()], maxProperties=[1, 3])
        more |= some(
            minProperties=[1, 2],
            patternProperties=[{"^a": inner()}],
            dependentRequired=[{"a": ["b"]}],
        )
        return record(rng.sample(["a", "b"], rng.randrange(3)), **properties) | more
    if rng.random() < 0.3:
        return rng.choice([{"not": inner()}, {"if": inner(), "then": inner(), "else": inner()}])
    return {rng.choice(["anyOf", "anyOf", "allOf", "oneOf"]): [inner(), inner()]}


def test_random_schemas(ask):
    rng = random.Random(6)
    schemas = [random_schema(rng) | {"$defs": {"shared": random_schema(rng)}} for _ in range(200)]
    assert (
        sum(check_walks(ask, schema, [2 * i, 2 * i + 1]) for i, schema in enumerate(schemas)) > 100
    )


@pytest.mark.parametrize("form", ["xml", "json", "granite", "gemma", "harmony"])
def test_free_text_has_only_declared_calls_and_valid_strict_ones(ask, form):
    parameters = record(n=INTEGER | {"maximum": 3})
    tools = [{"name": "f", "parameters": parameters, "strict": True}]
    tools += [{"name": "ff", "parameters": parameters}]
    constraint = {"call_format": form, "tools": tools, "may_think": True}
    calls = []
    for seed in range(300):
        calls += parsed(ask(constraint, seed=seed, compare=seed < 20))[1]
    assert {name for name, _ in calls} == {"f", "ff"}
    valid = {(name, Validator(parameters).is_valid(arguments)) for name, arguments in calls}
    assert ("f", False) not in valid and ("ff", False) in valid


def test_numbers_are_accepted_exactly_when_they_are_in_range(ask):
    rng = random.Random(1)

    def number():
        return round(rng.uniform(-1, 1) * 10 ** rng.randrange(4), rng.choice([None, 1, 2])) + 0

    for _ in range(400):
        low, high = sorted([number(), number()])
        schema = {
            "type": rng.choice(["integer", "number"]),
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        for value in (low, high, number(), round((low + high) / 2)):
            value = int(value) if value == int(value) else value
            accepted = ask({"schema": schema}, text=str(value)).get("accepted", False)
            assert accepted == Validator(schema).is_valid(value), (schema, value)


def random_pattern(rng, depth=0):
    atoms = ["a", "b", ".", "[ab]", "[^a]", r"\d", r"[\w-]", r"\S", "é", r"\.", "[a-c1]"]
    parts = [
        (
            f"({random_pattern(rng, depth + 1)})"
            if depth < 2 and rng.random() < 0.3
            else rng.choice(atoms)
        )
        + rng.choice(["", "", "", "*", "+", "?", "{2}", "{1,2}", "{2,}", "+?"])
        for _ in range(rng.randrange(1, 4))
    ]
    return rng.choice(["", "", "|"]).join(parts)


def test_patterns_match_as_pythons_do(ask):
    rng = random.Random(2)

    refused = 0
    for _ in range(150):
        source = rng.choice(["{}", "^{}", "{}$", "^{}$", "^(?!a)(?=.*b)(?:{})$"]).format(
            random_pattern(rng)
        )
        schema = STRING | {"pattern": source}
        for _ in range(6):
            text = "".join(rng.choices("aab1é. ", k=rng.randrange(5)))
            answer = ask({"schema": schema}, text=json.dumps(text, ensure_ascii=rng.random() < 0.5))
            if "too complex" in answer.get("error", ""):
                refused += 1
                break
            assert answer.get("accepted", False) == bool(re.search(source, text, re.ASCII)), source
    assert refused <= 3


def test_look_aheads_match_as_pythons_do(ask):
    rng = random.Random(3)

    def pattern(depth):
        atoms = ["a", "b", "a*", ".*", "[ab]+", "c?", "$"]
        groups = ["(?={})", "(?!{})", "(?:{})?", "(?:{}|c)", "(?:{}){{2}}"]
        return "".join(
            rng.choice(groups).format(pattern(depth + 1))
            if depth < 2 and rng.random() < 0.5
            else rng.choice(atoms)
            for _ in range(rng.randrange(1, 4))
        )

    for _ in range(150):
        source = rng.choice(["{}", "^{}", "^{}$"]).format(pattern(0))
        for _ in range(6):
            text = "".join(rng.choices("abc", k=rng.randrange(5)))
            answer = ask({"schema": STRING | {"pattern": source}}, text=json.dumps(text))
            assert "admits no value" in answer.get("error", "admits no value"), source
            assert answer.get("accepted", False) == bool(re.search(source, text)), (source, text)


def test_a_reference_may_lack_its_hash(ask):
    schema = record(pose={"$ref": "/$defs/Pose"}) | {"$defs": {"Pose": INTEGER}}
    assert ask({"schema": schema}, text='{"pose": 1}')["accepted"]
    assert not ask({"schema": schema}, text='{"pose": "1"}')["accepted"]


@pytest.mark.parametrize(
    "text",
    ['["a", "a"]', '["a", "\\u0061"]', '["/", "\\/"]', "[1, 2, 1]", "[0, -0]", "[null,null]"],
)
def test_a_set_has_no_item_twice_in_any_spelling(ask, text):
    assert not ask({"schema": {"type": "array", "uniqueItems": True}}, text=text)["accepted"]


# A pattern, texts that it matches whole, and texts that it doesn't in some dialect.
PATTERNS = [
    (r"(?i)gr[aeé]y", ["GRÉY", "gray"], ["grey!"]),
    (r"a(?i:b)c|(?s:.)d", ["aBc", "\nd"], ["aBC", "Abc"]),
    (r"(?i)[^k]", ["a", "É"], ["K", "\u212a"]),
    ("(?x) a{2} [ ] # note\n b", ["aa b"], ["aab"]),
    (r"\p{Lu}\p{Ll}{1,3}\P{L}", ["Ωмé-"], ["ab-", "Ab中"]),
    (r"[\p{Han}\p{Script=Greek}]{1,3}\pN?", ["中α½"], ["a", "。"]),
    (r"\W\D\S", ["—x😀"], ["éxx", "-٣x", "-x\x85"]),
    (r"\A[\s\S]\U0001F600[]x]{,2}\Z", ["\x85😀]x", "é😀"], ["a😀xxx"]),
    (r"(?=.*\d)(?!.*--)[a\d-]{2,4}", ["a-1"], ["aa", "1--"]),
    (r"|\n{1,3}a", ["", "\n\n\na"], ["a"]),
    (r" ?<think>.{0,3}", [" <think>a"], ["<think"]),
]


@pytest.mark.parametrize(("pattern", "matched", "others"), PATTERNS)
def test_a_regex_matches_the_whole_reply(ask, pattern, matched, others):
    for text in matched + others:
        assert ask({"regex": pattern}, text=text)["accepted"] == (text in matched), text
    oracle = regex if r"\p" in pattern else re
    for seed, form in itertools.product(range(8), ["xml", "gemma", "harmony"]):
        thinking = {"may_think": True} if seed % 2 or form == "harmony" else {}
        thinking |= {"in_reasoning": True, "thinking_budget": 5 * seed} if seed % 4 == 3 else {}
        constraint = {"regex": pattern, "call_format": form} | thinking
        answer = ask(constraint, seed=seed, compare=seed < 2)
        assert answer["ended"] and oracle.fullmatch(pattern, parsed(answer)[0]), answer


def test_random_replies_to_random_regexes_match(ask):
    rng = random.Random(4)
    ended = 0
    for seed in range(150):
        source = random_pattern(rng)
        answer = ask({"regex": source}, seed=seed)
        if answer.get("ended"):
            assert re.fullmatch(source, parsed(answer)[0]), (source, answer["text"])
            ended += 1
    assert ended > 130


def test_random_calls_to_bfcl_tools_are_valid(ask, build, data, standin):
    lines = (data / "data/workload/bfcl_calib.jsonl").read_text().splitlines()
    with grammar_driver(build, standin("mini")) as ask_in_qwens_tokens:
        for seed, (line, form) in enumerate(itertools.product(lines, ["xml", "json"])):
            tools = [tool["function"] for tool in json.loads(line)["tools"]]
            if not tools:
                continue
            schemas = {tool["name"]: tool["parameters"] for tool in reversed(tools)}
            asker = ask if seed % 61 else ask_in_qwens_tokens
            answer = asker(calls_required(form, tools), seed=seed)
            assert "error" not in answer, answer["error"]
            content, calls = parsed(answer)
            assert calls and not content
            for name, arguments in calls:
                Validator(schemas[name]).validate(arguments)
