"""Runs the command line in this process."""

import json
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from rag_guard.cli import main


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with (
            mock.patch.object(sys, "argv", ["rag-guard", *arguments]),
            pytest.raises(SystemExit) as end,
        ):
            main()
        return Run(end.value.code, *capsys.readouterr())

    return run
