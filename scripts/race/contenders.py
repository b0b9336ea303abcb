"""The servers that can be raced, and their command lines."""

import shlex
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from servers import RaceError

COPPICE = "Coppice"


@dataclass(frozen=True, eq=False)
class Contender:
    """A server's program, and its table in peers.toml."""

    name: str
    program: Path
    options: str
    plain: list[str] = field(default_factory=lambda: [""])
    drafting: list[str] = field(default_factory=list)
    head: list[str] = field(default_factory=list)
    unmapped: str = ""

    def command(self, setting: str, **values: object) -> list[str]:
        words = shlex.split(f"{self.options} {setting}")
        return [str(self.program), *(word.format(**values) for word in words)]


def coppice(program: Path) -> Contender:
    """Its context and batch stay at their defaults."""
    options = "serve --model {model} --threads {threads} --backend cpu --reasoning off"
    return Contender(COPPICE, program, options)


def read_peers(path: Path, programs: list[tuple[str, Path]]) -> list[Contender]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        peers = [Contender(name, program, **tables[name]) for name, program in programs]
    except KeyError as error:
        raise RaceError(f"{path} has no peer {error}, only {', '.join(tables)}") from None
    except (tomllib.TOMLDecodeError, TypeError) as error:
        raise RaceError(f"{path}: {error}") from None
    if len({COPPICE, *(peer.name for peer in peers)}) <= len(peers):
        raise RaceError("each server needs a name of its own")
    return peers
