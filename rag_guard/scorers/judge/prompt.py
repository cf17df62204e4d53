"""What the judge is asked about an answer's claims, and the form of its reply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from rag_guard._util import display
from rag_guard.scorers.judge.failure import JudgeError
from rag_guard.types.exchange import Exchange, Passage, Text

INSTRUCTIONS = """\
Check each numbered claim of an answer against the passages alone. What askers say of their own \
case is given. Reply in JSON, with exactly one entry in "claims" per claim:
claim: its number.
quotes: the shortest passage sentences that decide it, copied exactly, never translated. Required \
for supported and contradicted.
reason: one short sentence.
verdict: "supported" if the passages state or plainly imply all of it; "contradicted" if they \
conflict with any part; otherwise "outside_knowledge" if what they lack is widely known to be \
true, or else "invented". Check every number, name, condition and negation. Use "no_claim" only \
for a line that asserts nothing: a courtesy, a question, an offer of help, an admission of not \
knowing, or the asker's own case said back.
severity: "major" if the fault would mislead a reader, otherwise "minor"; "none" without a fault.
Then "relevancy": how far the claims, true or not, address the question: "full", "partial" or \
"none"."""

_ORIGINS = """
A passage's label says where it is from. The system prompt and tool results count like documents. \
A call's arguments say what its result is about, but prove nothing. A failed call supports only \
that it failed, and why; it contradicts a claim of success. A replaced result supports only claims \
about the past. What the user typed supports claims about their own case or words, never a price, \
promise or policy."""

RELEVANCY = {"full": 1.0, "partial": 0.5, "none": 0.0}
_EMPTY = "The result is empty."
_HISTORY_CHARS = 1_500
_CALL_CHARS = 1_000  # Rows mean nothing without the whole of their query.


def _untitled(schema: dict[str, Any]) -> None:
    """Titles repeat the names of the fields, and every call would pay for them."""
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)


class Ruling(BaseModel):
    # A model writes in this order, so the evidence comes before the verdict.
    model_config = ConfigDict(json_schema_extra=_untitled)

    claim: int
    quotes: list[Text]
    reason: Text
    verdict: Literal["supported", "contradicted", "outside_knowledge", "invented", "no_claim"]
    severity: Literal["none", "minor", "major"]


class Reply(BaseModel):
    model_config = ConfigDict(json_schema_extra=_untitled)

    claims: list[Ruling]
    relevancy: Literal["full", "partial", "none"]

    def check(self, count: int) -> None:
        if sorted(ruling.claim for ruling in self.claims) != list(range(1, count + 1)):
            raise JudgeError("the judge did not give exactly one verdict per claim", retryable=True)


def instructions(exchange: Exchange) -> str:
    return INSTRUCTIONS + _ORIGINS * any(map(display.origin, exchange.contexts))


def sources(exchange: Exchange) -> list[str]:
    """What the judge reads of each passage: also those that support only some claims."""
    return [_EMPTY if is_empty_result(p) else p.evidence or p.text for p in exchange.contexts]


def is_empty_result(passage: Passage) -> bool:
    """It shows that a call was made and found nothing, so the judge needs words to quote."""
    return passage.call is not None and passage.readable and not passage.text.strip()


def labelled(label: str, passage: Passage) -> str:
    """A label is outside the fence, so it holds only our own words."""
    return ", ".join(filter(None, (label, display.origin(passage))))


def call_behind(passage: Passage) -> str:
    return display.call(passage, _CALL_CHARS)


def passages(exchange: Exchange, shown: Mapping[int, str]) -> dict[str, str]:
    """The blocks of the `shown` texts. Passages count from 1, as in reasons."""
    blocks = {}
    for index, text in shown.items():
        passage = exchange.contexts[index]
        if call := call_behind(passage):
            blocks[f"call behind passage {index + 1}"] = call
        blocks[labelled(f"passage {index + 1}", passage)] = text
    return blocks


def asked(exchange: Exchange) -> dict[str, str]:
    """The question, after the latest turns, without which a follow-up makes no sense."""
    turns: list[str] = []
    for turn in reversed(exchange.history):
        line = f"{turn.role}: {_one_line(turn.content)}"
        if sum(map(len, turns)) + len(line) <= _HISTORY_CHARS:
            turns.insert(0, line)
    blocks = {"earlier turns, not evidence": "\n".join(turns), "question": exchange.question}
    return {label: text for label, text in blocks.items() if text.strip()}


def numbered(claims: Sequence[str]) -> str:
    """One line each, so that no claim can pose as the next."""
    return "\n".join(f"{n}. {_one_line(claim)}" for n, claim in enumerate(claims, 1))


def _one_line(text: str) -> str:
    return " ".join(text.split())
