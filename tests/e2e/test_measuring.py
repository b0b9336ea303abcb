"""`coppice bench kernels` and `coppice bench model`: their counts and arithmetic, not times."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import TIMEOUT, wait_until
from monitoring import write_thor_sensor

SMALL = ["--prompt-tokens=130", "--new-tokens=66", "--working-set=1", "--seconds=0", "--threads=1"]
PRODUCTS = {"delta.in", "delta.out", "attention.in", "attention.out", "mlp.in", "mlp.out"}
MIXERS = {"delta.mix", "attention.mix"}

# The `tiny` shape in NVFP4, by hand: 9/16 of a byte for each weight, but 2 bytes for the gates.
DELTA_LAYER = (768 + 256) * 128 * 9 // 16 + 4 * 128 * 2
ATTENTION_LAYER = (1536 + 512) * 128 * 9 // 16
MLP = 3 * 256 * 128 * 9 // 16
HEAD = 1024 * 128 * 9 // 16
MATRICES = 3 * DELTA_LAYER + ATTENTION_LAYER + 4 * MLP + HEAD
VECTORS = 4 * (9 * 128 + 2 * 256 + 3 * (4 * 512 + 2 + 2 + 128))
STATE = 4 * (3 * 512 + 2 * 128 * 128)  # of one layer
KV_ENTRY = 2 * 256


@pytest.fixture
def temporary(tmp_path_factory):
    """For TMPDIR, which must be short to hold sockets."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture
def start(build, temporary):
    def start_bench(command, *flags):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("COPPICE_")}
        return subprocess.Popen(
            [build / "bin/coppice", "bench", command, *SMALL, *flags],
            env=inherited | {"TMPDIR": str(temporary)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start_bench


@pytest.fixture
def bench(start, temporary, tmp_path):
    def run(command, *flags):
        process = start(command, "--json", tmp_path / "results.json", *flags)
        output = process.communicate(timeout=TIMEOUT)[0]
        assert process.returncode == 0, output
        assert "nan" not in output and not any(temporary.iterdir()), output
        return json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.fixture
def cpu():
    return ["--backend=cpu", "--synthetic=tiny", "--quant=nvfp4"]


@pytest.fixture
def emulator(build):
    library = build / "tests/libcoppice-simt.so"
    return ["--backend=cuda", "--cuda-library", library, "--synthetic=tiny", "--quant=nvfp4"]


def named(rows, /, **wanted):
    return {row["name"]: row for row in rows if wanted.items() <= row.items()}


def assert_rates_follow(results, rows):
    assert rows and all(row["ms"] for row in rows)
    for row in rows:
        assert row["gb_per_s"] == pytest.approx(row["bytes"] / row["ms"] / 1e6)
        assert row["share_of_copy"] == pytest.approx(row["gb_per_s"] / results["copy_gb_per_s"])


def test_the_limits_of_the_cpu(bench, cpu):
    results = bench("limits", *cpu, "--seconds=0", "--threads=1")
    assert results["decode_bytes"] == MATRICES + VECTORS + 130 * KV_ENTRY + 3 * 2 * STATE
    assert results["decode_tokens_per_s"] == pytest.approx(
        1e9 * results["read_gb_per_s"] / results["decode_bytes"]
    )
    weights = (3 * (768 * 128 + 4 * 128 + 256 * 128) + (1536 + 512) * 128) + 4 * 3 * 256 * 128
    assert results["prefill_operations"] == 2 * weights + 4 * 512 * (130 - 65 / 2)
    assert results["prefill_tokens_per_s"] == pytest.approx(
        1e12 * results["int8_tops"] / results["prefill_operations"]
    )


def test_kernels_on_the_cpu(bench, cpu):
    results = bench("kernels", *cpu, "--seconds=0.001")
    assert_rates_follow(results, results["kernels"])
    sums = {"all products", "all the rest", "all"}
    for rows in (1, 16, 32, 64):
        table = named(results["kernels"], phase="decode", rows=rows)
        assert set(table) == PRODUCTS | MIXERS | {"head", "top-k"} | sums
        assert table["all products"]["bytes"] == MATRICES
        assert table["attention.mix"]["bytes"] == (130 + rows) * KV_ENTRY
        assert table["delta.mix"]["bytes"] == 2 * STATE
        head = table["head"]
        assert head["tflops"] == pytest.approx(2 * rows * 1024 * 128 / head["ms"] / 1e9)

    prefill = named(results["kernels"], phase="prefill", rows=66)
    assert set(prefill) == PRODUCTS | MIXERS | sums
    matrix, rest = (
        sum(prefill[name]["calls"] * prefill[name]["ms"] for name in names)
        for names in (PRODUCTS, MIXERS)
    )
    assert results["prefill_share_of_the_rest"] == pytest.approx(rest / (matrix + rest))


def test_kernels_on_the_emulator(bench, emulator):
    results = bench("kernels", *emulator, "--rows=2", "--prompt-tokens=600")
    assert_rates_follow(results, results["kernels"])
    for phase, path in (("decode", "mma f16"), ("prefill", "cublaslt nvfp4")):
        table = named(results["kernels"], phase=phase)
        assert set(table) > PRODUCTS | MIXERS
        for row in (table[name] for name in PRODUCTS):
            assert (row["path"], row["lt_type"]) == (path, "nvfp4")
            assert row["times_bf16"] == pytest.approx(row["bf16_ms"] / row["ms"])
            assert row["share_of_lt"] == pytest.approx(row["lt_ms"] / row["ms"])


def test_the_kernels_of_a_mixture(bench, emulator):
    results = bench("kernels", *emulator, "--synthetic=tiny-moe", "--rows=2", "--only=experts")
    assert_rates_follow(results, results["kernels"])
    assert set(named(results["kernels"], phase="prefill")) == {"experts.route", "experts"}
    experts = named(results["kernels"], phase="decode")["experts"]
    weights = 3 * 128 * 64
    assert experts["calls"] == 4
    assert experts["bytes"] == 7 * weights * 9 // 16  # two rows choose 4 of 16, and share one
    assert experts["tflops"] == pytest.approx(2 * 2 * 4 * weights / experts["ms"] / 1e9)


def test_a_prefill_is_compared_in_the_type_that_it_multiplies_in(bench, emulator):
    (row,) = bench("kernels", *emulator, "--only=prefill mlp.in", "--activations=f16")["kernels"]
    assert (row["path"], row["lt_type"]) == ("mma f16 tiled", "f16")


def test_only_picks_kernels_of_a_checkpoint(bench, random_model):
    flags = ["--backend=cpu", "--quant=none", "--model", random_model("attention")]
    rows = bench("kernels", *flags, "--only=mlp.out", "--rows=3")["kernels"]
    assert [(row["phase"], row["name"], row["rows"], row["bytes"]) for row in rows] == [
        ("decode", "mlp.out", 3, 128 * 192 * 2),
        ("prefill", "mlp.out", 66, 128 * 192 * 2),
    ]


def test_model_on_the_cpu(bench, cpu, tmp_path):
    sensors = write_thor_sensor(tmp_path / "hwmon", 30)
    results = bench("model", *cpu, "--repeats=2", "--reply-tokens=40", "--power-sensors", sensors)
    for tree, nodes in (("8/2/16", 16), ("8/4/32", 32)):
        passes = named(results["passes"], tree=tree)
        prefill, verify = passes["prefill"], passes["verify"]
        assert_rates_follow(results, passes.values())
        assert prefill["rows"] == 66 and 130 <= prefill["context"] < 160
        assert verify["rows"] == pytest.approx(nodes, rel=0.05)  # a draft may be accepted by luck
        assert verify["bytes"] == MATRICES + VECTORS + 3 * 2 * STATE + verify["context"] * KV_ENTRY
        assert passes["draft"]["bytes"] > 8 * (ATTENTION_LAYER + MLP + HEAD)
        assert prefill["host_ms"] > 0
        for energy, tokens in ((prefill["energy"], 2 * 66), (verify["energy"], 2 * (9 + 9 + 40))):
            assert energy["watts"] == pytest.approx(30)
            assert energy["tokens_per_joule"] * energy["joules"] == pytest.approx(tokens)

        memory = named(results["memory"])[tree]
        assert MATRICES < memory["weight_bytes"] < memory["host_bytes"] < memory["allowed_bytes"]
        assert memory["allowed_bytes"] == memory["weight_bytes"] + memory["pool_bytes"] + 4e9


def test_model_on_the_emulator(bench, emulator):
    sizes = ["--prompt-tokens=40", "--new-tokens=20", "--reply-tokens=2", "--context=256"]
    results = bench("model", *emulator, *sizes, "--repeats=1", "--draft-tree=1/2/3")
    assert [row["name"] for row in results["passes"]] == ["prefill", "verify", "draft"]
    assert results["passes"][0]["share_of_lt"] > 0
    assert results["memory"][0]["device_bytes"] is not None


def test_a_checkpoint_without_an_mtp_head_has_one_row_a_round(bench, random_model):
    flags = ["--backend=cpu", "--model", random_model("attention")]
    passes = named(bench("model", *flags, "--repeats=1", "--reply-tokens=4")["passes"])
    assert set(passes) == {"prefill", "verify"} and passes["verify"]["rows"] == 1


@pytest.mark.parametrize(
    ("command", "flag", "message"),
    [
        ("kernels", "--only=nothing", "--only 'nothing' matches no kernel"),
        ("kernels", "--json=/no/such/folder", "can't write /no/such/folder"),
        ("model", "--memory=1M", "the server did not start"),
        ("model", "--context=32", "HTTP status 400"),
    ],
)
def test_a_failure_is_explained(start, cpu, temporary, command, flag, message):
    process = start(command, *cpu, flag)
    assert message in process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 1 and not any(temporary.iterdir())


def test_ctrl_c_stops_the_server_too(start, cpu, temporary):
    process = start("model", *cpu, "--repeats=1000", "--reply-tokens=2000")
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    server = wait_until(children.read_text, "the server to start").strip()
    process.send_signal(signal.SIGINT)
    assert "interrupted" in process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 130
    assert not Path(f"/proc/{server}").exists() and not any(temporary.iterdir())
