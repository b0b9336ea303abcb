"""scripts/race, against a real llama-server on a small random model. No time is judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import small_gguf
import small_models

RACE = Path(__file__).resolve().parents[2] / "scripts/race"


@pytest.fixture
def model(tmp_path):
    config = small_models.config_of("qwen3") | {"max_position_embeddings": 1024}
    tensors = small_models.tensors_of(config)
    head = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
    head[127:] /= 64  # llama.cpp fails a reply that is not UTF-8
    keys, tensors = small_gguf.contents_of(config, tensors)
    return small_gguf.save(tmp_path / "model.gguf", keys, tensors)


@pytest.fixture
def trace(tmp_path):
    rows = [
        {"conversation_id": name, "turn": turn + 1, "role": role, "content": f"{name} {turn}"}
        for name in "ab"
        for turn, role in enumerate(["user", "assistant"] * 2)
    ]
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


SETTINGS = """
[one]
options = "-m {model} -c {context} -t {threads} -np {slots} --jinja"
plain = ["", "-fa off"]
head = ["--no-such-option"] # which the model, having no head, never meets

[broken]
options = "--no-such-option"
"""


@pytest.fixture
def race(build, tmp_path):
    def run(*arguments):
        (tmp_path / "peers.toml").write_text(SETTINGS)
        command = [sys.executable, RACE, "--coppice", build / "bin/coppice", "--threads", "1"]
        command += ["--settings", tmp_path / "peers.toml", "--json", tmp_path / "json"]
        return subprocess.run([*command, *arguments], capture_output=True, text=True)

    return run


def table_of(result):
    rows = [line.split("|")[1:-1] for line in result.stdout.splitlines() if line.startswith("| ")]
    return {row[0].strip(): [cell.strip() for cell in row[1:]] for row in rows}


@pytest.mark.llama_cpp
def test_coppice_is_compared_with_the_best_run(race, llama_cpp, model, trace, tmp_path):
    flags = ["--peer", f"one={llama_cpp.programs}/llama-server", "--trace", trace]
    flags += ["--conversations", "b", "--turns", "1", "--max-tokens", "8", "--repeats", "1"]
    result = race(model, *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    table, runs = table_of(result), json.loads((tmp_path / "json").read_text())

    for event, label, name, is_time in [
        ("start", "first token, ms", "first_token_ms", True),
        ("depth 0", "prefill, tok/s", "prefill_per_s", False),
        ("depth 448", "decode, tok/s", "decode_per_s", False),  # all that fits
        ("replay", "mean turn, ms", "turn_ms", True),
        ("chats", "8 at once, tok/s", "together_per_s", False),
    ]:
        ours, *peers = [run for run in runs if run["event"] == event]
        assert len(peers) == (1 if event in ("replay", "chats") else 2)
        best = (min if is_time else max)(peers, key=lambda run: run["figures"][name])
        own, theirs = ours["figures"][name], best["figures"][name]
        ratio = theirs / own if is_time else own / theirs
        assert table[f"{event}: {label}"][2:4] == [f"{ratio:.2f}", f"one {best['setting']}".strip()]

    trial = [run for run in runs if run["event"] == "chats trial"]
    winner = max(trial, key=lambda run: run["figures"]["together_per_s"])
    assert (
        len(trial) == 2
        and table["chats: 8 at once, tok/s"][3] == f"one {winner['setting']}".strip()
    )

    own = runs[0]["figures"]
    share = own["decode_per_s"] / own["decode_limit"]
    assert table["depth 0: decode, tok/s"][4].startswith(f"{share:.0%} of ")


def test_the_race_goes_on_past_a_peer_that_fails(race, model, tmp_path):
    result = race(model, "--peer", f"broken={sys.executable}", "--only=start", "--repeats=2")
    assert result.returncode == 1 and "1 of 2 runs failed" in result.stderr
    assert "did not start" in result.stdout and "unknown option --no-such-option" in result.stdout
    assert table_of(result)["start: first token, ms"][1:4] == ["", "", ""]
    ours = json.loads((tmp_path / "json").read_text())[-1]
    first, second = (lap["first_token_ms"] for lap in ours["laps"])
    assert ours["figures"] == {"first_token_ms": (first + second) / 2}


@pytest.mark.parametrize(
    ("peer", "file", "status", "message"),
    [("one", "no.gguf", 2, "no.gguf does not exist"), ("two", "model.gguf", 1, "only one, broken")],
)
def test_a_mistake_is_refused_before_anything_runs(race, model, peer, file, status, message):
    result = race(model.with_name(file), "--peer", f"{peer}={sys.executable}")
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr
