"""The labelled sentences and clauses, all model-written and model-labelled."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rag_guard.text import markup
from rag_guard.text.segmentation import sentences
from training.written import load_written

LABELS = ("statement", "talk", "refusal")
_FOLDER = Path(__file__).parent / "sentences"
_PAUSE = re.compile(r"[,;:،] |[，、；：—–]")
_CLAUSE_WEIGHT = 0.3
_PASSAGE_WEIGHT = 0.5


class Example(NamedTuple):
    text: str
    label: str
    language: str
    group: str
    """Shared by those that belong in the same fold."""
    weight: float = 1.0
    written: bool = False
    """Whether it is a whole sentence of `sentences/`, whose statements are hard ones."""


def load_examples() -> list[Example]:
    """The sentences of `sentences/`, those of the written cases, and the clauses of both."""
    whole = list(_written())
    languages = {example.language for example in whole}
    whole += [example for example in _of_cases() if example.language in languages]
    found: dict[tuple[str, str], Example] = {}
    for example in whole + [clause for example in whole for clause in _clauses(example)]:
        found.setdefault((example.language, example.text.lower().strip(" .!。！")), example)
    return list(found.values())


def _written() -> Iterator[Example]:
    for path in sorted(_FOLDER.glob("*.txt")):
        label = ""
        for number, line in enumerate(path.read_text("utf-8").splitlines()):
            if line.strip("[]") in LABELS:
                label = line.strip("[]")
                continue
            for text in filter(None, map(str.strip, line.split(" | "))):
                yield Example(text, label, path.stem[:2], f"{path.stem}:{number}", written=True)


def _of_cases() -> Iterator[Example]:
    """Passages and abstentions only: `quick` is fitted on the chances of the other answers."""
    seen = set()
    for case in load_written():
        if case.abstains and len(sentences(case.exchange.answer)) == 1:
            yield Example(case.exchange.answer, "refusal", case.language, case.group)
        for text in (passage.text for passage in case.exchange.contexts):
            if text in seen or text.lstrip().startswith(("{", "[", "|")):
                continue
            seen.add(text)
            for start, end in sentences(text):
                sentence = markup.plain(text[start:end])
                yield Example(sentence, "statement", case.language, case.group, _PASSAGE_WEIGHT)


def _clauses(example: Example) -> Iterator[Example]:
    """A hard statement may open with talk, and a refusal with a topic, so theirs have no label."""
    clauses = _PAUSE.split(example.text)
    if len(clauses) > 1 and example.label == ("talk" if example.written else "statement"):
        for clause in filter(str.strip, clauses):
            yield example._replace(text=clause, weight=_CLAUSE_WEIGHT, written=False)
