"""What carries a call to a language model, and how such a call fails, whoever's SDK made it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel

from rag_guard.errors import GuardError
from rag_guard.scorers.judge.ledger import Usage

LATE = "the judge missed the deadline"
GARBLED = "the judge's reply was not in the form asked for"
BUDGET_SPENT = "the judge's daily budget is spent"
_FILTERED = "the judge's content filter stopped it"
_REFUSED = "the judge refused"
_CUT_OFF = "the judge's reply was cut off at its token limit"

# Each provider has words of its own for why a reply ended. Some SDKs raise them as a class.
_BY_FINISH = {
    "length|max_?(output_)?tokens|context_window": _CUT_OFF,
    "content_?filter|safety|recitation|prohibited|blocklist|guardrail": _FILTERED,
    "refusal": _REFUSED,
}
_BY_BODY = {
    "insufficient_quota|credit.balance|billing_|(spend|usage).limit": (
        "the judge's account is out of credit"
    ),
    "context.(length|size|window)|prompt is too long": (
        "the prompt is too long for the judge's model; lower max_chars"
    ),
    "content_filter": _FILTERED,
}
_BY_STATUS = {
    401: "the judge's endpoint refused the key",
    403: "the judge's endpoint denied access",
    404: "the judge's endpoint does not know the model or the path",
    429: "the judge's endpoint is limiting the rate",
}
_ABOUT_FORMAT = re.compile(
    "response_format|json_schema|structured output|tool_choice|tools|tool use"
)
_FOR_JUDGING = {"stop": None, "stop_sequences": None, "streaming": False, "max_retries": 0}
_LEAST_OUTPUT_TOKENS = 2_000
_OPTION = re.compile(r"[a-z_.]{1,40}")

Prompt = Sequence[Mapping[str, str]]
"""Chat messages, each with a `role` and a `content`."""


class JudgeError(GuardError):
    """The judge gave nothing usable. `cause` is a fixed phrase, free of texts and keys."""

    def __init__(self, cause: str, retryable: bool = False) -> None:
        super().__init__(cause)
        self.cause = cause
        self.retryable = retryable
        """Whether the same call could succeed later."""


class Completion(NamedTuple):
    """What a model wrote: its text, or the arguments of its tool call as JSON."""

    text: str
    finish: str | None = None
    """Why it stopped, in the provider's words, or "refusal"."""
    usage: Usage | None = None

    def whole_text(self) -> str:
        if cause := _first_match(_BY_FINISH, self.finish or ""):
            raise JudgeError(cause)
        return self.text


class Transport(Protocol):
    """One model. It is called on a thread with an empty context, so no run or trace sees it."""

    @property
    def model(self) -> str: ...

    @property
    def options(self) -> Mapping[str, Any]:
        """All else that decides a reply, as JSON data. It is part of the cache's key."""

    def load(self) -> object:
        """Slow set-up, such as an import."""

    def complete(
        self, messages: Prompt, shape: type[BaseModel] | None, timeout: float
    ) -> Completion:
        """Hold the model to `shape`, or raise `NotImplementedError`. An SDK's errors pass."""


class Failure(NamedTuple):
    """A request that brought no reply."""

    cause: str
    retryable: bool = False
    retry_after: float | None = None
    billed: bool = False
    """Whether the model may have run all the same."""
    answered: bool = False
    """Whether the endpoint works, and only its reply is of no use."""
    about_format: bool = False
    """Whether it may work without structured output."""

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """By the error's status and the names of its classes. Its message may quote the key."""
        if isinstance(error, JudgeError):
            return cls(error.cause, error.retryable, billed=True, answered=True)
        if isinstance(error, NotImplementedError):
            return cls("the judge's model cannot be called this way", about_format=True)
        for each in _chain(error):
            response = getattr(each, "response", None)
            for status in (
                getattr(each, "status_code", None),
                getattr(response, "status_code", None),
                getattr(each, "code", None),
            ):
                if isinstance(status, int) and status >= 400:
                    body = getattr(each, "body", None) or str(each)
                    return cls.of_status(status, body, getattr(response, "headers", {}))
        names = " ".join(kind.__name__ for each in _chain(error) for kind in type(each).__mro__)
        if "Timeout" in names:
            return cls(LATE, retryable=True, billed=True)
        if re.search("ProtocolError|ReadError|ConnectionReset", names):
            return cls("the judge's connection broke", retryable=True, billed=True)
        if "Connect" in names:
            return cls("the judge's endpoint cannot be reached", retryable=True)
        if cause := _first_match(_BY_FINISH, type(error).__name__):
            return cls(cause, billed=True, answered=True)
        cause = f"{GARBLED}, or its client failed ({type(error).__name__})"
        return cls(cause, retryable=True, billed=True, answered=True)

    @classmethod
    def of_status(cls, status: int, body: object, headers: Mapping[str, str]) -> Failure:
        said = json.dumps(body, default=str)
        if cause := _first_match(_BY_BODY, said):
            return cls(f"{cause} (HTTP {status})")
        retryable = status in (408, 409, 429) or status >= 500
        cause = "the judge's endpoint " + ("failed" if retryable else "rejected the request")
        option = body.get("param") if isinstance(body, Mapping) else None
        if not retryable and isinstance(option, str) and _OPTION.fullmatch(option):
            cause = f"the judge's endpoint rejected the option {option}"
        return cls(
            f"{_BY_STATUS.get(status, cause)} (HTTP {status})",
            retryable,
            _retry_after(headers),
            about_format=status in (400, 422) and bool(_ABOUT_FORMAT.search(said)),
        )


def fit_for_judging(model: BaseModel) -> dict[str, Any]:
    """The changes to a framework's model object, whose settings were chosen for answering."""
    fields = vars(model)
    changes = {name: value for name, value in _FOR_JUDGING.items() if name in fields}
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"):
        if isinstance(limit := fields.get(name), int) and 0 < limit < _LEAST_OUTPUT_TOKENS:
            changes[name] = _LEAST_OUTPUT_TOKENS
    return changes


def options_of(model: object) -> dict[str, Any]:
    """The plain fields of a framework's model object, and its class, for the cache's key."""
    fields: dict[str, Any] = {"class": type(model).__qualname__}
    for name, value in vars(model).items():
        if not (name.startswith("_") or name.endswith("key") or value is None):
            try:
                fields[name] = json.loads(json.dumps(value))
            except (TypeError, ValueError):
                continue
    return fields


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Frameworks wrap the errors of SDKs, and SDKs those of their HTTP clients."""
    for _ in range(5):
        if error is not None:
            yield error
            error = error.__cause__


def _first_match(causes: Mapping[str, str], said: str) -> str | None:
    return next((c for words, c in causes.items() if re.search(words, said, re.IGNORECASE)), None)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
        if seconds >= 0:
            return seconds
    return None
