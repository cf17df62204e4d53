"""The guard: what an application holds and calls."""

from __future__ import annotations

import os
import re
import threading
import time
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Never, Self, Unpack

from pydantic import BaseModel

from rag_guard._util.hooks import AsyncCaller, Caller
from rag_guard._util.logs import log
from rag_guard._util.threads import Pool
from rag_guard.check.pipeline import Checker
from rag_guard.check.registry import is_judge
from rag_guard.check.request import CheckOptions, Contexts, Messages, Request
from rag_guard.check.streams import AsyncGuardedStream, GuardedStream
from rag_guard.check.streams.gate import Gate, Refresh
from rag_guard.check.streams.streams import Tokens
from rag_guard.errors import StoreError
from rag_guard.review.queue import ReviewQueue
from rag_guard.settings import OnBlock, Settings, Threshold
from rag_guard.store import Store, records
from rag_guard.store.entry import EntryBuilder
from rag_guard.store.ledger import StoreLedger
from rag_guard.store.migrations import NewerStoreError
from rag_guard.store.work import Job
from rag_guard.store.writer import WAIT_SECONDS, RecordWriter
from rag_guard.types.alerts import Alert
from rag_guard.types.assessment import Scorer
from rag_guard.types.record import Feedback, Record, Result, Stage
from rag_guard.types.sinks import Sink
from rag_guard.types.verdict import Verdict
from rag_guard.worker.worker import Worker

if TYPE_CHECKING:
    from rag_guard.monitoring.status import Status

_CLOSE_SECONDS = 2.0
_UNSET: Any = Ellipsis
"""Leaves a setting to its variable, the settings file or its default."""

Tier = str | Scorer


class Guard:
    """Checks answers against their sources. Make one and share it between threads and tasks.

    Settings come from keyword arguments, then `RAG_GUARD_*` variables, then `rag_guard.toml`;
    docs/reference.md lists them. One that is unknown or contradictory raises `ConfigError`.
    """

    def __init__(
        self,
        *,
        mode: Literal["enforce", "observe"] = _UNSET,
        inline: Tier | Sequence[Tier] = _UNSET,
        background: Tier | Sequence[Tier] | None = _UNSET,
        sample_rate: float = _UNSET,
        always_score: Callable[[Record], bool | Awaitable[bool]] | None = _UNSET,
        deadline: float = _UNSET,
        local_model: str | os.PathLike[str] | None = _UNSET,
        learned: str | os.PathLike[str] | None = _UNSET,
        judge_budget_tokens: int | None = _UNSET,
        judge_budget_usd: float | None = _UNSET,
        judge_prices: Mapping[str, float] | None = _UNSET,
        judge_repeats: int = _UNSET,
        judge_min_risk: float | None = _UNSET,
        embedding_model: str | None = _UNSET,
        min_length: int | None = _UNSET,
        max_length: int | None = _UNSET,
        format: type[BaseModel] | re.Pattern[str] | str | None = _UNSET,
        off_topic: bool = _UNSET,
        flag_at: Threshold = _UNSET,
        block_at: Threshold = _UNSET,
        tag_thresholds: Mapping[str, Mapping[str, Threshold]] = _UNSET,
        min_faithfulness: float | None = _UNSET,
        min_relevancy: float | None = _UNSET,
        on_undecided: Literal["pass", "flag", "block"] = _UNSET,
        on_unchecked: Literal["flag", "block"] = _UNSET,
        on_block: OnBlock = _UNSET,
        fallback_text: str = _UNSET,
        stream: Literal["sentence", "answer", "after"] = _UNSET,
        audit_rate: float = _UNSET,
        audit_share: float = _UNSET,
        reviews_per_day: int = _UNSET,
        alerts: Mapping[str, Mapping[str, Any] | Literal[False]] | Literal[False] = _UNSET,
        on_alert: Callable[[Alert], object] | None = _UNSET,
        alert_webhook: str | None = _UNSET,
        console_hosts: str | Sequence[str] = _UNSET,
        console_proxies: str | Sequence[str] = _UNSET,
        console_user_header: str | None = _UNSET,
        trace_url: str | None = _UNSET,
        name: str = _UNSET,
        settings_file: str | os.PathLike[str] | None = _UNSET,
        store: bool = _UNSET,
        database_url: str | None = _UNSET,
        keep_texts_days: float = _UNSET,
        redact_key: str | None = _UNSET,
        redact: Callable[[str], str] | None = _UNSET,
        worker: bool | None = _UNSET,
        max_backlog: int = _UNSET,
        on_flag: Callable[[Record], object] | None = _UNSET,
        sinks: str | Sink | Sequence[str | Sink] | None = _UNSET,
        **unknown: Never,
    ) -> None:
        given = {key: value for key, value in locals().items() if value is not _UNSET}
        del given["self"], given["unknown"]
        settings = Settings.load(**given, **unknown)
        self._store = Store.of(settings)
        self._checker = checker = Checker(settings, StoreLedger(self._store, settings))
        self.settings = settings = checker.settings
        checker.policy.refuse_unknown_scorers()

        self._worker = later = Worker(self._store, checker)
        weakref.finalize(self, later.abandon)

        sampled = checker.later.get(Stage.BACKGROUND)
        judged = bool(sampled and any(map(is_judge, sampled.scorers)))
        builder = EntryBuilder(
            settings, later.sinks, later.owner, background_judge=judged, learned=checker.learned
        )
        self._writer = RecordWriter(
            self._store, builder, checker.inline.semaphore, lambda entry: later.wake(entry.jobs)
        )
        # Made last, so that at an exit its checks end before the writer does.
        self._threads = Pool("check", 256, _CLOSE_SECONDS)
        self.queue = ReviewQueue(self._store, settings, partial(self._writer.drain, WAIT_SECONDS))
        self._open_store()

    def check(
        self,
        *,
        question: str | None = None,
        answer: str | None,
        contexts: Contexts = None,
        messages: Messages = None,
        **options: Unpack[CheckOptions],
    ) -> Verdict:
        """Check an answer, record it, and say what to serve.

        `messages` is what the model was sent; `question`, `contexts` and `history` add to it.
        `contexts=[]` means that nothing was retrieved. With neither, the answer is unchecked.
        A failure of a scorer, the store or a hook never raises here. A wrong argument does, and
        so does a block under `on_block="raise"`.
        """
        return self._check(Request.parse(question, answer, contexts, options, messages))

    async def acheck(
        self,
        *,
        question: str | None = None,
        answer: str | None,
        contexts: Contexts = None,
        messages: Messages = None,
        **options: Unpack[CheckOptions],
    ) -> Verdict:
        """`check`, off the event loop."""
        request = Request.parse(question, answer, contexts, options, messages)
        caller = AsyncCaller()
        verdict = await caller.wait_for(self._threads.submit(self._check_and_save, request, caller))
        await self._checker.anotify(request, verdict)
        self._checker.raise_if_asked(request, verdict)
        return verdict

    def submit(
        self,
        *,
        question: str | None = None,
        answer: str | None,
        contexts: Contexts = None,
        messages: Messages = None,
        **options: Unpack[CheckOptions],
    ) -> Future[Verdict]:
        """Start a `check` and return at once, for a plain callback that runs on an event loop."""
        request = Request.parse(question, answer, contexts, options, messages)
        return self._threads.submit(self._check, request)

    def stream(
        self,
        tokens: Tokens,
        *,
        question: str | None = None,
        contexts: Contexts = None,
        messages: Messages = None,
        refresh: Refresh | None = None,
        **options: Unpack[CheckOptions],
    ) -> GuardedStream:
        """Pass `tokens` on as the `stream` setting allows. The result has `verdict` at its end.

        `refresh` is for arguments that become known while the stream runs, such as the passages
        of a chain. It is called before each check, on any thread, and returns them by name.
        """
        request = Request.parse(question, "", contexts, options, messages)
        return GuardedStream(
            Gate(self._checker, request, refresh, self._threads), tokens, self._save
        )

    def astream(
        self,
        tokens: AsyncIterable[str | None] | Tokens,
        *,
        question: str | None = None,
        contexts: Contexts = None,
        messages: Messages = None,
        refresh: Refresh | None = None,
        **options: Unpack[CheckOptions],
    ) -> AsyncGuardedStream:
        """`stream`, for `async for`."""
        request = Request.parse(question, "", contexts, options, messages)
        gate = Gate(self._checker, request, refresh, self._threads)
        return AsyncGuardedStream(gate, tokens, self._save, self._threads)

    def get(self, id: str) -> Record | None:
        """The stored record, with any later assessment, label or feedback."""
        self._writer.drain(WAIT_SECONDS)
        with self._store.read() as connection:
            row = records.find(connection, self._store.guard, str(id))
            return records.load(connection, [row.pk]).get(row.pk) if row else None

    def feedback(
        self,
        id: str,
        *,
        helpful: bool | None = None,
        rating: float | None = None,
        comment: str | None = None,
    ) -> Feedback:
        """Record what an end user thought. `helpful=False` puts the answer up for review."""
        self._writer.drain(WAIT_SECONDS)
        feedback = self.queue.add_feedback(str(id), helpful=helpful, rating=rating, comment=comment)
        self._worker.start()
        self._worker.wake([Job.NOTIFY])
        return feedback

    def status(self) -> Status:
        """What `rag-guard status` shows, for every process on the store."""
        from rag_guard.monitoring.status import status  # Here, since it loads numpy.

        self._writer.drain(WAIT_SECONDS)
        return status(self._store, self.settings)

    def flush(self, timeout: float | None = 30) -> bool:
        """Wait for the background work that is due. False if some remains after `timeout`."""
        ends_at = time.monotonic() + (1e9 if timeout is None else timeout)
        for step in (self._threads, self._writer):
            if not step.drain(ends_at - time.monotonic()):
                return False
        return not self.settings.store or self._worker.flush(ends_at)

    def work(self, stop: threading.Event) -> None:
        """Do this guard's background work until `stop` is set, as `rag-guard worker` does."""
        self._worker.work(stop)

    def close(self) -> None:
        """Write what waits, and give due work two seconds. The next process resumes the rest."""
        self._threads.drain(_CLOSE_SECONDS)
        if self._writer.finish(_CLOSE_SECONDS) and self._worker.started and self._worker.resident:
            self.flush(_CLOSE_SECONDS)
        for part in (self._worker, self._writer, self._threads, self._checker, self._store):
            part.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        # Frameworks copy the objects that hold a guard; there must still be one guard.
        return self

    def __repr__(self) -> str:
        return f"Guard(name={self.settings.name!r}, inline={self._checker.inline.last.name!r})"

    def _check(self, request: Request) -> Verdict:
        verdict = self._check_and_save(request)
        self._checker.notify(request, verdict)
        self._checker.raise_if_asked(request, verdict)
        return verdict

    def _check_and_save(self, request: Request, caller: Caller | None = None) -> Verdict:
        return self._save(self._checker.check(request, caller))

    def _save(self, result: Result) -> Verdict:
        verdict = self._writer.save(result)
        if self.settings.store and not self._worker.started:
            with self._checker.warn.of_failure("Starting the background work"):
                self._worker.start()
        return verdict

    def _open_store(self) -> None:
        """Now, so that the first check does not pay for it."""
        if not self.settings.store:
            return
        try:
            self._store.tidy()
        except NewerStoreError:
            raise
        except StoreError as error:
            log.warning("Records will wait in memory, because %s.", error)
