"""The short form of `make soak`: one round of every kind of fault."""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("engine", ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def test_nothing_is_lost_or_doubled(request, engine):
    if engine == "postgres":
        request.getfixturevalue("postgres")  # Only to skip. The soak stops a server of its own.
    options = f"-m tests.soak {engine} --checks 500 --faults 8 --outage 1.5 --doubtful 0.25"
    done = subprocess.run([sys.executable, *options.split()], cwd=ROOT, stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert (report["wrong"], done.returncode) == ({}, 0)
    assert all(report[each] for each in ("acknowledged", "waited", "written", "labels"))
