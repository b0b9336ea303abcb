#!/usr/bin/env python3
"""make_manual.py PROGRAM FOLDER ZSH_FOLDER: writes man pages and shell completions.

They are made from each command's --help, and so from the tables that parse its arguments. FOLDER
is laid out like /usr/share, and ZSH_FOLDER is within it.
"""

from __future__ import annotations

import gzip
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FLAG = re.compile(r"^  (--\S+) ?(.*)\n {8}(.*)\n", re.MULTILINE)
SUBCOMMAND = re.compile(r"^  ([a-z]\S*) +(.*)$", re.MULTILINE)
ROLES = ["gateway", "tokenizer", "cache", "prefill", "decode"]
PATH = re.compile(r"\b(FILE|DIR|MODEL|TRACE)\b")


def words_in(value: str) -> list[str]:
    """What may be typed as it stands: of `DIR|auto|off`, the last two."""
    if "ROLE" in value:
        return ROLES
    choices = [word for word in value.removeprefix("[NAME=]").split("|") if word.islower()]
    return [word.removesuffix("...") for word in choices] if "|" in value else []


@dataclass
class Flag:
    name: str
    value: str  # empty for a switch
    help: str


@dataclass
class Command:
    path: list[str]  # the words after `coppice`
    summary: str
    usage: str
    text: str
    flags: list[Flag]
    children: list[Command]

    @property
    def page(self) -> str:
        return "-".join(["coppice", *self.path])

    @property
    def operand(self) -> str:
        """As the usage line has it, or empty."""
        first = self.usage.split()[1 + len(self.path) :][:1]
        return first[0].strip("[]") if first and not first[0].startswith("-") else ""

    def walk(self) -> Iterator[Command]:
        yield self
        for child in self.children:
            yield from child.walk()


def read_command(program: str, path: list[str], summary: str) -> Command:
    shown = subprocess.check_output([program, *path, "--help"], text=True)
    usage, _, rest = shown.removeprefix("usage: ").partition("\n")
    if " COMMAND " in usage:
        children = [
            read_command(program, [*path, name], about) for name, about in SUBCOMMAND.findall(rest)
        ]
        return Command(path, summary, usage, "", [], children)
    flags = [Flag(*found) for found in FLAG.findall(rest)]
    return Command(path, summary, usage, FLAG.sub("", rest).strip(), flags, [])


def flags_of(command: Command, root: Command) -> list[Flag]:
    """Its own, and the server's if it says that it takes them."""
    serve = next(child for child in root.children if child.path == ["serve"])
    takes = "options of `coppice serve`" in " ".join(command.text.split())
    own = {flag.name for flag in command.flags}
    shared = [flag for flag in serve.flags if takes and flag.name not in own]
    return [*command.flags, *shared, Flag("--help", "", "describe the options")]


# Man pages


def roff(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("~", r"\(ti")
    return re.sub(r"^\.", r"\\&.", re.sub(r"`([^`]*)`", r"\\fB\1\\fR", text), flags=re.MULTILINE)


def man_page(command: Command, version: str) -> str:
    lines = [f'.TH {command.page.upper()} 1 "" "{version}" "Coppice Manual"', ".nh", ".ad l"]
    lines += [".SH NAME", rf"{command.page} \- {roff(command.summary)}"]
    lines += [".SH SYNOPSIS", roff(command.usage)]
    if command.text:
        lines += [".SH DESCRIPTION", re.sub(r"\n\n+", "\n.PP\n", roff(command.text))]
    if command.children:
        lines.append(".SH COMMANDS")
    for child in command.children:
        lines += [".TP", f".BR {roff(child.page)} (1)", roff(child.summary)]
    if command.flags:
        lines.append(".SH OPTIONS")
    for flag in command.flags:
        lines += [".TP", rf"\fB{roff(flag.name)}\fR \fI{roff(flag.value)}\fR", roff(flag.help)]
    lines += [".SH EXIT STATUS", "0 on success, 1 on failure and 2 for bad arguments."]
    lines += [".SH SEE ALSO", *([".BR coppice (1),"] if command.path else [])]
    return "\n".join([*lines, r"the manual in \fIshare/doc/coppice\fR", ""])


# Completion

BASH = """\
_coppice() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
    local words='' files=''
    # bash splits --name=value into three words.
    [[ $previous != = ]] || previous=${COMP_WORDS[COMP_CWORD - 2]}
    [[ $current != = ]] || current=
    case "${COMP_WORDS[*]:1:COMP_CWORD - 1} " in
%s
    esac
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
    [[ ! $files ]] || compopt -o default 2>/dev/null
    return 0
}
complete -F _coppice coppice
"""


def bash_offer(value: str) -> str:
    return f"words='{' '.join(words_in(value))}'" + (" files=yes" if PATH.search(value) else "")


def bash_script(root: Command) -> str:
    lines = []
    for command in root.walk():
        typed = f"'{' '.join(command.path)} '"
        if command.children:
            names = " ".join(child.path[-1] for child in command.children)
            lines.append(f"{typed}) words='{names} --help' ;;")
            continue
        flags = flags_of(command, root)
        lines += [f"{typed}*)", "    case $previous:$current in"]
        lines += [f"    {flag.name}:*) {bash_offer(flag.value)} ;;" for flag in flags if flag.value]
        lines.append(f"    *:-*) words='{' '.join(flag.name for flag in flags)}' ;;")
        lines += [f"    *) {bash_offer(command.operand)} ;;", "    esac ;;"]
    return BASH % "\n".join(f"    {line}" for line in lines)


def zsh_action(value: str) -> str:
    words = " ".join(words_in(value))
    if PATH.search(value):
        return f"{{compadd {words}; _files}}" if words else "_files"
    return f"({words})" if words else " "


def zsh_script(root: Command) -> str:
    lines = ["#compdef coppice"]
    for command in root.walk():
        lines.append(f"_{command.page}() {{")
        if command.children:
            names = shlex.join(f"{child.path[-1]}:{child.summary}" for child in command.children)
            lines += [
                f"    local -a names=({names})",
                "    ((CURRENT > 2)) || { _describe command names; return }",
                "    shift words; ((CURRENT--))",
                f"    (($+functions[_{command.page}-$words[1]])) && _{command.page}-$words[1]",
            ]
        else:
            action = zsh_action(command.operand).strip()
            specs = [f"*:argument:{action}"] if action else []
            for flag in flags_of(command, root):
                about = re.sub(r"([\[\]:\\])", r"\\\1", flag.help)
                tail = f"=[{about}]:value:{zsh_action(flag.value)}" if flag.value else f"[{about}]"
                specs.append(f"*{flag.name}{tail}")
            lines.append(" \\\n        ".join(["    _arguments", *map(shlex.quote, specs)]))
        lines.append("}")
    return "\n".join([*lines, '_coppice "$@"', ""])


def fish_offer(value: str) -> list[str]:
    words = " ".join(words_in(value))
    return ["-F" if PATH.search(value) else "-f", *(["-a", words] if words else [])]


def fish_script(root: Command) -> str:
    lines = [
        "function __coppice_after",
        "    string match -q -- $argv[1] (string join ' ' -- (commandline -opc)[2..] '')",
        "end",
    ]
    for command in root.walk():
        typed = "".join(f"{word} " for word in command.path) + ("" if command.children else "*")
        rows = [["-f", "-a", child.path[-1], "-d", child.summary] for child in command.children]
        if not command.children:
            rows.append(fish_offer(command.operand))
            for flag in flags_of(command, root):
                value = ["-r", *fish_offer(flag.value)] if flag.value else []
                rows.append(["-l", flag.name[2:], *value, "-d", flag.help])
        start = ["complete", "-c", "coppice", "-n", f'__coppice_after "{typed}"']
        lines += [shlex.join([*start, *row]) for row in rows]
    return "\n".join([*lines, ""])


def main(program: str, folder: str, zsh_folder: str) -> None:
    root = read_command(program, [], "an inference server for tool-calling agents on one board")
    version = subprocess.check_output([program, "--version"], text=True).strip()
    files = {
        "bash-completion/completions/coppice": bash_script(root).encode(),
        f"{zsh_folder}/_coppice": zsh_script(root).encode(),
        "fish/vendor_completions.d/coppice.fish": fish_script(root).encode(),
    }
    for command in root.walk():
        page = man_page(command, version).encode()
        files[f"man/man1/{command.page}.1.gz"] = gzip.compress(page, mtime=0)
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
