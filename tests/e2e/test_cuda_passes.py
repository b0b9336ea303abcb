"""How a GPU's workers issue their passes: in graphs, and by turns. On the emulator."""

import sys

from harness import Server


def test_chunks_are_graphs_and_each_pass_takes_a_turn(build, random_model, tmp_path):
    flags = ["--backend", "cuda", "--cuda-library", build / "tests/libcoppice-simt.so"]
    flags += ["--context", 128, "--prefill-chunk", 8, "--speculation", "off"]
    watched = {"SIMT_WAITS": str(tmp_path), "SIMT_REISSUE": "1"}

    def prefills_waits():
        lines = next(tmp_path.glob("coppice-prefill.*")).read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    with Server(build, random_model("hybrid"), *flags, env=watched) as server:
        started = len(prefills_waits())
        request = {"prompt": list(range(4 * 8 + 5)), "max_tokens": 5, "ignore_eos": True}
        assert server.post("/v1/completions", request).status == 200
        unlocks = int.from_bytes((server.run_dir / "turn.lock").read_bytes()[:4], sys.byteorder)
        *_, captured, replayed, also_replayed, padded = prefills_waits()[started:]

    assert captured[1:] == (1, 1)
    assert replayed[1:] == also_replayed[1:] == padded[1:] == (1, 0)
    assert max(replayed[0], padded[0]) <= 2  # copies of hidden vectors
    # Five chunks and four rounds. Each unlocks once, and the last may not have yet.
    assert unlocks >= 5 + 4 - 1
