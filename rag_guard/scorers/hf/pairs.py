"""Reads each claim against the sources, with a sequence classifier."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

from rag_guard.scorers.hf.belief import Belief
from rag_guard.scorers.hf.decision import CONFIRMS, is_translated
from rag_guard.scorers.hf.network import Network
from rag_guard.scorers.hf.windows import Excerpts, ModelWindow, SourceText, Windows, cut
from rag_guard.scorers.quick import Analysis, Reading
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.tokens import tokenize
from rag_guard.types.exchange import Exchange

_LONGEST_CLAIM = 96
"""Tokens. A longer claim is read in parts, and is as weak as its weakest."""
_SLACK = 4


@dataclass
class _ClaimPart:
    index: int
    text: str
    windows: Iterator[ModelWindow]
    belief: Belief | None = None

    @property
    def settled(self) -> bool:
        return self.belief is not None and self.belief.unsupported < CONFIRMS


def read_pairs(
    network: Network,
    exchange: Exchange,
    analysis: Analysis,
    indexes: Sequence[int],
    sources: Sequence[SourceText],
) -> dict[int, Belief]:
    """A belief for each of the claims at `indexes` that states something by itself.

    A claim is first read against the sentences that `quick` compared it with, which is cheap, and
    in which entailment models find support more often. If they do not bear it out, it is read
    against ever more windows at a time.
    """
    free = network.window - len(network.encode("", "")) - _SLACK
    longest = min(_LONGEST_CLAIM, free // 4)
    excerpts = Excerpts(sources)

    def dealt(texts: Sequence[SourceText]) -> Windows:
        return Windows(texts, free - longest, network.tokens, analysis.language)

    whole = cache(lambda: dealt(sources))

    def windows_for(reading: Reading, text: str) -> Iterator[ModelWindow]:
        if not is_translated(reading):
            yield from dealt(excerpts.around(reading.claim.evidence)).closest(text)[:1]
        yield from whole().closest(text)

    parts = []
    for index in indexes:
        reading = analysis.readings[index]
        said = _statement(reading, exchange.question.strip(), analysis.language)
        for start, end in cut(said, network.tokens(said), longest) if said else ():
            text = said[start:end]
            parts.append(_ClaimPart(index, text, windows_for(reading, text)))
    count = 1
    while due := [(p, w) for p in parts if not p.settled for w in islice(p.windows, count)]:
        _read(network, due)
        count *= 2

    found: dict[int, Belief] = {}
    for part in parts:
        known = found.get(part.index)
        if part.belief and (known is None or part.belief.unsupported > known.unsupported):
            found[part.index] = part.belief._replace(complete=part.settled or whole().complete)
    return found


def _statement(reading: Reading, question: str, language: str | None) -> str:
    """Without the "yes" or "no" that opens it. Empty if it means nothing without the question.

    These models know only statements, and take a "No," for a sure contradiction.
    """
    text, cause = reading.text, reading.grade.cause
    if reading.claim.faulty and cause and cause.check == "verdict":
        return ""
    if question and text.startswith(question) and not reading.claim.text.startswith(question):
        return ""
    tokens = tokenize(text, lexicon(language))
    if not tokens or tokens[0].roles.isdisjoint(("yes", "no")):
        return text
    if len(tokens) == 1:
        return ""
    return text if tokens[1].clause == tokens[0].clause else text[tokens[1].start :]


def _read(network: Network, due: Sequence[tuple[_ClaimPart, ModelWindow]]) -> None:
    convention = network.convention
    three_way = "contradicted" in convention.labels
    inputs = [network.encode("\n".join(s.text for s in window), p.text) for p, window in due]
    for (part, window), logits in zip(due, network.logits(inputs), strict=True):
        belief = Belief(
            -float(convention.odds(logits, "supported")),
            float(convention.odds(logits, "contradicted")) if three_way else None,
            tuple(stretch.place for stretch in window if stretch.place),
        )
        part.belief = _better(part.belief, belief)


def _better(closer: Belief | None, other: Belief) -> Belief:
    """Any window can support a claim. Only the closest can contradict it.

    Entailment models take a text about something else for a contradiction.
    """
    if closer is None or other.unsupported < min(closer.unsupported, 0):
        return other
    return closer._replace(unsupported=min(closer.unsupported, other.unsupported))
