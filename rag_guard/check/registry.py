"""Finds scorers and sinks by name, importing each only when it is asked for."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Sequence
from importlib.metadata import entry_points
from itertools import takewhile
from typing import Any, Literal, TypeGuard

from rag_guard.errors import ConfigError
from rag_guard.scorers.judge import BaseJudge, Judge
from rag_guard.scorers.judge.ledger import Ledger
from rag_guard.scorers.learned.tier import LearnedTier
from rag_guard.scorers.quick import QuickScorer
from rag_guard.settings import Settings
from rag_guard.types.assessment import Scorer
from rag_guard.types.sinks import Sink

_BUILT_IN = ("quick", "local", "hf:<repository or folder>", "openai:<model>", "module:object")


def find_scorers(
    setting: Literal["inline", "background"], settings: Settings, ledger: Ledger
) -> list[Scorer]:
    """The tiers that `setting` names or holds. Judges get the guard's cache and budget."""
    try:
        found = [_scorer(choice, settings) for choice in getattr(settings, setting)]
        # In the background, the sample has already chosen the doubtful answers.
        min_risk = settings.judge_min_risk if setting == "inline" else None
        found = [_metered(s, settings, ledger, min_risk) if is_judge(s) else s for s in found]
    except ConfigError as error:
        raise ConfigError(f"{setting}: {error}") from None
    return found


def find_learned(settings: Settings, deeper: Sequence[Scorer]) -> LearnedTier | None:
    """The setting's tier, if it was fitted for `quick` and those of `deeper` before any judge."""
    names = ["quick", *(each.name for each in takewhile(lambda s: not is_judge(s), deeper))]
    return LearnedTier.open(settings.learned, names) if settings.learned else None


def find_judge(settings: Settings, ledger: Ledger, choice: object = None) -> BaseJudge | None:
    """`choice`, or else the guard's own judge if it has one."""
    for each in [choice] if choice else [*settings.background, *settings.inline]:
        # These may need an extra that is not installed where a file is judged.
        is_model = isinstance(each, str) and (each == "local" or each.startswith("hf:"))
        if not is_model and is_judge(judge := _scorer(each, settings)):
            return _metered(judge, settings, ledger)
    if choice:
        raise ConfigError('judge: give "openai:<model>" or a Judge object')
    return None


def is_judge(scorer: object) -> TypeGuard[BaseJudge]:
    """Whether it declares that it asks a language model, with a cache and a budget."""
    return hasattr(scorer, "with_ledger")


def find_sinks(settings: Settings) -> dict[str, Sink]:
    sinks: dict[str, Sink] = {}
    for choice in settings.sinks:
        try:
            sink = _installed("sinks", choice)() if isinstance(choice, str) else choice
            _refuse_unusable(sink, "send")
        except ConfigError as error:
            raise ConfigError(f"sinks: {error}") from None
        if sink.name in sinks:
            raise ConfigError(f"sinks: two are named {sink.name!r}; each needs its own name")
        sinks[sink.name] = sink
    return sinks


def _scorer(choice: Any, settings: Settings) -> Scorer:
    scorer = _named(choice, settings) if isinstance(choice, str) else choice
    if not (isinstance(scorer, Scorer) and isinstance(scorer.name, str)):
        raise ConfigError(f"{choice!r} is no scorer, which has a name and a method score")
    _refuse_unusable(scorer, "score", "load")
    return scorer


def _named(name: str, settings: Settings) -> object:
    if name == "quick":
        return QuickScorer()
    if name == "local":
        from rag_guard.scorers.local import LocalScorer

        return LocalScorer(settings.local_model)
    if name.startswith("hf:"):
        from rag_guard.scorers.hf import HfScorer

        return HfScorer(name.removeprefix("hf:"), settings.settings_file)
    if name.startswith("openai:"):
        return Judge(name.removeprefix("openai:"))
    try:
        found = pkgutil.resolve_name(name) if ":" in name else _installed("scorers", name)
    except ConfigError:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{name} cannot be imported ({error})") from None
    if not (isinstance(found, type) or inspect.isfunction(found)):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError:
        raise ConfigError(f"{name} needs arguments; name an instance instead") from None
    return found()


def _installed(kind: str, name: str) -> Any:
    """What a package registered in the entry-point group `rag_guard.<kind>`."""
    installed = entry_points(group=f"rag_guard.{kind}")
    if name not in installed.names:
        built_in = _BUILT_IN if kind == "scorers" else ()
        known = ", ".join([*built_in, *sorted(installed.names)])
        raise ConfigError(f"no {kind.removesuffix('s')} {name!r}; there are: {known}")
    return installed[name].load()


def _metered(
    judge: BaseJudge, settings: Settings, ledger: Ledger, min_risk: float | None = None
) -> BaseJudge:
    return judge.with_ledger(ledger, settings.embedding_model, settings.judge_repeats, min_risk)


def _refuse_unusable(given: object, *methods: str) -> None:
    if isinstance(given, type):
        raise ConfigError(f"give an instance of {given.__name__}, not the class")
    for name in methods:
        # Threads call them, and would never await the result.
        if inspect.iscoroutinefunction(getattr(given, name, None)):
            raise ConfigError(f"{name} must be a plain method, not an async one")
