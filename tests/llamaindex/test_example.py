"""The examples run with no key."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_engine(capsys, fallback):
    runpy.run_path(str(EXAMPLES / "llamaindex_engine.py"))
    printed = capsys.readouterr().out
    assert "pass: The refund window is 30 days." in printed
    assert f"block: {fallback}\n  because:" in printed
    assert "pass: I don't know." in printed


def test_the_agent(capsys, fallback):
    runpy.run_path(str(EXAMPLES / "llamaindex_agent.py"))
    assert capsys.readouterr().out.splitlines()[1::2] == [
        "  pass: The refund window is 30 days.",
        f"  block: {fallback}",
        "  pass: Please write to help@shop.example.",
    ]
