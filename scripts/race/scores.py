"""The race's tables: Coppice against the best run of any peer, for each figure on its own."""

from collections.abc import Iterator
from pathlib import Path

from contenders import COPPICE
from results import Results, Run

# The label, the figure's name, and whether less is better.
COMPARED = [
    ("first token, ms", "first_token_ms", True),
    ("mean turn, ms", "turn_ms", True),
    ("prefill, tok/s", "prefill_per_s", False),
    ("decode, tok/s", "decode_per_s", False),
    ("memory (PSS), MiB", "memory_mib", True),
    ("8 at once, tok/s", "together_per_s", False),
]


def remark(name: str, ours: Run, theirs: Run | None) -> str:
    """What else the figure of that name should be held against."""
    own = ours.figures
    if name == "prefill_per_s" and "prefill_limit" in own:
        return f"{own[name] / own['prefill_limit']:.0%} of {own['int8_tops']:.2f} TOPS"
    if name == "decode_per_s" and "decode_limit" in own:
        return f"{own[name] / own['decode_limit']:.0%} of {own['read_gb_per_s']:.1f} GB/s"
    if name == "together_per_s":
        return f"{own[name] / own['alone_per_s']:.2f} times one at a time"
    if name == "turn_ms" and theirs:
        tokens = [
            f[key] for key in ("prefill_tokens", "output_tokens") for f in (own, theirs.figures)
        ]
        return "{:.0f} and {:.0f} tokens prefilled, {:.0f} and {:.0f} generated".format(*tokens)
    return ""


def rows(results: Results, ours: Run) -> Iterator[list[str]]:
    peers = results.of_peers(ours.model, ours.event)
    for label, name, less_is_better in COMPARED:
        if name not in ours.figures:
            continue
        ranked = sorted(peers, key=lambda run: run.figures[name], reverse=not less_is_better)
        own, best, cells = ours.figures[name], ranked[0] if ranked else None, ["", "", ""]
        if best:
            theirs = best.figures[name]
            ratio = theirs / own if less_is_better else own / theirs
            cells = [f"{theirs:,.1f}", f"{ratio:.2f}", f"{best.server} {best.setting}".strip()]
        yield [f"{ours.event}: {label}", f"{own:,.1f}", *cells, remark(name, ours, best)]


def print_scores(results: Results) -> None:
    our_runs = [run for run in results.runs if run.server == COPPICE and run.figures]
    for model in dict.fromkeys(run.model for run in our_runs):
        print(f"\n| {Path(model).name} | {COPPICE} | best peer | times better | which | |")
        print("|---|---|---|---|---|---|")
        for ours in (run for run in our_runs if run.model == model):
            for row in rows(results, ours):
                print(f"| {' | '.join(row)} |")
