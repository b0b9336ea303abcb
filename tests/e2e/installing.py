"""Runs make's targets that install and pack, on a build that is already there."""

import os
import subprocess
from pathlib import Path

from harness import TIMEOUT

ROOT = Path(__file__).parents[2]


def output_of(*command, **how):
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **how)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make(build, *arguments, **environment):
    """The emulator stands in for the CUDA backend. Nothing is built again, whatever its flags."""
    backend = build / "tests/emulator/libcoppice-cuda.so"
    backend.parent.mkdir(exist_ok=True)
    if not backend.is_symlink():
        backend.symlink_to("../libcoppice-simt.so")
    old = [f"--old-file={program}" for program in (build / "bin").iterdir()]
    variables = [f"BUILD={build}", "NVCC=", f"INSTALLED_BACKEND={backend}"]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "MFLAGS"))}
    # A second make, which `make deb` starts, gets variables but not --old-file.
    variables.append("MAKE=make " + " ".join(old))
    command = ["make", "-s", "-C", ROOT, *old, *variables, *arguments]
    return output_of(*command, env=inherited | environment, umask=0o077)
