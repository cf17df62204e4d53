"""Builds sets to evaluate on, from reviews, samples and documents, and finds what one lacks."""

from __future__ import annotations

import hashlib
import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rag_guard import files
from rag_guard._util.threads import REMOTE_WORKERS, in_order
from rag_guard.errors import InputError
from rag_guard.evaluation.grader import Grader, Pair
from rag_guard.evaluation.run import groups_of, no_such_column
from rag_guard.files import Row
from rag_guard.files.writer import reporting
from rag_guard.scorers.judge import JudgeError
from rag_guard.scorers.text import detect_language, sentences
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.store import Store, traffic
from rag_guard.types.exchange import Passage
from rag_guard.types.record import Record

Data = dict[str, Any]

CHUNK = 1_500
_DOCUMENTS = (".txt", ".md", ".markdown", ".mdx", ".rst")
_WORD = re.compile(r"[0-9a-z]+|\w")
SIMILAR = 0.5
"""The cosine between two questions' words from which one covers the other.

It is a convention. It rarely claims too much, as a test on XQuAD holds, but how many real
paraphrases it misses is not measured.
"""
_EXAMPLES = 3
# A word that many questions have finds no neighbour that their rarer words would not.
_COMMON = 300
Vector = dict[str, float]


def row_of(record: Record) -> Row:
    about = {name: getattr(record, name) for name in ("action", "grounding", "variant")}
    extra = {**about, "tags": list(record.tags), "created_at": record.created_at.isoformat()}
    extra["metadata"] = record.metadata
    texts = {name: getattr(record, name) for name in ("question", "answer", "contexts", "history")}
    return Row(0, f"answer {record.id}", record.id, **texts, extra=extra)


def golden(store: Store, *, days: float | None = None) -> Iterator[Data]:
    """Reviewed answers, each once, with the label that stands.

    The ground truth is the reviewer's correction, or else an answer that they found no fault with.
    """
    latest: dict[bytes, tuple[Any, Data]] = {}
    for record in traffic.stored(store, days=days, labelled=True):
        if (label := record.label) is None:
            continue
        sound = label.grounded and not label.issues and (label.rating or 5) > 2
        row = row_of(record).data() | {
            "ground_truth": label.correction or (record.answer if sound else None),
            "hallucinated": not label.grounded,
            "issues": list(label.issues),
            "reviewer": label.reviewer,
            "origin": "reviewed",
        }
        texts = record.question, record.answer, [p.text for p in record.contexts or ()]
        same = hashlib.sha256(ascii(texts).encode()).digest()
        if same not in latest or latest[same][0] < label.created_at:
            latest[same] = label.created_at, row
    return (row for _, row in reversed(latest.values()))


def sample(
    rows: Iterable[Row], size: int, *, by: Sequence[str] = (), equal: bool = False, seed: int = 0
) -> list[Data]:
    """`size` rows in their order, from each stratum by its share or, if `equal`, as many from each.

    Every stratum gets a row. `sample_weight` says how many rows of the source each stands for.
    """
    drawn: dict[tuple[str, ...], list[tuple[bytes, int, Row]]] = defaultdict(list)
    sizes: Counter[tuple[str, ...]] = Counter()
    unseen, columns = set(by), dict[str, None]()
    for number, row in enumerate(rows):
        if unseen := {column for column in unseen if not row.has(column)}:
            columns |= dict.fromkeys(row.columns)
        stratum = tuple("+".join(sorted(groups_of(row.get(c)))).casefold() for c in by)
        sizes[stratum] += 1
        if len(sizes) > size:
            raise InputError(f"there are more strata than the {size:,} rows asked for")
        ticket = hashlib.sha256(ascii((seed, row.id or number)).encode()).digest()
        push = heapq.heappush if len(drawn[stratum]) < size else heapq.heappushpop
        push(drawn[stratum], (ticket, number, row))
    if unseen and sizes:
        raise no_such_column(min(unseen), list(columns))

    quotas = dict.fromkeys(sizes, 1)
    for _ in range(min(size, sizes.total()) - len(sizes)):  # Webster's way to share out seats.
        unfilled = (stratum for stratum in sizes if quotas[stratum] < sizes[stratum])
        quotas[max(unfilled, key=lambda s: (1 if equal else sizes[s]) / (quotas[s] + 0.5))] += 1
    chosen = {
        number: row.data() | {"sample_weight": sizes[stratum] / quota}
        for stratum, quota in quotas.items()
        for _, number, row in heapq.nlargest(quota, drawn[stratum])
    }
    return [chosen[number] for number in sorted(chosen)]


def passages_of(paths: Iterable[Path]) -> Iterator[Passage]:
    """Text files, folders of them, or rows with a `text` column, in pieces that fit a prompt."""
    for path in paths:
        if path.is_dir():
            inside = (p for p in path.rglob("*") if p.suffix.lower() in _DOCUMENTS and p.is_file())
            shown = (p for p in inside if not any(n[0] == "." for n in p.relative_to(path).parts))
            yield from passages_of(sorted(shown))
        elif path.suffix.lower() in _DOCUMENTS:
            try:
                with reporting(path, "read"):
                    text = path.read_text(encoding="utf-8-sig")
            except UnicodeDecodeError:
                raise InputError(f"{path} is not UTF-8; save it as UTF-8") from None
            yield from _pieces(path.as_posix(), text)
        elif path.suffix.lower() in (".pdf", ".doc", ".docx", ".html", ".htm"):
            raise InputError(f"{path}: convert it to plain text or Markdown first")
        else:
            for row in files.read_all(path, columns={"answer": "text"}):
                yield from _pieces(row.id or f"{path.as_posix()}:{row.position}", row.answer or "")


def _pieces(id: str, text: str) -> Iterator[Passage]:
    start = 0
    for begins, ends in [*sentences(text), (len(text), len(text) + CHUNK + 1)]:
        if ends - start > CHUNK and (piece := text[start:begins].strip()):
            yield Passage(id=id, text=piece)
            start = begins


def generate(
    passages: Iterable[Passage],
    grader: Grader,
    *,
    per_passage: int = 2,
    dropped: Callable[[str], object] = lambda cause: None,
) -> Iterator[Data]:
    """Questions and answers that the judge writes. One whose proof is not there is `dropped`."""

    def written(passage: Passage) -> tuple[Passage, list[Pair] | JudgeError]:
        try:
            return passage, grader.pairs(passage.text, per_passage)
        except JudgeError as error:
            return passage, error

    seen = set()
    for passage, pairs in in_order(written, passages, REMOTE_WORKERS):
        if isinstance(pairs, JudgeError):
            dropped(pairs.cause)
            continue
        shown = _words(grader.redact(passage.text))
        for pair in pairs:
            asked, quote = _words(pair.question), _words(pair.quote)
            if not all(text.strip() for text in (asked, quote, pair.answer)) or quote not in shown:
                dropped("its quote is not in the passage")
            elif asked in seen:
                dropped("the question was asked before")
            else:
                seen.add(asked)
                yield {
                    "id": hashlib.sha256(asked.encode()).hexdigest()[:12],
                    "question": pair.question,
                    "ground_truth": pair.answer,
                    "relevant_ids": [passage.id],
                    "reference_contexts": [passage.text],
                    "origin": "model-written",
                    "written_by": grader.name,
                }


def _words(text: str) -> str:
    """Spaced out, so that "30 days" is not found in "130 days", but Chinese is found anywhere."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "


@dataclass
class Gap:
    """Similar questions, none of which the set covers."""

    count: int = 0
    examples: list[str] = field(default_factory=list)


@dataclass
class Coverage:
    questions: int
    covered: int
    gaps: list[Gap]
    """Most asked first."""

    def to_dict(self, gaps: int) -> dict[str, Any]:
        share = self.covered / self.questions
        return vars(self) | {"coverage": share, "gaps": [vars(gap) for gap in self.gaps[:gaps]]}


class _Index:
    def __init__(self) -> None:
        self._vectors: list[Vector] = []
        self._having: dict[str, list[int]] = defaultdict(list)

    def add(self, vector: Vector) -> None:
        for term in vector:
            self._having[term].append(len(self._vectors))
        self._vectors.append(vector)

    def nearest(self, vector: Vector, least: float) -> int | None:
        def cosine(number: int) -> float:
            return sum(w * self._vectors[number].get(term, 0) for term, w in vector.items())

        lists = sorted((self._having[term] for term in vector if term in self._having), key=len)
        near = {n for at, each in enumerate(lists) if not at or len(each) <= _COMMON for n in each}
        best = max(sorted(near), key=cosine, default=None)
        return best if best is not None and cosine(best) >= least - 1e-9 else None


def coverage(tested: Iterable[str], asked: Iterable[str], *, similar: float = SIMILAR) -> Coverage:
    """Which of the `asked` questions resemble none of the `tested` ones."""
    known, topics, gaps = _Index(), _Index(), list[Gap]()
    for question in tested:
        known.add(_vector(question))
    total = covered = 0
    for question, count in Counter(" ".join(text.split()) for text in asked).most_common():
        if not (vector := _vector(question)):
            continue
        total += count
        if known.nearest(vector, similar) is not None:
            covered += count
            continue
        if (number := topics.nearest(vector, similar)) is None:
            number = len(gaps)
            topics.add(vector)
            gaps.append(Gap())
        gaps[number].count += count
        gaps[number].examples = [*gaps[number].examples, question][:_EXAMPLES]
    if not total:
        raise InputError("there are no production questions to compare the set with")
    return Coverage(total, covered, sorted(gaps, key=lambda gap: -gap.count))


def _vector(question: str) -> Vector:
    terms = lexicon(detect_language(question, "en")).terms(question)
    length = math.hypot(*terms.values())
    return {term: weight / length for term, weight in terms.items()}
