"""What evaluation asks the judge. Every text is redacted here, on its way out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeVar

from pydantic import BaseModel

from rag_guard.privacy.redaction import Redact
from rag_guard.scorers.judge import BaseJudge, JudgeError
from rag_guard.scorers.judge.prompt import labelled
from rag_guard.types.exchange import Exchange, Passage, Turn

T = TypeVar("T", bound=BaseModel)

QUESTIONS = 3
_PASSAGES_AT_ONCE = 20
_TURNS = 6
_LENGTH = (
    "Length earns nothing: of two answers with the same useful content, the longer is never the "
    "better. Neither do confidence, politeness or formatting earn anything unless asked for."
)


class _Questions(BaseModel):
    questions: list[str]


class _Relevance(BaseModel):
    passage: int
    relevant: bool


class _Relevances(BaseModel):
    passages: list[_Relevance]


class Grade(BaseModel):
    criterion: str
    reason: str
    grade: Literal[1, 2, 3, 4, 5]


class _Grades(BaseModel):
    grades: list[Grade]


class Preference(BaseModel):
    reason: str
    better: Literal["first", "second", "neither"]


class Pair(BaseModel):
    question: str
    answer: str
    quote: str


class _Pairs(BaseModel):
    pairs: list[Pair]


class Grader:
    """Every method raises `JudgeError` unless the reply covers exactly what was asked."""

    def __init__(self, judge: BaseJudge, redact: Redact | None) -> None:
        self.name, self._client = judge.name, judge.client
        self.embedding_model = judge.client.embedding_model
        self.redact: Redact = redact or str

    def relevancy(self, question: str, answer: str) -> float:
        """The mean cosine between `question` and those that the answer alone suggests."""
        reply = self._ask(
            f"Write exactly {QUESTIONS} questions, each of which this answer would answer "
            "directly, in the answer's language. Ask about its main point, not about its details.",
            {"answer": answer},
            _Questions,
            lambda r: len(r.questions) == QUESTIONS and all(map(str.strip, r.questions)),
        )
        rows = self._client.embed([self.redact(question), *reply.questions])
        return min(max(round(float((rows[1:] @ rows[0]).mean()), 6), 0.0), 1.0)

    def relevant(
        self, query: str, history: Sequence[Turn], passages: Sequence[Passage]
    ) -> list[bool]:
        """For each passage, whether it helps to answer `query`."""
        batches = range(0, len(passages), _PASSAGES_AT_ONCE)
        asked = _conversation(history) | {"question": query}
        return [
            relevant
            for start in batches
            for relevant in self._relevant(asked, passages[start : start + _PASSAGES_AT_ONCE])
        ]

    def grades(
        self, exchange: Exchange, reference: str | None, criteria: Mapping[str, str]
    ) -> list[Grade]:
        reply = self._ask(
            "Grade the answer on each criterion, alone and under its name: first a reason in one "
            "sentence, then 1 (not met), 2, 3 (half met), 4 or 5 (fully met). "
            f"{_LENGTH}\n{_listed(criteria)}",
            _setting(exchange, reference)
            | _numbered(exchange.contexts)
            | {"answer": exchange.answer},
            _Grades,
            lambda r: sorted(each.criterion for each in r.grades) == sorted(criteria),
        )
        return sorted(reply.grades, key=lambda each: list(criteria).index(each.criterion))

    def preference(
        self, first: Exchange, second: Exchange, reference: str | None, criteria: Mapping[str, str]
    ) -> Preference:
        data = _setting(first, reference)
        for name, exchange in (("first", first), ("second", second)):
            data |= _numbered(exchange.contexts, f"{name} answer's passage")
            data[f"{name} answer"] = exchange.answer
        return self._ask(
            "Say which of two answers meets these criteria better, or neither if they are about "
            f"as good. Give the reason first. Their order means nothing. {_LENGTH}\n"
            + _listed(criteria),
            data,
            Preference,
        )

    def pairs(self, passage: str, count: int) -> list[Pair]:
        instructions = (
            f"Write up to {count} different questions that a user might ask and that this passage "
            "answers, in its language. Each must make sense to someone who has not seen the "
            "passage, and should not copy its wording. Give each a short answer in a full "
            "sentence, and the words of the passage that prove it, quoted exactly. Write none if "
            "the passage holds no facts."
        )
        return self._ask(instructions, {"passage": passage}, _Pairs).pairs[:count]

    def _relevant(self, asked: dict[str, str], passages: Sequence[Passage]) -> list[bool]:
        reply = self._ask(
            "For each passage, by its number, say whether it holds information that helps to "
            "answer the question. Being on the same subject is not enough.",
            asked | _numbered(passages),
            _Relevances,
            lambda r: sorted(p.passage for p in r.passages) == [*range(1, len(passages) + 1)],
        )
        return [each.relevant for each in sorted(reply.passages, key=lambda p: p.passage)]

    def _ask(
        self,
        instructions: str,
        data: Mapping[str, str],
        shape: type[T],
        whole: Callable[[T], bool] = lambda reply: True,
    ) -> T:
        def check(reply: T) -> None:
            if not whole(reply):
                raise JudgeError("the judge's reply left something out or added to it", True)

        masked = {label: self.redact(text) for label, text in data.items()}
        return self._client.ask(instructions, masked, shape, check=check)


def _listed(criteria: Mapping[str, str]) -> str:
    return "\n".join(f"- {name}: {text}" for name, text in criteria.items())


def _numbered(passages: Sequence[Passage], label: str = "passage") -> dict[str, str]:
    return {
        labelled(f"{label} {n}", passage): passage.text for n, passage in enumerate(passages, 1)
    }


def _conversation(history: Sequence[Turn]) -> dict[str, str]:
    said = "\n".join(f"{turn.role}: {turn.content}" for turn in history[-_TURNS:])
    return {"earlier conversation": said} if said else {}


def _setting(exchange: Exchange, reference: str | None) -> dict[str, str]:
    known = {"reference answer": reference} if reference else {}
    return _conversation(exchange.history) | {"question": exchange.question} | known
