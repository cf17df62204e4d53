"""Runs an entailment model from a folder, on ONNX Runtime."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rag_guard._util import deadline
from rag_guard._util.threads import ForkSafe, Pool
from rag_guard.errors import needs_extra
from rag_guard.scorers.local.hub import ModelError

_GRAPHS = ("model.onnx", "onnx/model.onnx")
_MOST_TOKENS = 510
_REMEMBERED = 4096
"""Pairs. A streamed answer is checked sentence by sentence, and then as a whole."""
_EXIT_SECONDS = 5.0


class Opinion(NamedTuple):
    """What the model makes of one claim, as log odds."""

    unsupported: float
    """Against entailment."""
    contradicted: float
    """For contradiction rather than silence; 0 if the model does not tell them apart."""


def import_runtime() -> Any:
    """ONNX Runtime, without the telemetry thread that also hangs forked children."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with needs_extra("local"):
        import onnxruntime
        import tokenizers  # noqa: F401
    return onnxruntime


class EntailmentModel(ForkSafe):
    """An entailment model that works on at most `threads` pairs at once, whoever asks.

    The session itself has no threads: those do not survive a fork, and gain less than
    reading several pairs side by side.
    """

    def __init__(self, folder: Path, threads: int) -> None:
        self._runtime = import_runtime()
        self._folder, self._threads = folder, threads
        self._graph = self._find(*_GRAPHS)
        self._pool = Pool("model", threads)
        self._sessions: dict[int, Any] = {}
        self._remembered: dict[bytes, Opinion] = {}
        super().__init__()
        try:
            self._read_folder()
            self.open()
            self._opinion("It works.", "It works.")
        except ModelError:
            raise
        except Exception as error:  # Neither library's errors have a narrower base.
            raise ModelError(f"cannot use the model in {folder}: {error}") from error

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._run_options = self._runtime.RunOptions()

    def _at_exit(self) -> None:
        # A daemon thread that is still inside the runtime would abort the process.
        with self._lock:
            self._run_options.terminate = True
        self._pool.drain(_EXIT_SECONDS)

    def open(self) -> Any:
        """This process's session. A parent's is neither used nor freed: it may hold locks."""
        with self._lock:
            if os.getpid() not in self._sessions:
                options = self._runtime.SessionOptions()
                options.intra_op_num_threads = options.inter_op_num_threads = 1
                options.enable_mem_pattern = False  # It keeps a plan for every length of input.
                options.log_severity_level = 4
                self._sessions[os.getpid()] = self._runtime.InferenceSession(
                    self._graph, options, providers=["CPUExecutionProvider"]
                )
            return self._sessions[os.getpid()]

    def read(self, pairs: Iterable[tuple[str, str]]) -> list[Opinion]:
        """An opinion on each premise and claim. Raises `TimeoutError` at the deadline."""
        opinions: list[Opinion] = []
        # Only a few wait in line, so that one long answer does not hold up the others.
        waiting: deque[Future[Opinion]] = deque()

        def collect() -> None:
            opinions.append(waiting[0].result(min(deadline.time_left(), threading.TIMEOUT_MAX)))
            waiting.popleft()

        try:
            for pair in pairs:
                waiting.append(self._pool.submit(self._recall, *pair))
                if len(waiting) >= self._threads:
                    collect()
            while waiting:
                collect()
        finally:
            for future in waiting:
                future.cancel()
        return opinions

    def _recall(self, premise: str, claim: str) -> Opinion:
        key = hashlib.sha256(f"{premise}\0{claim}".encode()).digest()
        opinion = self._remembered.get(key)
        if opinion is None:
            if len(self._remembered) >= _REMEMBERED:
                self._remembered = {}
            opinion = self._remembered[key] = self._opinion(premise, claim)
        return opinion

    def _opinion(self, premise: str, claim: str) -> Opinion:
        """Texts that do not fit are read in halves: all of the claim needs some support."""
        deadline.stop_if_late()
        encoding = self._tokenizer.encode(premise, claim)
        if len(encoding) > self._most_tokens:
            if len(premise) > len(claim):
                return min(self._opinion(half, claim) for half in _halves(premise))
            return max(self._opinion(premise, half) for half in _halves(claim))
        if self._run_options.terminate:
            raise TimeoutError("the process is ending")
        session = self.open()
        given = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        inputs = {i.name: np.array([given[i.name]], np.int64) for i in session.get_inputs()}
        logits = session.run(None, inputs, self._run_options)[0][0].astype(float)
        if logits.shape != (len(self._labels),) or not np.isfinite(logits).all():
            raise ModelError(f"the model in {self._folder} does not give a logit for each label")
        others = dict(zip(self._labels, logits, strict=True))
        entailment = others.pop("entailment")
        unsupported = np.logaddexp.reduce(list(others.values())) - entailment
        three_way = others.keys() == {"contradiction", "neutral"}
        contradicted = others["contradiction"] - others["neutral"] if three_way else 0
        return Opinion(float(unsupported), float(contradicted))

    def _read_folder(self) -> None:
        from tokenizers import Tokenizer

        config = json.loads(self._find("config.json").read_bytes())
        labels = {int(index): name.lower() for index, name in config.get("id2label", {}).items()}
        self._labels = [labels[index] for index in sorted(labels)]
        if "entailment" not in self._labels or len(self._labels) < 2:
            raise ModelError(
                f"{self._folder} holds no entailment model: id2label in its config.json must "
                'name "entailment" and at least one other label'
            )
        # RoBERTa's position table has two rows that no token can use.
        self._most_tokens = min(config.get("max_position_embeddings", 512) - 2, _MOST_TOKENS)
        self._tokenizer = Tokenizer.from_file(str(self._find("tokenizer.json")))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a passage is only text.

    def _find(self, *names: str) -> Path:
        for name in names:
            if (self._folder / name).is_file():
                return self._folder / name
        raise ModelError(f"the model folder {self._folder} has no {' or '.join(names)}")


def _halves(text: str) -> tuple[str, str]:
    """Two parts that overlap by a fifth of `text`."""
    size = len(text) * 3 // 5
    return text[:size], text[-size:]
