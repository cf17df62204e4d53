"""Runs the `rag-guard` command: in a process of its own, or with the fixture `cli` in this one."""

import json
import logging
import subprocess
import sys
from typing import NamedTuple

import pytest

from rag_guard.cli import main

COMMAND = [sys.executable, "-m", "rag_guard"]


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=120)


def as_json(*arguments):
    result = run(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `rag-guard` in this process."""

    def run(*arguments):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(sys, "argv", ["rag-guard", *map(str, arguments)])
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(logging.root, "handlers", [])
            main()
        return Done(ended.value.code, *capsys.readouterr())

    return run
