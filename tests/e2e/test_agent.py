"""A real coding agent, unpatched, on a trained model. Its commands are recorded and never run."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness import TIMEOUT, Server

pytestmark = [
    pytest.mark.agent,
    pytest.mark.skipif(not find_spec("minisweagent"), reason="needs tests/requirements-agent.txt"),
]

TURNS = 5
CONTEXT = 8192
TASK = "QuerySet.count() returns the wrong number after a call of distinct()."

# The agent's model class, the provider's prefix, and the path of the base URL.
DIALECTS = {
    "chat": ("litellm", "openai", "/v1"),
    "responses": ("litellm_response", "openai", "/v1"),
    "messages": ("litellm", "anthropic", ""),
}


@pytest.fixture(scope="module")
def server(build, standin):
    with Server(build, standin("mini"), "--context", CONTEXT, "--reasoning", "off") as running:
        yield running


def run_agent(server, dialect, task):
    model_class, provider, path = DIALECTS[dialect]
    settings = {"api_base": server.url + path, "api_key": "none", "temperature": 0}
    model = {"model_class": model_class, "model_name": f"{provider}/coppice"}
    model |= {"cost_tracking": "ignore_errors", "model_kwargs": settings | {"max_tokens": 400}}
    config = json.dumps({"agent": {"step_limit": TURNS}, "model": model})
    script = Path(__file__).with_name("recording_agent.py")
    output = subprocess.check_output([sys.executable, script, config, task], timeout=5 * TIMEOUT)
    report = json.loads(output.splitlines()[-1])
    assert [event for event, _ in report["refused"] if event.startswith("socket")] == []
    return report


def counts(message):
    """A reply's prompt tokens, and those of them that were cached."""
    usage = message.get("usage") or message["extra"]["response"]["usage"]
    if "input_tokens" in usage:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_turn_gives_a_command_and_the_next_is_cached(server, dialect):
    report = run_agent(server, dialect, f"{TASK} ({dialect})")
    replies = [m for m in report["messages"] if m.get("extra", {}).get("actions")]
    assert (report["status"], len(replies)) == ("LimitsExceeded", TURNS)
    assert len(report["commands"]) >= TURNS and all(report["commands"])
    for before, after in zip(replies, replies[1:], strict=False):
        assert counts(after)[1] >= counts(before)[0]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_agent_recognises_an_overflow(server, dialect):
    assert run_agent(server, dialect, "1 " * CONTEXT)["status"] == "ContextWindowExceededError"
