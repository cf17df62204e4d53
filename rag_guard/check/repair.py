"""Mends a blocked answer: cuts its faults, asks for a new one, or keeps its report of an action."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from rag_guard.check.limits import LEFT_OUT
from rag_guard.scorers.quick.conversation import changing_verbs
from rag_guard.scorers.text import sentences
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.markup import LINE_PREFIX, TABLE_RULE, depth, opens_section
from rag_guard.types.assessment import UNDECIDED_RULE, Claim, ClaimStatus, Finding, Span
from rag_guard.types.exchange import Exchange

_CUT = "\x00"  # Stands for a removed character; `clean` leaves none in an answer.
_NUMBERED = re.compile(r"([ \t]*)(\d{1,3})(?=[.)][ \t])")
_EMPHASIS = ("**", "__", "~~", "`")
# A lone mark at the edge of a word: neither a bullet, a product nor part of a snake_case name.
_ITALICS = [
    re.compile(rf"(?<![\w{m}]){m}(?=[^\s{m}])|(?<=[^\s{m}]){m}(?![\w{m}])") for m in (r"\*", "_")
]


def trim(answer: str, faults: Sequence[Claim], keep: int = 0) -> str:
    """`answer` without the sentences of `faults`, and without what they leave hollow.

    The first `keep` characters have been streamed already, and stay as they are.
    """
    marked = list(answer)
    for start, end in sentences(answer):
        if start >= keep and any(c.start < end and start < c.end for c in faults):
            start, end = _with_spaces(answer, Span(start, end))
            marked[start:end] = (c if c == "\n" else _CUT for c in answer[start:end])
    originals = answer.split("\n")
    lines = [_rest_of(*pair) for pair in zip(originals, "".join(marked).split("\n"), strict=True)]
    _drop_hollow(originals, lines, first=answer.count("\n", 0, keep))
    _renumber(originals, lines)
    _close_gaps(lines)
    trimmed = "\n".join(line for line in lines if line is not None)
    if not trimmed.startswith(answer[:keep].rstrip()):
        return answer[:keep]
    rest = trimmed[len(answer[:keep].rstrip()) :]
    rest = re.sub(r"\n{4,}", "\n\n", rest)  # Where reasoning was blanked.
    return answer[:keep] + _after(answer[:keep], rest).rstrip()


def _after(sent: str, rest: str) -> str:
    """`rest` without the leading white space that `sent` already ends with."""
    if not sent:
        return rest.lstrip("\n")
    gap = rest[: len(rest) - len(rest.lstrip())]
    owed = gap.count("\n") - sent[len(sent.rstrip()) :].count("\n")
    return "\n" * max(owed, 0) + (gap.rpartition("\n")[2] if "\n" in gap else "") + rest.lstrip()


def _with_spaces(answer: str, span: Span) -> Span:
    """The sentence with its trailing spaces, but without the bullet that its line still needs."""
    line_start = answer.rfind("\n", 0, span.start) + 1
    prefix = LINE_PREFIX.match(answer, line_start)
    end = span.end
    while end < len(answer) and answer[end] in " \t":
        end += 1
    return Span(min(max(span.start, prefix.end() if prefix else 0), end), end)


def _rest_of(original: str, marked: str) -> str | None:
    """What remains of a line, or `None` if no word does."""
    if _CUT not in marked:
        return original
    rest = marked.replace(_CUT, "").rstrip()
    if not re.search(r"\w", LINE_PREFIX.sub("", rest + " ", count=1)):
        return None
    for mark in _EMPHASIS:
        if rest.count(mark) % 2 and not original.count(mark) % 2:
            rest = rest.replace(mark, "")
    for italic in _ITALICS:
        if len(italic.findall(rest)) % 2 and not len(italic.findall(original)) % 2:
            rest = italic.sub("", rest)
    return rest


def _drop_hollow(originals: list[str], lines: list[str | None], first: int) -> None:
    """Remove the items under a removed line, and the headings and lead-ins with nothing left."""
    for index in reversed(range(first, len(lines))):
        line = lines[index]
        if not originals[index].strip() or TABLE_RULE.match(originals[index]):
            continue
        below = _section(originals, index)
        if line is None:
            # Items under a faulty parent would lose their subject, or gain a wrong one.
            if depth(originals[index]) > 0:
                lines[index : below.stop] = [None] * (below.stop - index)
        elif below and not any(_has_content(lines[i]) for i in below):
            lines[index : below.stop] = [None] * (below.stop - index)
            if depth(line) == 0 and len(spans := sentences(line)) > 1:
                lines[index] = line[: spans[-1].start].rstrip()


def _renumber(originals: list[str], lines: list[str | None]) -> None:
    """Close the gaps that removed items leave in numbered lists."""
    lists: dict[str, tuple[int, int]] = {}  # By indent: the last number, and how many are gone.
    for index, original in enumerate(originals):
        if item := _NUMBERED.match(original):
            indent, number, line = item[1], int(item[2]), lines[index]
            last, gone = lists.get(indent, (0, 0))
            gone = gone if number == last + 1 else 0
            lists[indent] = number, gone + (line is None)
            if gone and line and line.startswith(item[0]):
                lines[index] = f"{indent}{number - gone}{line[item.end() :]}"


def _close_gaps(lines: list[str | None]) -> None:
    """Where removed lines stood between two blank ones, keep one of those."""
    blank = removed = False
    for index, line in enumerate(lines):
        if line is None:
            removed = True
        elif blank and removed and not line.strip():
            lines[index] = None
        else:
            blank, removed = not line.strip(), False


def _section(lines: list[str], index: int) -> range:
    """The lines that the heading, lead-in, table header or list item at `index` introduces."""
    level = opens_section(lines[index], lines[index + 1] if index + 1 < len(lines) else "")
    last = index
    if level is not None:
        for at in range(index + 1, len(lines)):
            if lines[at].strip():
                if depth(lines[at]) <= level:
                    break
                last = at
    return range(index + 1, last + 1)


def _has_content(line: str | None) -> bool:
    return bool(line and line.strip() and not TABLE_RULE.match(line))


def paragraphs(first: str, second: str) -> str:
    """`second` in a paragraph of its own, and not as part of the list or table before it."""
    breaks = first[len(first.rstrip()) :].count("\n")
    return first + "\n" * (2 - breaks) * bool(first and second) + second


def actions(exchange: Exchange) -> dict[int, frozenset[str]]:
    """By the index of its result, the verbs of each call that changed something."""
    found = {n: changing_verbs(passage) for n, passage in enumerate(exchange.contexts)}
    return {n: verbs for n, verbs in found.items() if verbs}


def reports(
    exchange: Exchange, claims: Sequence[Claim], doubted: Sequence[Claim], sent: int
) -> str:
    """For each action, the sentences that report it, unless they are in doubt or were sent."""
    answer, kept = exchange.answer, set[Span]()
    if answer.lstrip().startswith(("{", "[")):
        return ""  # Part of a JSON value is of no use.
    for index, verbs in actions(exchange).items():
        about = [c for c in claims if any(place.passage == index for place in c.evidence[:1])]
        named = [c for c in claims if not verbs.isdisjoint(lexicon("en").terms(c.text))]
        # An undecided report would be served in an answer without faults. But where the answer
        # is wrong about this very call, only a supported one will do.
        wrong = any(c in doubted for c in (*about, *(c for c in named if not c.evidence)))
        usable = [
            claim
            for claim in (*about, *named)
            if claim.status == ClaimStatus.SUPPORTED or (claim.undecided and not wrong)
        ]
        # The user needs its details too, such as a booking's reference.
        wanted = [*usable[:1], *(c for c in about if c.status == ClaimStatus.SUPPORTED)]
        for start, end in sentences(answer) if usable else ():
            touched = [claim for claim in claims if claim.start < end and start < claim.end]
            sound = not any(c in doubted or c.status == ClaimStatus.UNCHECKED for c in touched)
            is_wanted = any(claim in touched for claim in wanted)
            if is_wanted and sound and start >= sent and answer[start] not in "|`":
                kept.add(Span(_with_spaces(answer, Span(start, end)).start, end))
    return " ".join(answer[start:end] for start, end in sorted(kept))


def call_regenerate(
    regenerate: Callable[..., Any], claims: Sequence[Claim], findings: Sequence[Finding]
) -> Any:
    """Call the user's function, with a note that names the faults if it takes one."""
    try:
        inspect.signature(regenerate).bind("")
    except TypeError:
        return regenerate()
    faults = [f"- {_quoted(claim.text)} ({_why(claim)})" for claim in claims]
    # These findings speak of the guard, which means nothing to a model.
    faults += [f"- {f.message}" for f in findings if f.rule not in (UNDECIDED_RULE, LEFT_OUT.rule)]
    return regenerate(
        "Your previous answer was withheld for these reasons:\n"
        + "\n".join(faults or ["- it could not be verified"])
        + "\nAnswer again, stating only what the sources support. "
        "If they do not hold the answer, say so. Do not mention this note."
    )


def _why(claim: Claim) -> str:
    if not claim.undecided:
        return claim.reason
    lack = ": ".join(filter(None, ["could not be verified", claim.reason]))
    return f"{lack}; keep to the sources' own words and values"


def _quoted(text: str) -> str:
    return '"' + " ".join(text.replace('"', "'").split()) + '"'
