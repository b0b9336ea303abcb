"""deploy/: what Compose's client makes of each file, and the services run as the files say."""

import json
import os
import re
import shutil
import signal
from functools import cache, partial
from pathlib import Path

import pytest
import yaml

from containers import DEPLOY, Project, compose_config
from harness import Server, wait_until
from mocks import MockHub, run
from monitoring import Metrics, write_thor_sensor
from streams import LONG, Stream, reply_to

ROLES = ["gateway", "tokenizer", "cache", "prefill", "decode"]
SERVERS = ["compose.yaml", "compose.cpu.yaml"]
SMALL = {"COPPICE_CONTEXT": 512, "COPPICE_THREADS": 1}
REQUEST = LONG | {"prompt": "Once " * 55, "max_tokens": 200}  # long enough for the disk cache

config_of = cache(compose_config)


def seconds(duration):
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)(\w)", duration))


@pytest.mark.parametrize("name", sorted(path.name for path in DEPLOY.glob("compose*.yaml")))
def test_every_container_is_confined_and_looked_after(build, name):
    services = config_of(build, name)["services"]
    assert services
    for role, service in services.items():
        assert service["user"].split(":")[0] not in ("0", "root")
        assert service["cap_drop"] == ["ALL"] and not service.get("privileged")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        binds = [mount for mount in service.get("volumes", []) if mount["type"] == "bind"]
        assert all(Path(mount["source"]).exists() for mount in binds)
        if "build" in service:
            assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        if role != "download":
            assert service["restart"] == "unless-stopped" and service["healthcheck"]["test"]


def test_the_services_that_use_the_gpu_can_share_it_in_every_way(build):
    services = config_of(build, "compose.yaml")["services"]
    for service in (services[role] for role in ("cache", "prefill", "decode")):
        assert (service["runtime"], service["pid"], service["ipc"]) == ("nvidia", "host", "host")
        assert service["group_add"] == ["video", "render"] and service["ulimits"]["memlock"] == -1
    assert {services[name]["image"] for name in [*ROLES, "download"]} == {"coppice:cuda"}


def test_the_workers_can_read_what_tuning_writes_in_the_caches_container(build):
    services = config_of(build, "compose.yaml")["services"]
    for role in ("cache", "prefill", "decode"):
        mounts = {mount["target"]: mount for mount in services[role]["volumes"]}
        state = mounts[services[role]["environment"]["XDG_STATE_HOME"] + "/coppice"]
        assert (state["source"], state.get("read_only", False)) == ("prefixes", role != "cache")
        assert {"/run/coppice", "/models"} < set(mounts)


@pytest.mark.parametrize("name", SERVERS)
def test_every_option_reaches_the_services_and_each_secret_only_its_user(build, name):
    flags = re.findall(r"^  --(\S+)", run(build, "serve", "--help").stdout, re.MULTILINE)
    options = {"COPPICE_" + flag.upper().replace("-", "_") for flag in flags}
    fixed = {"COPPICE_HOST", "COPPICE_PORT", "COPPICE_RUN_DIR", "COPPICE_BACKEND"}
    fixed |= {"COPPICE_PUBLISHED_HOST", "COPPICE_ONLY_MODEL", "COPPICE_CONFIG"}
    given = dict.fromkeys(options - fixed, "7") | {"COPPICE_DRAIN_TIMEOUT": "600"}
    services = compose_config(build, name, **given, HF_TOKEN="7")["services"]
    for role in ROLES:
        passed = {name: services[role]["environment"].get(name) for name in given}
        assert passed == given | ({} if role == "gateway" else {"COPPICE_API_KEY": None})
        assert "HF_TOKEN" not in services[role]["environment"]
        assert seconds(services[role]["stop_grace_period"]) > 2 * 600
    assert services["download"]["environment"]["HF_TOKEN"] == "7"


@pytest.mark.parametrize("name", SERVERS)
def test_a_misspelled_name_in_the_env_file_stops_what_every_service_waits_for(
    build, tmp_path, name
):
    deploy = shutil.copytree(DEPLOY, tmp_path / "deploy")
    (deploy / ".env").write_bytes(b"COPPICE_APIKEY=a\r\nCOPPICE_API_KEY=secret\r\nRENDER_GID=7\r\n")
    services = compose_config(build, deploy / name)["services"]
    for role in ROLES:
        assert services[role]["depends_on"]["download"]["condition"].endswith("successfully")
    variables = {key: value for key, value in services["download"]["environment"].items() if value}
    assert "secret" not in variables.values()
    result = run(build, *services["download"]["command"][1:], **variables, HF_HUB_OFFLINE=1)
    assert result.returncode == 2 and "did you mean COPPICE_API_KEY?" in result.stderr


@pytest.fixture(scope="module")
def hub(random_model):
    files = {path.name: path.read_bytes() for path in random_model("hybrid").iterdir()}
    with MockHub(files) as mock:
        yield {"COPPICE_MODEL": mock.MODEL, "HF_ENDPOINT": mock.url}


def wait_for_all(project):
    running = [container for container in project.containers if "healthcheck" in container.service]
    wait_until(lambda: all(container.is_healthy() for container in running), "every health check")
    project.wait_for_health(200)
    return running


def test_containers_serve_restart_scale_and_drain(build, hub):
    options = SMALL | hub | {"COPPICE_DISK_CACHE": "/var/lib/coppice"}
    with Project(build, "compose.cpu.yaml", **options) as project:
        running = wait_for_all(project)
        assert sorted(container.name for container in running) == sorted(ROLES)
        for kind in "user", "mnt", "pid", "net", "ipc":
            pids = ["self", *(container.pid for container in running)]
            assert len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in pids}) == len(pids)
        for container in running:
            status = Path(f"/proc/{container.pid}/status").read_text()
            assert "Uid:\t0" not in status and "CapEff:\t0000000000000000" in status
        assert "Read-only" in project["cache"].execute("touch", "/models/file").stderr
        expected = reply_to(project, REQUEST)
        assert project.get("/health", {"Host": "evil.example"}).status == 403

        for victim in project["decode"], project["cache"]:
            stream = Stream(project, REQUEST).begin()
            victim.send(signal.SIGKILL)
            assert stream.finish() == expected
            restarts = partial(project.metric, "coppice_service_restarts_total", role=victim.name)
            wait_until(restarts, "its restart")
            wait_for_all(project)

        # As --scale decode=2, and then back. Each replica's health check is of itself.
        first, second = project["decode"], project.up("decode")
        wait_until(lambda: project.metric("coppice_services_ready", role="decode") == 2, "a second")
        first.send(signal.SIGSTOP)
        wait_until(lambda: not first.is_healthy(), "the paused replica's check to fail")
        wait_until(second.is_healthy, "the other's to pass")
        first.send(signal.SIGCONT)
        stream = Stream(project, REQUEST).begin()
        first.stop()
        assert stream.finish() == expected and first.wait() == 0

        # As `docker compose stop`, which signals them all at once.
        stream = Stream(project, REQUEST).begin()
        left = [container for container in project.containers if container.pid]
        for container in left:
            container.stop()
        assert stream.finish() == expected
        assert [container.wait() for container in left] == [0] * len(ROLES)
        assert any(path.is_file() for path in project.volume("prefixes").rglob("*"))


def test_the_gpu_file_serves_on_the_emulator(build, hub):
    options = SMALL | hub | {"COPPICE_API_KEY": "key", "COPPICE_SPECULATION": "off"}
    with Project(build, "compose.yaml", **options) as project:
        wait_for_all(project)
        assert project.get("/health").json["backend"] == "cuda"
        assert "sharing memory by cuda-vmm" in project.log
        request = {"prompt": "Once", "max_tokens": 3, "ignore_eos": True}
        assert project.post("/v1/completions", request, headers={}).status == 401
        assert project.post("/v1/completions", request).json["usage"]["completion_tokens"] == 3


def test_prometheus_scrapes_the_gateway_with_its_key(build):
    config = compose_config(build, "compose.cpu.yaml", COPPICE_API_KEY="a'b\"c: #d")
    [job] = yaml.safe_load(config["configs"]["prometheus"]["content"])["scrape_configs"]
    port = config["services"]["gateway"]["environment"]["COPPICE_PORT"]
    assert job["static_configs"] == [{"targets": [f"gateway:{port}"]}]
    assert job["authorization"]["credentials"] == "a'b\"c: #d"


def test_the_dashboard_asks_only_for_what_a_server_has(build, random_model, tmp_path):
    sensors = write_thor_sensor(tmp_path, 50)
    flags = ["--context", 512, "--threads", 1, "--power-sensors", sensors]
    with Server(build, random_model("hybrid"), *flags) as server:
        reply_to(server, LONG | {"max_tokens": 8})
        wait_until(lambda: server.metric("coppice_power_watts"), "a reading")
        wait_until(lambda: server.metric("coppice_pool_pages"), "the cache's figures")
        metrics = Metrics(server)
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        names = set(re.findall(r"([\w:]+){", target["expr"])) - {"up"}  # Prometheus's own
        labels = re.findall(r"by \((\w+)\)", target["expr"])
        labels += re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
        labels = [label for label in labels if label != "model"]  # which takes several
        assert names
        for name in names:
            assert name in metrics
            assert set(labels) <= metrics.matching(name)[0].labels.keys(), target
