"""Which server runs when, and with which settings. A machine's speed drifts, so the servers that
are compared take turns, lap by lap. For the long events, a trial first chooses the peers' settings.
"""

import statistics
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import events
from contenders import Contender
from events import Figures
from results import Results, Run
from servers import RaceError, Server, serving

PLAIN = "--speculation off"
TRIAL_DEPTH = 1536
TRIAL_LAPS = 2
CLOSE = 0.95  # at that depth, a setting this near to the best goes on
MEAN_TURN = {"prefill_per_s": 463, "decode_per_s": 73}  # the tokens of MLPerf's
SHORT_CONTEXT = 1024  # for each of a peer's slots, where the prompts are short
CLIENT_SECONDS = 0.5  # for the replay's client to start

Entry = tuple[Contender, str]  # a server and its setting


@dataclass(frozen=True)
class Rules:
    threads: int
    depth: int
    repeats: int
    replay: Sequence[str]  # the arguments of `coppice bench replay`


def turn_seconds(run: Run) -> float:
    return sum(tokens / run.figures[speed] for speed, tokens in MEAN_TURN.items())


def medians(laps: Sequence[Figures]) -> Figures:
    names = dict.fromkeys(name for lap in laps for name in lap)
    return {name: statistics.median(lap[name] for lap in laps if name in lap) for name in names}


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
    def noting_failure(self, event: str, entry: Entry, may_refuse: bool = False) -> Iterator[None]:
        """A run that fails is noted, and the race goes on."""
        try:
            yield
            return
        except subprocess.TimeoutExpired:
            note = "stopped, since a peer's run has been faster"
        except RaceError as error:
            note = f"{'left out' if may_refuse else 'failed'}: {error}"
        except KeyError as error:
            note = f"failed: a reply lacks {error}"
        self.record(event, entry, [], note)

    def record(self, event: str, entry: Entry, laps: list[Figures], note: str = "") -> None:
        who, setting = entry
        self.results.add(Run(self.model, event, who.name, setting, medians(laps), note, laps))

    def take_turns(
        self,
        event: str,
        entries: Sequence[Entry],
        laps: int,
        run_lap: Callable[[Entry, int], Figures],
    ) -> dict[Entry, Figures]:
        """Gives the medians of those that finish."""
        done: dict[Entry, list[Figures]] = {entry: [] for entry in entries}
        for lap in range(laps):
            for entry in entries:
                if len(done[entry]) == lap:
                    with self.noting_failure(event, entry):
                        done[entry].append(run_lap(entry, lap))
        finished = {entry: figures for entry, figures in done.items() if len(figures) == laps}
        for entry, figures in finished.items():
            self.record(event, entry, figures)
        return {entry: medians(figures) for entry, figures in finished.items()}

    def winner(self, event: str, score: Callable[[Figures], float]) -> list[Entry]:
        """The peer's run with the highest score, if there is any."""
        runs = sorted(self.results.of_peers(self.model, event), key=lambda r: -score(r.figures))
        return [(p, run.setting) for run in runs[:1] for p in self.peers if p.name == run.server]

    def plain_settings(self) -> list[Entry]:
        """The peers', fastest first as far as that is known."""
        runs = self.results.of_peers(self.model, "depth 0")
        seconds = {(run.server, run.setting): turn_seconds(run) for run in runs}
        settings = [(peer, setting) for peer in self.peers for setting in peer.plain]
        return sorted(settings, key=lambda s: seconds.get((s[0].name, s[1]), float("inf")))

    def time_start(self) -> None:
        def run_lap(entry: Entry, _lap: int) -> Figures:
            with self.start(*entry, SHORT_CONTEXT) as server:
                return {"first_token_ms": events.first_token(server)}

        entries = [(self.ours, ""), *self.plain_settings()]
        self.take_turns("start", entries, self.rules.repeats, run_lap)

    def time_passes(
        self, event: str, entries: Sequence[Entry], depth: int, laps: int
    ) -> dict[Entry, Figures]:
        """The servers stay up side by side. The machine's limits are measured in each lap."""

        def run_lap(entry: Entry, lap: int) -> Figures:
            figures = events.one_pass(servers[entry], depth, lap)
            if "decode_per_s" in figures:
                decoded.add(entry)
            if lap == laps - 1 and entry not in decoded:
                raise RaceError("no reply had more than one token, so there is no decode to time")
            if entry[0] is not self.ours:
                return figures
            return figures | events.limits(
                self.ours.program, Path(self.model), self.rules.threads, depth
            )

        servers: dict[Entry, Server] = {}
        decoded: set[Entry] = set()
        context = max(SHORT_CONTEXT, depth + events.ROOM_TOKENS)
        with ExitStack() as stack:
            for entry in entries:
                with self.noting_failure(event, entry):
                    server = stack.enter_context(self.start(*entry, context))
                    events.descend(server, depth)
                    servers[entry] = server
            return self.take_turns(event, list(servers), laps, run_lap)

    def time_shallow(self) -> None:
        entries = [(self.ours, PLAIN), *self.plain_settings()]
        self.time_passes("depth 0", entries, 0, self.rules.repeats)

    def time_deep(self) -> None:
        """A peer goes down only if, at TRIAL_DEPTH, its prefill or decode is close to the best."""
        depth = min(self.rules.depth, self.context - events.ROOM_TOKENS)
        peers = self.plain_settings()
        if depth > 2 * TRIAL_DEPTH:
            trial = self.time_passes("depth trial", peers, TRIAL_DEPTH, TRIAL_LAPS)
            best = {s: max((f[s] for f in trial.values()), default=0) for s in MEAN_TURN}
            peers = [p for p in trial if any(trial[p][s] >= CLOSE * best[s] for s in best)]
        if depth:
            entries = [(self.ours, PLAIN), *peers]
            self.time_passes(f"depth {depth}", entries, depth, self.rules.repeats)

    def replay_settings(self) -> Iterator[Entry]:
        """Each peer's fastest plain setting, with and without each kind of draft."""
        fastest: dict[str, Entry] = {}
        for peer, setting in self.plain_settings():
            fastest.setdefault(peer.name, (peer, setting))
        for peer, setting in fastest.values():
            for drafts in [*(peer.head if self.has_head else []), *peer.drafting, ""]:
                yield peer, f"{setting} {drafts}".strip()

    def least_replay_seconds(self, who: Contender) -> float:
        """What its prefill alone would take, at its best speed."""
        replays = self.results.of_peers(self.model, "replay trial")
        passes = self.results.of_peers(self.model, "depth 0")
        tokens = min((run.figures["prefill_tokens"] for run in replays), default=0.0)
        speeds = [run.figures["prefill_per_s"] for run in passes if run.server == who.name]
        return tokens / max(speeds, default=float("inf"))

    def replay(self, entry: Entry, seconds: float | None = None) -> Figures:
        who, setting = entry
        with self.start(who, f"{setting} {who.unmapped}", self.context) as server:
            events.first_token(server)
            return events.replay(self.ours.program, server, self.rules.replay, seconds)

    def replay_winner(self) -> list[Entry]:
        return self.winner("replay trial", lambda figures: -figures["turn_ms"])

    def play_replay(self) -> None:
        """In the trial, a peer's run is stopped once it has taken longer than another's."""
        event = "replay trial"
        for entry in self.replay_settings():
            runs = self.results.of_peers(self.model, event)
            totals = [run.figures["turn_ms"] * run.figures["turns"] / 1000 for run in runs]
            seconds = min(totals) + CLIENT_SECONDS if totals else None
            if seconds and self.least_replay_seconds(entry[0]) > seconds:
                note = "left out, since its prefill alone takes longer than a peer's run"
                self.record(event, entry, [], note)
                continue
            with self.noting_failure(event, entry):
                self.record(event, entry, [self.replay(entry, seconds)])
        entries = [(self.ours, ""), *self.replay_winner()]
        self.take_turns("replay", entries, self.rules.repeats, lambda e, _: self.replay(e))

    def chat(self, entry: Entry) -> Figures:
        slots = len(events.CHATS_AT_ONCE)
        with self.start(*entry, SHORT_CONTEXT, slots) as server:
            events.first_token(server)
            figures = {"together_per_s": events.chats(server, events.CHATS_AT_ONCE, slots)}
            if entry[0] is self.ours:
                figures["alone_per_s"] = events.chats(server, events.CHATS_ALONE, 1)
            return figures

    def time_chats(self) -> None:
        """The trial has the peers' plain settings, and the one that won the replay, if they can
        draft for several requests."""
        event = "chats trial"
        for entry in dict.fromkeys([*self.plain_settings(), *self.replay_winner()]):
            with self.noting_failure(event, entry, may_refuse=entry[1] not in entry[0].plain):
                self.record(event, entry, [self.chat(entry)])
        entries = [(self.ours, ""), *self.winner(event, lambda figures: figures["together_per_s"])]
        self.take_turns("chats", entries, self.rules.repeats, lambda e, _: self.chat(e))


# In the order in which they run: the shallow times choose the settings of the rest.
EVENTS = {
    "shallow": Contest.time_shallow,
    "start": Contest.time_start,
    "replay": Contest.play_replay,
    "chats": Contest.time_chats,
    "deep": Contest.time_deep,
}
