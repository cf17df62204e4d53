"""Finds scorers and sinks by name, importing each only when it is asked for."""

from __future__ import annotations

import inspect
from importlib.metadata import entry_points
from typing import TypeGuard

from rag_guard.errors import ConfigError
from rag_guard.scorers.judge import Judge
from rag_guard.scorers.quick import QuickScorer
from rag_guard.settings import Settings
from rag_guard.store import Store
from rag_guard.store.ledger import StoreLedger
from rag_guard.types.assessment import Scorer
from rag_guard.types.sinks import Sink

_JUDGE = "openai:"


def find_scorer(setting: str, settings: Settings, store: Store) -> Scorer:
    """The scorer that `setting` ("inline" or "background") names or holds."""
    choice: str | Scorer = getattr(settings, setting)
    if isinstance(choice, type):
        raise ConfigError(f"{setting}: give an instance of {choice.__name__}, not the class")
    if is_judge(choice):
        try:
            # In the background, the recorder has already chosen the doubtful answers.
            min_risk = settings.judge_min_risk if setting == "inline" else None
            return _judge(choice, settings, store, min_risk)
        except ConfigError as error:
            raise ConfigError(f"{setting}: {error}") from None
    if not isinstance(choice, str):
        _refuse_async(setting, choice, "score", "load")
        return choice
    if choice == "quick":
        return QuickScorer()
    if choice == "local":
        from rag_guard.scorers.local import LocalScorer

        return LocalScorer(settings.local_model)
    known = '"quick", "local", "openai:<model>" or a Scorer object'
    raise ConfigError(f"{setting}: no scorer {choice!r}; use {known}")


def is_judge(choice: object) -> TypeGuard[str | Judge]:
    return isinstance(choice, Judge) or (isinstance(choice, str) and choice.startswith(_JUDGE))


def find_judge(settings: Settings, store: Store, choice: str | Judge | None = None) -> Judge | None:
    """`choice`, or else the guard's own judge if it has one, with the guard's cache and budget."""
    if choice is not None and not is_judge(choice):
        raise ConfigError('judge: give "openai:<model>" or a Judge object')
    for each in (choice, settings.background, settings.inline):
        if is_judge(each):
            return _judge(each, settings, store)
    return None


def _judge(
    choice: str | Judge, settings: Settings, store: Store, min_risk: float | None = None
) -> Judge:
    judge = Judge(choice.removeprefix(_JUDGE)) if isinstance(choice, str) else choice
    client = judge.client.using(StoreLedger(store, settings), settings.embedding_model)
    return judge.using(client, settings.judge_repeats, min_risk)


def find_sinks(settings: Settings) -> dict[str, Sink]:
    sinks: dict[str, Sink] = {}
    for choice in settings.sinks:
        sink = _installed_sink(choice) if isinstance(choice, str) else choice
        if isinstance(sink, type):
            raise ConfigError(f"sinks: give an instance of {sink.__name__}, not the class")
        _refuse_async("sinks", sink, "send")
        if sink.name in sinks:
            raise ConfigError(f"sinks: two are named {sink.name!r}; each needs its own name")
        sinks[sink.name] = sink
    return sinks


def _refuse_async(setting: str, given: object, *methods: str) -> None:
    """Threads call them, and would never await the result."""
    for name in methods:
        if inspect.iscoroutinefunction(getattr(given, name, None)):
            raise ConfigError(f"{setting}: {name} must be a plain method, not an async one")


def _installed_sink(name: str) -> Sink:
    installed = entry_points(group="rag_guard.sinks")
    if name not in installed.names:
        known = ", ".join(sorted(installed.names))
        raise ConfigError(f"sinks: no sink {name!r}; installed are: {known}")
    sink: Sink = installed[name].load()()
    return sink
