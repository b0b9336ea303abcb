"""Fixtures for every Python test.

COPPICE_TEST_BUILD names the build folder (default: build). COPPICE_TEST_DATA names a folder of
reference data that is not part of the repository; tests that need it skip when it is unset.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def build() -> Path:
    return (ROOT / (os.environ.get("COPPICE_TEST_BUILD") or "build")).resolve()


@pytest.fixture(scope="session")
def data() -> Path:
    name = os.environ.get("COPPICE_TEST_DATA")
    if not name:
        pytest.skip("COPPICE_TEST_DATA is not set")
    folder = (ROOT / name).resolve()
    if not folder.is_dir():
        pytest.fail(f"COPPICE_TEST_DATA: {folder} is not a folder")
    return folder


@pytest.fixture(scope="session")
def standin(build: Path, data: Path) -> Callable[[str], Path]:
    """Gives the folder of a stand-in model ("mini", "small", ...), kept between runs."""
    source = data / "standin"
    recipe = (source / "make.py").read_bytes() + (source / "core.npz").read_bytes()
    home = build / "standin" / hashlib.sha256(recipe).hexdigest()[:12]

    def folder_of(shape: str) -> Path:
        folder, partial = home / shape, home / f"{shape}.partial"
        home.mkdir(parents=True, exist_ok=True)
        with (home / f"{shape}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                subprocess.run([sys.executable, source / "make.py", shape, partial], check=True)
                partial.rename(folder)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def random_model(build: Path, tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Path]:
    """Gives the folder of a small random model, shared between tests: copy it before a change.

    tests/support/random_model.h lists the kinds.
    """

    @cache
    def folder_of(kind: str) -> Path:
        folder = tmp_path_factory.mktemp("models") / kind
        folder.mkdir()
        subprocess.run([build / "tests" / "make-model", kind, folder], check=True)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def smollm() -> Path:
    """SmolLM2-135M-Instruct in the standard hub cache. Mark its users `hub`."""
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["*.json", "*.safetensors", "merges.txt"],
            ignore_patterns=["*/*"],
        )
    )
