"""Runs a guard's jobs on Procrastinate, in a `rag-guard worker` process on PostgreSQL."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence
from typing import Any

import procrastinate

from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import Pool
from rag_guard.errors import StoreError
from rag_guard.store import Store, tickets
from rag_guard.worker.loop import LeaseLoop

HEARTBEAT_SECONDS = 3.0
STALLED_SECONDS = 15.0
_GRACE_SECONDS = 10.0


class TicketWorker:
    """One Procrastinate worker for each kind of job, so that no kind holds up another."""

    def __init__(self, store: Store, loops: Sequence[LeaseLoop]) -> None:
        self._store, self._loops = store, loops
        self._threads = Pool("ticket", sum(loop.handler.threads for loop in loops))
        self._warn = Warnings()

    def work(self, stop: threading.Event) -> None:
        """Work until `stop` is set, through outages of the database."""
        while not stop.is_set():
            try:
                # psycopg refuses the loop that Windows has by default.
                with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                    runner.run(self._serve(stop))
            except Exception as error:
                self._warn(f"The worker will connect again: {describe(error)}")
                stop.wait(HEARTBEAT_SECONDS)

    async def _serve(self, stop: threading.Event) -> None:
        app = self._app()
        async with app.open_async():
            workers = [asyncio.create_task(self._worker(app, loop)) for loop in self._loops]
            workers.append(asyncio.create_task(self._recover(app)))
            while not (stop.is_set() or any(worker.done() for worker in workers)):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
        if not stop.is_set():
            raise StoreError("the connection to the store was lost")

    def _app(self) -> procrastinate.App:
        with self._store.read() as connection:
            schema = tickets.schema(connection)

        async def enter_schema(connection: Any) -> None:
            await connection.execute(f"SET search_path = {schema}")
            await connection.commit()

        engine = self._store.backend.engine
        _, arguments = engine.dialect.create_connect_args(engine.url)
        connector = procrastinate.PsycopgConnector(
            kwargs={name: value for name, value in arguments.items() if name != "context"},
            configure=enter_schema,
            min_size=1,
            max_size=4,
            timeout=5,
        )
        app = procrastinate.App(connector=connector)
        app.task(name=tickets.TASK, pass_context=True)(self._redeem)
        return app

    async def _worker(self, app: procrastinate.App, loop: LeaseLoop) -> None:
        await app.run_worker_async(
            queues=[tickets.queue(self._store.guard, loop.queue.name)],
            concurrency=loop.handler.threads,
            additional_context={"loop": loop},
            delete_jobs="always",
            install_signal_handlers=False,
            shutdown_graceful_timeout=_GRACE_SECONDS,
            update_heartbeat_interval=HEARTBEAT_SECONDS,
            stalled_worker_timeout=STALLED_SECONDS,
        )

    async def _redeem(self, context: procrastinate.JobContext, job: int) -> None:
        try:
            await self._threads.call(context.additional_context["loop"].run, job)
        except Exception as error:
            self._warn(f"A job waits: {describe(error)}")

    async def _recover(self, app: procrastinate.App) -> None:
        """Void the tickets that dead workers held.

        Procrastinate would retry them without limit, so one bad job could kill every worker.
        The job's row counts its attempts, and gets a new ticket when its lease has run out.
        """
        manager = app.job_manager
        while True:
            for ticket in await manager.get_stalled_jobs(seconds_since_heartbeat=STALLED_SECONDS):
                try:
                    await manager.finish_job(ticket, procrastinate.jobs.Status.FAILED, True)
                except procrastinate.exceptions.ConnectorException:
                    continue  # Another worker was first.
            await asyncio.sleep(HEARTBEAT_SECONDS)
