"""Rows for the tests of evaluation."""

import json
from pathlib import Path

QUESTION = "How long is the return window?"
PASSAGE = "The return window is 30 days."
OTHER = "Penguins breed on Antarctic ice."
GOOD = {"question": QUESTION, "answer": PASSAGE, "contexts": [PASSAGE]}
BAD = GOOD | {"answer": "The return window is 60 days."}
DECLINED = GOOD | {"answer": "I don't know."}


def saved(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name
