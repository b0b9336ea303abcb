"""The emulator catches seeded faults, and the backend explains a GPU that it can't use."""

import ctypes
import os
import re
import resource
import subprocess
from pathlib import Path

import pytest

# The cases that each fault must fail, how, and any flags that it needs.
FAULTS = {
    "linear.missing-barrier": ("nvfp4 store rows=1 matrix=259", r"FAIL .* is -?nan"),
    "linear.wrong-fragment": ("nvfp4 store rows=1 matrix=259", r"FAIL .* off by"),
    "linear.stuck-phase": ("nvfp4 add rows=", r"simt: .* a box in flight"),
    "linear_blocks.early-turn": ("q4_k", r"FAIL .* (off by|is -?nan)"),
    "linear_blocks.wrong-half": ("q5_k store rows=1 ", r"FAIL .* off by"),
    "rows_blocks.missing-barrier": ("iq2_xs", r"FAIL .* is -?nan", "--candidate", "1"),
    "linear_steps.unpadded-scales": ("nvfp4 swiglu rows=65 ", r"simt: cuBLASLt: the padding"),
    "linear_steps.short-expansion": ("q8 store rows=65 ", r"FAIL .* is -?nan", "--candidate", "1"),
    "experts.missing-barrier": ("experts q8,q8,q8 rows=67 ", r"FAIL .* is -?nan|simt: "),
    "experts.one-tile": ("rows=150 3 of 7 same", r"FAIL .* is -?nan"),
    "delta_prepare.missing-barrier": ("delta heads=2/2 commits", r"FAIL .* is -?nan"),
    "delta.host-pointer": ("delta heads=2/2 commits", r"simt: a host pointer .*delta::DeltaArgs"),
    "delta_prepare.divergent-shuffle": ("delta heads=2/2 commits", r"simt: a warp diverged"),
    "attention_flash.short-wait": ("dim=64 heads=1x2 normed first=0 chains", r"simt: .* in flight"),
    "attention_flash.stale-sums": ("dim=64 heads=2x6 steep", r"FAIL .* off by"),
    "rows.write-past-output": ("norm rows=1 ", r"FAIL .* a write out of bounds, after"),
    "rows.host-read": ("norm rows=1 ", r"status -11|Sanitizer: SEGV"),
    "sampling.write-past-scratch": ("top_k rows=1 limit=1 ", r"simt: an access out of bounds"),
    "transfer.late-wait": ("memory pool", r"simt: an access before await_earlier_kernels"),
    "transfer.no-wait": ("memory pool", r"simt: a thread's end before await_earlier_kernels"),
    "transfer.drifting-launch": ("graphs keys=2", r"simt: launch 2 of a list changed"),
}


def run(command, **variables):
    return subprocess.run(
        command,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    )


@pytest.fixture
def check_ops(build):
    def check(cases, library="libcoppice-simt.so", *flags, **variables):
        tests = build / "tests"
        variables["SIMT_REISSUE"] = "1"
        program = tests.parent / "bin/coppice-check"
        return run([program, *flags, "--only", cases, "cuda", tests / library], **variables)

    return check


def test_every_fault_is_listed():
    assert {path.stem for path in Path(__file__).with_name("faults").iterdir()} == set(FAULTS)


@pytest.mark.parametrize("fault", FAULTS)
def test_seeded_fault_is_caught(check_ops, fault):
    cases, symptom, *flags = FAULTS[fault]
    assert check_ops(cases, "libcoppice-simt.so", *flags).returncode == 0
    orders = ("forward", "reverse")
    runs = [check_ops(cases, f"faults/{fault}.so", *flags, SIMT_ORDER=order) for order in orders]
    failures = [f"{r.stdout}status {r.returncode}" for r in runs if r.returncode]
    assert any(re.search(symptom, failure) for failure in failures), runs


@pytest.mark.parametrize(
    ("variables", "is_dependent"),
    [
        ({"SIMT_DEVICE": "hopper"}, True),
        ({"SIMT_DEVICE": "thor"}, True),
        ({"SIMT_DEVICE": "orin"}, False),
        ({"SIMT_DEVICE": "thor", "SIMT_BROKEN": "griddepcontrol"}, False),  # built for sm_80
    ],
)
def test_launches_are_dependent_where_kernels_can_wait(check_ops, variables, is_dependent):
    result = check_ops("memory pool", "faults/transfer.late-wait.so", **variables)
    assert ("simt: an access before" if is_dependent else "passed, 0 failed") in result.stdout


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("no-driver", "no NVIDIA driver was found (libcuda.so.1): install one"),
        ("old-driver", "supports CUDA 12.4, but this build uses CUDA 13.0: update the driver"),
        ("no-gpu", "sees no GPU: check CUDA_VISIBLE_DEVICES"),
        ("turing", "(sm_75) is too old"),
        ("not-built-for", "rebuild with `make CUDA_ARCHS=100a`"),
        ("exclusive", "takes no more processes, and a server has several: run `sudo nvidia-smi"),
    ],
)
def test_unusable_device_is_explained(check_ops, device, message):
    result = check_ops("memory pool", SIMT_DEVICE=device)
    assert result.returncode != 0
    assert message in result.stdout


def graph_waits(check_ops, folder, **variables):
    """(eager launches, graph launches, captures) before each wait of two lists, run 4 times."""
    result = check_ops("graphs keys=2", SIMT_WAITS=str(folder), **variables)
    assert result.returncode == 0, result.stdout
    lines = next(folder.iterdir()).read_text().splitlines()
    return [tuple(map(int, line.split())) for line in lines if line != "0 0 0"], result.stdout


def test_a_list_is_run_then_captured_then_replayed(check_ops, tmp_path):
    waits, output = graph_waits(check_ops, tmp_path)
    assert waits == [(6, 0, 0), (0, 2, 2), (0, 2, 0), (0, 2, 2)]
    assert "one by one" not in output


@pytest.mark.parametrize("broken", ["capture", "instantiation"])
def test_a_failed_capture_falls_back_with_one_warning(check_ops, tmp_path, broken):
    waits, output = graph_waits(check_ops, tmp_path, SIMT_BROKEN=broken)
    assert waits == [(6, 0, 0), (6, 0, 2), (6, 0, 0), (6, 0, 0)]
    assert output.count("launching kernels one by one") == 1


@pytest.fixture
def library(build):
    path = build / "tests/libcoppice-simt.so"
    if re.search(rb"__[at]san_init", path.read_bytes()):
        pytest.skip("Python can't load a library that needs a sanitizer")
    return path


def test_another_build_is_refused(library):
    error = ctypes.create_string_buffer(512)
    assert not ctypes.CDLL(library).coppice_cuda_open(b"0.0.0-other", error)
    assert b"this program of build 0.0.0-other: run `make`" in error.value


def test_only_the_entry_is_exported(library):
    symbols = run(["nm", "--dynamic", "--defined-only", "--format=just-symbols", library])
    assert symbols.stdout.split() == ["coppice_cuda_open"]
