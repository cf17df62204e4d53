"""Draws a proposal's trade-off into an image file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rag_guard.errors import InputError, needs_extra
from rag_guard.review.calibration.proposal import Proposal

_CURVES = {
    "grounded_above": ("grounded answers at or above (false alarms)", "#0072b2"),
    "ungrounded_below": ("ungrounded answers below (misses)", "#d55e00"),
}
_MOST_PANELS = 12


def check_path(path: Path) -> None:
    """Fail before the scoring, which may take long."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError("--plot: name a .png, .svg or .pdf file")
    with needs_extra("plot"):
        import matplotlib  # noqa: F401


def save(proposal: Proposal, path: Path) -> None:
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
