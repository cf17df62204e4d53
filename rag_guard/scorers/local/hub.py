"""Fetches the entailment model and builds it, once, into a folder of the user's cache."""

from __future__ import annotations

import os
import shutil
from functools import cache
from pathlib import Path

from rag_guard.errors import GuardError, needs_extra
from rag_guard.scorers import versions

REPOSITORY = "cross-encoder/nli-deberta-v3-xsmall"
REVISION = "a150876415327c80daeff35ca6f68f5ed8cf5c24"
CHECKPOINT = "model.safetensors"
WEIGHTS = "weights.bin"
GRAPH = Path(__file__).with_name("graph.onnx")
ADAPTER = Path(__file__).with_name("adapter.safetensors")
_BINDER = Path(__file__).with_name("weights.py")
_FITTED = Path(__file__).with_name("fitted.json")
_COPIED = ("config.json", "tokenizer.json")


class ModelError(GuardError):
    """The entailment model cannot be fetched, built or opened."""


@cache
def version() -> str:
    """Changes with anything that changes the built model."""
    return versions.digest(REVISION, GRAPH, ADAPTER, _BINDER)


def name(folder: Path | None = None) -> str:
    """The model as assessments name it. That changes with the fit, and with `quick`, too."""
    model: list[Path | str] = [version()] if folder is None else _files_of(folder)
    fit = versions.digest(*model, _FITTED, versions.of_quick())
    return f"{folder.name if folder else REPOSITORY}+{fit}"


def _files_of(folder: Path) -> list[Path | str]:
    """A model's files by their bytes, since they may be anything."""
    files = {*folder.glob("model.onnx*"), *(folder / name for name in (WEIGHTS, *_COPIED))}
    return [versions.of_bytes(path) for path in sorted(files) if path.is_file()]


def cache_folder() -> Path:
    """Where the built model is kept: beside the hub's own cache, under HF_HOME."""
    _prepare_client()
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "rag-guard", version())


def pull() -> Path:
    """The folder of the built model. Once it exists, this needs no network and writes nothing."""
    folder = cache_folder()
    try:
        if not folder.exists():
            _build_once(folder)
    except OSError as error:
        raise ModelError(
            f"cannot write the model to {folder.parent} ({error.strerror or error}). "
            "Set HF_HOME to a writable folder with 500 MB free."
        ) from error
    return folder


def download(filename: str) -> Path:
    """One file of the pinned revision, through the hub's own cache."""
    _prepare_client()
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, filename, revision=REVISION))
    except Exception as error:  # The client's errors share no base, and may quote signed URLs.
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise ModelError(
            f"cannot download {REPOSITORY} from the Hugging Face hub ({cause}). Run "
            "`rag-guard pull` where the hub can be reached, and copy the folder that it names "
            "to the same place under HF_HOME here."
        ) from error


def build(folder: Path, adapter: Path = ADAPTER) -> None:
    """Write a model folder: the shipped graph, bound to the hub's weights and `adapter`."""
    with needs_extra("local"):
        from safetensors.numpy import load_file

        from rag_guard.scorers.local.weights import write_weights
    folder.mkdir()
    for filename in _COPIED:
        shutil.copyfile(download(filename), folder / filename)
    shutil.copyfile(GRAPH, folder / "model.onnx")
    write_weights(download(CHECKPOINT), load_file(adapter), folder / WEIGHTS)


def _build_once(folder: Path) -> None:
    """Other processes wait for the lock, and never see a folder that is not whole."""
    with needs_extra("local"):
        from filelock import FileLock
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            return
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        build(partial)
        for path in partial.iterdir():
            with path.open("r+b") as file:
                os.fsync(file)
        partial.rename(folder)


def _prepare_client() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    with needs_extra("local"):
        import huggingface_hub  # noqa: F401
