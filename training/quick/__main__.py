"""Rebuilds `en-ordinary.txt` and `weights.json`, and prints figures from unseen cases."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np

from rag_guard.assessment import Thresholds
from rag_guard.scorers.quick.doubts import Weights
from training import thresholds
from training.datasets import FIT_SETS, fold, load_fit, masked
from training.quick.examples import examine
from training.quick.fitting import Checks, Table
from training.quick.ordinary import ordinary_words
from training.thresholds import Scored
from training.written import load_reserve, load_written

_PACKAGE = Path(__file__).parents[2] / "rag_guard"
_FOLDS = 4
# Sets that count for little and are slow to read are thinned to every nth case.
_EVERY = {"quintd": 8, "d2teval": 8, "wice": 6, "fm2": 3, "factcg": 3, "expertqa": 3}


def _as_json(cuts: Thresholds, checks: Checks) -> str:
    """A line for each check."""
    lines = ",\n".join(f' "{name}": {json.dumps(weights)}' for name, weights in checks.items())
    return f'{{"thresholds": {json.dumps(cuts)}, "checks": {{\n{lines}\n}}}}\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the folder that holds fit/")
    data_dir = parser.parse_args().data_dir
    sets = {name: load_fit(data_dir, name) for name in FIT_SETS}
    written = load_written()
    prose = [case for cases in sets.values() for case in cases if case.task != "data2text"]
    prose += [case for case in written if case.language == "en"]
    (_PACKAGE / "text/languages/en-ordinary.txt").write_text(ordinary_words(prose), "utf-8")

    public = [masked(case) for name in sets for case in sets[name][:: _EVERY.get(name, 1)]]
    examples = examine(written + public)
    table = Table(examples)
    folds = np.array([fold(example.case.group, _FOLDS) for example in examples])
    *without, weights = (
        Weights(table.fit(folds != n), thresholds.LEAST) for n in range(_FOLDS + 1)
    )

    # Public cases are scored without their fold; the reserve stands for the written ones.
    scored = [
        Scored(example.case, example.risk(weights), example.abstains)
        for example in examine(load_reserve())
    ]
    scored += [
        Scored(example.case, example.risk(without[own]), example.abstains)
        for example, own in zip(examples, folds, strict=True)
        if example.case.dataset in FIT_SETS
    ]
    cuts = thresholds.choose(scored)
    (_PACKAGE / "scorers/quick/weights.json").write_text(_as_json(cuts, weights.checks))
    thresholds.report(scored, cuts)


if __name__ == "__main__":
    main()
