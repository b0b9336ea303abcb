"""A verification pass reads its weights, KV and state about once. meter.h says how they count."""

import os
import subprocess
from typing import NamedTuple

import pytest

KINDS = ("weights", "kv", "state")
MOST = 1.10
# Less would be reads that the meter missed. The convolution's window, 4% of the state, may come
# from the accepted path instead.
LEAST = {"weights": 0.99, "kv": 0.99, "state": 0.96}
NODES_IN_A_BLOCK = 16  # of attention: the sums of their 96 queries fill an SM's registers


class Ratios(NamedTuple):
    by_blocks: float
    by_neighbours: float


def count_traffic(build, *arguments):
    """For each pass and kind: the least possible bytes, and the two counts."""
    command = [build / "tests/count-traffic", *arguments]
    environment = os.environ | {"SIMT_DEVICE": "blackwell", "SIMT_ORDER": "forward"}
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    return {(int(nodes), kind): [*map(int, rest)] for nodes, kind, *rest in map(str.split, lines)}


@pytest.fixture(scope="module")
def ratios(build):
    """Bytes read over the least possible. The first pass commits nothing; the last is faulty."""
    passes = count_traffic(build, "3", "16", "32", "64", "--twice", "2")
    return {key: Ratios(*(n / least for n in counts)) for key, (least, *counts) in passes.items()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("nodes", [16, 32, 64])
def test_a_pass_reads_little_more_than_it_must(ratios, nodes, kind):
    sharers = nodes // NODES_IN_A_BLOCK if kind == "kv" else 1
    assert LEAST[kind] <= ratios[nodes, kind].by_neighbours <= MOST
    assert LEAST[kind] <= ratios[nodes, kind].by_blocks <= MOST * sharers


@pytest.mark.parametrize("kind", KINDS)
def test_reading_twice_is_caught(ratios, kind):
    assert min(ratios[2, kind]) > MOST


def test_a_mixture_reads_each_chosen_expert_once_and_no_other(build):
    passes = count_traffic(build, "--mixture", "4", "16", "1")
    expert = 3 * 2048 * 512 * 9 // 16
    for rows, fewest_more in ((1, 0), (4, 12), (16, 32)):
        least, by_blocks, _ = passes[rows, "weights"]
        assert LEAST["weights"] * least <= by_blocks <= MOST * least
        more_experts = (least - passes[1, "weights"][0]) / expert
        assert fewest_more <= more_experts <= 7.5 * (rows - 1)  # rows differ, and also share


def table_of(*command, device="blackwell"):
    lines = subprocess.check_output(command, env=os.environ | {"SIMT_DEVICE": device}, text=True)
    return {name: [*map(int, rest)] for name, *rest in map(str.split, lines.splitlines())}


def test_block_formats_keep_their_size_and_are_read_once(build):
    counts = table_of(build / "tests/count-traffic", "--blocks")
    assert {"q4_k", "q5_k", "q6_k", "iq1_s", "int4_g128", "fp8_block"} < set(counts)
    for name, (in_file, on_device, read, _) in counts.items():
        most = 1.015 if name in ("q4_k", "q5_k", "q6_k") else 1.05
        assert in_file <= on_device <= most * in_file, name
        assert on_device <= read <= 1.01 * on_device + 4096, name  # each block reads the row scales


def test_the_tiles_of_a_prefill_read_their_band_side_by_side(build):
    counts = table_of(build / "tests/count-traffic", "--prefill")
    assert len(counts) == 6
    for name, (_, on_device, by_blocks, by_neighbours) in counts.items():
        tiles = 2 if name in ("nvfp4", "q4_k", "int4_g128") else 3
        assert (by_blocks, by_neighbours) == (tiles * on_device, on_device), name


@pytest.mark.parametrize("weights", ["w4a4", "w4a16", "q4_k_m", "q3_k"])
@pytest.mark.parametrize(("board", "model"), [("thor", "27b"), ("orin", "27b"), ("nano", "4b")])
def test_the_census(build, board, model, weights):
    census = table_of(build / "tests/census", model, weights, device=f"dry-{board}")
    layers = 64 if model == "27b" else 32
    launches, least, moved, _ = census["prefill"]
    assert 4 * layers < launches <= 1200
    assert 0.75 * least <= moved <= 1.5 * least  # it needs no head, which may be a fifth
    launches, least, moved, _ = census["verify"]
    assert 4 * layers < launches <= 500 * layers / 64
    assert 0.99 * least <= moved <= least


def test_the_census_counts_the_paths_that_timing_may_choose(build):
    census = table_of(build / "tests/census", "27b", "w4a16", device="dry-thor")
    tiled, expanded, terms = (census[path] for path in ("prefill", "expanded", "terms"))
    assert tiled[0] < terms[0] <= 1900 and terms[2] == tiled[2]
    assert expanded[2] > 7 * tiled[2]  # each weight is also written and read as F16
    assert tiled[3] < expanded[3] < terms[3]
