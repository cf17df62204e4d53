"""Checks that a cited passage exists, and holds the claim."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rag_guard.assessment import Finding
from rag_guard.exchange import Exchange
from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.text import markup

_ADVICE = "Number the passages in the prompt, and tell the model to cite only those numbers."
_MOST = 5
_HELD = 0.6
_NOT_HELD = 0.3


def citation_findings(exchange: Exchange, supported: Sequence[Alignment]) -> list[Finding]:
    """The faults in the answer's citations. `supported` are its claims without a fault."""
    cited = markup.cited(exchange.answer)[:100]
    # Citations may go by the passages' own labels, or count from zero.
    own = {passage.id for passage in exchange.contexts}
    count = len(exchange.contexts)
    beyond = [number for number in cited if number > count]
    labelled = [
        n for n in beyond if str(n) in own or any(f"[{n}]" in text for text in exchange.passages)
    ]
    messages = [
        f"cites passage {number}, but {count} {'was' if count == 1 else 'were'} retrieved"
        for number in beyond
        if number not in labelled
    ]
    if 0 not in cited and not labelled and not any(str(number) in own for number in cited):
        messages += [message for claim in supported for message in _miscited(claim)]
    return [
        Finding(rule="citation", message=message, advice=_ADVICE)
        for message in list(dict.fromkeys(messages))[:_MOST]
    ]


def _miscited(claim: Alignment) -> Iterator[str]:
    sources, cited = claim.setting.sources, claim.statement.cited
    if not cited or claim.weight < 2 or claim.coverage < _HELD:
        return
    if any(number - 1 not in sources for number in cited):
        return
    held = (
        sum(w for term, w in claim.terms.items() if term in sources[number - 1].holding)
        for number in cited
    )
    if max(held) / claim.weight < claim.coverage - _NOT_HELD:
        yield f"cites passage {cited[0]} for what passage {claim.candidates[0].passage + 1} says"
