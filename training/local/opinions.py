"""The model's opinions on the claims of the held-out cases, kept on disk between fits."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple

from rag_guard.scorers.local.doubts import Second, in_doubt, second_opinions
from rag_guard.scorers.local.model import Model, Opinion
from rag_guard.scorers.quick import Analysis, QuickScorer
from training.datasets import Case
from training.local.examples import SERIES, held_out, load_cases

_MOST = {"quintd": 60, "d2teval": 60, "fm2": 100, "factcg": 100, "expertqa": 100, "wice": 0}


class Read(NamedTuple):
    """A case, with everything that `quick` and the model say about it."""

    set: str
    case: Case
    analysis: Analysis
    seconds: dict[int, Second]


class Notebook:
    """Asks the model only about pairs that are not yet in its file."""

    def __init__(self, folder: Path, work: Path) -> None:
        self._model = Model(folder, threads=1)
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


def held_out_cases(data_dir: Path) -> list[tuple[str, Case]]:
    """Cases that the adapter never saw, each with the name of its set."""
    found = []
    for name, cases in load_cases(data_dir).items():
        kept = [c for c in cases if held_out(c) and not any(s in c.group for s in SERIES)]
        for case in Random(0).sample(kept, min(len(kept), _MOST.get(name, len(kept)))):
            found.append((_set_of(name, case), _masked(case)))
    return found


def read_cases(cases: Iterable[tuple[str, Case]], notebook: Notebook) -> list[Read]:
    """Every claim is read, in doubt or not, so that the fit can choose where doubt begins."""
    quick, found = QuickScorer(), []
    for name, case in cases:
        analysis = quick.analyse(case.exchange)
        seconds = second_opinions(case.exchange, analysis, in_doubt(analysis, 0), notebook.read)
        found.append(Read(name, case, analysis, seconds))
    return found


def _masked(case: Case) -> Case:
    """Without the parts that nobody checked, which are not known to be good. Offsets hold."""
    answer = case.exchange.answer
    for start, end in case.unchecked:
        if not any(span.start < end and start < span.end for span in case.spans):
            answer = answer[:start] + " " * len(answer[start:end]) + answer[end:]
    return replace(case, exchange=case.exchange.model_copy(update={"answer": answer}))


def _set_of(name: str, case: Case) -> str:
    if name == "ragtruth":
        return f"ragtruth {case.task}"
    if name in ("quintd", "d2teval"):
        return "data to text"
    return "single claims" if case.task == "claim" else name
