"""A tool that is not strict is served whatever its schema holds, and the rest of it is enforced."""

import random

import pytest
from jsonschema import Draft202012Validator as Validator

from grammar_driver import calls_required, grammar_driver, parsed, write_call

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DIGIT = INTEGER | {"minimum": 0, "maximum": 9}
SHORT, DIGITS = STRING | {"maxLength": 3}, {"type": "array", "items": DIGIT}
PAIR = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "required": ["a"]}
ANY = {}


@pytest.fixture(scope="module")
def ask(build):
    with grammar_driver(build) as asker:
        yield asker


def nested(depth):
    return {"type": "array", "minItems": 1, "items": nested(depth - 1)} if depth else DIGIT


# What is left of a schema, the keywords that can't be enforced, and a value that must be accepted.
CASES = {
    "uniqueItems": ({"type": "array", "items": PAIR}, {"uniqueItems": True}, [{"a": 1}]),
    "contains": (DIGITS, {"contains": {"const": 1}}, [1]),
    "not": (DIGIT, {"not": {"const": 3}}, 4),
    "not of a loosened schema": (DIGITS, {"not": {"uniqueItems": True}}, [1, 1]),
    "overlapping oneOf": (DIGIT, {"oneOf": [{"multipleOf": 2}, {"minimum": 3}]}, 9),
    "oneOf of loosened schemas": (
        DIGITS,
        {"oneOf": [{"contains": {"const": 1}}, {"contains": {"const": 2}}]},
        [2],
    ),
    "if": (
        PAIR,
        {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
        {"a": 2},
    ),
    "if, with a member of its own": (
        PAIR,
        {
            "if": {"properties": {"a": {"const": 1}}},
            "then": {"properties": {"c": DIGIT}, "required": ["c"]},
        },
        {"a": 1, "c": 2},
    ),
    "patternProperties": (
        PAIR,
        {"patternProperties": {r"^x1\b": DIGIT}, "additionalProperties": False},
        {"a": 1, "x1": 2},
    ),
    "dependentRequired": (PAIR, {"dependentRequired": {"b": ["a", 1]}}, {"a": 1}),
    "look-behind": (SHORT, {"pattern": "(?<!a)b"}, "b"),
    "exponential pattern": (SHORT, {"pattern": "a[ab]{30}$|c"}, "c"),
    "pattern beside a format": (STRING | {"format": "date"}, {"pattern": r"\b2"}, "2024-01-01"),
    "vast minLength": (STRING | {"pattern": "^a?$"}, {"minLength": 10**9}, "a"),
    "foreign $ref": (SHORT, {"$ref": "other.json"}, "a"),
    "circular $ref": (DIGIT, {"$ref": "#/properties/v"}, 1),
    "unknown type": ({"enum": ["a", "b"]}, {"type": "word"}, "a"),
    "quoted bound": (DIGIT, {"exclusiveMaximum": "5"}, 4),
    "member that is no schema": ({"type": "object"}, {"properties": {"a": "string"}}, {"a": 1}),
    "many alternatives": (
        INTEGER | {"minimum": 0, "maximum": 999},
        {"anyOf": [{"minimum": i, "maximum": i} for i in range(200)]},
        199,
    ),
    "many members": (
        {"type": "object"},
        {"properties": {f"m{i}": DIGIT for i in range(1100)}},
        {"m1099": 1},
    ),
    "many ways": (
        {"type": "boolean"},
        {"allOf": [{"anyOf": [{"title": "a"}, {"title": "b"}]}] * 40},
        True,
    ),
    "deep": (ANY, nested(50), [[1]]),
    "contradiction": (ANY, {"type": "array", "enum": ["a", "b"]}, ["a"]),
}


def parameters(schema):
    properties = {"before": DIGIT, "v": schema, "after": SHORT}
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize("form", ["xml", "json"])
@pytest.mark.parametrize("name", CASES)
def test_only_what_cannot_be_enforced_is_loosened(ask, name, form):
    left, loosened, value = CASES[name]
    tool = {"name": "f", "parameters": parameters(left | loosened)}
    assert "error" in ask(calls_required(form, [tool | {"strict": True}]))

    constraint = calls_required(form, [tool], one_call=True)
    arguments = {"before": 1, "v": value, "after": "a"}
    answer = ask(constraint, text=write_call(form, "f", arguments))
    assert answer["accepted"]
    validator = Validator(parameters(left), format_checker=Validator.FORMAT_CHECKER)
    for seed in range(3):
        answer = ask(constraint, seed=seed)
        assert answer["ended"]
        validator.validate(parsed(answer)[1][0][1])


def test_an_object_stays_closed_where_the_keyword_lists_no_member(ask):
    tools = [{"name": "f", "parameters": PAIR | CASES["if"][1]}]
    call = write_call("json", "f", {"a": 1, "c": 2})
    assert not ask(calls_required("json", tools), text=call)["accepted"]


@pytest.mark.parametrize("schema", [False, "none", STRING, {"required": ["a"], "maxProperties": 0}])
def test_parameters_that_admit_no_object_leave_the_arguments_free(ask, schema):
    for form in ("xml", "json"):
        constraint = calls_required(form, [{"name": "f", "parameters": schema}])
        assert ask(constraint, text=write_call(form, "f", {"a": "b"}))["accepted"]


def test_costly_tools_take_no_work_from_the_others(ask):
    costly = [
        {"name": f"f{i}", "parameters": parameters(STRING | {"pattern": f"a[ab]{{{30 + i}}}$"})}
        for i in range(40)
    ]
    strict = {"name": "s", "parameters": parameters(STRING | {"format": "uri"}), "strict": True}
    constraint = calls_required("xml", [*costly, strict, {"name": "p", "parameters": PAIR}])
    for name, arguments, valid in [
        ("f39", {"before": 1, "v": "c", "after": ""}, True),
        ("s", {"before": 1, "v": "c", "after": ""}, False),
        ("p", {"a": 9}, True),
        ("p", {"a": 10}, False),
    ]:
        assert ask(constraint, text=write_call("xml", name, arguments))["accepted"] == valid, name


def test_no_schema_fails_a_request(ask):
    rng = random.Random(7)
    keywords = {keyword for _, loosened, _ in CASES.values() for keyword in loosened}
    keywords = sorted(
        keywords | {"minProperties", "required", "items", "propertyNames", "const", "format"}
    )

    def schema(depth):
        if depth == 3 or rng.random() < 0.2:
            return rng.choice([STRING, DIGIT, PAIR, DIGITS, True, False, None, 2, "#", "date", []])
        shapes = [lambda: schema(depth + 1), lambda: [schema(depth + 1), schema(depth + 1)]]
        shapes.append(lambda: {"a": schema(depth + 1), "v": schema(depth + 1)})
        return {key: rng.choice(shapes)() for key in rng.sample(keywords, rng.randint(1, 3))}

    for seed in range(300):
        tool = {"name": "f", "parameters": rng.choice([schema(0), parameters(schema(0))])}
        answer = ask(calls_required(["xml", "json"][seed % 2], [tool], one_call=True), seed=seed)
        assert answer.get("ended") and len(parsed(answer)[1]) == 1, (tool, answer)
