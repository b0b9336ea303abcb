import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite("logits_driver")


@pytest.fixture
def logits(build, tmp_path):
    from logits_driver import Logits

    return Logits(build, tmp_path)


@pytest.fixture
def inspect(build):
    """Gives what `coppice inspect` prints, with no runs of spaces."""

    def run(*arguments, status=0):
        command = [build / "bin/coppice", "inspect", "--backend", "cpu", *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return re.sub(" +", " ", result.stdout + result.stderr)

    return run


@pytest.fixture(scope="module")
def llama_cpp(build):
    from llama_programs import LlamaCpp

    usual = f"{build}/llama.cpp/bin:{os.environ['PATH']}"
    program = shutil.which("llama-quantize", path=os.environ.get("COPPICE_TEST_LLAMA_CPP", usual))
    if not program:
        pytest.skip("llama.cpp is not installed")
    return LlamaCpp(Path(program).parent)
