"""Writes proposed thresholds into `rag_guard.toml`, keeping all else in it."""

from __future__ import annotations

import os
import re
import shutil
import tomllib
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import tomlkit

from rag_guard._util.locations import FILE
from rag_guard.errors import ConfigError
from rag_guard.files.writer import private
from rag_guard.review.calibration.proposal import Proposal
from rag_guard.settings import Settings, scorer_name

_BUILT_IN = ("quick", "local")


def target(settings: Settings) -> Path:
    """The settings file in use, or else a new one here."""
    return settings.settings_file or Path(FILE)


def apply(proposal: Proposal, settings: Settings) -> bool:
    """Write every threshold that was found. False if there is none."""
    found = [each for each in (proposal, *proposal.tags) if each.block_at is not None]
    if not found:
        return False
    path = target(settings).resolve()
    inline = scorer_name(settings.inline[-1])
    try:
        document = tomlkit.parse(path.read_bytes() if path.exists() else "")
        for each in found:
            table = document if each.tag is None else _table_of(document, each.tag)
            for name in ("flag_at", "block_at"):
                _set(table, name, each.scorer, getattr(each, name), inline)
        text = tomlkit.dumps(document)
        if not _reads_as(text, document.unwrap()):
            raise ConfigError(f"{path} cannot be edited safely; enter the thresholds by hand")
        # Beside it and then renamed, so that no process ever starts on half a file.
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        # A file that exists may hold a key. A new one must be readable by the application's user.
        with open(draft, "wb", opener=private if path.exists() else None) as file:
            file.write(text.encode())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    return True


def overriding_variables() -> list[str]:
    """The variables that would win over what `apply` writes."""
    names = tuple(f"RAG_GUARD_{name}" for name in ("FLAG_AT", "BLOCK_AT", "TAG_THRESHOLDS"))
    return sorted(key for key, value in os.environ.items() if value and key.startswith(names))


def _reads_as(text: str, expected: dict[str, Any]) -> bool:
    try:
        return tomllib.loads(text) == expected
    except tomllib.TOMLDecodeError:
        return False


def _table_of(document: Any, tag: str) -> Any:
    if "tag_thresholds" not in document:
        document["tag_thresholds"] = tomlkit.table(is_super_table=True)
    if tag not in document["tag_thresholds"]:
        # Under dotted keys, a table with a header would swallow the lines after it.
        dotted = re.search(r"^\s*tag_thresholds\s*\.", tomlkit.dumps(document), re.MULTILINE)
        document["tag_thresholds"][tag] = tomlkit.inline_table() if dotted else {}
    return document["tag_thresholds"][tag]


def _set(table: Any, name: str, scorer: str, value: float, inline: str) -> None:
    old = table.get(name)
    if isinstance(old, MutableMapping):
        old[scorer] = value
    elif scorer not in _BUILT_IN:
        # Commands cannot know the application's own scorer by name. It is the inline one.
        table[name] = value
    else:
        # Under the scorer's name, so that a change of scorer does not inherit it.
        by_scorer = tomlkit.inline_table()
        by_scorer.update({inline: float(old)} if old is not None and inline in _BUILT_IN else {})
        by_scorer[scorer] = value
        table[name] = by_scorer
