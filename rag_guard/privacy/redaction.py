"""Applies the `redact` hook to every text of an exchange, a decision or a record."""

from __future__ import annotations

import ast
import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

from rag_guard.types.assessment import Assessment, Claim, Evidence, Span
from rag_guard.types.exchange import Exchange, Model, Passage, clean
from rag_guard.types.record import Decision, Record, Retrieved

Redact = Callable[[str], str]
M = TypeVar("M", bound=Model)
A = TypeVar("A", bound=Assessment)

_SHORTEST_PART = 3
_WORD = re.compile(r"\w+")
_USER_KEY = re.compile(r"(?:^|\.)[\s_\ufeff]*(?:langfuse.?)?user[\W_]*id\s*$", re.IGNORECASE)
_PIECE = re.compile(r"\s*\w+|\s*[^\w\s]|\s+")
# In an object that was written as text: a key, a value, a brace, or a value that was cut short.
_MEMBER = re.compile(
    r"""(?P<value>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|-?\d[\d.]*+)(?P<key>\s*+:)?(?!…)"""
    r"""|[{}]|['"].*|\w++""",
    re.DOTALL,
)

# The fields of the vocabulary that hold what users or models wrote.
_TEXT_FIELDS = frozenset(
    [
        "question",
        "answer",
        "text",
        "content",
        "query",
        "reason",
        "cause",
        "message",
        "correction",
        "note",
        "comment",
        "tags",
    ]
)


def redacted(model: M, redact: Redact | None) -> M:
    """A copy of `model`, and of the models inside it, with all texts masked."""
    if redact is None:
        return model
    changes: dict[str, Any] = {}
    for name, value in model:
        if name == "metadata":
            changes[name] = _masked(value, redact, under="")
        elif name in _TEXT_FIELDS or (name == "id" and isinstance(model, Passage | Retrieved)):
            changes[name] = _masked(value, redact)
        elif name == "arguments":
            changes[name] = _masked_json(value, redact)
        elif name in ("user_id", "session_id") and value:
            changes[name] = masked_id(value, redact)
        elif isinstance(value, Model):
            changes[name] = redacted(value, redact)
        elif isinstance(value, tuple) and value and isinstance(value[0], Model):
            changes[name] = tuple(redacted(each, redact) for each in value)
    return model.model_copy(update=changes)


def redacted_record(record: Record, redact: Redact) -> Record:
    """`redacted`, with claims that point into the masked texts and quote nothing hidden."""
    masked = redacted(record, redact)
    decisions = []
    for original, decision in zip(record.assessments, masked.assessments, strict=True):
        read, shown = _texts_of(original, record), _texts_of(decision, masked)
        if read != shown:
            decision = _without_words(realigned(decision, read, shown), read, shown)
        decisions.append(decision)
    return masked.model_copy(
        update={"assessments": tuple(decisions), "claims": decisions[0].claims}
    )


def _texts_of(decision: Decision, record: Record) -> Exchange:
    answer = record.answer if decision.answer is None else decision.answer
    return Exchange(answer=answer or "", contexts=decision.contexts or record.contexts or ())


def _without_words(decision: Decision, read: Exchange, shown: Exchange) -> Decision:
    """A reason may quote a piece of a private value, which the hook does not know on its own."""
    hidden = _words(read) - _words(shown)

    def hide(word: re.Match[str]) -> str:
        return "*" * len(word[0]) if word[0].lower() in hidden else word[0]

    claims = (c.model_copy(update={"reason": _WORD.sub(hide, c.reason)}) for c in decision.claims)
    return decision.model_copy(update={"claims": tuple(claims)})


def _words(exchange: Exchange) -> set[str]:
    texts = [exchange.answer, *(passage.text for passage in exchange.contexts)]
    texts += [passage.call.arguments for passage in exchange.contexts if passage.call]
    return {word.lower() for text in texts for word in _WORD.findall(text)}


def pseudonym(id: str) -> str:
    """What stands for a private id. A hook's own mask might make all users one, or be unknown
    to the process that must find and purge them."""
    return "~" + hashlib.sha256(clean(id).encode()).hexdigest()[:32]


def masked_id(id: str, redact: Redact) -> str:
    return id if redact(id) == id else pseudonym(id)


def spellings(user: str, redact: Redact | None) -> set[str]:
    """How a user's id may have been stored. Metadata and runs of format 1 hold the hook's mask."""
    return {clean(user), pseudonym(user), clean((redact or str)(user))}


def names_user(name: str) -> bool:
    """Whether a column, or a key of the metadata, holds a user's id. A dot nests: "user.id"."""
    return _USER_KEY.search(unicodedata.normalize("NFKC", name)) is not None


def users_in(metadata: Any, under: str = "") -> Iterator[str]:
    """The ids under such keys, at any depth."""
    if isinstance(metadata, dict):
        for key, value in metadata.items():
            yield from users_in(value, f"{under}.{key}")
    elif isinstance(metadata, list | tuple):
        for value in metadata:
            yield from users_in(value, under)
    elif metadata is not None:
        if isinstance(metadata, str) and metadata.lstrip().startswith(("{", "[", "(")):
            yield from _users_in_text(metadata, under)
        if names_user(under):
            yield str(metadata).removesuffix(".0") if isinstance(metadata, float) else str(metadata)


def _users_in_text(text: str, under: str) -> Iterator[str]:
    """For an object as JSON or Python writes it. No parser reads one that a run has cut short."""
    keys = [under]
    for token in _MEMBER.finditer(text):
        if token[0] == "{":
            keys.append("")
        elif token[0] == "}" and len(keys) > 1:
            keys.pop()
        elif token["key"]:
            keys[-1] = _unquoted(token["value"])
        elif token["value"] and names_user(".".join(keys[-2:])):
            yield _unquoted(token["value"])


def _unquoted(value: str) -> str:
    if value[0] not in "'\"":
        return value.removesuffix(".0")
    if "\\" in value:
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return str(read(value))
    return value[1:-1]


def _masked(value: Any, redact: Redact, *, under: str | None = None) -> Any:
    """`under` is the value's place in the metadata, where users' ids get their pseudonyms."""
    if under and names_user(under):
        return _masked(value, partial(masked_id, redact=redact))
    if isinstance(value, str):
        return clean(redact(value))
    if isinstance(value, dict):
        return {
            _masked(key, redact): _masked(
                each, redact, under=None if under is None else f"{under}.{key}"
            )
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(_masked(each, redact, under=under) for each in value)
    if isinstance(value, int) and (masked := redact(str(value))) != str(value):
        return masked
    return value


def _masked_json(text: str, redact: Redact) -> str:
    """Value by value, so that no escape hides one from the hook, and the result is still JSON."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return clean(redact(text))
    masked = _masked(value, redact)
    return text if masked == value else json.dumps(masked, ensure_ascii=False)


def hides_fault(claim: Claim, redact: Redact) -> bool:
    """Whether the mask changes the words at fault."""
    masked = clean(redact(claim.text))
    if len(masked) != len(claim.text) or not claim.marks:
        return masked != claim.text
    marks = (slice(start - claim.start, end - claim.start) for start, end in claim.marks)
    return any(masked[mark] != claim.text[mark] for mark in marks)


def unmasked(assessment: A, masked: Exchange, original: Exchange) -> A:
    """An assessment of masked texts, as far as it holds for the original ones.

    A reason that quotes a mask would give a reader, or a retry, a false value. And a claim that
    gives part of a private value, as in "ending in 1111", only seems to conflict with its mask.
    """
    seen, real = _words(masked), _words(original)
    sources = masked.model_copy(update={"answer": ""})
    hidden = _words(original.model_copy(update={"answer": ""})) - _words(sources)
    claims = []
    for claim in assessment.claims:
        change: dict[str, Any] = {}
        if not (seen - real).isdisjoint(_WORD.findall(claim.reason.lower())):
            change["reason"] = "it differs from the sources in a masked value"
        parts = [w for w in _WORD.findall(claim.text.lower()) if len(w) >= _SHORTEST_PART]
        if claim.severity == "major" and any(
            part == word or (part.isdigit() and word.endswith(part))
            for part in parts
            for word in hidden
        ):
            change["severity"] = "minor"
        claims.append(claim.model_copy(update=change))
    return realigned(assessment.model_copy(update={"claims": tuple(claims)}), masked, original)


def realigned(assessment: A, read: Exchange, shown: Exchange) -> A:
    """Make an assessment of the texts in `read` point into those in `shown`.

    One is the other after a mask, which may have changed lengths.
    """
    place = _places(read.answer, shown.answer)
    claims = []
    for claim in assessment.claims:
        start, end = place(Span(claim.start, claim.end))
        change = {
            "text": shown.answer[start:end],
            "start": start,
            "end": end,
            "marks": tuple(map(place, claim.marks)),
            "evidence": tuple(_evidence(each, read, shown) for each in claim.evidence),
        }
        claims.append(claim.model_copy(update=change))
    return assessment.model_copy(update={"claims": tuple(claims)})


def _evidence(evidence: Evidence, read: Exchange, shown: Exchange) -> Evidence:
    """The whole passage, where its offsets have moved."""
    index = evidence.passage
    if index >= len(shown.contexts):
        return evidence
    length = len(shown.contexts[index].text)
    same = length == len(read.contexts[index].text)
    return evidence if same else Evidence(passage=index, start=0, end=length)


def _places(before: str, after: str) -> Callable[[Span], Span]:
    """Maps spans of `before` to `after`, widening them to whole masks."""
    if len(before) == len(after):
        return lambda span: span
    old, new = _PIECE.findall(before), _PIECE.findall(after)
    old_at, new_at = ([0, *accumulate(map(len, pieces))] for pieces in (old, new))
    same = [
        (old_at[i], old_at[i + size], new_at[j] - old_at[i])
        for i, j, size in SequenceMatcher(None, old, new).get_matching_blocks()
        if size
    ]

    def place(span: Span) -> Span:
        starts = [min(span.start, end) + shift for at, end, shift in same if at <= span.start]
        ends = [max(span.end, at) + shift for at, end, shift in same if end >= span.end]
        return Span(max(starts, default=0), min(ends, default=len(after)))

    return place
