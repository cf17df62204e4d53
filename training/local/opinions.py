"""The model's opinions on the claims of the held-out cases, kept on disk between fits."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import NamedTuple

from rag_guard.scorers.local.decision import SecondOpinion, in_doubt, second_opinions
from rag_guard.scorers.local.model import EntailmentModel, Opinion
from rag_guard.scorers.quick import Analysis, QuickScorer
from training.datasets import Case, load_fit, masked
from training.local.examples import held_out
from training.written import load_reserve

_MOST = {"ragtruth": 400, "qafeedback": 400, "summedits": 200}
"""Cases of each public set; the other sets set no weight or threshold."""
_UNSEEN = ("assistants", "mtragun")
"""The adapter saw nothing of these."""


class Read(NamedTuple):
    """A case, with everything that `quick` and the model say about it."""

    case: Case
    analysis: Analysis
    seconds: dict[int, SecondOpinion]


class Notebook:
    """Asks the model only about pairs that are not yet in its file."""

    def __init__(self, folder: Path, work: Path) -> None:
        self._model = EntailmentModel(folder, threads=1)
        work.mkdir(parents=True, exist_ok=True)
        self._path = work / f"opinions-{folder.name}.jsonl"
        self._path.touch()
        rows = map(json.loads, self._path.read_text().splitlines())
        self._known = {key: Opinion(*values) for key, *values in rows}

    def read(self, pairs: Iterable[tuple[str, str]]) -> list[Opinion]:
        return [self._opinion(pair) for pair in pairs]

    def _opinion(self, pair: tuple[str, str]) -> Opinion:
        key = hashlib.sha256("\0".join(pair).encode()).hexdigest()[:20]
        if key not in self._known:
            [self._known[key]] = self._model.read([pair])
            with self._path.open("a") as file:
                print(json.dumps([key, *self._known[key]]), file=file)
        return self._known[key]


def held_out_cases(data_dir: Path) -> list[Case]:
    """Cases that the adapter never saw."""
    found = load_reserve()
    for name, most in _MOST.items():
        cases = load_fit(data_dir, name)
        kept = [c for c in cases if held_out(c)]
        found += map(masked, Random(0).sample(kept, min(len(kept), most)))
    for name in _UNSEEN:
        found += load_fit(data_dir, name)
    return found


def read_cases(cases: Iterable[Case], notebook: Notebook) -> list[Read]:
    """Every claim is read, in doubt or not, so that the fit can choose where doubt begins."""
    quick, found = QuickScorer(), []
    for case in cases:
        analysis = quick.analyse(case.exchange)
        seconds = second_opinions(case.exchange, analysis, in_doubt(analysis, 0), notebook.read)
        found.append(Read(case, analysis, seconds))
    return found
