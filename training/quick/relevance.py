"""Chooses `RELEVANT` on half of XQuAD's titles: `python -m training.quick.relevance DATA_DIR`."""

from __future__ import annotations

import gzip
import json
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np

from rag_guard.scorers.text import RELEVANT, relevance

_QUESTIONS = 300


def scores(corpus: Path, language: str, half: int) -> tuple[np.ndarray, np.ndarray]:
    """Each question against its own passage, and against one under another title."""
    passages = {row["id"]: row for row in _rows(corpus, language, "corpus")}
    titles = set(sorted({row["title"] for row in passages.values()})[half::2])
    pool = [row for row in passages.values() if row["title"] in titles]
    questions = [
        row
        for row in _rows(corpus, language, "questions")
        if passages[row["passage_id"]]["title"] in titles
    ]
    draw = random.Random(0)
    own, other = [], []
    for row in draw.sample(questions, _QUESTIONS):
        right = passages[row["passage_id"]]
        wrong = draw.choice([passage for passage in pool if passage["title"] != right["title"]])
        own.append(relevance(row["question"], right["text"]))
        other.append(relevance(row["question"], wrong["text"]))
    return np.array(own), np.array(other)


def _rows(corpus: Path, language: str, kind: str) -> list[dict[str, Any]]:
    with gzip.open(corpus / f"xquad-{kind}-{language}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def main(data_dir: Path) -> None:
    languages = ("en", "de", "es", "zh")
    chosen_on = [scores(data_dir / "corpus", language, 0) for language in languages]
    own, other = (np.concatenate(side) for side in zip(*chosen_on, strict=True))
    # Dropping a relevant passage costs more than keeping an irrelevant one.
    cut = min(np.arange(1, 50) / 100, key=lambda c: 2 * np.mean(own < c) + np.mean(other >= c))
    print(f"best cut {cut}; RELEVANT is {RELEVANT}. On the other half of the titles:")
    for language in languages:
        own, other = scores(data_dir / "corpus", language, 1)
        kept, dropped = np.mean(own >= RELEVANT), np.mean(other < RELEVANT)
        print(f"{language}: keeps {kept:.1%} of right passages, drops {dropped:.1%} of wrong ones")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
