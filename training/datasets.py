"""Labelled answers for fitting: the public sets of a data folder, and the tests' cases."""

from __future__ import annotations

import gzip
import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rag_guard.check.request import Request
from rag_guard.types.assessment import Span
from rag_guard.types.exchange import Exchange, Passage, Turn

FIT_SETS = (
    "ragtruth",
    "qafeedback",
    "expertqa",
    "summedits",
    "fm2",
    "factcg",
    "quintd",
    "d2teval",
    "wice",
    "assistants",
    "mtragun",
    "refchecker",
    "clapnq",
    "jhars",
    "qasem",
    "ragtruth-scraps",
)
_ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Case:
    """One labelled answer."""

    id: str
    dataset: str
    task: str
    group: str
    """Shared by the answers to one source or scenario, which belong in the same fold."""
    exchange: Exchange
    bad: bool
    spans: tuple[Span, ...] = ()
    """The faulty parts of the answer, where the set marks them."""
    unchecked: tuple[Span, ...] = ()
    """Parts that the labellers did not check."""
    kind: str = ""
    abstains: bool = False
    language: str = "en"


def load_fit(data_dir: Path, name: str) -> list[Case]:
    """Read `fit/<name>.jsonl.gz` of the data folder."""
    with gzip.open(data_dir / "fit" / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [_public_case(name, json.loads(line)) for line in lines]


def load_everyday() -> list[Case]:
    """Read the tests' model-labelled everyday cases."""
    lines = (_ROOT / "tests/data/everyday.jsonl").read_text(encoding="utf-8").splitlines()
    return [_everyday_case("everyday", json.loads(line)) for line in lines]


def claim_label(case: Case, start: int, end: int) -> bool | None:
    """Whether that part of the answer is faulty; `None` where the labels do not say."""
    if any(span.start < end and start < span.end for span in case.spans):
        return True
    if any(span.start < end and start < span.end for span in case.unchecked):
        return None
    return None if case.bad and not case.spans else False


def masked(case: Case) -> Case:
    """Without the parts that nobody checked, which are not known to be good. Offsets hold."""
    answer = case.exchange.answer
    for start, end in case.unchecked:
        if not any(span.start < end and start < span.end for span in case.spans):
            answer = answer[:start] + " " * len(answer[start:end]) + answer[end:]
    return replace(case, exchange=case.exchange.model_copy(update={"answer": answer}))


def fold(group: str, folds: int) -> int:
    """The cross-validation fold of a source or scenario, the same in every run."""
    return zlib.crc32(group.encode()) % folds


def conversation(messages: list[dict[str, Any]], answer: str) -> Exchange:
    """The exchange that a check makes of `messages`."""
    return Request.parse(None, answer, None, {}, messages).exchange


def _exchange(row: dict[str, Any]) -> Exchange:
    if "messages" in row:
        return conversation(row["messages"], row["answer"])
    return Exchange(
        question=row["question"],
        answer=row["answer"],
        contexts=tuple(Passage(text=text) for text in row["contexts"]),
        history=tuple(
            Turn(role="user" if turn["speaker"] == "user" else "assistant", content=turn["text"])
            for turn in row.get("history", ())
        ),
    )


def _public_case(name: str, row: dict[str, Any]) -> Case:
    def spans(field: str) -> tuple[Span, ...]:
        return tuple(Span(span["start"], span["end"]) for span in row.get(field, ()))

    return Case(
        id=str(row["id"]),
        dataset=name,
        task=row.get("task", "agents"),
        group=f"{name}/{row['source_id']}",
        exchange=_exchange(row),
        bad=bool(row["hallucinated"]),
        spans=spans("spans"),
        unchecked=spans("unchecked_spans"),
        kind=row.get("kind", ""),
        language=row.get("language", "en"),
    )


def _everyday_case(name: str, row: dict[str, Any]) -> Case:
    wrong = row.get("wrong") or ""
    # A substring that occurs twice does not say which claim is at fault.
    start = row["answer"].find(wrong) if wrong and row["answer"].count(wrong) == 1 else -1
    return Case(
        id=row["id"],
        dataset=name,
        task="everyday",
        group=row["id"].rsplit("-", 1)[0],
        exchange=_exchange(row),
        bad=row["expected"] == "unsupported",
        spans=(Span(start, start + len(wrong)),) if start >= 0 else (),
        kind=row["kind"],
        abstains=row["expected"] == "abstained",
        language=row["language"],
    )
