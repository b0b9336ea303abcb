"""Races Coppice against other servers, by turns. See docs/reference/measuring.md."""

import argparse
import os
import signal
import sys
from pathlib import Path

from contenders import coppice, read_peers
from contest import EVENTS, Contest, Rules
from results import Results
from scores import print_scores
from servers import RaceError


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def named_program(text: str) -> tuple[str, Path]:
    name, _, program = text.partition("=")
    if not program:
        raise argparse.ArgumentTypeError(f"{text} is not NAME=PROGRAM")
    return name, existing(program)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return int(text)


def read_arguments() -> argparse.Namespace:
    here = Path(__file__).resolve().parent
    parser = argparse.ArgumentParser(prog="python3 scripts/race", description=__doc__)
    add = parser.add_argument
    add("models", type=existing, nargs="+", metavar="GGUF", help="every server gets the same file")
    add("--peer", type=named_program, action="append", required=True, metavar="NAME=PROGRAM")
    add("--settings", type=existing, default=str(here / "peers.toml"), metavar="FILE")
    add("--coppice", type=existing, default=f"{here}/../../build/bin/coppice", metavar="PROGRAM")
    add("--only", choices=EVENTS, action="append", help="run that event; it may be repeated")
    add("--trace", type=existing, metavar="FILE", help="without one, there is no replay")
    add("--conversations", default="19", metavar="LIST", help="of the trace")
    add("--turns", type=positive, default=4, metavar="N", help="of each")
    add("--max-tokens", type=positive, default=128, metavar="N", help="in a reply of the replay")
    add("--depth", type=natural, default=8192, metavar="N", help="of the deep runs; 0 for none")
    add("--repeats", type=positive, default=3, metavar="N", help="the laps of each event")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--json", type=Path, metavar="FILE", help="also writes every run's figures there")
    arguments = parser.parse_args()
    if "replay" in (arguments.only or []) and not arguments.trace:
        parser.error("the replay needs a --trace")
    if arguments.json and not os.access(arguments.json.parent, os.W_OK):
        parser.error(f"can't write in {arguments.json.parent}")
    return arguments


def race(arguments: argparse.Namespace, results: Results) -> None:
    ours, peers = coppice(arguments.coppice), read_peers(arguments.settings, arguments.peer)
    replay = [str(arguments.trace), "--conversations", arguments.conversations]
    replay += ["--turns", str(arguments.turns), "--max-tokens", str(arguments.max_tokens)]
    rules = Rules(arguments.threads, arguments.depth, arguments.repeats, replay)
    contests = [Contest(str(model), ours, peers, rules, results) for model in arguments.models]
    for name, event in EVENTS.items():
        if name in (arguments.only or EVENTS) and (name != "replay" or arguments.trace):
            for contest in contests:
                event(contest)


def main() -> int:
    arguments = read_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    results = Results(arguments.json)
    try:
        race(arguments, results)
    except (RaceError, OSError) as error:
        print(f"race: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        print_scores(results)
    failures = sum(run.note.startswith("failed") for run in results.runs)
    if failures:
        print(f"race: {failures} of {len(results.runs)} runs failed", file=sys.stderr)
    return int(failures > 0)


sys.exit(main())
