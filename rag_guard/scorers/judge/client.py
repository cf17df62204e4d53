"""Structured calls and embeddings, behind a cache, a budget, a breaker and the deadline."""

from __future__ import annotations

import base64
import contextvars
import copy
import hashlib
import json
import re
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pydantic import BaseModel

from rag_guard._util import deadline
from rag_guard._util.logs import Warnings
from rag_guard._util.threads import ForkSafe, Pool
from rag_guard.errors import ConfigError
from rag_guard.scorers.judge.batch import Batch
from rag_guard.scorers.judge.endpoint import Endpoint, parsed
from rag_guard.scorers.judge.ledger import Ledger, NoLedger, Usage
from rag_guard.scorers.judge.prompt import fenced
from rag_guard.scorers.judge.transport import (
    BUDGET_SPENT,
    LATE,
    Completion,
    Failure,
    JudgeError,
    Prompt,
    Transport,
)
from rag_guard.types.exchange import clean

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T", bound=BaseModel)

TIME_LIMIT = 120.0
"""For a call that has no deadline."""
FAILURES = 5
PAUSE_SECONDS = 20.0
_LONGEST_PAUSE = 300.0
_HURRIED_SECONDS = 30.0
_HURRIED_PAUSES, _PAUSES = (0.1,), (0.25, 1.0)
_USUAL_OUTPUT_TOKENS = 500
_EMBEDDED_AT_ONCE = 64
_REASONING = re.compile(r"<(/?)(?:think|thinking|thought|reasoning)>", re.IGNORECASE)
# Prose may lead up to the JSON. Prose after it may mean that the model only quoted it.
_JSON = re.compile(r"[^{]*?```(?:json)?\s*(\{.*\})\s*```[^{]*|[^{]*(\{.*\})\s*", re.DOTALL | re.I)


class _NeedsPlainText(JudgeError):
    """The model or its endpoint has no structured output."""


class JudgeClient:
    """One model. Share it between threads. Every failure is a `JudgeError`."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.embedding_model: str | None = None
        self._batch: Batch | None = None
        self._ledger: Ledger = NoLedger()
        self._structured = True
        # A model too slow for requests may still do for background work, so each has a breaker.
        self._breakers = {
            (operation, hurried): Breaker()
            for operation in ("chat", "embeddings")
            for hurried in (False, True)
        }
        self._under_way, self._threads = _UnderWay(), Pool("judge", 256)
        self._warn = Warnings()

    def using(self, ledger: Ledger, embedding_model: str | None = None) -> Self:
        """A copy with this cache and budget. It shares the connections and the breakers."""
        if embedding_model:
            self._endpoint("embedding_model")
        other = copy.copy(self)
        other._ledger, other.embedding_model = ledger, embedding_model
        return other

    def use_batch(self, batch: Batch | None) -> None:
        """From now on, `ask` goes through these batch files."""
        if batch:
            self._endpoint("a batch")
        self._batch = batch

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
        key, ends_at = self._key(fenced(instructions, data), _schema(shape), repeat), _ends_at()

        def read(text: str) -> T:
            check(reply := parsed(shape, _json_in(text)))
            return reply

        def ask_as(form: type[BaseModel] | None) -> T:
            schema = "" if form else f"\nReply with JSON that fits this schema: {_schema(shape)}"
            messages = fenced(instructions + schema, data)
            if self._batch:
                return self._from_batch(self._batch, messages, form, repeat, read)
            options = self.transport.options
            limit = options.get("max_completion_tokens") or options.get("max_tokens")
            estimate = Usage(
                input=_tokens(messages, _schema(shape)), output=limit or _USUAL_OUTPUT_TOKENS
            )
            complete = partial(self.transport.complete, messages, form)
            return read(self._call("chat", complete, estimate, ends_at).whole_text())

        def fetch() -> T:
            if (cached := self._ledger.recall(key)) is not None:
                with suppress(JudgeError):
                    return read(cached)
            try:
                reply = ask_as(shape if self._structured else None)
            except _NeedsPlainText:
                reply = ask_as(None)
                self._structured = False
            if keep(reply):
                self._ledger.remember(key, reply.model_dump_json())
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

    def _embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        import numpy as np

        # OpenAI rejects an empty text, and with it the whole batch.
        model, texts = self.embedding_model or "", [clean(text) or " " for text in texts]
        key, ends_at = self._key(model, texts), _ends_at()
        if (cached := self._ledger.recall(key)) is not None:
            return np.frombuffer(base64.b64decode(cached), "<f4").reshape(len(texts), -1)
        embed = partial(self._endpoint("embedding_model").embed, model, texts)
        reply = self._call("embeddings", embed, Usage(embedding=_tokens(texts)), ends_at)
        raw = np.array(json.loads(reply.text))
        rows: NDArray[np.float32] = (raw / np.linalg.norm(raw, axis=1)[:, None]).astype("<f4")
        self._ledger.remember(key, base64.b64encode(rows.tobytes()).decode())
        return rows

    def _endpoint(self, purpose: str) -> Endpoint:
        if not isinstance(self.transport, Endpoint):
            raise ConfigError(f'{purpose} needs the judge "openai:<model>", or a Judge')
        return self.transport

    def _from_batch(
        self,
        batch: Batch,
        messages: Prompt,
        shape: type[BaseModel] | None,
        repeat: int,
        read: Callable[[str], T],
    ) -> T:
        try:
            body = self._endpoint("a batch").body(messages, shape)
        except NotImplementedError:
            raise _NeedsPlainText("the options set response_format") from None
        failure = None
        try:
            if reply := batch.reply(body, repeat):
                return read(reply.whole_text())
        except JudgeError as error:
            if not error.retryable:
                raise
            failure = error
        raise batch.ask(body, repeat, failure)

    def _key(self, *request: object) -> str:
        whole = [self.transport.model, self.transport.options, request]
        return hashlib.sha256(json.dumps(whole, sort_keys=True).encode()).hexdigest()

    def _call(
        self, operation: str, send: Callable[[float], Completion], estimate: Usage, ends_at: float
    ) -> Completion:
        hurried = ends_at - time.monotonic() < _HURRIED_SECONDS
        breaker = self._breakers[operation, hurried]
        if time.monotonic() >= ends_at:
            raise JudgeError(LATE, retryable=True)
        if not breaker.allows():
            raise JudgeError("the judge is paused after its endpoint failed", retryable=True)
        pauses = list(_HURRIED_PAUSES if hurried else _PAUSES)
        while isinstance(outcome := self._attempt(send, estimate, ends_at), Failure):
            outage = outcome.retryable and not outcome.answered
            if outage and pauses:
                pause = max(pauses.pop(0), outcome.retry_after or 0)
                if pause < (ends_at - time.monotonic()) / 2:
                    time.sleep(pause)
                    continue
            if outage:
                breaker.failed(outcome.retry_after)
            else:
                breaker.answered()
            if outcome.about_format:
                raise _NeedsPlainText(outcome.cause)
            self._warn(f"A call to {self.transport.model} failed: {outcome.cause}.")
            raise JudgeError(outcome.cause, outcome.retryable)
        breaker.answered()
        return outcome

    def _attempt(
        self, send: Callable[[float], Completion], estimate: Usage, ends_at: float
    ) -> Completion | Failure:
        settle = self._ledger.reserve(estimate)
        if settle is None:
            self._warn(f"A call to {self.transport.model} was skipped: {BUDGET_SPENT}.")
            raise JudgeError(BUDGET_SPENT)
        used = estimate
        try:
            outcome = self._send(send, max(ends_at - time.monotonic(), 0.001))
            if isinstance(outcome, Completion):
                used = outcome.usage or estimate
            elif not outcome.billed:
                used = Usage()
            return outcome
        finally:
            settle(used)

    def _send(self, send: Callable[[float], Completion], timeout: float) -> Completion | Failure:
        """On a thread, since no SDK ends on time by itself.

        Its empty context keeps the call out of the application's callbacks, streams and traces.
        Failures are returned, not raised: the SDKs' errors quote the key and the texts.
        """
        future = contextvars.Context().run(self._threads.submit, send, timeout)
        try:
            error = future.exception(timeout)
        except TimeoutError:
            return Failure(LATE, retryable=True, billed=not future.cancel())
        return future.result() if error is None else Failure.of(error)


class Breaker(ForkSafe):
    """Opens after `FAILURES` failures in a row. Then one call per pause is let through."""

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._failures = 0
        self._open_until: float | None = None

    def allows(self) -> bool:
        with self._lock:
            if self._open_until is None:
                return True
            if time.monotonic() < self._open_until:
                return False
            self._open_until = time.monotonic() + PAUSE_SECONDS
            return True

    def answered(self) -> None:
        with self._lock:
            self._failures, self._open_until = 0, None

    def failed(self, retry_after: float | None = None) -> None:
        """Count a failure. An endpoint that names a pause gets it at once."""
        with self._lock:
            self._failures += 1
            if retry_after:
                self._open_until = time.monotonic() + min(retry_after, _LONGEST_PAUSE)
            elif self._failures >= FAILURES:
                self._open_until = time.monotonic() + PAUSE_SECONDS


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


def _tokens(*request: object) -> int:
    """A guess on the high side: English has about four bytes a token, and Chinese three."""
    return len(json.dumps(request, ensure_ascii=False).encode()) // 3


@lru_cache(maxsize=64)
def _schema(shape: type[BaseModel]) -> str:
    return json.dumps(shape.model_json_schema(), separators=(",", ":"))


def _json_in(text: str) -> str:
    """The reply without the reasoning, the lead-in or the code block that some models add."""
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return text
    if tags := list(_REASONING.finditer(text)):
        text = text[tags[-1].end() :] if tags[-1][1] else ""
    return (found[1] or found[2]) if (found := _JSON.fullmatch(text)) else text
