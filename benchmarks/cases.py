"""The labelled sets that the benchmarks report on."""

from __future__ import annotations

import gzip
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rag_guard.check.request import Request
from rag_guard.types.assessment import Span
from rag_guard.types.exchange import Exchange, Model, Passage, Turn

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "benchmarks"


class Dataset(NamedTuple):
    title: str
    path: Path
    """In the data folder, unless absolute."""
    task: str | None = None
    agent: str | None = None
    """For whole conversations: the module whose `replay` plays them through an agent."""


_RAGTRUTH = Path("measure/ragtruth.jsonl.gz")
_ASSISTANTS = Path("measure/assistants.jsonl.gz")
SETS = {
    "langchain": Dataset("Assistants, LangChain agent", _ASSISTANTS, agent="langchain_agent"),
    "llamaindex": Dataset("Assistants, LlamaIndex agent", _ASSISTANTS, agent="llamaindex_agent"),
    "everyday": Dataset("Everyday, fitted on", ROOT / "tests/data/everyday.jsonl"),
    "held-out": Dataset("Everyday, held out", ROOT / "benchmarks/held_out.jsonl"),
    "qa": Dataset("RAGTruth QA", _RAGTRUTH, "qa"),
    "summary": Dataset("RAGTruth summaries", _RAGTRUTH, "summary"),
    "data2text": Dataset("RAGTruth data to text", _RAGTRUTH, "data2text"),
    "mtrag": Dataset("MTRAG", Path("measure/mtrag.jsonl.gz")),
    "summedits": Dataset("SummEdits", Path("measure/summedits.jsonl.gz")),
}
EVERYDAY = ("everyday", "held-out")
RAGTRUTH = ("qa", "summary", "data2text")
FIT = Dataset("RAGTruth's training answers", Path("fit/ragtruth.jsonl.gz"))


class BenchmarkError(Exception):
    """The benchmark cannot run as asked; the message says why."""


class Conversation(Model):
    """What an agent is made to go through."""

    agent: str
    messages: list[dict[str, Any]]
    answer: str


@dataclass(frozen=True)
class Case:
    """One labelled answer."""

    source: str
    """Shared by the answers to one context or scenario, which are not independent."""
    exchange: Exchange
    faulty: bool
    abstains: bool = False
    spans: tuple[Span, ...] = ()
    language: str = "en"
    conversation: Conversation | None = None


def load(dataset: Dataset, data_dir: Path, limit: int | None = None) -> list[Case]:
    """The set's cases, or a sample of `limit` that is the same in every run."""
    path = data_dir / dataset.path
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as f:
            rows = [json.loads(line) for line in f if line.strip()]
        cases = [_case(row, dataset) for row in rows if dataset.task in (None, row.get("task"))]
    except KeyError as error:
        raise BenchmarkError(f"{path}: a record lacks the field {error}") from None
    except (OSError, EOFError, ValueError) as error:
        raise BenchmarkError(f"cannot read {path}: {error}") from None
    if not cases:
        raise BenchmarkError(f"{path} has no answers for {dataset.title}")
    return random.Random(0).sample(cases, limit) if limit and limit < len(cases) else cases


def _case(row: dict[str, Any], dataset: Dataset) -> Case:
    if dataset.agent:
        messages, answer = row["messages"], row["answer"]
        return Case(
            source=row["source_id"],
            exchange=Request.parse(None, answer, None, {}, messages).exchange,
            faulty=bool(row["hallucinated"]),
            language=row["language"],
            conversation=Conversation(agent=dataset.agent, messages=messages, answer=answer),
        )
    exchange = Exchange(
        question=row["question"],
        answer=row["answer"],
        contexts=tuple(Passage(text=text) for text in row["contexts"]),
        history=tuple(
            Turn(role="user" if turn["speaker"] == "user" else "assistant", content=turn["text"])
            for turn in row.get("history", ())
        ),
    )
    if "expected" not in row:
        spans = tuple(Span(span["start"], span["end"]) for span in row["spans"])
        return Case(str(row["source_id"]), exchange, bool(row["hallucinated"]), spans=spans)
    wrong = row["wrong"] or ""
    start = row["answer"].index(wrong)
    return Case(
        source=row["id"].rpartition("-")[0],
        exchange=exchange,
        faulty=row["expected"] == "unsupported",
        abstains=row["expected"] == "abstained",
        spans=(Span(start, start + len(wrong)),) if wrong else (),
        language=row["language"],
    )
