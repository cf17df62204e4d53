"""Has a language model judge each sentence of an answer, and checks what it says."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from rag_guard._util.threads import Pool
from rag_guard.errors import ConfigError
from rag_guard.scorers.analysis import analysis_of, repeats_evidence
from rag_guard.scorers.judge import prompt
from rag_guard.scorers.judge.client import JudgeClient
from rag_guard.scorers.judge.endpoint import Endpoint
from rag_guard.scorers.judge.ledger import Ledger
from rag_guard.scorers.judge.sources import Shown, Sources
from rag_guard.scorers.judge.transport import LATE, JudgeError, Transport
from rag_guard.scorers.quick.signals import TRANSLATED
from rag_guard.scorers.text import sentences
from rag_guard.scorers.text.markup import TABLE_RULE
from rag_guard.types.assessment import (
    WRONG_REFUSAL_RULE,
    Assessment,
    Claim,
    ClaimStatus,
    Evidence,
    Finding,
    Grounding,
)
from rag_guard.types.exchange import Exchange

if TYPE_CHECKING:
    from openai import OpenAI

MAX_CHARS = 40_000
MAX_SENTENCES = 80
"""In one call. More make a reply slow, and likely to skip one."""
MAX_ROUNDS = 8
"""Calls that search long passages for the same sentences."""
_MIN_CHARS = 4_000
_FENCES_CHARS = 400
"""What the rule on fences takes, and those around the question and the answer."""
_LEAD_CHARS, _REASON_CHARS = 1_000, 400
_NO_LINE = "the judge's support points at no line of the sources"
# The kinds of sentence that are no claims, and that the assessment leaves out.
_NO_CLAIM, _REFUSAL = "no_claim", "refusal"
_INVENTED, _DISPUTED = "invented", "disputed"
_PLAIN_REASONS = {
    "contradicted": "the passages say otherwise",
    _INVENTED: "not in the passages",
    _REFUSAL: "a passage answers it",
}


@dataclass
class _Opinion:
    """What one repeat of the judge made of one batch of sentences."""

    claims: list[Claim]
    relevancy: str | None = None
    error: JudgeError | None = None


class BaseJudge:
    """A scorer that asks a language model, through a framework's `transport`.

    A transport has a `model`, its `options`, `load()` and `complete(prompt, shape, timeout)`.
    """

    remote = True
    gives_risk = False
    reads_partial_answers = True
    deadline = 20.0

    def __init__(self, provider: str, transport: Transport, max_chars: int = MAX_CHARS) -> None:
        if not isinstance(max_chars, int) or max_chars < _MIN_CHARS:
            raise ConfigError(f"max_chars: give a whole number from {_MIN_CHARS}")
        self.client = JudgeClient(transport)
        self.name = f"{provider}:{transport.model}"
        self._max_chars = max_chars
        self._repeats = 1
        self._min_risk: float | None = None
        self._threads = Pool("judging", 256)

    def with_ledger(
        self, ledger: Ledger, embedding_model: str | None, repeats: int, min_risk: float | None
    ) -> Self:
        # A copy for one guard, so that guards which share a judge keep their own budgets.
        if repeats > 1 and self.client.transport.options.get("temperature") == 0:
            raise ConfigError("judge_repeats needs a temperature above 0, or the repeats all agree")
        other = copy.copy(self)
        other.client = self.client.using(ledger, embedding_model)
        other._repeats, other._min_risk = repeats, min_risk
        return other

    def load(self) -> None:
        self.client.transport.load()

    def skips(self, exchange: Exchange, earlier: Assessment) -> bool:
        # Inline, where the earlier tiers found no fault.
        if repeats_evidence(exchange, earlier):
            return True
        if self._min_risk is None or earlier.grounding == Grounding.UNCHECKED:
            return False
        # A low risk says nothing about a claim whose sources `quick` could not read.
        translated = any(claim.reason == TRANSLATED for claim in earlier.claims)
        return not translated and (earlier.risk or 0) < self._min_risk

    def may_be_swayed(self, exchange: Exchange) -> bool:
        # A system prompt rightly speaks of instructions, and the application wrote it.
        texts = [passage.text for passage in exchange.contexts if passage.origin != "system"]
        return any(map(prompt.addresses_the_judge, [exchange.answer, exchange.question, *texts]))

    def score(self, exchange: Exchange) -> Assessment:
        try:
            return self._score(exchange)
        except TimeoutError:  # Reading the texts took all of the time.
            return Assessment.unchecked(LATE, retryable=True)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.client.transport.model!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _score(self, exchange: Exchange) -> Assessment:
        analysis = analysis_of(exchange)
        by_batch = self._opinions(exchange, analysis.language)
        opinions = [opinion for repeats in by_batch for opinion in repeats]
        judged = [
            _agreed(views)
            for repeats in by_batch
            for views in zip(*(opinion.claims for opinion in repeats), strict=True)
        ]
        if not all(passage.readable for passage in exchange.contexts):
            unseen = ClaimStatus.UNDECIDED, "it may rest on a source that the judge cannot read"
            judged = [_as(c, *unseen) if c.kind == _INVENTED else c for c in judged]
        claims = [claim for claim in judged if claim.kind not in (_NO_CLAIM, _REFUSAL)]
        refusals = [_wrong_refusal(claim) for claim in judged if claim.kind == _REFUSAL]
        fields: dict[str, Any] = {"model": self.client.transport.model}
        fields["findings"] = (*analysis.assessment.findings, *refusals[:1])
        if errors := [opinion.error for opinion in opinions if opinion.error]:
            fields |= {"cause": errors[0].cause, "retryable": all(e.retryable for e in errors)}
        elif unchecked := [claim for claim in claims if claim.status == ClaimStatus.UNCHECKED]:
            fields["cause"] = unchecked[0].reason
        elif claims and len(by_batch) == 1 and exchange.question.strip():
            relevancy = fmean(prompt.RELEVANCY[each.relevancy or "none"] for each in opinions)
            fields |= {"relevancy": relevancy, "relevancy_method": "judge"}
        assessment = Assessment.of(claims, **fields)
        declined = refusals or any(opinion.relevancy == "declined" for opinion in opinions)
        if not claims and (declined or analysis.assessment.grounding == Grounding.ABSTAINED):
            return assessment.model_copy(update={"grounding": Grounding.ABSTAINED})
        if errors or any(claim.kind == _DISPUTED for claim in claims):
            return assessment.model_copy(update={"faithfulness": None})
        return assessment

    def _opinions(self, exchange: Exchange, language: str | None) -> list[list[_Opinion]]:
        """For each batch of sentences, the opinion of each repeat. They are asked side by side."""
        room = self._max_chars - len(prompt.INSTRUCTIONS) - _FENCES_CHARS
        batches = list(_batches(exchange.answer, room // 3))
        if not batches:
            return []
        room -= max(len(prompt.numbered([each.text for each in batch])) for batch in batches)
        room -= len(exchange.question) + len(prompt.earlier_turns(exchange.history))
        # Nothing is cut, so an outsize question or sentence makes the call larger.
        sources = Sources(exchange, language, max(room, self._max_chars // 4))
        if len(batches) == self._repeats == 1:
            return [[self._opinion(exchange, batches[0], sources, 0)]]
        futures = [
            [
                self._threads.submit(self._opinion, exchange, batch, sources, repeat)
                for repeat in range(self._repeats)
            ]
            for batch in batches
        ]
        return [[future.result() for future in repeats] for repeats in futures]

    def _opinion(
        self, exchange: Exchange, batch: Sequence[Claim], sources: Sources, repeat: int
    ) -> _Opinion:
        """Sentences that the judge does not find go on to the next part of the passages."""
        opinion = _Opinion(list(batch))
        sought, unread = list(range(len(batch))), set(range(len(sources.pieces)))
        for _ in range(MAX_ROUNDS):
            asked = [batch[n] for n in sought]
            shown = sources.take([each.text for each in asked], unread)
            try:
                claims, relevancy = self._ask(exchange, asked, shown, repeat)
                opinion.relevancy = opinion.relevancy or relevancy
            except JudgeError as error:
                opinion.error = error
                claims = [_as(each, ClaimStatus.UNCHECKED, error.cause) for each in asked]
            for n, claim in zip(sought, claims, strict=True):
                opinion.claims[n] = claim
            sought = [n for n in sought if opinion.claims[n].kind == _INVENTED]
            if not sought or not unread:
                return opinion
        for n in sought:
            reason = f"{opinion.claims[n].reason} (the judge read only the closest passages)"
            doubt = {"reason": reason, "severity": "minor"}
            opinion.claims[n] = opinion.claims[n].model_copy(update=doubt)
        return opinion

    def _ask(
        self, exchange: Exchange, asked: Sequence[Claim], shown: Shown, repeat: int
    ) -> tuple[list[Claim], str]:
        data = dict(shown.blocks)
        if lead := _lead(exchange.answer[: asked[0].start]):
            data["start of the answer, not to be judged"] = lead
        data["answer"] = prompt.numbered([each.text for each in asked])
        reply = self.client.ask(
            prompt.INSTRUCTIONS,
            data,
            prompt.Reply,
            check=lambda reply: reply.check(len(asked)),
            keep=lambda reply: (
                len(reply.numbers()) == len(asked)
                and all(shown.evidence(each[1:]) is not None for each in reply.supported)
            ),
            repeat=repeat,
        )
        claims = [_as(each, ClaimStatus.UNCHECKED, prompt.NO_VERDICT) for each in asked]
        for number in reply.no_claim:
            claims[number - 1] = _as(asked[number - 1], ClaimStatus.SUPPORTED, "", kind=_NO_CLAIM)
        for number, *lines in reply.supported:
            if (evidence := shown.evidence(lines)) is None:
                claims[number - 1] = _as(asked[number - 1], ClaimStatus.UNCHECKED, _NO_LINE)
            else:
                claims[number - 1] = _supported(asked[number - 1], evidence, exchange)
        # Of a sentence's faults, the worst comes last, and stands.
        for fault in sorted(
            reply.faults, key=lambda f: (f.verdict != _REFUSAL, f.severity == "major")
        ):
            claims[fault.sentence - 1] = _faulty(asked[fault.sentence - 1], fault, shown)
        return claims, reply.relevancy


class Judge(BaseJudge):
    """A scorer that asks a language model. `"openai:<model>"` is short for `Judge("<model>")`.

    `client` is a synchronous `openai.OpenAI` or `openai.AzureOpenAI`, in async applications too;
    if your server forks, make it in the child. `options` are further fields of each request, such
    as `temperature`. `max_chars` is how much text one call may hold; more is split. In a guard,
    the judge uses that guard's cache, budget and `judge_*` settings.
    """

    def __init__(
        self,
        model: str,
        *,
        client: OpenAI | None = None,
        options: Mapping[str, Any] | None = None,
        max_chars: int = MAX_CHARS,
    ) -> None:
        super().__init__("openai", Endpoint(model, client, options or {}), max_chars)


def _batches(answer: str, max_chars: int) -> Iterator[list[Claim]]:
    """All sentences that have a word, whatever `quick` took for a claim."""
    batch: list[Claim] = []
    for start, end in sentences(answer):
        if not re.search(r"\w", text := answer[start:end]):
            continue
        if batch and (len(batch) == MAX_SENTENCES or end - batch[0].start > max_chars):
            yield batch
            batch = []
        batch.append(Claim(text=text, start=start, end=end, status=ClaimStatus.UNCHECKED))
    if batch:
        yield batch


def _lead(before: str) -> str:
    """The end of what comes `before` a batch, after the header of its last table."""
    lead, lines = before.strip()[-_LEAD_CHARS:], before.splitlines()
    rules = [n for n, line in enumerate(lines) if n and TABLE_RULE.match(line)]
    header = lines[rules[-1] - 1] if rules else ""
    return lead if header in lead else f"{header}\n…\n{lead}"


def _supported(sentence: Claim, evidence: tuple[Evidence, ...], exchange: Exchange) -> Claim:
    """Undecided, unless it rests on more than what the user or the model itself wrote."""
    cited = [(exchange.contexts[place.passage], place) for place in evidence]
    # A call's line has no extent. It is evidence by itself only of a result that is empty.
    if not any(p.origin != "user" and (place.end or not p.text.strip()) for p, place in cited):
        reason = "it rests only on the user's words or a call's arguments"
        return _as(sentence, ClaimStatus.UNDECIDED, reason, evidence=evidence)
    return _as(sentence, ClaimStatus.SUPPORTED, "", evidence=evidence)


def _faulty(sentence: Claim, fault: prompt.Fault, shown: Shown) -> Claim:
    evidence = shown.evidence(fault.lines) or ()
    reason = " ".join(fault.reason.split())[:_REASON_CHARS] or _PLAIN_REASONS[fault.verdict]
    status, kind = ClaimStatus.UNSUPPORTED, str(fault.verdict)
    if fault.verdict == "contradicted":
        status, kind = ClaimStatus.CONTRADICTED if evidence else status, "contradiction"
    elif fault.verdict == _REFUSAL:
        status, kind = ClaimStatus.SUPPORTED, _REFUSAL
    return _as(sentence, status, reason, kind=kind, severity=fault.severity, evidence=evidence)


def _wrong_refusal(sentence: Claim) -> Finding:
    source = f"passage {sentence.evidence[0].passage + 1}" if sentence.evidence else "a source"
    return Finding(
        rule=WRONG_REFUSAL_RULE,
        message=f"declines what {source} answers: {sentence.reason}",
        advice="Give the model fewer passages, or loosen the prompt's rule on declining.",
    )


def _agreed(views: Sequence[Claim]) -> Claim:
    """One claim from the repeats of the judge. Where they differ, it is flagged for a person."""
    faults = [claim for claim in views if claim.faulty]
    if not faults:
        return max(
            views,
            key=lambda c: (c.status == ClaimStatus.UNCHECKED, c.kind == _REFUSAL, c.kind is None),
        )
    if any(claim.status == ClaimStatus.SUPPORTED for claim in views):
        reason = f"{len(faults)} of {len(views)} judgements found a fault ({faults[0].reason})"
        fields = {"kind": _DISPUTED, "severity": "minor", "evidence": faults[0].evidence}
        return _as(faults[0], ClaimStatus.UNSUPPORTED, reason, **fields)
    return min(faults, key=lambda claim: claim.severity == "major")


def _as(claim: Claim, status: ClaimStatus, reason: str, **fields: Any) -> Claim:
    return Claim(
        text=claim.text, start=claim.start, end=claim.end, status=status, reason=reason, **fields
    )
