"""The guard's check for rows of a file: its scorers and policy, and none of its side effects."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from rag_guard._util.threads import Pool
from rag_guard.check.checker import Checker
from rag_guard.check.registry import find_scorer
from rag_guard.check.request import Request
from rag_guard.check.serving import Case, Server
from rag_guard.errors import InputError
from rag_guard.settings import Settings, TagThresholds
from rag_guard.store import Store
from rag_guard.store.entry import commit_once
from rag_guard.store.recorder import Recorder
from rag_guard.types.assessment import Scorer
from rag_guard.types.record import Decision
from rag_guard.types.verdict import Verdict

A = TypeVar("A")
B = TypeVar("B")

REMOTE_WORKERS = 8
# Nobody is waiting for the answer, and a score must not depend on how busy the machine is.
_DEADLINE = 300.0


def offline_settings(
    settings: Settings, scorer: str | Scorer | None = None, **changes: Any
) -> Settings:
    """An application's settings, without what acts on live traffic."""
    changes |= {"background": None, "always_score": None, "on_flag": None, "sinks": ()}
    changes |= {"deadline": max(settings.deadline, _DEADLINE), "inline": scorer or settings.inline}
    name, usual = _name(changes["inline"]), _name(settings.inline)

    def own(chosen: Settings | TagThresholds) -> dict[str, Any]:
        """A threshold holds only for the scorer that it was chosen for."""
        values = {"flag_at": chosen.flag_at, "block_at": chosen.block_at}
        return {k: (v if isinstance(v, dict) else {usual: v}).get(name) for k, v in values.items()}

    by_tag = {tag: TagThresholds(**own(each)) for tag, each in settings.tag_thresholds.items()}
    return settings.model_copy(update=changes | own(settings) | {"tag_thresholds": by_tag})


def _name(scorer: str | Scorer) -> str:
    return scorer if isinstance(scorer, str) else scorer.name


class Offline:
    """Checks answers. It starts no background work, and records them only if `keep` is set."""

    def __init__(self, settings: Settings, *, keep: bool = False) -> None:
        self.settings = settings
        self.store = Store.of(settings)
        self.scorer = find_scorer("inline", settings, self.store)
        self.checker = Checker(settings, self.scorer, None)
        self._recorder = Recorder(settings, {}) if keep else None
        self._server = Server(settings, self.checker, self._save, Pool("check", 1))
        if keep:
            self.store.open()

    def check(self, request: Request) -> Verdict:
        return self._server.serve(Case(request))

    def close(self) -> None:
        self.checker.close()
        self.store.close()

    def _save(
        self, request: Request, verdict: Verdict, decisions: list[Decision], check_ms: float
    ) -> str | None:
        if self._recorder is None:
            return None
        return commit_once(self.store, self._recorder.entry(request, verdict, decisions, check_ms))


def in_order(function: Callable[[A], B], items: Iterable[A], workers: int) -> Iterator[B]:
    """`map` on threads, reading only a little ahead. What was started is yielded before a fault."""
    if workers == 1:
        yield from map(function, items)
        return
    pool, running = Pool("rows", workers), deque[Future[B]]()
    try:
        try:
            for item in items:
                running.append(pool.submit(function, item))
                if len(running) >= 2 * workers:
                    yield running.popleft().result()
        except InputError:
            while running:
                yield running.popleft().result()
            raise
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()
        pool.close()
