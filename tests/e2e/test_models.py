"""Several models on one port, and --idle-unload."""

import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import TIMEOUT, SeparateServices, Server, free_port, wait_until
from mocks import run
from monitoring import Metrics
from pooling_models import LONGEST, encoder_flags
from streams import LONG, Stream, reply_to

ROOT = Path(__file__).resolve().parents[2]
CPU = ["--backend", "cpu", "--threads", 1]
SHORT = LONG | {"max_tokens": 12}
RERANK = {"query": "oak", "documents": ["ash", "oak"]}


def summaries(server):
    return {model["name"]: model for model in server.get("/status").json["models"]}


def wait_for_state(server, name, state):
    wait_until(lambda: summaries(server)[name]["state"] == state, f"{name} to be {state}")


def pids_of(server, name, role=None):
    services = server.get("/health").json["services"]
    return [s["pid"] for s in services if s.get("model") == name and role in (None, s["role"])]


def command(server, *arguments):
    return run(server.build, *arguments, "--run-dir", server.run_dir)


@pytest.fixture(scope="module")
def encoders(random_model, tmp_path_factory):
    return encoder_flags(random_model("attention"), tmp_path_factory.mktemp("encoders"))


@pytest.fixture(scope="module")
def server(build, random_model, encoders):
    """An encoder comes first, so that "the first that can" is not simply the first."""
    flags = [*encoders[2:], "--model", f"chat={random_model('hybrid')}"]
    flags += ["--model", f"small={random_model('attention')}", "--api-key", "none"]
    flags += ["--context", 3000, "--context", "small=300", *CPU]
    with Server(build, encoders[1], *flags) as server:
        yield server


def test_a_request_picks_its_model(server, random_model):
    listed = {m["id"]: m for m in server.get("/v1/models").json["data"]}
    tasks = {"embed": "embed", "rerank": "rerank", "chat": "generate", "small": "generate"}
    assert [(name, model["task"]) for name, model in listed.items()] == list(tasks.items())
    assert [listed[name]["max_model_len"] for name in ("chat", "small")] == [3000, 300]
    assert listed["embed"]["max_model_len"] == LONGEST

    asked = {"small": "small", "SMALL": "small", str(random_model("hybrid")): "chat"}
    for name, served in (asked | {"gpt-5": "chat", None: "chat", 7: "chat"}).items():
        assert server.post("/v1/completions", SHORT | {"model": name}).json["model"] == served
    assert server.post("/v1/embeddings", {"input": "a", "model": "x"}).json["model"] == "embed"
    assert len(server.post("/v1/rerank", RERANK).json["results"]) == 2

    refusal = server.post("/v1/embeddings", {"input": "a", "model": "chat"})
    assert refusal.status == 400 and "The model chat generates text" in refusal.text
    assert server.post("/v1/completions", SHORT | {"model": "rerank"}).status == 400


def test_monitoring_says_which_model_it_speaks_of(server):
    before = Metrics(server)
    assert server.post("/v1/completions", SHORT | {"model": "small"}).status == 200
    after = Metrics(server)
    for name, tokens in {"small": 12, "chat": 0}.items():
        counts = [metrics("coppice_output_tokens_total", model=name) for metrics in (before, after)]
        assert counts[1] - counts[0] == tokens
    series = [(sample.name, *sorted(sample.labels.items())) for sample in after.samples]
    assert len(set(series)) == len(series)
    assert len({family.name for family in after.families}) == len(after.families)
    assert after("coppice_services_wanted", role="decode", model="embed") == 0

    for name, model in summaries(server).items():
        assert model["bytes"]["weights"] == after("coppice_pool_bytes", model=name, pool="weights")
        assert model["bytes"]["weights"] > 0
    assert server.get("/status?model=small").json["context"] == 300
    assert server.get("/status?model=large").status == 400
    assert '"model"' not in server.get("/health", {}).text  # which needs no key
    assert re.search(r"gateway +\[small\] length: prompt 4 tokens", server.log)

    status = ["status", "--url", server.url, "--api-key", "none", "--model"]
    result = run(server.build, *status, "small")
    assert result.returncode == 0, result.stderr
    shown = result.stdout
    assert shown.startswith("small on cpu") and re.search(r"^embed +ready .* embed$", shown, re.M)
    assert "the server has embed, rerank, chat, small" in run(server.build, *status, "&").stderr
    assert command(server, "health").returncode == 0


def test_orders_and_profiles_are_for_one_model(server, tmp_path):
    others = pids_of(server, "chat") + pids_of(server, "rerank")
    [old] = pids_of(server, "embed", "prefill")
    assert command(server, "restart", "prefill", "--model", "embed").returncode == 0
    wait_until(lambda: old not in pids_of(server, "embed"), "the old worker to be forgotten")
    assert command(server, "scale", "decode=2", "--model", "small").returncode == 0
    assert len(pids_of(server, "small", "decode")) == 2
    assert pids_of(server, "chat") + pids_of(server, "rerank") == others
    assert "no decode worker" in command(server, "scale", "decode=2", "--model", "embed").stderr
    assert "no model is named 'x'" in command(server, "restart", "cache", "--model", "x").stderr

    def profiled():
        flags = ["--model", "small", "--seconds", 0.6, "--output", tmp_path / "trace"]
        summary = command(server, "profile", *flags).stderr
        assert " of chat" not in summary
        return "cache of small (pid" in summary

    wait_until(profiled, "a Hello in the profile")


def test_a_model_that_can_not_load_again_leaves_the_others_alone(server, encoders):
    server.expects_faults = True
    expected = reply_to(server, LONG)
    weights = Path(encoders[3].removeprefix("rerank=")) / "model.safetensors"
    resumes = server.metric("coppice_resumes_total", model="chat")
    stream = Stream(server, LONG).begin()
    hidden = weights.rename(weights.with_suffix(".hidden"))
    os.kill(*pids_of(server, "rerank", "cache"), signal.SIGKILL)
    wait_until(lambda: re.search(r"cache +error: \[rerank\]", server.log), "a failed load")
    assert stream.finish() == expected
    assert server.post("/v1/embeddings", {"input": "a"}).status == 200
    wait_until(lambda: server.get("/health?model=rerank").status == 503, "the gateway to notice")
    health = server.get("/health")
    assert (health.status, health.json["status"]) == (200, "degraded")
    assert health.json["detail"].startswith("rerank: ") and server.metric("coppice_ready") == 0
    assert server.get("/health?model=chat").json["status"] == "ok"
    assert server.get("/health?model=chat", {}).status == 401
    assert command(server, "restart", "tokenizer", "--model", "small").returncode == 0
    hidden.rename(weights)
    server.wait_for_health(200)
    assert server.post("/v1/rerank", RERANK).status == 200
    assert server.metric("coppice_resumes_total", model="chat") == resumes


def test_the_agent_of_the_manual_answers_from_a_folder(server, tmp_path):
    page = (ROOT / "docs/several-models.md").read_text()
    [program] = re.findall(r"```python\n(.*?)```", page, re.S)
    (tmp_path / "trees.md").write_text(
        "Ash burns green.\n\nOak is slow.\n\n\n\nHazel is cut young."
    )
    (tmp_path / "tools.md").write_text("A billhook cuts rods.\n")
    passages = {"trees.md: Ash burns green.", "trees.md: Oak is slow."}
    passages |= {"trees.md: Hazel is cut young.", "tools.md: A billhook cuts rods."}
    before = Metrics(server)
    arguments = [
        sys.executable,
        "-c",
        program.replace(":8080", f":{server.port}"),
        tmp_path,
        "Oak?",
    ]
    env = os.environ | {"no_proxy": "127.0.0.1", "PYTHONUTF8": "1"}
    output = subprocess.check_output(arguments, timeout=TIMEOUT, env=env).decode()
    lines = output.split("\n")
    assert lines[0] == "Found:" and len(set(lines[1:4]) & passages) == 3 and "\nAnswer:" in output
    after = Metrics(server)
    for name, requests in {"embed": 2, "rerank": 1, "chat": 2}.items():
        counts = [metrics("coppice_requests_total", model=name) for metrics in (before, after)]
        assert counts[1] - counts[0] >= requests


# Memory


def twins(random_model):
    folder = random_model("hybrid")
    return [f"a={folder}", "--model", f"b={folder}", *CPU, "--context", 512]


def test_models_that_do_not_fit_together_are_refused_with_their_needs(build, random_model):
    flags = ["--model", *twins(random_model), "--memory", "120M"]
    refusal = run(build, "serve", *flags, "--port", free_port())
    assert refusal.returncode == 1
    assert re.search(r"together \([ab] 0.\d+, [ab] 0.\d+\), but --memory allows", refusal.stderr)
    assert "--idle-unload" in refusal.stderr
    assert run(build, "inspect", *flags, "--idle-unload", 1).stdout.count("take turns") == 2


def test_a_tight_budget_is_divided_whatever_the_order(build, random_model):
    def plans(memory, *kinds):
        flags = [word for kind in kinds for word in ("--model", random_model(kind))]
        output = run(build, "inspect", *flags, *CPU, "--memory", memory).stdout
        found = re.findall(r"([\d.]+) GiB  its share\n.*?room for (\d+) tokens", output, re.S)
        return [(float(gib), int(tokens)) for gib, tokens in found]

    tight, ample = plans("0.2G", "hybrid", "attention"), plans("1G", "hybrid", "attention")
    assert tight == plans("0.2G", "attention", "hybrid")[::-1]
    assert sum(gib for gib, _ in tight) == pytest.approx(0.2, abs=0.011)
    assert 4096 < tight[0][1] == tight[1][1] < ample[0][1]


def test_models_take_turns_in_memory(build, random_model):
    flags = ["--memory", "120M", "--idle-unload", 3600]
    with Server(build, *twins(random_model), *flags) as server, ThreadPoolExecutor(4) as pool:
        wait_for_state(server, "a", "ready")
        expected = reply_to(server, SHORT)
        assert server.metric("coppice_model_loads_total", model="a") == 1
        replies = [pool.submit(reply_to, server, SHORT | {"model": name}) for name in "baba"]

        def are_done():
            states = [model["state"] for model in summaries(server).values()]
            assert "unloaded" in states and "unavailable" not in states
            return all(reply.done() for reply in replies)

        wait_until(are_done, "the replies")
        assert [reply.result() for reply in replies] == [expected] * 4
        assert re.search(r"unloading a, which is idle, to make room for b", server.log)


# Unloading


def descendants(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [found for child in children for found in (int(child), *descendants(child))]


def holds_pools(pid):
    """On the emulator, GPU memory is the library's."""
    return re.search("memfd:|libcoppice-simt", Path(f"/proc/{pid}/maps").read_text())


def test_an_idle_model_gives_its_gpu_back_and_a_failed_load_is_explained(
    build, random_model, tmp_path
):
    model = shutil.copytree(random_model("attention"), tmp_path / "model")
    flags = ["--backend", "cuda", "--cuda-library", build / "tests/libcoppice-simt.so"]
    flags += ["--context", 128, "--speculation", "off", "--sharing", "cuda-vmm", "--idle-unload", 1]
    request = SHORT | {"max_tokens": 2}
    with Server(build, f"m={model}", *flags) as server:
        server.expects_faults = True
        expected = reply_to(server, request)
        wait_for_state(server, "m", "unloaded")
        services = descendants(server.process.pid)
        wait_until(lambda: not any(map(holds_pools, services)), "the pools to go")
        assert server.post("/tokenize", {"content": "a"}).status == 200
        assert server.get("/health").status == 200 and command(server, "health").returncode == 0
        assert summaries(server)["m"]["state"] == "unloaded"

        hidden = (model / "model.safetensors").rename(tmp_path / "hidden")
        refusal = server.post("/v1/completions", request)
        assert refusal.status == 503 and re.search("can't be loaded: .*safetensors", refusal.text)
        assert "safetensors" in summaries(server)["m"]["failure"]
        hidden.rename(model / "model.safetensors")
        assert reply_to(server, request) == expected
        assert server.metric("coppice_service_restarts_total") == 0


def test_services_that_nobody_supervises_serve_each_model_and_unload(build, random_model, encoders):
    flags = [*encoders[:2], *CPU, "--context", 512, "--idle-unload", 1]
    with SeparateServices(build, f"chat={random_model('hybrid')}", *flags) as server:
        server.add("decode", "prefill", "cache", "tokenizer")
        server.wait_for_health(200)
        expected = reply_to(server, SHORT)
        wait_for_state(server, "chat", "unloaded")
        wait_for_state(server, "embed", "unloaded")
        wait_until(lambda: command(server, "health").returncode == 0, "every health check")

        # A stream begins, and is kept alive, while the cache has yet to load.
        caches = descendants(server.services[2].pid)
        for pid in caches:
            os.kill(pid, signal.SIGSTOP)
        stream = Stream(server, SHORT)
        assert stream.response.readline() == b": keep-alive\n"
        assert server.get("/health").status == 200
        for pid in caches:
            os.kill(pid, signal.SIGKILL)
        assert stream.finish() == expected

        # One that comes in the middle of an unload waits for it.
        wait_until(lambda: summaries(server)["chat"]["state"].startswith("unload"), "an unload")
        assert reply_to(server, SHORT) == expected
        assert server.post("/v1/embeddings", {"input": "a"}).status == 200

        for service in server.services:
            service.terminate()
        assert [service.wait(TIMEOUT) for service in server.services] == [0] * 4
