"""Checks that a cited passage exists, and holds the claim."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.text import markup
from rag_guard.scorers.text.decoding import Decoded
from rag_guard.scorers.text.tokens import (
    weight_in,
)
from rag_guard.types.assessment import Finding
from rag_guard.types.exchange import Exchange, Passage

_ADVICE = "Number the passages in the prompt, and tell the model to cite only those numbers."
_MOST = 5
_HELD = 0.6
_NOT_HELD = 0.3
_LONGEST_TITLE = 200
_TITLE = re.compile(
    r"""["'=](?:(?<=title.)|(?<=source.)|(?<=filename.)|(?<=file_name.))(?:(?<==)|(?<!=): ?)"""
    r"""["']([^"\n]{1,200}?)["'][,}> ]"""
)
_HEADING = re.compile(r"\n(?:(?:#{1,6}|[Tt]itle:|[Ss]ource:) (.{1,200})|\[([^\]\n]{1,200})\])")
_OWN_NUMBER = re.compile(
    r"[\[【]\^?(\d{1,3})[\]】]|(?:^|\\n)\W{0,4}(\d{1,3})[.):] "
    r"|(?:id|index|rank|number|source|doc|document|passage|result|chunk|ref|reference|\bn)"
    r"""[\\"':=#_ -]{1,6}(\d{1,3})\b""",
    re.I | re.M,
)
_MOST_CITED = 100
_LEAST_WEIGHT = 2
"""A slighter claim is in many passages by chance."""


class SourceNames:
    """The ids and titles by which an answer may cite its passages, in lower case."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages

    def __contains__(self, name: object) -> bool:
        return name in self._names

    @cached_property
    def _names(self) -> set[str]:
        names: list[str] = []
        for passage in self._passages:
            file = (passage.id or "").rpartition("/")[2]
            names += passage.id or "", file, file.rpartition(".")[0]
            names += _TITLE.findall(passage.text)
            names += map("".join, _HEADING.findall("\n" + passage.text))
            names += passage.text[:_LONGEST_TITLE].split("\n")[:-1][:1]
            names += [passage.call.name] if passage.call else []
        return {Decoded(name).text.strip("*# ").lower() for name in names}


def citation_findings(exchange: Exchange, supported: Sequence[Alignment]) -> list[Finding]:
    """The faults in the answer's citations. `supported` are its claims without a fault."""
    cited, passages = markup.cited(exchange.answer)[:_MOST_CITED], exchange.contexts
    if not cited or not all(passage.readable for passage in passages):
        return []
    count = len(passages)
    beyond = [n for n in markup.cited(exchange.answer, certain=True)[:_MOST_CITED] if n > count]
    misplaced = [text for claim in supported for text in _miscited(claim)]
    if not (beyond or misplaced):
        return []  # As is usual, which spares reading all of the passages.
    # Citations may go by the sources' own numbers, or by those of an earlier turn.
    own = {int(n) for p in passages for n in re.findall(r"(?<!\d)\d{1,3}(?!\d)", p.id or "")}
    for text in (exchange.question, *(passage.text for passage in passages)):
        own.update(int("".join(found)) for found in _OWN_NUMBER.findall(text))
    earlier = {n for turn in exchange.history for n in markup.cited(turn.content)}
    most = sum(_most_sources(passage, count) for passage in passages)
    retrieved = f"{count} {'was' if count == 1 else 'were'} retrieved"
    findings = [
        ("citation", f"cites passage {n}, but {retrieved if most == count else 'there is none'}")
        for n in beyond
        if n > most and n not in own and n not in earlier
    ]
    by_place = most == count and all(passage.origin == "document" for passage in passages)
    if by_place and 0 not in cited and own.isdisjoint(cited):
        findings += [("miscitation", text) for text in misplaced]
    return [
        Finding(rule=rule, message=message, advice=_ADVICE)
        for rule, message in list(dict.fromkeys(findings))[:_MOST]
    ]


def _most_sources(passage: Passage, among: int) -> int:
    """How many sources the model may have counted in a passage, such as a tool's list of hits."""
    text = passage.text.strip()
    if passage.origin == "document" and among > 1 and not text.startswith(("[", "{")):
        return 1
    lines = sum(bool(line.strip()) for line in text.split("\n"))
    return max(1, lines, text.count("{"), len(re.findall(r"""["')], ["'(]""", text)) + 1)


def _miscited(claim: Alignment) -> Iterator[str]:
    sources, cited = claim.context.sources, claim.statement.cited
    if not cited or claim.weight < _LEAST_WEIGHT or claim.coverage < _HELD:
        return
    if any(number - 1 not in sources for number in cited):
        return
    held = (weight_in(claim.terms, sources[number - 1].holding) for number in cited)
    if max(held) / claim.weight < claim.coverage - _NOT_HELD:
        yield f"cites passage {cited[0]} for what passage {claim.candidates[0].passage + 1} says"
