"""The guard: what an application holds and calls."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import AsyncIterable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from rag_guard._util.logs import describe, log
from rag_guard._util.threads import Pool
from rag_guard.check.checker import Checker
from rag_guard.check.registry import find_scorer, find_sinks
from rag_guard.check.request import CheckOptions, Contexts, Messages, Request
from rag_guard.check.serving import Case, Server
from rag_guard.check.streams import AsyncGuardedStream, GuardedStream
from rag_guard.check.streams.gate import Refresh
from rag_guard.check.streams.streams import Tokens
from rag_guard.errors import StoreError
from rag_guard.review.queue import ReviewQueue
from rag_guard.settings import Settings
from rag_guard.store import Store, owners, records
from rag_guard.store.migrations import NewerStoreError
from rag_guard.store.recorder import Recorder
from rag_guard.store.saver import Saver
from rag_guard.store.work import Job
from rag_guard.store.writer import WAIT_SECONDS, Writer
from rag_guard.types.record import Decision, Feedback, Record
from rag_guard.types.verdict import Verdict
from rag_guard.worker.tasks import Tasks
from rag_guard.worker.worker import Worker

if TYPE_CHECKING:
    from rag_guard.monitoring.status import Status

_CLOSE_SECONDS = 2.0


class Guard:
    """Checks answers against their sources. Make one and share it between threads and tasks.

    Settings come from keyword arguments, then `RAG_GUARD_*` variables, then `rag_guard.toml`;
    docs/settings.md lists them. One that is unknown or contradictory raises `ConfigError`.
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = Settings.load(**settings)
        self._store = Store.of(self.settings)
        inline = find_scorer("inline", self.settings, self._store)
        scorers = {Job.RECHECK: inline}
        if self.settings.background:
            scorers[Job.SCORE] = find_scorer("background", self.settings, self._store)
        self._sinks = find_sinks(self.settings)
        checker = Checker(self.settings, inline, scorers.get(Job.SCORE))

        tasks = Tasks(self._store, self.settings, checker.policy, scorers, self._sinks)
        owner = owners.identify(self.settings, self._store)
        self._worker = worker = Worker(self._store, self.settings, tasks, self._sinks, owner)
        self._writer = Writer(self._store, checker.turnstile, lambda entry: worker.wake(entry.jobs))
        recorder = Recorder(self.settings, self._sinks, owner)
        self._saver = Saver(self.settings, recorder, self._writer)
        threads = Pool("check", 256 if checker.waits else 32, _CLOSE_SECONDS)
        self._server = Server(self.settings, checker, self._save, threads)
        self.queue = ReviewQueue(
            self._store, self.settings, partial(self._writer.drain, WAIT_SECONDS)
        )
        weakref.finalize(self, worker.abandon)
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
        verdict = await self._server.aserve(Case(request))
        await self._server.atell(request, verdict)
        self._server.raise_if_asked(request, verdict)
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
        return self._server.threads.submit(self._check, request)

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
        return GuardedStream(self._server, request, tokens, refresh)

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
        return AsyncGuardedStream(self._server, request, tokens, refresh)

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
        self._saver.drain(WAIT_SECONDS)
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
        for step in (self._server.threads, self._saver, self._writer):
            if not step.drain(ends_at - time.monotonic()):
                return False
        return not self.settings.store or self._worker.flush(ends_at)

    def work(self, stop: threading.Event) -> None:
        """Do this guard's background work until `stop` is set, as `rag-guard worker` does."""
        self._worker.work(stop)

    def close(self) -> None:
        """Write what waits, and give due work two seconds. The next process resumes the rest."""
        self._server.threads.drain(_CLOSE_SECONDS)
        self._saver.close()
        if self._writer.finish(_CLOSE_SECONDS) and self._worker.started and self._worker.resident:
            self.flush(_CLOSE_SECONDS)
        self._worker.stop()
        for part in (self._writer, self._server.threads, self._server.checker, self._store):
            part.close()
        for name, sink in self._sinks.items():
            try:
                getattr(sink, "close", lambda: None)()
            except Exception as error:
                log.warning("Sink %s failed to close (%s).", name, describe(error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        # Frameworks copy the objects that hold a guard; there must still be one guard.
        return self

    def __repr__(self) -> str:
        return f"Guard(name={self.settings.name!r}, inline={self._server.checker.scorer.name!r})"

    def _check(self, request: Request) -> Verdict:
        verdict = self._server.serve(Case(request))
        self._server.tell(request, verdict)
        self._server.raise_if_asked(request, verdict)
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

    def _save(
        self, request: Request, verdict: Verdict, decisions: list[Decision], check_ms: float
    ) -> str | None:
        if not self.settings.store:
            return None
        stored_as = self._saver.save(request, verdict, decisions, check_ms)
        self._worker.start()
        return stored_as
