"""Fetches the entailment model and builds it, once, into a folder of the user's cache."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path

from filelock import FileLock
from safetensors.numpy import load_file

from rag_guard.errors import GuardError
from rag_guard.scorers.local import weights

REPOSITORY = "cross-encoder/nli-deberta-v3-xsmall"
REVISION = "a150876415327c80daeff35ca6f68f5ed8cf5c24"
CHECKPOINT = "model.safetensors"
WEIGHTS = "weights.bin"
GRAPH = Path(__file__).with_name("graph.onnx")
ADAPTER = Path(__file__).with_name("adapter.safetensors")


class ModelError(GuardError):
    """The entailment model cannot be fetched, built or opened."""


def download(filename: str) -> Path:
    """One file of the pinned revision, through the hub's own cache."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, filename, revision=REVISION, token=False))
