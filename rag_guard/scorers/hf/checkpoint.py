"""Finds a model's files, in a folder or on the Hugging Face hub. None of them is ever run."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rag_guard._util import locations
from rag_guard.errors import ConfigError, needs_extra
from rag_guard.scorers import versions
from rag_guard.scorers.local.hub import ModelError

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)
_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
_SMALL = (
    *(_CONFIG, _INDEX, *_VOCABULARIES, "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
_LARGE = (_WEIGHTS, "model-*.safetensors")


class Checkpoint:
    """What follows "hf:": a folder, or else `owner/name` with an optional `@revision`."""

    def __init__(self, given: str, settings_file: Path | None = None) -> None:
        self.repository: str | None = None
        self.folder = locations.resolve(given, settings_file).resolve()
        """For a repository, it is known after `fetch`."""
        if given and self.folder.is_dir():
            self.title, self._revision = self.folder.name, None
        elif match := _REPOSITORY.fullmatch(given):
            self.repository = self.title = match[1]
            self._revision = match[2]
        else:
            raise ConfigError(f"hf:{given} is neither a folder nor owner/name[@revision]")

    @property
    def commit(self) -> str | None:
        """After `fetch`. The hub's cache names a folder after its commit."""
        return self.folder.name if self.repository else None

    def fetch(self, accept: Callable[[dict[str, Any]], object]) -> None:
        """Get the files, unless they are here. `accept` may refuse the model by its config.

        A model in the cache is used as it is, so a push to its branch changes no verdict.
        """
        _switch_off_telemetry()
        due = self.repository is not None and not self._find_cached(self.repository)
        if due:
            self._download(self._revision, _SMALL)
        accept(self._json(_CONFIG))
        if due:  # The weights come last, so where they are whole, all is.
            self._download(self.commit, _LARGE)
        if not self._has_weights():
            raise ModelError(
                f"{self.title} has no weights in the safetensors format, and others can hold "
                "code. Name a revision that has them, or a folder that save_pretrained wrote."
            )
        if not self._files(_VOCABULARIES):
            raise ModelError(f"{self.title} has no tokenizer")

    def version(self) -> str:
        """Changes with the model."""
        if self.repository:
            return f"{self.repository}@{self.commit}"
        files = self._files((*_SMALL, *_LARGE))
        return f"{self.title}@{versions.digest(*map(versions.of_bytes, files))}"

    def _find_cached(self, repository: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        try:
            config = try_to_load_from_cache(repository, _CONFIG, revision=self._revision)
        except ValueError as error:
            raise ModelError(f"{repository} is not a name that the hub allows") from error
        if not isinstance(config, str):
            return False
        self.folder = Path(config).parent
        return self._has_weights() and bool(self._files(_VOCABULARIES))

    def _download(self, revision: str | None, names: tuple[str, ...]) -> None:
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(
                self.title, revision=revision, allow_patterns=list(names), ignore_patterns="*/*"
            )
        except Exception as error:  # The client's errors share no base, and may quote signed URLs.
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise ModelError(
                f"{self.title} is no folder, and cannot be downloaded from the Hugging Face hub "
                f"({cause}). Check its name and revision. Without a network, run `rag-guard pull` "
                "elsewhere, and copy HF_HOME."
            ) from error
        self.folder = Path(folder)

    def _has_weights(self) -> bool:
        if (self.folder / _WEIGHTS).is_file():
            return True
        shards = self._json(_INDEX).get("weight_map") if self._files((_INDEX,)) else None
        present = [path.name for path in self._files(_LARGE)]
        return isinstance(shards, dict) and all(name in present for name in shards.values())

    def _files(self, patterns: tuple[str, ...]) -> list[Path]:
        return sorted({p for each in patterns for p in self.folder.glob(each) if p.is_file()})

    def _json(self, name: str) -> dict[str, Any]:
        try:
            found = json.loads((self.folder / name).read_text("utf-8"))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "it is not JSON in UTF-8"
            raise ModelError(f"cannot read {name} of {self.title}: {cause}") from None
        if not isinstance(found, dict):
            raise ModelError(f"{name} of {self.title} holds no JSON object")
        return found


def _switch_off_telemetry() -> None:
    """Unless the user has chosen. The client reads the variable only when it is imported."""
    with needs_extra("transformers"):
        from huggingface_hub import constants
    if os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1") == "1":
        constants.HF_HUB_DISABLE_TELEMETRY = True
