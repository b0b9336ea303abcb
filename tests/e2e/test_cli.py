"""The `coppice` command's arguments, and `coppice chat`."""

import gzip
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import tempfile
import termios
import threading
from pathlib import Path

import pytest

from harness import TIMEOUT, Server, end_process, wait_until
from mocks import MockChat, bash_call, clean_environment, delta, finish, run

ROOT = Path(__file__).parents[2]
HELLO = [delta(content="Hel"), delta(content="lo"), finish()]


def test_version(build):
    assert run(build, "--version").stdout == f"coppice {(ROOT / 'VERSION').read_text()}"


def test_help_lists_the_commands(build):
    result = run(build, "--help")
    assert result.returncode == 0
    assert all(f"  {name} " in result.stdout for name in ("serve", "chat", "bench"))


@pytest.mark.parametrize(
    ("command", "page"),
    [
        ("serve", "commands.md"),
        ("chat", "commands.md"),
        ("status", "commands.md"),
        ("profile", "commands.md"),
        ("download", "commands.md"),
        ("quantize", "commands.md"),
        ("bench replay", "measuring.md"),
        ("bench limits", "measuring.md"),
        ("bench kernels", "measuring.md"),
        ("bench model", "measuring.md"),
        ("bench draft", "measuring.md"),
        ("bench quality", "measuring.md"),
    ],
)
def test_the_manual_has_every_option(build, command, page):
    result = run(build, *command.split(), "--help")
    flags = [line.split()[0] for line in result.stdout.splitlines() if line.startswith("  --")]
    manual = (ROOT / "docs/reference" / page).read_text()
    assert result.returncode == 0 and flags
    assert [flag for flag in flags if not re.search(f"`{flag}[ `]", manual)] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no command given"),
        ("sreve", "unknown command 'sreve'; did you mean serve?"),
        ("bench nothing", "`coppice bench --help`"),
        ("serve", "--model is required"),
        ("serve --model m --port 0", "--port '0'"),
        ("serve m --model n", "unexpected argument 'm' beside --model"),
        ("serve m --backend cdua", "did you mean cuda?"),
        ("serve m --config /no/such.conf", "/no/such.conf"),
        ("restart prefil", "did you mean prefill?"),
        ("status --json=yes", "--json takes no value"),
        ("chat --ur x", "unknown option '--ur'; did you mean --url?"),
        ("chat --url", "--url needs a value"),
        ("chat hello", "unexpected argument 'hello'"),
        ("chat --temperature=nan", "expected a number"),
        ("bench kernels --synthetic 7b", "no synthetic model '7b'; choose qwen3.6-27b"),
        ("bench kernels --synthetic tiny --model m", "--model or --synthetic, not both"),
        ("bench kernels --rows 65", "--rows may be at most 64"),
        ("bench kernels --prompt-tokens 400", "--new-tokens (463) must be less than"),
        ("bench kernels --quant q", "--quant 'q': expected"),
        ("bench kernels --nothing", "unknown option '--nothing'"),
        ("bench kernels --thread 1", "did you mean --threads?"),
        ("bench model", "no model given"),
        ("bench model --synthetic tiny --repeats 1001", "--repeats may be at most 1000"),
        ("bench replay", "no trace given"),
        ("bench replay t --turns 0", "expected a whole number"),
    ],
)
def test_bad_arguments(build, arguments, message):
    result = run(build, *arguments.split())
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize("command", ["serve --model m", "chat", "download m", "scale decode=2"])
def test_a_misspelled_variable_stops_a_command_but_not_its_help(build, command):
    result = run(build, *command.split(), COPPICE_APIKEY="secret")
    assert result.returncode == 2 and "did you mean COPPICE_API_KEY?" in result.stderr
    assert run(build, *command.split(), "--help", COPPICE_APIKEY="secret").returncode == 0


def test_a_client_ignores_the_blanks_around_its_values(build):
    with MockChat(HELLO) as mock:
        flags = ["--url", f"{mock.url}\r", "--max-tokens", "5\r"]
        result = run(build, "chat", *flags, stdin="\ufeffHi\r\n", COPPICE_API_KEY="key \r")
    assert (result.returncode, result.stdout) == (0, "Hello\n")
    assert mock.chats[0].headers["Authorization"] == "Bearer key"
    assert mock.chats[0].body["messages"] == [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_piped_input_is_one_message(build, tail):
    with MockChat(HELLO) as mock:
        flags = ["--url", mock.url + tail, "--system", "Be brief.", "--api-key=key"]
        result = run(build, "chat", *flags, stdin="one\ntwo\n")
    assert (result.returncode, result.stdout, result.stderr) == (0, "Hello\n", "")
    (seen,) = mock.chats
    assert seen.headers["Authorization"] == "Bearer key"
    assert seen.body["model"] == "listed"
    assert seen.body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "one\ntwo"},
    ]


def test_shows_reasoning_and_tool_calls_and_runs_nothing(build, tmp_path):
    reply = [delta(reasoning_content="Hm."), delta(tool_calls=[bash_call("touch ran")]), finish()]
    with MockChat(reply) as mock:
        result = run(build, "chat", "--url", mock.url, stdin="go", cwd=tmp_path)
    assert result.stderr == "[reasoning] Hm.\n"
    assert result.stdout == '[tool call, not run] bash {"command": "touch ran"}\n'
    assert list(tmp_path.iterdir()) == []


def test_the_server_cannot_command_the_terminal(build):
    text = "\x1b]0;title\x07 \x9b2J \u202e \x00 é\r\n"
    shown = "\\x1b]0;title\\x07 \\u009b2J \\u202e \\x00 é\n"
    call = {"index": 0, "function": {"name": text, "arguments": text}}
    reply = [delta(reasoning=text), delta(content=text), delta(tool_calls=[call]), finish()]
    with MockChat(reply, 500) as mock:
        result = run(build, "chat", "--url", mock.url, stdin="go")
        refused = run(build, "chat", "--url", mock.url, stdin="go")
    assert result.stderr == f"[reasoning] {shown}"
    assert result.stdout == f"{shown}[tool call, not run] {shown} {shown}"
    assert refused.returncode == 1
    assert refused.stderr == "coppice: HTTP status 500: refused \\x1b[2J by the mock\n"


def test_failures_are_named(build):
    with MockChat([delta(content="Hel")]) as mock:
        empty = run(build, "chat", "--url", mock.url, stdin=" \n")
        cut = run(build, "chat", "--url", mock.url, stdin="go")
        forged = run(build, "chat", "--url", mock.url, "--api-key", "a\r\nB: c", stdin="go")
    absent = run(build, "chat", "--url", mock.url, stdin="go")
    assert [result.returncode for result in (empty, cut, forged, absent)] == [1, 1, 1, 1]
    assert "no message" in empty.stderr
    assert "ended before the reply did" in cut.stderr
    assert "line break" in forged.stderr
    assert f"can't reach the server: {mock.url}" in absent.stderr


def test_a_conversation_at_a_terminal(build):
    released = threading.Event()
    endless = [delta(content="Endless"), lambda: released.wait(TIMEOUT)]
    calling = [delta(tool_calls=[bash_call("ls")]), finish("tool_calls")]
    ours, theirs = pty.openpty()

    def expect(*parts):
        screen = b""
        while not all(part.encode() in screen for part in parts):
            assert select.select([ours], [], [], TIMEOUT)[0], screen
            screen += os.read(ours, 4096)

    def say(line, *parts):
        wait_until(lambda: not termios.tcgetattr(ours)[3] & termios.ICANON, "the editor")
        os.write(ours, f"{line}\n".encode())
        expect(*parts)

    with MockChat(calling, endless, HELLO) as mock:
        command = [build / "bin" / "coppice", "chat", "--url", mock.url]
        environment = clean_environment(TERM="vt100", LC_ALL="C", EDITRC=os.devnull)
        chat = subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
        )
        try:
            expect("> ")
            say("first", "not run", "> ")
            say("stopped", "Endless")  # shown while the reply is still open
            chat.send_signal(signal.SIGINT)
            expect("interrupted", "> ")
            say("second", "Hello", "> ")
            say("/clear", "> ")
            say("third", "Hello", "> ")
            say("\x1b[A\x01é\t", "Hello", "\n> ")  # Up, then Ctrl-A
            say("two\nlines", "Hello", "\n> ")
            say("\x04")
            assert chat.wait(TIMEOUT) == 0
        finally:
            released.set()
            end_process(chat)
            os.close(ours)
            os.close(theirs)
    history = mock.chats[2].body["messages"]
    assert [message["role"] for message in history] == ["user", "assistant", "tool", "user"]
    assert history[1]["tool_calls"] == [bash_call("ls")]
    assert history[3]["content"] == "second"
    assert mock.chats[3].body["messages"] == [{"role": "user", "content": "third"}]
    typed = [seen.body["messages"][-1]["content"] for seen in mock.chats[4:]]
    assert typed == ["é\tthird", "two\nlines"]


def test_chat_with_coppice(build, random_model):
    with Server(build, random_model("attention"), "--backend", "cpu", "--api-key", "key") as server:
        flags = ["--url", server.url, "--max-tokens", 8, "--temperature", 0]
        refused = run(build, "chat", *flags, stdin="Hi")
        result = run(build, "chat", *flags, stdin="Hi", COPPICE_API_KEY="key")
    assert refused.returncode == 1 and "--api-key" in refused.stderr
    assert result.returncode == 0 and result.stdout.strip()


def test_a_server_from_a_file_is_named_alike_by_every_command(build, random_model, tmp_path):
    config = tmp_path / "coppice.conf"
    config.write_text("backend = cpu\nthreads = 1\ncontext = 128\napi-key = secret\n")
    with tempfile.TemporaryDirectory() as folder:
        environment = {"TMPDIR": folder, "COPPICE_CONFIG": str(config)}
        server = Server(build, random_model("attention"), env=environment)
        server.api_key = "secret"

        def command(*words):
            return run(build, *words, TMPDIR=folder, COPPICE_API_KEY="secret")

        with server:
            assert server.get("/v1/models", {}).status == 401
            config.write_text("no longer a configuration")
            assert command("restart", "tokenizer", "--url", server.port).returncode == 0
            server.wait_for_health(200)
            local = f"localhost:{server.port}/v1"
            for name in ([], ["--url", local], ["--run-dir", server.run_dir]):
                assert command("health", "gateway", *name).stdout == "ok\n"
                (model,) = json.loads(command("status", "--json", *name).stdout)["models"]
                assert model["context"] == 128
            for pool in ("weights", "pages"):
                assert model["bytes"][pool] == server.metric("coppice_pool_bytes", pool=pool) > 0
            elsewhere = command("health", "--url", f"https://board.invalid:{server.port}")
            assert elsewhere.returncode == 1 and "server's own machine" in elsewhere.stderr


def test_man_pages_and_completions_follow_the_options(build, tmp_path):
    script = [sys.executable, ROOT / "scripts/make_manual.py", build / "bin/coppice"]
    subprocess.run([*script, tmp_path, "zsh"], check=True)
    page = gzip.decompress((tmp_path / "man/man1/coppice-serve.1.gz").read_bytes()).decode()
    flags = re.findall(r"^  (--\S+)", run(build, "serve", "--help").stdout, re.MULTILINE)
    assert re.findall(r"^\\fB(--\S+)\\fR", page.replace("\\-", "-"), re.MULTILINE) == flags

    def complete(*words):
        lines = 'source "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _coppice'
        source = tmp_path / "bash-completion/completions/coppice"
        shell = ["bash", "-c", lines + '; echo "${COMPREPLY[@]}"', source, "coppice", *words]
        return subprocess.check_output(shell, text=True).split()

    assert complete("se") == ["serve"]
    assert complete("serve", "m", "--kv") == ["--kv-dtype"]
    assert complete("bench", "model", "--backend", "=", "c") == ["cuda", "cpu"]
    assert complete("restart", "de") == ["decode"]


def test_only_the_command_loads_the_line_editor(build):
    def loads_it(name):
        return b"libedit.so" in (build / "bin" / name).read_bytes()

    assert loads_it("coppice") and not loads_it("coppice-gateway")
