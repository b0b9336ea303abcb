"""Two replicas behind the real SGLang Model Gateway, started as deploy/compose.router.yaml says."""

import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from containers import DEPLOY, compose_config
from harness import TIMEOUT, Server, free_port, is_running, wait_until
from installing import ROOT

pytestmark = pytest.mark.router

CONVERSATIONS, TURNS = 4, 6
KEY = {"COPPICE_API_KEY": "key"}


class Router(Server):
    def __init__(self, build, replicas):
        super().__init__(build, None, env=KEY)  # only its clients have the key
        self.replicas = replicas
        ports = {"ROUTER_PORT": self.port, "ROUTER_METRICS_PORT": free_port()}
        urls = " ".join(replica.url for replica in replicas)
        config = compose_config(build, "compose.router.yaml", REPLICAS=urls, **ports)
        self.service = config["services"]["router"]

    def start(self):
        environment = {"PATH": str(self.build / "router/bin")}
        with self._log_path.open("ab") as log:
            command = self.service["command"]
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self.wait_for_replicas(len(self.replicas))
        check = self.service["healthcheck"]["test"][1:]
        subprocess.run(check, env=environment, check=True, timeout=TIMEOUT)

    def wait_for_replicas(self, count):
        def has_them():
            assert self.process.poll() is None, self.log
            with suppress(OSError):
                return self.get("/readiness").json.get("healthy_workers") == count

        wait_until(has_them, f"{count} replicas")

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def take_turn(server, conversation, turn, **fields):
    """Gives the usage. The history is recorded, as in a replay."""
    generator = random.Random(conversation)

    def message(role, length):
        return {"role": role, "content": "".join(generator.choices("abcdefgh ", k=length))}

    messages = [message("user", 300)]
    for _ in range(turn):
        messages += [message("assistant", 20), message("user", 40)]
    request = {"model": "any", "messages": messages, "max_tokens": 4, "stream": True}
    request |= {"stream_options": {"include_usage": True}} | fields
    response = server.post("/v1/chat/completions", request)
    assert response.status == 200, response.text
    return response.chunks[-1]["usage"]


def play(server, turns, **fields):
    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        usages = []
        for turn in turns:
            each = [pool.submit(take_turn, server, c, turn, **fields) for c in range(CONVERSATIONS)]
            usages += [future.result() for future in each]
    return usages


def begin_together(router):
    """Each first turn arrives while those before it are running, however fast this machine is.

    They are held at the gateways, since a replica with a paused service would count as unhealthy
    sooner: a check that gets no answer takes 5 seconds to fail.
    """

    def load():
        return sum(replica["load"] for replica in router.get("/workers").json["workers"])

    with ThreadPoolExecutor(CONVERSATIONS) as pool, ExitStack() as pauses:
        for replica in router.replicas:
            pauses.enter_context(replica.paused("gateway"))
        futures = []
        for conversation in range(CONVERSATIONS):
            futures.append(pool.submit(take_turn, router, conversation, 0))
            wait_until(lambda: load() == len(futures) or futures[-1].done(), "its arrival")
    return [future.result() for future in futures]


def cache_share(usages):
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def test_the_image_has_the_version_that_is_tested():
    [pin] = re.findall(r"sglang-router==\S+", (DEPLOY / "router.Dockerfile").read_text())
    assert pin in (ROOT / "tests/requirements-router.txt").read_text().splitlines()


def test_replicas_keep_their_conversations_and_cover_for_each_other(build, random_model):
    if not (build / "router/done").exists():
        pytest.skip("needs `make build/router/done`")
    flags = ["--context", 2048, "--threads", 1, "--speculation", "off"]
    with ExitStack() as stack:
        servers = (Server(build, random_model("hybrid"), *flags, env=KEY) for _ in range(2))
        replicas = [stack.enter_context(server) for server in servers]
        router = stack.enter_context(Router(build, replicas))
        request = {"model": "any", "prompt": "Once", "max_tokens": 1}
        for _ in range(12):  # a client's errors must take no replica out of use
            assert router.post("/v1/completions", request, headers={}).status == 401

        routed = cache_share(begin_together(router) + play(router, range(1, TURNS)))
        served = [replica.metric("coppice_requests_total") for replica in replicas]
        alone = cache_share(play(replicas[0], range(TURNS), cache_salt="alone"))
        print(f"cache share: {routed:.3f} routed, {alone:.3f} alone; turns served: {served}")
        assert alone > 0.7 and routed > 0.9 * alone
        assert min(served) >= TURNS

        # What the manual warns of: behind the router, a salt keeps no tenant apart.
        assert cache_share([take_turn(router, 0, TURNS - 1, cache_salt="another")]) > 0.5

        [gateway] = replicas[0].pids("gateway")
        replicas[0].process.kill()
        wait_until(lambda: not is_running(gateway), "the replica to die")
        play(router, [TURNS])
        assert cache_share(play(router, [TURNS + 1])) > 0.7
        router.wait_for_replicas(1)
