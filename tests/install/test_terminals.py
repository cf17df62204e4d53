"""Every command works in any terminal, and only a failed gate exits with 1."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from rag_guard.cli.app import app
from tests.commands import COMMAND
from tests.core.doubles import PASSAGE, RIGHT, WRONG

FOREIGN = "返品は🧥é"
ROWS = f"{FOREIGN}.jsonl"


def save_rows(name=ROWS):
    rows = [
        {
            "id": f"{FOREIGN}{number}",
            "question": f"How long is the return window? {FOREIGN}",
            "answer": WRONG if number % 2 else RIGHT,
            "contexts": [PASSAGE, FOREIGN],
            "tags": [FOREIGN],
            "user_id": f"{FOREIGN}{number}",
            "variant": "東西"[number // 2 % 2],
            "hallucinated": bool(number % 2),
        }
        for number in range(8)
    ]
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


@pytest.fixture(params=["cp1252", "ascii"])
def piped(request, cli, monkeypatch):
    """Runs a command whose output takes one code page, as a pipe on Windows does."""

    def run(*arguments, code=0):
        out = io.TextIOWrapper(io.BytesIO(), request.param)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", out)
            done = cli(*arguments)
        assert done.code == code, (arguments, done.err)
        out.flush()
        return out.buffer.getvalue()

    return run


def test_every_command_has_its_help(piped):
    def paths(command, *path):
        yield path
        for name, inner in getattr(command, "commands", {}).items():
            yield from paths(inner, *path, name)

    for path in paths(typer.main.get_command(app)):
        assert b"Usage" in piped(*path, "--help")
    piped("check", code=2)


def test_the_commands_show_any_text(piped):
    save_rows()
    first = f"{FOREIGN}1"
    assert rb"\u8fd4" in piped("check", ROWS, "--store", "--fail-on", "block", code=1)
    outputs = ("--html", "run.html", "--junit", "run.xml", "--csv", "run.csv")
    piped("eval", ROWS, "--save", "a", "--by", "tags", "--fail-under", "coverage=0", *outputs)
    piped("eval", ROWS, "--save", "b", "--fail-under", "faithfulness=0.99", code=1)
    assert FOREIGN in Path("run.html").read_text("utf-8")
    for command in (
        ("queue",),
        ("queue", "next", "--reviewer", FOREIGN),
        ("queue", "resolve", first, "--ungrounded", "--reviewer", FOREIGN, "--correction", FOREIGN),
        ("queue", "show", first),
        ("dataset", "coverage", ROWS),
        ("compare", "a", "b"),
        ("compare", "--live", "東", "西"),
        ("calibrate", ROWS, "--by-tag"),
        ("status",),
        ("token", "add", FOREIGN),
        ("token", "list"),
        ("token", "revoke", FOREIGN),
        ("resend",),
    ):
        assert piped(*command), command
    # JSON is UTF-8, whatever the terminal.
    for command in (
        ("check", ROWS, "--json"),
        ("queue", "show", first, "--json"),
        ("dataset", "sample", ROWS),
        ("dataset", "golden"),
        ("export",),
    ):
        assert FOREIGN in str(json.loads(piped(*command).decode().splitlines()[0])), command
    assert piped("queue", "undo", "--reviewer", FOREIGN)
    assert b"1 answer" in piped("purge", "--user", first)


def test_nothing_depends_on_the_encoding_of_the_locale():
    save_rows("rows.jsonl")
    Path("rag_guard.toml").write_text(f"# {FOREIGN}\n", "utf-8")
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*COMMAND, "eval", "rows.jsonl", "--by", "tags", "--html", "run.html"]
    done = subprocess.run(command, env=os.environ | plain, capture_output=True)
    assert (done.returncode, rb"\u8fd4" in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("raise SystemExit(1)", ""),
        ("raise SystemExit('no key')", "no key"),
        ("raise EOFError", ""),
    ],
)
def test_a_crash_is_no_failed_gate(cli, program, said):
    Path("crashing.py").write_text(program)
    done = cli("worker", "--app", "crashing:guard")
    assert (done.code, said in done.err) == (3, True)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_is_no_failed_gate(options):
    save_rows()
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run(
            [*COMMAND, "check", ROWS, *options], stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (3, b"")
