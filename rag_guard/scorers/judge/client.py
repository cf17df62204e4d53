"""Structured calls and embeddings, behind a cache, a budget, a breaker and the deadline."""

from __future__ import annotations

import base64
import copy
import hashlib
import json
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pydantic import BaseModel

from rag_guard._util import deadline
from rag_guard._util.logs import Warnings
from rag_guard._util.threads import ForkSafe
from rag_guard.errors import ConfigError
from rag_guard.scorers.judge import replies
from rag_guard.scorers.judge.breaker import Breaker
from rag_guard.scorers.judge.endpoint import Endpoint, Failure, Operation
from rag_guard.scorers.judge.failure import BUDGET_SPENT, LATE, JudgeError
from rag_guard.scorers.judge.fence import fenced
from rag_guard.scorers.judge.ledger import Ledger, NoLedger, Usage
from rag_guard.types.exchange import clean

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from openai import OpenAI

T = TypeVar("T", bound=BaseModel)

TIME_LIMIT = 120.0
"""For a call that has no deadline."""
_HURRIED_SECONDS = 30.0
_HURRIED_PAUSES, _PAUSES = (0.1,), (0.25, 1.0)
_USUAL_OUTPUT_TOKENS = 500
_EMBEDDED_AT_ONCE = 64
_OURS = ("model", "messages", "stream", "n")
_OF_THE_SDK = ("extra_body", "extra_headers", "extra_query", "timeout")


class JudgeClient:
    """One model at one endpoint. Share it between threads. Every failure is a `JudgeError`."""

    def __init__(
        self, model: str, client: OpenAI | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(model, str) or not model.strip():
            raise ConfigError('the judge needs the name of a model, as in "openai:<model>"')
        self.model = model.strip()
        self.embedding_model: str | None = None
        self.options = _checked(options or {})
        self._endpoint = Endpoint(client)
        self._ledger: Ledger = NoLedger()
        # A model too slow for requests may still do for background work, so each has a breaker.
        self._breakers = {
            (operation, hurried): Breaker()
            for operation in ("chat", "embeddings")
            for hurried in (False, True)
        }
        self._under_way = _UnderWay()
        self._warn = Warnings()

    def using(self, ledger: Ledger, embedding_model: str | None = None) -> Self:
        """A copy with this cache and budget. It shares the connections and the breakers."""
        other = copy.copy(self)
        other._ledger, other.embedding_model = ledger, embedding_model
        return other

    def load(self) -> None:
        """Import the SDK now, outside any deadline."""
        self._endpoint.load()

    def ask(
        self,
        instructions: str,
        data: Mapping[str, str],
        shape: type[T],
        *,
        check: Callable[[T], object] = lambda reply: None,
        keep: Callable[[T], bool] = lambda reply: True,
        repeat: int = 0,
    ) -> T:
        """Have the model fill in `shape`. Users' texts go only in the values of `data`.

        `check` rejects a reply by raising `JudgeError`. One that `keep` declines is returned, but
        not cached. Each `repeat` of the same question is a call, and a cache entry, of its own.
        """
        body = self._body(instructions, data, shape)
        key, ends_at = self._key(body, repeat), _ends_at()

        def fetch() -> T:
            if (cached := self._ledger.recall(key)) is not None:
                with suppress(JudgeError):
                    check(reply := replies.parsed(shape, cached))
                    return reply
            limit = body.get("max_completion_tokens") or body.get("max_tokens")
            estimate = Usage(input=_tokens(body), output=limit or _USUAL_OUTPUT_TOKENS)
            text = replies.content(self._call("chat", body, estimate, ends_at))
            check(reply := replies.parsed(shape, text))
            if keep(reply):
                self._ledger.remember(key, text)
            return reply

        return self._under_way.share((key, shape), ends_at, fetch)

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """One row of length 1 per text, so that the product of two rows is their cosine."""
        import numpy as np  # Slow to import, and only evaluations come here.

        if not self.embedding_model:
            raise ConfigError("embedding_model is not set")
        starts = range(0, len(texts), _EMBEDDED_AT_ONCE)
        parts = [self._embed(texts[start : start + _EMBEDDED_AT_ONCE]) for start in starts]
        return np.concatenate(parts) if parts else np.zeros((0, 0), np.float32)

    def __repr__(self) -> str:
        return f"JudgeClient({self.model!r})"

    def _embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        import numpy as np

        # OpenAI rejects an empty text, and with it the whole batch.
        body = {"model": self.embedding_model, "input": [clean(text) or " " for text in texts]}
        key, ends_at = self._key(body), _ends_at()
        if (cached := self._ledger.recall(key)) is not None:
            return np.frombuffer(base64.b64decode(cached), "<f4").reshape(len(texts), -1)
        reply = self._call("embeddings", body, Usage(embedding=_tokens(body)), ends_at)
        raw = np.array(replies.vectors(reply, len(texts)))
        rows: NDArray[np.float32] = (raw / np.linalg.norm(raw, axis=1)[:, None]).astype("<f4")
        self._ledger.remember(key, base64.b64encode(rows.tobytes()).decode())
        return rows

    def _body(
        self, instructions: str, data: Mapping[str, str], shape: type[BaseModel]
    ) -> dict[str, Any]:
        schema = _schema(shape)
        form = {"name": "reply", "strict": True, "schema": schema}
        body: dict[str, Any] = {"response_format": {"type": "json_schema", "json_schema": form}}
        # Other endpoints may reject a field that they do not know.
        if self._endpoint.load().base_url.host.endswith("api.openai.com"):
            body["store"] = False
        if "response_format" in self.options:
            instructions += f"\nReply with JSON that fits this schema: {json.dumps(schema)}"
        body |= {**self.options, "model": self.model, "messages": fenced(instructions, data)}
        return {name: value for name, value in body.items() if value is not None}

    def _key(self, body: Mapping[str, Any], repeat: int = 0) -> str:
        request = [str(self._endpoint.load().base_url), body, repeat]
        return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()

    def _call(
        self, operation: Operation, body: Mapping[str, Any], estimate: Usage, ends_at: float
    ) -> bytes:
        hurried = ends_at - time.monotonic() < _HURRIED_SECONDS
        breaker = self._breakers[operation, hurried]
        if time.monotonic() >= ends_at:
            raise JudgeError(LATE, retryable=True)
        if not breaker.allows():
            raise JudgeError("the judge is paused after its endpoint failed", retryable=True)
        pauses = list(_HURRIED_PAUSES if hurried else _PAUSES)
        while isinstance(outcome := self._attempt(operation, body, estimate, ends_at), Failure):
            if outcome.retryable and pauses:
                pause = max(pauses.pop(0), outcome.retry_after or 0)
                if pause < (ends_at - time.monotonic()) / 2:
                    time.sleep(pause)
                    continue
            if outcome.retryable:
                breaker.failed(outcome.retry_after)
            else:
                breaker.answered()
            self._warn(f"A call to {self.model} failed: {outcome.cause}.")
            raise JudgeError(outcome.cause, outcome.retryable)
        breaker.answered()
        return outcome

    def _attempt(
        self, operation: Operation, body: Mapping[str, Any], estimate: Usage, ends_at: float
    ) -> bytes | Failure:
        settle = self._ledger.reserve(estimate)
        if settle is None:
            self._warn(f"A call to {self.model} was skipped: {BUDGET_SPENT}.")
            raise JudgeError(BUDGET_SPENT)
        used = estimate
        try:
            outcome = self._endpoint.post(operation, body, ends_at)
            if isinstance(outcome, Failure):
                used = estimate if outcome.billed else Usage()
            elif counted := replies.tokens(outcome):
                used = Usage(*counted) if operation == "chat" else Usage(embedding=counted[0])
            return outcome
        finally:
            settle(used)


class _UnderWay(ForkSafe):
    """Lets identical calls at the same moment share one request."""

    def _reset(self) -> None:
        self._calls: dict[Hashable, Future[Any]] = {}

    def share(self, key: Hashable, ends_at: float, fetch: Callable[[], T]) -> T:
        mine: Future[T | None] = Future()
        first = self._calls.setdefault(key, mine)
        reply: T | None = None
        if first is not mine:
            with suppress(TimeoutError):
                reply = first.result(ends_at - time.monotonic())
            # The first may have failed only because it had less time.
            return fetch() if reply is None else reply
        try:
            reply = fetch()
            return reply
        finally:
            self._calls.pop(key, None)
            mine.set_result(reply)


def _ends_at() -> float:
    """A little before the deadline, so that the caller learns the cause in time."""
    left = min(deadline.time_left(), TIME_LIMIT)
    return time.monotonic() + left - min(left * 0.05, 0.5)


def _tokens(body: Mapping[str, Any]) -> int:
    """A guess on the high side: English has about four bytes a token, and Chinese three."""
    return len(json.dumps(body, ensure_ascii=False).encode()) // 3


@lru_cache(maxsize=64)
def _schema(shape: type[BaseModel]) -> object:
    from openai import pydantic_function_tool

    return pydantic_function_tool(shape)["function"]["parameters"]


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in _OURS:
        if name in options:
            raise ConfigError(f"options: the judge sets {name} itself")
    for name in _OF_THE_SDK:
        if name in options:
            raise ConfigError(
                f"options: {name} is an argument of the SDK. Give the request's fields directly, "
                "and set headers on the client"
            )
    for name in ("max_tokens", "max_completion_tokens"):
        if not isinstance(options.get(name), int | None):
            raise ConfigError(f"options: {name} must be a whole number")
    try:
        return dict(json.loads(json.dumps(dict(options), allow_nan=False)))
    except (TypeError, ValueError):
        raise ConfigError("options: give fields of the request, with JSON values") from None
