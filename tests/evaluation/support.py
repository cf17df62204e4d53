"""Rows, and a way to run commands, for the tests of evaluation."""

import json
import logging
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from rag_guard.cli import main

QUESTION = "How long is the return window?"
PASSAGE = "The return window is 30 days."
OTHER = "Penguins breed on Antarctic ice."
GOOD = {"question": QUESTION, "answer": PASSAGE, "contexts": [PASSAGE]}
BAD = GOOD | {"answer": "The return window is 60 days."}
DECLINED = GOOD | {"answer": "I don't know."}


def saved(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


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
