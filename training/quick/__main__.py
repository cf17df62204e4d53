"""Rebuilds `en-ordinary.txt` and `weights.json`, and prints cross-validated figures."""

from __future__ import annotations

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from rag_guard.assessment import Thresholds
from rag_guard.scorers.quick.doubts import Weights
from training.datasets import FIT_SETS, fold, load_everyday, load_fit
from training.quick.fitting import Example, examine, fit
from training.quick.ordinary import ordinary_words

_PACKAGE = Path(__file__).parents[2] / "rag_guard"
_FOLDS = 4
_POWER = 2.0
# Sets that count for little and are slow to read are thinned to every nth case.
_EVERY = {"quintd": 8, "d2teval": 8, "wice": 3, "fm2": 3, "factcg": 3, "expertqa": 3}
# The shares of good answers that may be flagged, and blocked: the targets, less a margin.
_FALSE_ALARMS = {"everyday": (0.04, 0.005), "ragtruth": (0.06, 0.007)}
_LEAST = Thresholds(flag_at=0.5, block_at=0.9)
_HIGHEST_BLOCK = 0.97


def answer_risk(example: Example, weights: Weights) -> float:
    claims = (1 - math.prod(1 - weights.risk(d) for d in doubts) for _, doubts in example.claims)
    return weights.combined(claims)


def cross_validated(examples: Sequence[Example]) -> np.ndarray:
    """Each answer's risk under weights that were fitted without its source or scenario."""
    risks = np.zeros(len(examples))
    folds = [fold(example.case.group, _FOLDS) for example in examples]
    for held_out in range(_FOLDS):
        rest = [e for e, own in zip(examples, folds, strict=True) if own != held_out]
        weights = Weights(fit(rest), _POWER, _LEAST)
        for index in np.flatnonzero(np.array(folds) == held_out):
            risks[index] = answer_risk(examples[index], weights)
    return risks


def thresholds(examples: Sequence[Example], risks: np.ndarray) -> Thresholds:
    """The lowest that keep the false alarms within `_FALSE_ALARMS`."""
    chosen = np.array(_LEAST)
    for family, shares in _FALSE_ALARMS.items():
        good = risks[[e.family == family and not (e.case.bad or e.case.abstains) for e in examples]]
        chosen = np.maximum(chosen, np.quantile(good, 1 - np.array(shares)))
    flag_at, block_at = (math.ceil(round(100 * value, 6)) / 100 for value in chosen)
    return Thresholds(flag_at, min(block_at, _HIGHEST_BLOCK))


def report(examples: Sequence[Example], risks: np.ndarray, cuts: Thresholds) -> None:
    members = defaultdict(list)
    for index, example in enumerate(examples):
        if example.case.abstains:
            continue
        members[example.family].append(index)
        if example.family == "everyday":
            members[f"  {example.case.dataset}"].append(index)
    print(
        f"{cuts}\n{'set':14}answers    AUC  caught  good flagged  good blocked  calibration error"
    )
    for name, indexes in members.items():
        risk, bad = risks[indexes], np.array([examples[i].case.bad for i in indexes])
        bins = np.minimum(risk * 10, 9).astype(int)
        error = np.abs(np.bincount(bins, risk - bad)).sum() / len(risk)
        print(
            f"{name:14}{len(risk):7}{roc_auc_score(bad, risk):7.3f}"
            f"{np.mean(risk[bad] >= cuts.flag_at):8.1%}{np.mean(risk[~bad] >= cuts.flag_at):14.1%}"
            f"{np.mean(risk[~bad] >= cuts.block_at):14.1%}{error:19.3f}"
        )
    refusals = [example.abstains for example in examples if example.case.abstains]
    print(f"abstentions recognised: {sum(refusals)} of {len(refusals)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="the folder that holds fit/")
    data_dir = parser.parse_args().data_dir
    sets = {name: load_fit(data_dir, name) for name in FIT_SETS}
    prose = (case for cases in sets.values() for case in cases if case.task != "data2text")
    (_PACKAGE / "text/languages/en-ordinary.txt").write_text(ordinary_words(prose), "utf-8")

    public = [case for name, cases in sets.items() for case in cases[:: _EVERY.get(name, 1)]]
    examples = examine(load_everyday() + public)
    risks = cross_validated(examples)
    cuts = thresholds(examples, risks)
    fitted = {"thresholds": cuts, "power": _POWER, "checks": fit(examples)}
    (_PACKAGE / "scorers/quick/weights.json").write_text(json.dumps(fitted, indent=1) + "\n")
    report(examples, risks, cuts)


if __name__ == "__main__":
    main()
