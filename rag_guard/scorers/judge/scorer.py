"""Has a language model judge an answer's claims, and checks what it says."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from rag_guard._util.threads import Pool
from rag_guard.errors import ConfigError
from rag_guard.scorers.analysis import analysis_of
from rag_guard.scorers.judge import prompt, rulings
from rag_guard.scorers.judge.client import JudgeClient
from rag_guard.scorers.judge.excerpts import Excerpts
from rag_guard.scorers.judge.failure import LATE, JudgeError
from rag_guard.scorers.judge.ledger import Ledger
from rag_guard.scorers.judge.quotes import Shown
from rag_guard.scorers.quick import Analysis, QuickScorer, Reading
from rag_guard.scorers.quick.signals import TRANSLATED
from rag_guard.types.assessment import Assessment, Claim, ClaimStatus, Evidence, Grounding
from rag_guard.types.exchange import Exchange

if TYPE_CHECKING:
    from openai import OpenAI

MAX_CLAIMS = 40
"""In one call. More make a reply slow, and likely to skip one."""
MAX_ROUNDS = 8
"""Calls that search long passages for the same claims."""
_MIN_CHARS = 4_000
_ABSENT = ("invented", "outside_knowledge")


@dataclass
class _Opinion:
    """What one repeat of the judge made of one batch of claims."""

    claims: list[Claim]
    relevancy: float | None = None
    error: JudgeError | None = None


class Judge:
    """A scorer that asks a language model. `"openai:<model>"` is short for `Judge("<model>")`.

    `client` is an `openai.OpenAI` or `openai.AzureOpenAI`. `options` are further fields of each
    request, such as `temperature`. `max_chars` is how much text one call may hold; more is
    split. In a guard, the judge uses that guard's cache, budget and `judge_*` settings.
    """

    remote = True
    gives_risk = False

    def __init__(
        self,
        model: str,
        *,
        client: OpenAI | None = None,
        options: Mapping[str, Any] | None = None,
        max_chars: int = 40_000,
    ) -> None:
        if not isinstance(max_chars, int) or max_chars < _MIN_CHARS:
            raise ConfigError(f"max_chars: give a whole number from {_MIN_CHARS}")
        self.client = JudgeClient(model, client, options)
        self.name = f"openai:{self.client.model}"
        self._max_chars = max_chars
        self._repeats = 1
        self._min_risk: float | None = None
        self._quick = QuickScorer()
        self.thresholds = self._quick.thresholds
        self._threads = Pool("judging", 256)

    def with_ledger(
        self, ledger: Ledger, embedding_model: str | None, repeats: int, min_risk: float | None
    ) -> Self:
        """A copy for one guard, so that guards which share a judge keep their own budgets."""
        client = self.client.using(ledger, embedding_model)
        if repeats > 1 and client.options.get("temperature") == 0:
            raise ConfigError("judge_repeats needs a temperature above 0, or the repeats all agree")
        other = copy.copy(self)
        other.client, other._repeats, other._min_risk = client, repeats, min_risk
        return other

    def load(self) -> None:
        self._quick.load()
        self.client.load()

    def score(self, exchange: Exchange) -> Assessment:
        try:
            return self._score(exchange)
        except TimeoutError:  # Reading the texts took all of the time.
            return Assessment.unchecked(LATE, retryable=True)

    def __repr__(self) -> str:
        return f"Judge({self.client.model!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _score(self, exchange: Exchange) -> Assessment:
        analysis = analysis_of(exchange)
        if self._needs_no_judge(exchange, analysis):
            return self._left_to_quick(analysis.assessment)
        by_batch = self._opinions(exchange, analysis)
        judged = [
            rulings.agreed(views)
            for opinions in by_batch
            for views in zip(*(opinion.claims for opinion in opinions), strict=True)
        ]
        if not all(passage.readable for passage in exchange.contexts):
            judged = [rulings.unseen(c) if c.kind in _ABSENT else c for c in judged]
        claims = _with_quick_faults(judged, analysis.readings)
        claims = [claim for claim in claims if claim.kind != rulings.NO_CLAIM]
        fields: dict[str, Any] = {"model": self.client.model}
        fields["findings"] = analysis.assessment.findings
        errors = [each.error for opinions in by_batch for each in opinions if each.error]
        gaps = any(claim.status == ClaimStatus.UNCHECKED for claim in judged)
        if errors:
            fields |= {"cause": errors[0].cause, "retryable": all(e.retryable for e in errors)}
        elif gaps:
            fields["cause"] = rulings.UNVERIFIED
        elif claims and len(by_batch) == 1 and exchange.question.strip():
            relevancy = fmean(opinion.relevancy or 0 for opinion in by_batch[0])
            fields |= {"relevancy": relevancy, "relevancy_method": "judge"}
        assessment = Assessment.of(claims, **fields)
        if "cause" in fields or any(claim.kind == rulings.DISPUTED for claim in judged):
            return assessment.model_copy(update={"faithfulness": None})
        return assessment

    def _needs_no_judge(self, exchange: Exchange, analysis: Analysis) -> bool:
        if not analysis.readings or not any(text.strip() for text in prompt.sources(exchange)):
            return True
        quick = analysis.assessment
        if self._min_risk is None or quick.risk is None:
            return False
        # A low risk says nothing about a claim whose sources `quick` could not read.
        doubted = any(claim.faulty or claim.reason == TRANSLATED for claim in quick.claims)
        return not doubted and quick.risk < self._min_risk

    def _left_to_quick(self, quick: Assessment) -> Assessment:
        # Without passages, its risk blocks the answer just as `quick` alone would.
        risk = quick.risk if quick.grounding == Grounding.UNSUPPORTED else None
        return quick.model_copy(update={"risk": risk, "model": self._quick.name})

    def _opinions(self, exchange: Exchange, analysis: Analysis) -> list[list[_Opinion]]:
        """For each batch of claims, the opinion of each repeat. They are asked side by side."""
        room = self._max_chars - len(prompt.instructions(exchange))
        batches = list(_batches(analysis.readings, room // 3))
        room -= max(len(prompt.numbered([each.text for each in batch])) for batch in batches)
        room -= sum(map(len, prompt.asked(exchange).values()))
        # Nothing is cut, so an outsize question or claim makes the call larger.
        excerpts = Excerpts(exchange, analysis.language, max(room, self._max_chars // 4))
        if len(batches) == self._repeats == 1:
            return [[self._opinion(exchange, batches[0], excerpts, 0)]]
        futures = [
            [
                self._threads.submit(self._opinion, exchange, batch, excerpts, repeat)
                for repeat in range(self._repeats)
            ]
            for batch in batches
        ]
        return [[future.result() for future in repeats] for repeats in futures]

    def _opinion(
        self, exchange: Exchange, readings: Sequence[Reading], excerpts: Excerpts, repeat: int
    ) -> _Opinion:
        """Claims that the judge does not find go on to the next part of the passages."""
        opinion = _Opinion([reading.claim for reading in readings])
        sought, unread = list(range(len(readings))), set(range(len(excerpts.pieces)))
        for _ in range(MAX_ROUNDS):
            batch = [readings[n] for n in sought]
            try:
                claims, relevancy = self._ask(exchange, batch, excerpts.take(batch, unread), repeat)
            except JudgeError as error:
                opinion.error = error
                claims = [rulings.unchecked(reading.claim, error.cause) for reading in batch]
            else:
                opinion.relevancy = relevancy if opinion.relevancy is None else opinion.relevancy
            for n, claim in zip(sought, claims, strict=True):
                opinion.claims[n] = claim
            sought = [n for n in sought if opinion.claims[n].kind in _ABSENT]
            if not sought or not unread:
                return opinion
        for n in sought:
            reason = f"{opinion.claims[n].reason} (the judge read only the closest passages)"
            opinion.claims[n] = opinion.claims[n].model_copy(update={"reason": reason})
        return opinion

    def _ask(
        self, exchange: Exchange, batch: Sequence[Reading], parts: Sequence[Evidence], repeat: int
    ) -> tuple[list[Claim], float]:
        calls = dict.fromkeys(prompt.call_behind(exchange.contexts[p.passage]) for p in parts)
        shown = Shown(prompt.sources(exchange), parts, "\n".join([exchange.question, *calls]))

        def located(ruling: prompt.Ruling) -> tuple[Evidence, ...]:
            return tuple(
                Evidence(passage=found.passage, start=0, end=0)
                if prompt.is_empty_result(exchange.contexts[found.passage])
                else found
                for found in shown.evidence(ruling.quotes, batch[ruling.claim - 1].text)
            )

        claims = prompt.numbered([reading.text for reading in batch])
        reply = self.client.ask(
            prompt.instructions(exchange),
            {
                **prompt.passages(exchange, shown.texts()),
                **prompt.asked(exchange),
                "claims": claims,
            },
            prompt.Reply,
            check=lambda reply: reply.check(len(batch)),
            keep=lambda reply: all(map(located, filter(rulings.needs_quote, reply.claims))),
            repeat=repeat,
        )
        in_order = sorted(reply.claims, key=lambda ruling: ruling.claim)
        ruled = [rulings.ruled(batch[r.claim - 1].claim, r, located(r)) for r in in_order]
        return ruled, prompt.RELEVANCY[reply.relevancy]


def _batches(readings: Sequence[Reading], max_chars: int) -> Iterator[list[Reading]]:
    batch: list[Reading] = []
    for reading in readings:
        chars = sum(len(each.text) for each in (*batch, reading))
        if batch and (len(batch) == MAX_CLAIMS or chars > max_chars):
            yield batch
            batch = []
        batch.append(reading)
    yield batch


def _with_quick_faults(judged: Sequence[Claim], readings: Sequence[Reading]) -> list[Claim]:
    """No judge overrules a fault that is beyond doubt, and a failed one overrules none.

    Where the judge found no fault and left gaps, the result stays unchecked, so that it can be
    tried again. The guard then applies `quick` itself, with `quick`'s thresholds.
    """
    claims = [
        reading.claim if reading.grade.proven and claim.status != ClaimStatus.UNCHECKED else claim
        for claim, reading in zip(judged, readings, strict=True)
    ]
    if not any(claim.faulty for claim in claims):
        return claims
    return [
        reading.claim if claim.status == ClaimStatus.UNCHECKED and reading.claim.faulty else claim
        for claim, reading in zip(claims, readings, strict=True)
    ]
