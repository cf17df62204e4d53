"""Writes a proposal out: its thresholds into `rag_guard.toml`, or its trade-off as a plot."""

from __future__ import annotations

import os
import re
import shutil
import tomllib
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit

from rag_guard._util.locations import FILE
from rag_guard.errors import ConfigError, InputError, needs_extra
from rag_guard.files.writer import private
from rag_guard.review.calibration.proposal import Proposal
from rag_guard.settings import Settings, scorer_name

_BUILT_IN = ("quick", "local", "learned")
_CURVES = {
    "grounded_above": ("grounded answers at or above (false alarms)", "#0072b2"),
    "ungrounded_below": ("ungrounded answers below (misses)", "#d55e00"),
}
_MOST_PANELS = 12


def target(settings: Settings) -> Path:
    """The settings file in use, or else a new one here."""
    return settings.settings_file or Path(FILE)


def apply(proposal: Proposal, settings: Settings) -> bool:
    """Write every threshold that was found. False if there is none."""
    found = [each for each in (proposal, *proposal.tags) if each.block_at is not None]
    if not found:
        return False
    inline = scorer_name(settings.inline[-1])
    with editing(settings) as document:
        for each in found:
            table = document if each.tag is None else _table_of(document, each.tag)
            for name in ("flag_at", "block_at"):
                _set(table, name, each.scorer, getattr(each, name), inline)
    return True


@contextmanager
def editing(settings: Settings) -> Iterator[Any]:
    """The settings file as a document, which is written back with its comments."""
    path = target(settings).resolve()
    try:
        document = tomlkit.parse(path.read_bytes() if path.exists() else "")
        yield document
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
    elif not _is_built_in(scorer):
        # Commands cannot know the application's own scorer by name. It is the inline one.
        table[name] = value
    else:
        # Under the scorer's name, so that a change of scorer does not inherit it.
        by_scorer = tomlkit.inline_table()
        by_scorer.update({inline: float(old)} if old is not None and _is_built_in(inline) else {})
        by_scorer[scorer] = value
        table[name] = by_scorer


def _is_built_in(scorer: str) -> bool:
    return scorer in _BUILT_IN or scorer.startswith("hf:")


def check_plot_path(path: Path) -> None:
    """Fail before the scoring, which may take long."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError("--plot: name a .png, .svg or .pdf file")
    with needs_extra("plot"):
        import matplotlib  # noqa: F401


def save_plot(proposal: Proposal, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [each for each in (proposal, *proposal.tags) if each.curve][:_MOST_PANELS] or [proposal]
    figure = Figure(figsize=(8, 4.2 * len(shown)), layout="constrained")
    for each, (axes,) in zip(shown, figure.subplots(len(shown), squeeze=False), strict=True):
        _draw(each, axes)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _draw(proposal: Proposal, axes: Any) -> None:
    for name, (label, colour) in _CURVES.items():
        points = [
            (p.risk, e.value, e.low, e.high) for p in proposal.curve if (e := getattr(p, name))
        ]
        if points:
            risks, values, lows, highs = zip(*points, strict=True)
            axes.plot(risks, values, color=colour, label=label)
            axes.fill_between(risks, lows, highs, color=colour, alpha=0.15, linewidth=0)
    for name, style in (("flag_at", ":"), ("block_at", "--")):
        if (risk := getattr(proposal, name)) is not None:
            axes.axvline(risk, color="0.2", linestyle=style, label=f"{name} = {risk}")
    scope = f", tag {proposal.tag}" if proposal.tag else ""
    title = f"{proposal.scorer}{scope}: {proposal.labels:,} labels, 95% intervals"
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="threshold on risk", xlim=(0, 1.01), ylim=(0, 1))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.2)
    if proposal.curve:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2, frameon=False)
