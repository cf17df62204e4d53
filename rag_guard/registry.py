"""Finds scorers and sinks by name, importing each only when it is asked for."""

from __future__ import annotations

from importlib.metadata import entry_points

from rag_guard.assessment import Scorer
from rag_guard.errors import ConfigError
from rag_guard.scorers.quick import QuickScorer
from rag_guard.settings import Settings
from rag_guard.sinks import Sink
from rag_guard.store import Store


def find_scorer(setting: str, settings: Settings, store: Store) -> Scorer:
    """The scorer that `setting` ("inline" or "background") names or holds."""
    choice: str | Scorer = getattr(settings, setting)
    if isinstance(choice, type):
        raise ConfigError(f"{setting}: give an instance of {choice.__name__}, not the class")
    if not isinstance(choice, str):
        return choice
    if choice == "quick":
        return QuickScorer()
    if choice == "local":
        from rag_guard.scorers.local import LocalScorer

        return LocalScorer(settings.local_model)
    raise ConfigError(f'{setting}: no scorer {choice!r}; use "quick", "local" or a Scorer object')


def find_sinks(settings: Settings) -> dict[str, Sink]:
    sinks: dict[str, Sink] = {}
    for choice in settings.sinks:
        sink = _installed_sink(choice) if isinstance(choice, str) else choice
        if isinstance(sink, type):
            raise ConfigError(f"sinks: give an instance of {sink.__name__}, not the class")
        if sink.name in sinks:
            raise ConfigError(f"sinks: two are named {sink.name!r}; each needs its own name")
        sinks[sink.name] = sink
    return sinks


def _installed_sink(name: str) -> Sink:
    installed = entry_points(group="rag_guard.sinks")
    if name not in installed.names:
        known = ", ".join(sorted(installed.names))
        raise ConfigError(f"sinks: no sink {name!r}; installed are: {known}")
    sink: Sink = installed[name].load()()
    return sink
