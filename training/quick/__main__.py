"""Rebuilds `en-ordinary.txt` and `weights.json`, and prints figures from unseen cases."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from rag_guard.scorers.quick.signals import Weights
from rag_guard.types.assessment import Thresholds
from training import thresholds
from training.datasets import FIT_SETS, load_fit
from training.quick import ablation
from training.quick.examples import examine, fitting_cases
from training.quick.fitting import cross_fitted
from training.quick.ordinary import ordinary_words
from training.thresholds import Scored
from training.written import load_reserve, load_written

_PACKAGE = Path(__file__).parents[2] / "rag_guard"


def _as_json(cuts: Thresholds, weights: Weights) -> str:
    """A line for each check."""
    parts = [f'"thresholds": {json.dumps(cuts)}']
    for key, checks in (("checks", weights.checks), ("instructed", weights.instructed)):
        lines = ",\n".join(f' "{name}": {json.dumps(each)}' for name, each in checks.items())
        parts.append(f'"{key}": {{\n{lines}\n}}')
    return f"{{{', '.join(parts)}}}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the folder that holds fit/")
    data_dir = parser.parse_args().data_dir
    sets = {name: load_fit(data_dir, name) for name in FIT_SETS}
    written = load_written()
    prose = [case for cases in sets.values() for case in cases if case.task != "data2text"]
    prose += [case for case in written if case.language == "en"]
    (_PACKAGE / "scorers/text/languages/en-ordinary.txt").write_text(ordinary_words(prose), "utf-8")

    weights, unseen = cross_fitted(examine(fitting_cases(written, sets)), examine(load_reserve()))
    scored = [Scored(each.case, each.risk(own), each.abstains) for each, own in unseen]
    cuts = thresholds.choose(scored)
    (_PACKAGE / "scorers/quick/weights.json").write_text(_as_json(cuts, weights))
    thresholds.report(scored, cuts)
    ablation.report(unseen)


if __name__ == "__main__":
    main()
