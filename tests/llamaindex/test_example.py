"""The example runs with no key."""

import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "llamaindex_engine.py"


def test_the_example(capsys, fallback):
    runpy.run_path(str(EXAMPLE))
    printed = capsys.readouterr().out
    assert "pass: The refund window is 30 days." in printed
    assert f"block: {fallback}\n  because:" in printed
    assert "pass: I don't know." in printed
