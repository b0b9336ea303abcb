"""Runs a compose file's services with no Docker engine: each in its own namespaces, as the file's
user, with its mounts, command, environment, health check and restart policy.

The image is this machine's system, read-only, with `make install` in /usr/local. Runtimes, groups,
limits and `init` are not applied.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from harness import TIMEOUT, Server, free_port, wait_until
from installing import ROOT, make, output_of

DEPLOY = ROOT / "deploy"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NOBODY = 65534
# Root in the test must not be root behind a user namespace.
UNPRIVILEGED = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}

# Joins a listening socket to a port of the container, at an address that is not its loopback's.
PUBLISHER = """
import asyncio, socket, sys
async def pipe(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()
async def join(reader, writer):
    try:
        inner = await asyncio.open_connection("127.0.0.2", int(sys.argv[2]))
    except OSError:
        return writer.close()
    await asyncio.gather(pipe(reader, inner[1]), pipe(inner[0], writer), return_exceptions=True)
async def main():
    server = await asyncio.start_server(join, sock=socket.socket(fileno=int(sys.argv[1])))
    await server.serve_forever()
asyncio.run(main())
"""


def compose_config(build, name, **variables):
    """The file as Compose's client reads it, with every profile and with no .env."""
    own = build / "compose/bin/docker-compose"
    for client in [own], ["docker", "compose"], ["docker-compose"]:
        if shutil.which(client[0]):
            version = subprocess.run([*client, "version", "--short"], capture_output=True)
            if version.returncode == 0 and not version.stdout.startswith(b"1."):
                break
    else:
        pytest.skip("needs Docker Compose's client")
    flags = ["--env-file", os.devnull, "--profile", "*", "--file", DEPLOY / name]
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    environment |= {name: str(value) for name, value in variables.items()}
    return json.loads(output_of(*client, *flags, "config", "--format", "json", env=environment))


def require_namespaces():
    command = ["unshare", "-Urmnpf", "--mount-proc", "ip", "link", "set", "lo", "up"]
    tried = subprocess.run(command, capture_output=True, env={"PATH": PATH}, **UNPRIVILEGED)
    if tried.returncode != 0:
        pytest.skip(f"needs user namespaces and iproute2: {tried.stderr.decode()}")


class Container:
    def __init__(self, project, name):
        self.project, self.name, self.service = project, name, project.config["services"][name]
        variables = self.service["environment"].items()
        self.env = {"PATH": PATH} | {name: value for name, value in variables if value is not None}
        self.is_stopped = False
        self.statuses = []  # of each run that has ended
        self._start()
        self._keeper = threading.Thread(target=self._keep)
        self._keeper.start()

    def _mounts(self):
        """Shell commands that furnish the current folder as the container's root."""
        yield "mkdir dev proc sys && mount --rbind /dev dev && mount --rbind /sys sys"
        own_pids = self.service.get("pid") != "host"
        yield "mount -t proc proc proc" if own_pids else "mount --rbind /proc proc"
        binds = []
        for folder in map(Path, ["/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64"]):
            if folder.is_symlink():
                yield f"ln -s {folder.readlink()} .{folder}"
            elif folder.exists():
                binds.append((folder, folder, True))
        binds.append((self.project.folder / "image/usr/local", "/usr/local", True))
        for mount in self.service["volumes"]:
            source = mount["source"]
            source = self.project.volume(source) if mount["type"] == "volume" else source
            binds.append((source, mount["target"], mount.get("read_only")))
        for source, target, read_only in binds:
            yield f"mkdir -p .{target} && mount --rbind {shlex.quote(str(source))} .{target}"
            if read_only:
                yield f"mount -o remount,bind,ro .{target}"
        for target in self.service.get("tmpfs", []):
            yield f"mkdir -p .{target} && mount -t tmpfs tmpfs .{target}"
        if self.service.get("read_only"):
            yield "mount -o remount,bind,ro ."

    def _start(self):
        service, root = self.service, self.project.folder / "root"
        user, group = service["user"].split(":")
        spaces = ["--mount", "--uts", f"--map-user={user}", f"--map-group={group}", "--keep-caps"]
        spaces += [f"--{kind}" for kind in ("pid", "ipc") if service.get(kind) != "host"]
        script = [f"mount -t tmpfs tmpfs {root}", f"cd {root}", *self._mounts()]
        # One that only calls out keeps the test's network, where the mock of the hub is.
        if service.get("network_mode") == "none" or service.get("ports"):
            spaces.append("--net")
            script.append("ip link set lo up")
        drop = "setpriv --inh-caps=-all --ambient-caps=-all --bounding-set=-all --no-new-privs"
        script.append(f'exec chroot . {drop} "$@"')
        shell = ["sh", "-c", " && ".join(script), "sh", *service["command"]]
        with self.project.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                ["unshare", *spaces, "--fork", "--kill-child", *shell],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                cwd="/",
                **UNPRIVILEGED,
            )

    def _keep(self):
        while True:
            self.statuses.append(self.process.wait())
            with self.project.lock:
                if self.is_stopped or self.service.get("restart") != "unless-stopped":
                    return
                self._start()

    @property
    def pid(self):
        """That of the file's command, outside the container; None unless it is running."""
        parent = self.process.pid
        with suppress(OSError, ValueError):
            pid = int(Path(f"/proc/{parent}/task/{parent}/children").read_text())
            program = Path(f"/proc/{pid}/cmdline").read_text().partition("\0")[0]
            return pid if program == self.service["command"][0] else None

    def _running_pid(self):
        return wait_until(lambda: self.pid, f"{self.name} to run")

    def entering(self, *spaces):
        pid = self._running_pid()
        return ["nsenter", f"--target={pid}", "--user", "--preserve-credentials", *spaces]

    def execute(self, *command):
        """As `docker compose exec`."""
        own_pids = ["--pid"] if self.service.get("pid") != "host" else []
        command = [*self.entering("--mount", "--root", "--wd", *own_pids), *command]
        how = {"capture_output": True, "text": True, "timeout": TIMEOUT}
        return subprocess.run(command, env=self.env, **how, **UNPRIVILEGED)

    def is_healthy(self):
        kind, *command = self.service["healthcheck"]["test"]
        assert kind == "CMD"
        return self.execute(*command).returncode == 0

    def send(self, number):
        os.kill(self._running_pid(), number)

    def stop(self):
        """As `docker compose stop`, without the wait."""
        self.is_stopped = True
        self.send(signal.SIGTERM)

    def wait(self):
        self._keeper.join(TIMEOUT)
        assert not self._keeper.is_alive(), f"{self.name} is still running"
        return self.statuses[-1]

    def remove(self):
        with self.project.lock:
            self.is_stopped = True
            self.process.kill()
        self.wait()


class Project(Server):
    """`with Project(build, "compose.cpu.yaml", COPPICE_MODEL=...) as project:` is ready to answer
    on the gateway's published port."""

    def __init__(self, build, name, **variables):
        super().__init__(build, None)
        self.config = compose_config(build, name, COPPICE_PORT=free_port(), **variables)
        self.api_key = variables.get("COPPICE_API_KEY")
        self.lock = threading.Lock()
        self.containers = []
        require_namespaces()

    def _death_reports(self):
        return self.volume("run").glob("death-*")

    def volume(self, name):
        assert name in self.config["volumes"]
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        if UNPRIVILEGED:
            os.chown(folder, NOBODY, NOBODY)
        return folder

    def up(self, name):
        self.containers.append(Container(self, name))
        return self.containers[-1]

    def __getitem__(self, name):
        return next(container for container in self.containers if container.name == name)

    def _publish(self, container):
        [port] = container.service["ports"]
        self.port = int(port["published"])
        self.url = f"http://{port['host_ip']}:{self.port}"
        with socket.create_server((port["host_ip"], self.port)) as listener:
            arguments = [str(listener.fileno()), str(port["target"])]
            command = [*container.entering("--net"), sys.executable, "-c", PUBLISHER, *arguments]
            self.process = subprocess.Popen(command, pass_fds=[listener.fileno()])

    def start(self):
        self.folder, self.log_path = self.run_dir.parent, self._log_path
        self.log_path.touch()
        self.folder.chmod(0o755)
        (self.folder / "root").mkdir(mode=0o755)
        make(self.build, "install", f"DESTDIR={self.folder / 'image'}")
        assert self.up("download").wait() == 0, self.log
        for name, service in self.config["services"].items():
            if "download" in service.get("depends_on", {}):
                for _ in range(service.get("scale", 1)):
                    self.up(name)
        self._publish(self["gateway"])
        self.wait_for_health(200)

    def stop(self):
        for container in self.containers:
            container.remove()
        if self.process:
            self.process.kill()
            self.process.wait()
