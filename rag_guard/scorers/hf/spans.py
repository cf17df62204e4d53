"""Reads the whole answer with a token classifier, and maps its spans to the claims."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from rag_guard.scorers.hf.belief import Belief
from rag_guard.scorers.hf.convention import prompt
from rag_guard.scorers.hf.network import Network
from rag_guard.scorers.hf.windows import SourceText, Windows, cut
from rag_guard.scorers.quick import Analysis
from rag_guard.types.assessment import Span
from rag_guard.types.exchange import Exchange

_SLACK = 4


def read_spans(
    network: Network,
    exchange: Exchange,
    analysis: Analysis,
    indexes: Sequence[int],
    sources: Sequence[SourceText],
) -> dict[int, Belief]:
    """A belief for each of the claims at `indexes`. A claim is as weak as its weakest token."""
    odds, complete = token_odds(network, exchange, sources, analysis.language)
    found = {}
    for index in indexes:
        claim = analysis.readings[index].claim
        own = [
            (Span(max(start, claim.start), min(end, claim.end)), against)
            for (start, end), against in odds.items()
            if start < claim.end and claim.start < end
        ]
        runs = [list(run) for bad, run in groupby(own, lambda token: token[1] > 0) if bad]
        marks = (_trimmed(exchange.answer, run[0][0].start, run[-1][0].end) for run in runs)
        if own:
            worst = max(against for _, against in own)
            kept = tuple(mark for mark in marks if mark.start < mark.end)
            found[index] = Belief(worst, marks=kept, complete=complete)
    return found


def token_odds(
    network: Network, exchange: Exchange, sources: Sequence[SourceText], language: str | None
) -> tuple[dict[Span, float], bool]:
    """The log odds against each token of the answer, and whether all sources were read.

    Any window can support a token, so its lowest odds count.
    """
    answer, question = exchange.answer, exchange.question
    # Instructions come first, and the question proper last.
    if len(asked := network.tokens(question)) > network.window // 8:
        question = question[asked[-(network.window // 8)].start :]
    free = network.window - len(network.encode(prompt(question, []), "")) - _SLACK
    tokens = network.tokens(answer)
    longest = min(len(tokens), free // 2)
    windows = Windows(sources, free - longest, network.tokens, language, "passage 999: ")

    odds: dict[Span, float] = {}
    for start, end in cut(answer, tokens, longest):
        text = answer[start:end]
        prompts = (prompt(question, [s.text for s in each]) for each in windows.closest(text))
        inputs = [network.encode(each, text) for each in prompts]
        logits = network.logits(inputs)
        said = [[at for at, part in enumerate(each.sequence_ids) if part == 1] for each in inputs]
        read = (
            network.convention.odds(a[b], "unsupported") for a, b in zip(logits, said, strict=True)
        )
        offsets, part = inputs[0].offsets, dict[Span, float]()
        for at, *values in zip(said[0], *read, strict=True):
            # A character of several bytes may be several tokens.
            span, against = Span(start + offsets[at][0], start + offsets[at][1]), min(values)
            part[span] = max(float(against), part.get(span, against))
        # Where two parts overlap, the earlier has read what leads up to a token.
        odds = part | odds
    return dict(sorted(odds.items())), windows.complete


def _trimmed(text: str, start: int, end: int) -> Span:
    said = text[start:end]
    return Span(end - len(said.lstrip()), start + len(said.rstrip()))
