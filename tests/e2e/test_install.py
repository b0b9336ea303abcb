"""`make install`, `make deb` and `coppice download`: Coppice outside its checkout."""

import os
import re
import shutil
import socket
import stat
from pathlib import Path

import pytest

from harness import TIMEOUT, Server
from installing import ROOT, make, output_of
from mocks import MockHub, run

REQUEST = {"prompt": "Once", "max_tokens": 3, "ignore_eos": True}


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def assert_serves(prefix, model, backend):
    flags = ["--backend", backend, "--context", 64, "--threads", 1, "--speculation", "off"]
    with Server(prefix, model, *flags) as server:
        assert server.post("/v1/completions", REQUEST).json["usage"]["completion_tokens"] == 3
        assert server.get("/health").json["backend"] == backend
        assert Path(f"/proc/{server.pids('decode')[0]}/exe").resolve().is_relative_to(prefix)


def test_an_install_finds_its_parts_wherever_it_is_moved(build, random_model, tmp_path):
    make(build, "install", f"DESTDIR={tmp_path}/a stage", "PREFIX=/opt/x")
    prefix = (tmp_path / "a stage/opt/x").rename(tmp_path / "moved")
    assert all(path.stat().st_mode & stat.S_IROTH for path in prefix.rglob("*"))
    assert_serves(prefix, random_model("attention"), "cuda")
    found = run(prefix, "doctor", "--backend", "cpu", "--threads", 1, "--kernels", "embed")
    assert re.search(r"^ok +kernels", found.stdout, re.MULTILINE), found.stdout


def test_uninstall_removes_only_what_was_installed(build, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/coppice-of-yours").touch()
    make(build, "install", f"PREFIX={tmp_path}")
    make(build, "install", f"PREFIX={tmp_path}", "INSTALLED_BACKEND=")
    assert {"bin/coppice", "bin/coppice-decode"} < files_in(tmp_path)
    assert not list(tmp_path.rglob("*.so")), "an earlier version's backend is still there"
    make(build, "uninstall", f"PREFIX={tmp_path}")
    assert files_in(tmp_path) == {"bin/coppice-of-yours"}


@pytest.fixture(scope="module")
def package(build, tmp_path_factory):
    """The folder that it was unpacked in, with its DEBIAN."""
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("needs dpkg-dev")
    folder = tmp_path_factory.mktemp("deb")
    make(build, "deb", f"DEB_DIR={folder}", DPKG_DEB_COMPRESSOR_TYPE="none")
    [file] = folder.glob(f"coppice_{(ROOT / 'VERSION').read_text().strip()}_*.deb")
    output_of("dpkg-deb", "--raw-extract", file, folder / "root")
    return folder / "root"


def test_the_package_serves(package, random_model):
    assert_serves(package / "usr", random_model("attention"), "cpu")
    output_of("md5sum", "--check", "--quiet", "DEBIAN/md5sums", cwd=package)


def test_systemd_is_told_when_the_model_answers(build, random_model):
    name = f"coppice-test-{os.getpid()}"
    flags = ["--backend", "cpu", "--context", 64, "--threads", 1]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        systemd.settimeout(TIMEOUT)
        told = {"NOTIFY_SOCKET": f"@{name}"}
        with Server(build, random_model("attention"), *flags, env=told):
            assert systemd.recv(64) == b"READY=1"
        assert systemd.recv(64) == b"STOPPING=1"


def test_the_package_depends_on_each_library_that_it_loads(package):
    depends = re.search("^Depends: (.*)", (package / "DEBIAN/control").read_text(), re.MULTILINE)
    names = [entry.split()[0] for entry in depends[1].split(", ") if entry.startswith("lib")]
    provided = {Path(line).name for line in output_of("dpkg-query", "-L", *names).splitlines()}
    headers = output_of("objdump", "-p", *(package / "usr/lib/coppice/bin").iterdir())
    needed = set(re.findall(r"NEEDED +(\S+)", headers))
    assert "libzmq.so.5" in needed and needed <= provided


def test_the_settings_are_private_and_name_real_options(build, package):
    settings = package / "etc/default/coppice"
    assert stat.S_IMODE(settings.stat().st_mode) == 0o600
    assert (package / "DEBIAN/conffiles").read_text() == "/etc/default/coppice\n"
    text = settings.read_text() + (package / "lib/systemd/system/coppice.service").read_text()
    flags = run(build, "serve", "--help").stdout
    for name in re.findall(r"COPPICE_(\w+)", text):
        assert f"  --{name.lower().replace('_', '-')} " in flags


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(package, tmp_path):
    unit = (package / "lib/systemd/system/coppice.service").read_text()
    (tmp_path / "coppice.service").write_text(unit.replace("=/usr/bin/", f"={package}/usr/bin/"))
    verify = "systemd-analyze verify --man=no ./coppice.service 2>&1"
    assert "coppice.service" not in output_of("sh", "-c", verify, cwd=tmp_path)


def test_download_fetches_a_revision_once_and_prints_its_place(build, random_model, tmp_path):
    files = {path.name: path.read_bytes() for path in random_model("attention").iterdir()}
    with MockHub(files) as hub:
        hub.revisions = {"v1": "abcd0123" * 5}
        where = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path}
        first = run(build, "download", hub.MODEL, "--revision", "v1", **where)
        asked = len(hub.requests)
        again = run(build, "download", COPPICE_MODEL=hub.MODEL, COPPICE_REVISION="v1", **where)
        assert len(hub.requests) == asked
        missing = run(build, "download", "owner/other", **where)
    folder = Path(first.stdout.strip())
    assert (first.returncode, again.returncode, again.stdout) == (0, 0, first.stdout)
    assert folder.name == hub.revisions["v1"]
    assert (folder / "model.safetensors").read_bytes() == files["model.safetensors"]
    assert (missing.returncode, missing.stdout) == (1, "") and "owner/other" in missing.stderr
    assert run(build, "download").returncode == 2
