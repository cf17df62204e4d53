"""Scores one row on every chosen metric, and says which stage of the pipeline let it down."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import fields
from functools import cache, partial
from typing import Any

from rag_guard._util import display
from rag_guard._util.logs import Warnings, describe
from rag_guard.check.limits import MAX_ANSWER
from rag_guard.check.rules import is_off_topic
from rag_guard.evaluation.metrics import METRICS, MetricSpec
from rag_guard.evaluation.metrics.case import Case, Scores, Tools, Unscored
from rag_guard.evaluation.results import ABSTAINED, UNREADABLE, RowResult
from rag_guard.files import Row, RowError, cells
from rag_guard.privacy.redaction import Redact, masked_id, names_user, pseudonym, redacted, users_in
from rag_guard.scorers.judge import BUDGET_SPENT, JudgeError
from rag_guard.scorers.text import RELEVANT, relevance
from rag_guard.types.assessment import ClaimStatus, Grounding, Span
from rag_guard.types.exchange import Passage, clean

_PASSAGES, _EXCERPT, _QUOTE = 5, 400, 2_000
_CELL, _ITEMS = 200, 20
# A relevant passage is ranked low when it is not among the first few, or not in the top k.
_FIRST_FEW = 3
_NAMED = 5
_POOR = 0.5
_RETRIEVAL = {name for name, metric in METRICS.items() if metric.by == "ids"}
_RETRIEVAL |= {"context_precision", "context_recall"}


def digest(row: Row | RowError) -> str:
    if isinstance(row, RowError):
        return _hash(str(row))
    return _hash([getattr(row, each.name) for each in fields(row) if each.name != "place"])


def case_of(row: Row) -> str:
    """What a row asks, whatever was retrieved or answered.

    Saved runs hold it, so it must stay the same in every release: it hashes only plain values.
    """
    asked = " ".join((row.question or "").split()).casefold()
    said = tuple((str(turn.role), turn.content) for turn in row.history)
    return _hash((asked, said) if asked else (row.ground_truth, sorted(row.relevant_ids or ())))


def _hash(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=10).hexdigest()


class Scoring:
    def __init__(
        self, metrics: Mapping[str, MetricSpec], tools: Tools, redact: Redact | None
    ) -> None:
        self._metrics, self._tools, self._redact = metrics, tools, redact
        self._warn = Warnings()

    def __call__(self, numbered: tuple[int, Row | RowError]) -> RowResult:
        number, row = numbered
        if isinstance(row, RowError):
            unread = dict.fromkeys(self._metrics, UNREADABLE)
            return RowResult(row=number, digest=digest(row), unscored=unread, error=str(row))
        case, retryable = Case(row, self._tools), False
        scores: dict[str, float] = {}
        unscored: dict[str, str] = {}
        for name, metric in self._metrics.items():
            measured: Scores = {}
            try:
                measured = metric.measure(case)
            except (Unscored, JudgeError) as error:
                measured = error.parts if isinstance(error, Unscored) else {}
                unscored[name] = error.cause
                retryable |= error.retryable or error.cause == BUDGET_SPENT
            except Exception as error:  # One odd row must not cost a long run.
                self._warn(f"The metric {name} failed ({describe(error)}); rows are unscored.")
                unscored[name], retryable = f"the metric raised {type(error).__name__}", True
            scores |= {f"{name}.{part}" if part else name: s for part, s in measured.items()}
        diagnosis = diagnose(case, scores, unscored)
        return RowResult(
            row=number,
            digest=digest(row),
            case=case_of(row),
            id=row.id,
            scores=scores,
            unscored=unscored,
            retryable=retryable,
            faults=tuple(claim.kind or str(claim.status) for claim in case.faults),
            hops=tuple(case.hops),
            diagnosis=diagnosis,
            **self._texts(case, with_passages=diagnosis is not None),
        )

    def _texts(self, case: Case, *, with_passages: bool) -> dict[str, Any]:
        row, mask = case.row, self._redact or str
        mask_id = partial(masked_id, redact=mask)
        marks = [span for c in case.faults for span in c.marks or [Span(c.start, c.end)]]
        reasons = dict.fromkeys([*(claim.reason for claim in case.faults), *case.reasons])
        passages = (row.contexts or ())[:_PASSAGES] if with_passages else ()
        truth = row.ground_truth if with_passages else None
        try:
            answer = row.answer and mask(row.answer)
            return {
                "question": row.question and mask(row.question)[:MAX_ANSWER],
                "answer": answer and answer[:MAX_ANSWER],
                "marks": marks if answer == row.answer else (),
                "reasons": [mask(reason) for reason in reasons if reason],
                "passages": [
                    display.excerpt(_shown(redacted(p, self._redact)), _EXCERPT) for p in passages
                ],
                "evidence": self._evidence(case) if with_passages else (),
                "ground_truth": truth and mask(truth)[:MAX_ANSWER],
                "columns": {
                    clean(mask(name)): _cell(value, mask_id if names_user(name) else mask)
                    for name, value in row.columns.items()
                },
                "users": sorted({pseudonym(cells.name(id)) for id in users_in(row.columns)}),
            }
        except Exception as error:
            self._warn(f"redact failed ({describe(error)}); results are saved without texts.")
            return {}

    def _evidence(self, case: Case) -> list[str]:
        """Cut from the masked passages, since the hook may not know a value by a piece of it."""
        contexts, quotes = case.row.contexts or (), []
        masked = cache(lambda index: redacted(contexts[index], self._redact))
        for each in dict.fromkeys(e for claim in case.faults for e in claim.evidence):
            if 0 <= each.passage < len(contexts):
                passage = masked(each.passage)
                if len(passage.text) == len(contexts[each.passage].text):
                    passage = passage.model_copy(
                        update={"text": passage.text[each.start : each.end]}
                    )
                quotes.append(
                    f"Passage {each.passage + 1}: {display.excerpt(_shown(passage), _QUOTE)}"
                )
        return quotes[:_ITEMS]


def _shown(passage: Passage) -> str:
    about = display.source(passage)
    return f"[{about}] {passage.text}" if about else passage.text


def _cell(value: Any, mask: Redact) -> Any:
    if isinstance(value, list):
        return [_cell(item, mask) for item in value[:_ITEMS] if not isinstance(item, list | dict)]
    if value is None or isinstance(value, float):
        return value
    if isinstance(value, int) and mask(str(value)) == str(value):
        return value
    return display.excerpt(clean(mask(str(value))), _CELL)


def diagnose(case: Case, scores: Mapping[str, float], unscored: Mapping[str, str]) -> str | None:
    """A key of `ADVICE`, or `None` for a row that did not fail."""
    unsupported = case.assessment is not None and case.assessment.grounding == Grounding.UNSUPPORTED
    declined = ABSTAINED in unscored.values()
    if unsupported or declined or scores.keys() & _RETRIEVAL:
        # A good answer shows that words misjudged its passages.
        answered = scores.get("faithfulness") == 1 and scores.get("answer_relevancy", 1) >= RELEVANT
        if fault := _retrieval_fault(case, scores, guess=not answered):
            return fault
    # Declining is right unless the answer is known to have been there.
    recalled = scores.get("context_recall") == scores.get("context_recall.coverage") == 1
    was_there = recalled or scores.get("recall") == 1
    if unsupported or (declined and was_there) or scores.get("code.apis", 1) < 1:
        return "generator_ignored"
    if _is_beside_the_question(case, scores.get("answer_relevancy", 1)):
        return "off_topic"
    if scores.get("multi_hop", 1) < 1:
        return "wasted_hops"
    graded = [scores.get(name, 1) for name in ("quality", *case.tools.rubrics)]
    return "poor_answer" if min(graded) < _POOR or scores.get("code", 1) < 1 else None


def _is_beside_the_question(case: Case, relevancy: float) -> bool:
    if case.tools.judge or relevancy >= RELEVANT:
        return case.tools.judge is not None and relevancy < _POOR
    # Good answers often share few words with their question, so the guard's rule must agree.
    return is_off_topic(case.exchange())


def _retrieval_fault(case: Case, scores: Mapping[str, float], *, guess: bool) -> str | None:
    """By the best evidence there is: relevant ids, the ground truth, then the passages' words."""
    row, ids, k = case.row, case.ranking(), case.tools.k
    if row.relevant_ids and ids is not None:
        for id in list(row.relevant_ids)[:_NAMED]:
            where = f"is at rank {ids.index(id) + 1}" if id in ids else "was not retrieved"
            if id not in ids[: min(k or _FIRST_FEW, _FIRST_FEW)]:
                case.reasons.append(f"the relevant {id} {where}")
        if not row.relevant_ids.keys() <= set(ids):
            return "retrieval_missed"
        if not row.relevant_ids.keys() <= set(ids[:k]):
            return "ranked_low"
        relevant = [id in row.relevant_ids for id in ids]
    elif scores.get("context_recall", 1) < 1 or row.contexts == ():
        return "retrieval_missed"
    elif not guess or row.retrieved is None or not row.question:
        return None
    else:
        relevant = case.relevant or [
            relevance(row.question, passage.text) >= RELEVANT for passage in row.retrieved
        ]
        claims = case.assessment.claims if case.assessment else ()
        # A passage that contradicts the answer is about the same thing.
        at_hand = any(claim.status == ClaimStatus.CONTRADICTED for claim in claims)
        if not any(relevant):
            return None if at_hand or "context_recall" in scores else "retrieval_missed"
    return None if any(relevant[: min(k or _FIRST_FEW, _FIRST_FEW)]) else "ranked_low"
