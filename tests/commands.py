"""Runs the real `rag-guard` command."""

import json
import subprocess
import sys

COMMAND = [sys.executable, "-m", "rag_guard"]


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=120)


def as_json(*arguments):
    result = run(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
