"""Sends the claims that `quick` leaves in doubt to the model, and decides on them."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from rag_guard._util.threads import ForkSafe
from rag_guard.errors import ConfigError
from rag_guard.scorers.analysis import analysis_of
from rag_guard.scorers.local import decision, hub
from rag_guard.scorers.local.decision import decide, in_doubt, second_opinions
from rag_guard.scorers.local.model import EntailmentModel, import_runtime
from rag_guard.scorers.quick import QuickScorer
from rag_guard.types.assessment import Assessment
from rag_guard.types.exchange import Exchange

_MOST_THREADS = 4


class LocalScorer(ForkSafe):
    """`quick`, plus an entailment model that runs in this process.

    `model` is a folder with `model.onnx`, `tokenizer.json` and `config.json`, to use in place of
    the default model. `threads` bounds the cores that the model takes, however many checks run
    at once: by default half of them, and at most four.
    """

    name = "local"

    def __init__(
        self, model: str | os.PathLike[str] | None = None, *, threads: int | None = None
    ) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ConfigError(f"threads: give a whole number from 1, not {threads!r}")
        self._folder = None if model is None else Path(model).expanduser().resolve()
        if self._folder and not self._folder.is_dir():
            raise ConfigError(f"model: {self._folder} is not a folder")
        import_runtime()
        self._threads = threads or max(1, min(_cores() // 2, _MOST_THREADS))
        self._fitted = decision.fitted()
        self.thresholds = self._fitted.thresholds
        self._model_name = hub.name(self._folder)
        self._quick = QuickScorer()
        self._model: EntailmentModel | None = None
        super().__init__()

    def _reset(self) -> None:
        self._loading = threading.Lock()

    def load(self) -> None:
        """Open the model. The default one is first downloaded and built, unless it is cached."""
        self._loaded().open()

    def score(self, exchange: Exchange) -> Assessment:
        analysis = analysis_of(exchange)
        if not analysis.readings:
            return analysis.assessment
        doubts = in_doubt(analysis, self._fitted.doubt_from)
        seconds = second_opinions(exchange, analysis, doubts, self._loaded().read)
        assessment = decide(exchange, analysis, seconds, self._fitted, self._quick.thresholds)
        return assessment.model_copy(update={"model": self._model_name})

    def _loaded(self) -> EntailmentModel:
        with self._loading:
            if self._model is None:
                self._model = self._open()
            return self._model

    def _open(self) -> EntailmentModel:
        if self._folder:
            return EntailmentModel(self._folder, self._threads)
        folder = hub.pull()
        try:
            return EntailmentModel(folder, self._threads)
        except hub.ModelError as error:
            raise hub.ModelError(f"{error}. Delete that folder to have it built anew.") from error


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
