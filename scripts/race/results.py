"""Every run's figures, which are printed and saved as they come."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from contenders import COPPICE
from events import Figures


@dataclass(frozen=True)
class Run:
    model: str
    event: str  # "start", "depth N", "replay" or "chats", or the trial for one
    server: str
    setting: str
    figures: Figures  # none if it did not finish
    note: str = ""
    laps: list[Figures] = field(default_factory=list)  # of which the figures are the medians


@dataclass
class Results:
    path: Path | None
    runs: list[Run] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)

    def add(self, run: Run) -> None:
        self.runs.append(run)
        figures = [f"{name} {value:.5g}" for name, value in run.figures.items()]
        print(
            f"{time.monotonic() - self.began:4.0f} s  {Path(run.model).name}, {run.event}:",
            f"{run.server} {run.setting}".strip() + ":",
            ", ".join(filter(None, [*figures, run.note])),
            flush=True,
        )
        if self.path:
            self.path.write_text(json.dumps([asdict(run) for run in self.runs], indent=1) + "\n")

    def finished(self, model: str, event: str) -> list[Run]:
        return [r for r in self.runs if (r.model, r.event) == (model, event) and r.figures]

    def of_peers(self, model: str, event: str) -> list[Run]:
        return [run for run in self.finished(model, event) if run.server != COPPICE]
