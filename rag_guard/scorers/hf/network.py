"""Runs a classifier with transformers: in batches, on a GPU if there is one."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rag_guard._util import deadline
from rag_guard._util.logs import Warnings, describe
from rag_guard._util.threads import ForkSafe, Pool
from rag_guard.errors import GuardError, needs_extra
from rag_guard.scorers.hf.checkpoint import Checkpoint
from rag_guard.scorers.hf.convention import Logits, convention_of
from rag_guard.scorers.local.hub import ModelError
from rag_guard.types.assessment import Span

if TYPE_CHECKING:
    from tokenizers import Encoding

T = TypeVar("T")

_USUAL_WINDOW = 512
_NO_LIMIT = 1_000_000
"""A tokenizer that knows no limit names a huge one."""
_CPU_BATCH, _GPU_BATCH = 1_024, 16_384
"""Tokens, with padding. The deadline is watched between batches."""
_REMEMBERED = 1_000_000
"""Tokens. A streamed answer is checked sentence by sentence, and then as a whole."""
_EXIT_SECONDS = 30.0


class Network(ForkSafe):
    """One model, which runs one batch at a time, whoever asks.

    All of torch's work is done on a thread of ours. OpenMP ties its workers to the thread that
    started them, so a forked child would wait forever for those of the thread that it inherits.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._pool = Pool("transformers", 1)
        self._remembered: dict[bytes, Logits] = {}
        self._remembered_tokens = 0
        self._model: Any = None
        self._placed_in: int | None = None
        self._inherited: list[Any] = []
        self._ending = False
        super().__init__()
        try:
            checkpoint.fetch(self._accept)
            self._on_thread(self._open).result()
        except GuardError:
            raise
        except Exception as error:  # The errors of these libraries have no narrower base.
            raise ModelError(f"cannot use {checkpoint.title}: {error}") from error

    def _reset(self) -> None:
        self._running = threading.RLock()

    def _before_fork(self) -> None:
        # In the middle of a batch, torch may hold locks that nobody would release in the child.
        self._running.acquire()

    def _after_fork(self) -> None:
        with suppress(RuntimeError):  # It was made while the fork waited for another.
            self._running.release()

    def _at_exit(self) -> None:
        # A daemon thread that is still inside torch would abort the process.
        self._ending = True
        self._pool.drain(_EXIT_SECONDS)

    def tokens(self, text: str) -> list[Span]:
        """Where each token of `text` stands."""
        encoding = self._tokenizer.encode(self._as_text(text), add_special_tokens=False)
        return [Span(*offsets) for offsets in encoding.offsets]

    def encode(self, sources: str, claim: str) -> Encoding:
        """One input, in the form that the model was trained on."""
        sources, claim = self._as_text(sources), self._as_text(claim)
        if template := self.convention.template:
            text = template.format(sources=sources, claim=claim, eos=self._eos)
            return self._tokenizer.encode(text)
        return self._tokenizer.encode(sources, claim)

    def logits(self, inputs: Sequence[Encoding]) -> list[Logits]:
        """For each input, or each of its tokens. Raises `TimeoutError` at the deadline."""
        keys = [hashlib.sha256(repr((e.ids, e.type_ids)).encode()).digest() for e in inputs]
        remembered = self._remembered
        found = {key: remembered[key] for key in keys if key in remembered}
        due = {key: each for key, each in zip(keys, inputs, strict=True) if key not in found}
        # One batch waits in line at a time, so that a long answer does not hold up the others.
        while due:
            deadline.stop_if_late()
            future = self._on_thread(partial(self._run_batch, due))
            try:
                found |= future.result(min(deadline.time_left(), threading.TIMEOUT_MAX))
            finally:
                future.cancel()
            due = {key: each for key, each in due.items() if key not in found}
        return [found[key] for key in keys]

    def _on_thread(self, work: Callable[[], T]) -> Future[T]:
        def run() -> T:
            with self._running:
                if self._ending:
                    raise TimeoutError("the process is ending")
                return work()

        return self._pool.submit(run)

    def _as_text(self, text: str) -> str:
        """A "[SEP]" in a passage must not act as a separator. Offsets hold."""
        return self._special.sub(lambda found: " " + found[0][1:], text)

    def _run_batch(self, due: dict[bytes, Encoding]) -> dict[bytes, Logits]:
        """Some of `due`, of about the same length."""
        self._place()
        keys = sorted(due, key=lambda key: -len(due[key]))
        longest = len(due[keys[0]])
        room = _CPU_BATCH if self._model.device.type == "cpu" else _GPU_BATCH
        if self._model.config.pad_token_id is None:
            room = 0
        keys = [key for key in keys if 2 * len(due[key]) > longest][: max(room // longest, 1)]
        found = dict(zip(keys, self._forward([due[key] for key in keys]), strict=True))
        if self._remembered_tokens > _REMEMBERED:
            self._remembered, self._remembered_tokens = {}, 0
        self._remembered |= found
        self._remembered_tokens += longest * len(found)
        return found

    def _forward(self, batch: Sequence[Encoding]) -> list[Logits]:
        import torch

        model, longest = self._model, max(map(len, batch))
        if longest > self.window:
            raise ModelError(f"an input is longer than the window of {self._checkpoint.title}")
        columns = {
            "input_ids": ([each.ids for each in batch], model.config.pad_token_id),
            "attention_mask": ([each.attention_mask for each in batch], 0),
            "token_type_ids": ([each.type_ids for each in batch], 0),
        }
        inputs = {
            name: torch.tensor([r + [pad] * (longest - len(r)) for r in rows], device=model.device)
            for name, (rows, pad) in columns.items()
            if name in self._input_names
        }
        with torch.inference_mode():
            logits = model(**inputs).logits.cpu().numpy().astype(float)
        by_token = self.convention.by_token
        found = [row[: len(e)] if by_token else row for row, e in zip(logits, batch, strict=True)]
        labels = len(self.convention.labels)
        if not all(each.shape[-1] == labels and np.isfinite(each).all() for each in found):
            raise ModelError(f"{self._checkpoint.title} does not give a logit for each label")
        return found

    def _place(self) -> None:
        """At a process's first check, since a GPU that was touched is lost to forked children."""
        if self._placed_in == os.getpid():
            return
        self._placed_in = os.getpid()
        title = self._checkpoint.title
        if self._model.device.type != "cpu":
            Warnings()(f"{title} runs on the CPU, since the GPU was used before a fork.")
            self._inherited.append(self._model)  # To free it would need the GPU too.
            self._model = self._read_model()
            return
        try:
            self._model.to(_device())
        except (RuntimeError, AssertionError) as error:  # The latter from a build without it.
            Warnings()(f"{title} runs on the CPU, since the GPU failed ({describe(error)}).")
            self._model = self._read_model()

    def _accept(self, config: dict[str, Any]) -> None:
        with needs_extra("transformers"):
            import transformers
        built_in = partial(hasattr, transformers)
        self.convention = convention_of(self._checkpoint.title, config, built_in)

    def _open(self) -> None:
        from tokenizers import Tokenizer
        from transformers import AutoTokenizer

        self._model = self._read_model()
        tokenizer = AutoTokenizer.from_pretrained(
            self._checkpoint.folder, trust_remote_code=False, local_files_only=True
        )
        # Unlike its wrapper, this changes no state as it encodes, so threads can share it.
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._eos = tokenizer.eos_token or tokenizer.sep_token
        added = self._tokenizer.get_added_tokens_decoder().values()
        special = [re.escape(token.content) for token in added if token.special]
        self._special = re.compile("|".join(special) or "(?!)")
        self._input_names = {"input_ids", "attention_mask"}
        # LettuceDetect's are trained without them, whatever their tokenizer gives.
        if "token_type_ids" in tokenizer.model_input_names and not self.convention.by_token:
            self._input_names.add("token_type_ids")
        # RoBERTa's position table has two rows that no token can use.
        positions = (getattr(self._model.config, "max_position_embeddings", 0) or 0) - 2
        limits = [each for each in (positions, tokenizer.model_max_length) if 0 < each < _NO_LIMIT]
        self.window = int(min(limits, default=_USUAL_WINDOW))
        """The most tokens of one input."""
        self._forward([self.encode("It works.", "It works.")])

    def _read_model(self) -> Any:
        import torch
        import transformers

        folder, title = self._checkpoint.folder, self._checkpoint.title
        safely = {"trust_remote_code": False, "local_files_only": True}
        config = transformers.AutoConfig.from_pretrained(folder, **safely)
        if self.convention.by_token:
            kind = transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)]
        else:
            kind = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
        with _without_progress_bars():
            model, report = kind.from_pretrained(
                folder,
                config=config,
                use_safetensors=True,
                dtype=torch.float32,
                # Left to the config, this could name a kernel on the hub, which is code.
                attn_implementation="sdpa" if getattr(kind, "_supports_sdpa", False) else "eager",
                output_loading_info=True,
                **safely,
            )
        if missing := report["missing_keys"]:  # transformers would make them up at random.
            raise ModelError(f"{title} lacks some of its weights, such as {min(missing)}")
        return model.eval()


def _device() -> str:
    import torch

    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    if shown:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
