"""BFCL single-turn accuracy of any server with /v1/completions, scored by the bfcl-eval package.

    pip install --no-deps -r tests/requirements-bfcl.txt
    python tests/e2e/bench_bfcl.py ask http://127.0.0.1:8080 ours.jsonl --exclude calibration.jsonl
    python tests/e2e/bench_bfcl.py score reference.jsonl ours.jsonl

`ask` saves each reply as it comes, and resumes. Every server gets the same text, in ChatML:
three worked examples, without which a small model seldom keeps to the format, then BFCL's functions
and question, and a reply that is begun with "[" and ends with its line.
`score` compares each file with the first, on the prompts that all have. No call is ever run.
"""

import argparse
import ast
import hashlib
import json
import os
import random
import sys
import tempfile
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from types import SimpleNamespace

CATEGORY = "simple_python"
SYSTEM = "Answer with one call of the given function. Name every argument."
EXAMPLES = [  # a function, its parameters, a question and the reply
    (
        "ferry.book_crossing",
        {"port": "string", "passengers": "integer"},
        "Book the ferry from Oban for three people.",
        '[ferry.book_crossing(port="Oban", passengers=3)]',
    ),
    (
        "kiln_firing_hours",
        {"temperatures": "array", "thickness": "float", "glazed": "boolean"},
        "How long do glazed tiles, 1.5 cm thick, take to fire at 900 and 1050 degrees?",
        "[kiln_firing_hours(temperatures=[900, 1050], thickness=1.5, glazed=True)]",
    ),
    (
        "apiary.records.get_yield",
        {"hive": "string", "year": "integer"},
        "What did the hive Clover yield in 2019?",
        '[apiary.records.get_yield(hive="Clover", year=2019)]',
    ),
]
BEGUN = "["
RESAMPLES = 10_000


def import_bfcl(folder):
    """Gives the parts of bfcl-eval that are used here. It makes its working folders in `folder`."""
    os.environ["BFCL_PROJECT_ROOT"] = folder
    # This table imports every vendor's client. The checker asks it only whether dots were renamed.
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(
        MODEL_CONFIG_MAPPING=defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    )
    from bfcl_eval import utils
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker
    from bfcl_eval.model_handler import utils as handler

    # Its parser hands arithmetic in an argument to eval(). Here such a reply is wrong instead.
    handler.eval = ast.literal_eval
    return SimpleNamespace(data=utils, handler=handler, check=ast_checker, python=Language.PYTHON)


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def load_cases(bfcl):
    answers = {a["id"]: a["ground_truth"] for a in bfcl.data.load_ground_truth_entry(CATEGORY)}
    cases = bfcl.data.load_dataset_entry(CATEGORY, include_language_specific_hint=False)
    return {case["id"]: case | {"answer": answers[case["id"]]} for case in cases}


def question_of(case):
    return case["question"][0][-1]["content"]


def prompt_of(bfcl, case):
    def user_turn(functions, question):
        return (
            "user",
            f"{bfcl.handler.format_function_doc(functions, 'python').strip()}\n\n{question}",
        )

    turns = [("system", SYSTEM)]
    for name, types, question, reply in EXAMPLES:
        properties = {key: {"type": types[key], "description": f"The {key}."} for key in types}
        function = {"name": name, "description": "", "parameters": {"properties": properties}}
        turns += [user_turn([function], question), ("assistant", reply)]
    turns.append(user_turn(case["function"], question_of(case)))
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    return f"{text}<|im_start|>assistant\n{BEGUN}"


def complete(url, name, prompt, max_tokens):
    body = {"model": "any", "prompt": prompt, "temperature": 0, "max_tokens": max_tokens}
    body["stop"] = ["\n"]
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=3600) as response:
        reply = json.load(response)
    return {
        "id": name,
        "prompt": digest(prompt),
        "prompt_tokens": reply["usage"]["prompt_tokens"],
        "text": BEGUN + reply["choices"][0]["text"],
    }


def ask(bfcl, options):
    chats = read_lines(options.exclude) if options.exclude else []
    seen = {message["content"] for chat in chats for message in chat["messages"]}
    cases = [c for c in load_cases(bfcl).values() if question_of(c) not in seen]
    # An order that no result has a say in, and in which a larger count adds to a smaller one.
    cases = sorted(cases, key=lambda case: digest(case["id"]))[: options.count]
    with options.replies.open("a") as file, ThreadPoolExecutor(options.at_once) as pool:
        done = {reply["id"] for reply in read_lines(options.replies)}
        asked = [
            pool.submit(complete, options.url, c["id"], prompt_of(bfcl, c), options.max_tokens)
            for c in cases
            if c["id"] not in done
        ]
        try:
            for reply in as_completed(asked):
                print(json.dumps(reply.result()), file=file, flush=True)
        finally:
            pool.shutdown(cancel_futures=True)


def is_right(bfcl, case, text):
    try:
        calls = bfcl.handler.default_decode_ast_prompting(text)
    except Exception:  # the parser raises whatever a malformed reply leads it to
        return False
    if not bfcl.data.is_function_calling_format_output(calls):
        return False
    verdict = bfcl.check(case["function"], calls, case["answer"], bfcl.python, CATEGORY, "")
    return verdict["valid"]


def ratio_interval(ours, theirs):
    """The middle 95% of the ratio of two scores, over resamples of the prompts as pairs."""
    pairs, generator = list(zip(ours, theirs, strict=True)), random.Random(0)
    samples = (generator.choices(pairs, k=len(pairs)) for _ in range(RESAMPLES))
    ratios = sorted(sum(a for a, _ in s) / max(1, sum(b for _, b in s)) for s in samples)
    return ratios[RESAMPLES // 40], ratios[-RESAMPLES // 40]


def score(bfcl, options):
    cases = load_cases(bfcl)
    runs = [{reply["id"]: reply for reply in read_lines(path)} for path in options.replies]
    names = sorted(set.intersection(*map(set, runs)))
    for name in names:
        if len({(run[name]["prompt"], run[name]["prompt_tokens"]) for run in runs}) > 1:
            sys.exit(f"{name}: the servers did not all get the same prompt and as many tokens")
    marks = [[is_right(bfcl, cases[name], run[name]["text"]) for name in names] for run in runs]
    first = marks[0]
    if not any(first):
        sys.exit(f"{options.replies[0]} has no right reply among the {len(names)} in common")
    for path, ours in zip(options.replies, marks, strict=True):
        print(f"{path.stem}: {sum(ours)} of {len(names)} right ({sum(ours) / len(names):.1%})")
        if ours is not first:
            changes = [a - b for a, b in zip(ours, first, strict=True)]
            low, high = ratio_interval(ours, first)
            print(
                f"  against the first: {changes.count(1)} won, {changes.count(-1)} lost; "
                f"{sum(ours) / sum(first):.1%} of its score (95% interval {low:.1%} to {high:.1%})"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(required=True)
    asking = commands.add_parser("ask")
    asking.set_defaults(run=ask)
    asking.add_argument("url")
    asking.add_argument("replies", type=Path)
    asking.add_argument("--exclude", type=Path, help="chats whose questions are left out")
    asking.add_argument("--count", type=int, default=200)
    asking.add_argument("--at-once", type=int, default=8)
    asking.add_argument("--max-tokens", type=int, default=96)
    scoring = commands.add_parser("score")
    scoring.set_defaults(run=score)
    scoring.add_argument("replies", type=Path, nargs="+")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.run(import_bfcl(folder), options)


if __name__ == "__main__":
    main()
