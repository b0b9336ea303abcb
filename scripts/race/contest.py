"""Which server runs when, and with which settings. A peer's setting is tried only for as long as it
could still be the best."""

import statistics
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import events
from contenders import COPPICE, Contender
from events import Figures
from results import Results, Run
from servers import RaceError, Server, serving

PLAIN = "--speculation off"
TRIAL_DEPTH = 1536
CLOSE = 0.95  # at that depth, a setting this near to the best goes on
MEAN_TURN = {"prefill_per_s": 463, "decode_per_s": 73}  # the tokens of MLPerf's
SHORT_CONTEXT = 1024  # for each of a peer's slots, where the prompts are short
CLIENT_SECONDS = 0.5  # for the replay's client to start


@dataclass(frozen=True)
class Rules:
    threads: int
    depth: int
    repeats: int
    replay: Sequence[str]  # the arguments of `coppice bench replay`


def turn_seconds(run: Run) -> float:
    return sum(tokens / run.figures[speed] for speed, tokens in MEAN_TURN.items())


@dataclass
class Contest:
    """The events on one model's file."""

    model: str
    ours: Contender
    peers: Sequence[Contender]
    rules: Rules
    results: Results
    context: int = field(init=False)  # Coppice's by default
    has_head: bool = field(init=False)

    def __post_init__(self) -> None:
        """A first start shows that the file can be served, and brings it into the page cache."""
        with self.start(self.ours, "", 0) as server:
            self.context = server.context()
        if self.context <= events.ROOM_TOKENS:
            raise RaceError(f"{self.model}'s context of {self.context} tokens is too short")
        command = [str(self.ours.program), "inspect", self.model]
        self.has_head = b"MTP head" in subprocess.run(command, capture_output=True).stdout

    def start(
        self, who: Contender, setting: str, context: int, slots: int = 1
    ) -> AbstractContextManager[Server]:
        values = {"context": slots * context, "slots": slots, "threads": self.rules.threads}
        return serving(who.command(setting, model=self.model, **values))

    @contextmanager
    def recording(
        self, event: str, who: Contender, setting: str, may_refuse: bool = False
    ) -> Iterator[Callable[[Figures], None]]:
        """A run that fails is noted, and the race goes on."""

        def record(figures: Figures, note: str = "") -> None:
            self.results.add(Run(self.model, event, who.name, setting, figures, note))

        try:
            yield record
        except subprocess.TimeoutExpired:
            record({}, "stopped, since a peer's run has been faster")
        except RaceError as error:
            record({}, f"{'left out' if may_refuse else 'failed'}: {error}")
        except KeyError as error:
            record({}, f"failed: a reply lacks {error}")

    def plain_settings(self) -> list[tuple[Contender, str]]:
        """The peers', fastest first as far as that is known."""
        runs = self.results.of_peers(self.model, "depth 0")
        seconds = {(run.server, run.setting): turn_seconds(run) for run in runs}
        settings = [(peer, setting) for peer in self.peers for setting in peer.plain]
        return sorted(settings, key=lambda s: seconds.get((s[0].name, s[1]), float("inf")))

    def limits(self, depth: int) -> Figures:
        return events.limits(self.ours.program, Path(self.model), self.rules.threads, depth)

    def time_start(self) -> None:
        for who, setting in [(self.ours, ""), *self.plain_settings()]:
            with self.recording("start", who, setting) as record:
                times = []
                for _ in range(self.rules.repeats):
                    with self.start(who, setting, SHORT_CONTEXT) as server:
                        times.append(events.first_token(server))
                record({"first_token_ms": statistics.median(times)})

    def time_shallow(self) -> None:
        for who, setting in [(self.ours, PLAIN), *self.plain_settings()]:
            with self.recording("depth 0", who, setting) as record:
                with self.start(who, setting, SHORT_CONTEXT) as server:
                    events.first_token(server)  # which warms it
                    figures = events.speed(server, 0, self.rules.repeats)
                record(figures | (self.limits(0) if who is self.ours else {}))

    def time_deep(self) -> None:
        """On its way down, a peer is timed at TRIAL_DEPTH. It goes on only if its prefill or its
        decode is close to that of those which did."""
        depth = min(self.rules.depth, self.context - events.ROOM_TOKENS)
        best = dict.fromkeys(MEAN_TURN, 0.0)
        for who, setting in [(self.ours, PLAIN), *self.plain_settings()] if depth else []:
            with self.recording(f"depth {depth}", who, setting) as record:
                with self.start(who, setting, depth + events.ROOM_TOKENS) as server:
                    trial = best
                    if who is not self.ours and depth > 2 * TRIAL_DEPTH:
                        trial = events.speed(server, TRIAL_DEPTH, 1)
                        self.results.add(Run(self.model, "trial", who.name, setting, trial))
                    if all(trial[speed] < CLOSE * best[speed] for speed in best):
                        continue
                    figures = events.speed(server, depth, self.rules.repeats)
                best = {speed: max(best[speed], trial[speed]) for speed in best}
                record(figures | (self.limits(depth) if who is self.ours else {}))

    def replay_settings(self) -> Iterator[tuple[Contender, str]]:
        """Each peer's fastest plain setting, with and without each kind of draft."""
        fastest: dict[str, tuple[Contender, str]] = {}
        for peer, setting in self.plain_settings():
            fastest.setdefault(peer.name, (peer, setting))
        for peer, setting in fastest.values():
            for drafts in [*(peer.head if self.has_head else []), *peer.drafting, ""]:
                yield peer, f"{setting} {drafts}".strip()

    def least_replay_seconds(self, who: Contender) -> float:
        """What its prefill alone would take, at its best speed."""
        replays = self.results.of_peers(self.model, "replay")
        passes = self.results.of_peers(self.model, "depth 0")
        tokens = min((run.figures["prefill_tokens"] for run in replays), default=0.0)
        speeds = [run.figures["prefill_per_s"] for run in passes if run.server == who.name]
        return tokens / max(speeds, default=float("inf"))

    def play_replay(self) -> None:
        """A peer's run is stopped once it has taken longer than another's."""
        for who, setting in [(self.ours, ""), *self.replay_settings()]:
            runs = self.results.of_peers(self.model, "replay")
            totals = [run.figures["turn_ms"] * run.figures["turns"] / 1000 for run in runs]
            seconds = min(totals) + CLIENT_SECONDS if totals else None
            if seconds and self.least_replay_seconds(who) > seconds:
                note = "left out, since its prefill alone takes longer than a peer's run"
                self.results.add(Run(self.model, "replay", who.name, setting, {}, note))
                continue
            with (
                self.recording("replay", who, setting) as record,
                self.start(who, f"{setting} {who.unmapped}", self.context) as server,
            ):
                events.first_token(server)
                record(events.replay(self.ours.program, server, self.rules.replay, seconds))

    def time_chats(self) -> None:
        """The peers run their plain settings, and the one that won the replay, if they can
        draft for several requests."""
        settings = self.plain_settings()
        replays = self.results.of_peers(self.model, "replay")
        for run in sorted(replays, key=lambda run: run.figures["turn_ms"])[:1]:
            (peer,) = (peer for peer in self.peers if peer.name == run.server)
            settings += [] if run.setting in peer.plain else [(peer, run.setting)]
        slots = len(events.CHATS_AT_ONCE)
        for who, setting in [(self.ours, ""), *settings]:
            with (
                self.recording("chats", who, setting, setting not in who.plain) as record,
                self.start(who, setting, SHORT_CONTEXT, slots) as server,
            ):
                events.first_token(server)
                figures = {"together_per_s": events.chats(server, events.CHATS_AT_ONCE, slots)}
                if who.name == COPPICE:
                    figures["alone_per_s"] = events.chats(server, events.CHATS_ALONE, 1)
                record(figures)


# In the order in which they run: the shallow times choose the settings of the rest.
EVENTS = {
    "shallow": Contest.time_shallow,
    "start": Contest.time_start,
    "replay": Contest.play_replay,
    "chats": Contest.time_chats,
    "deep": Contest.time_deep,
}
