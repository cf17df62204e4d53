"""The labelled sentences and clauses, all model-written and model-labelled."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rag_guard.scorers.text import markup
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.segmentation import sentences
from training.written import load_written

LABELS = ("statement", "small talk", "refusal")
_FOLDER = Path(__file__).parent / "sentences"
_PAUSE = re.compile(r"[,;:،] |[，、；：—–]")
_IS_PROSE = re.compile(r"[^|]*[^|:：?？]")
_MIXED_KINDS = ("pleasantries", "partial_answer", "non_english")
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
    clauses = [clause for example in whole for clause in _clauses(example)]
    for example in whole + clauses:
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
    """Leaves out the answers' small talk and inventions, as `quick` is fitted on their chances."""
    seen = set()
    for case in load_written():
        answer, words = case.exchange.answer, lexicon(case.language)
        passages = [passage.text for passage in case.exchange.contexts]
        plain = [
            sentence
            for text in passages
            if text not in seen and not text.lstrip().startswith(("{", "[", "|"))
            for sentence in _sentences(text)
        ]
        seen.update(passages)
        if case.abstains and len(sentences(answer)) == 1:
            yield Example(answer, "refusal", case.language, case.group)
        elif not (case.abstains or case.bad or case.kind in _MIXED_KINDS):
            given = words.terms(" ".join(passages))
            for sentence in _sentences(answer):
                terms = words.terms(sentence)
                if 2 * sum(term in given for term in terms) > len(terms):
                    plain.append(sentence)
        for sentence in plain:
            yield Example(sentence, "statement", case.language, case.group, _PASSAGE_WEIGHT)


def _sentences(text: str) -> list[str]:
    found = (markup.plain(text[start:end]).strip() for start, end in sentences(text))
    return [sentence for sentence in found if _IS_PROSE.fullmatch(sentence)]


def _clauses(example: Example) -> Iterator[Example]:
    """Those whose label is known: a statement may open with small talk, a refusal with a topic."""
    clauses = [clause for clause in _PAUSE.split(example.text) if clause.strip()]
    if len(clauses) == 1 or example.label == "refusal":
        return
    if example.written and example.label == "statement":
        clauses = [max(clauses[1:], key=len)]
    for clause in clauses:
        yield example._replace(text=clause, weight=_CLAUSE_WEIGHT, written=False)
