"""The adapter's training examples, and the sources that are kept from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

from rag_guard.scorers.local.decision import in_doubt
from rag_guard.scorers.local.premise import Passages
from rag_guard.scorers.quick import QuickScorer
from rag_guard.scorers.text import markup, segmentation
from training.datasets import Case, claim_label, fold, load_fit
from training.local import contrasts
from training.local.edits import Editor
from training.local.pair import Label, Pair
from training.written import load_written

_MOST = {
    "ragtruth": 2400,
    "qafeedback": 1000,
    "expertqa": 150,
    "summedits": 550,
    "fm2": 1200,
    "factcg": 1500,
    "quintd": 350,
    "d2teval": 300,
    "wice": 100,
}
SERIES = ("openweather", "owid", "football")
"""Long runs of numbers, whose claims no few fields can settle."""
_EDITED = ("ragtruth", "qafeedback", "summedits", "factcg", "fm2")
_EDITS, _QUESTIONS, _AMENITIES, _HOURS = 3600, 400, 500, 200
_SHORT = 30
_PLAIN = 0.005
"""Under this risk from `quick`, a long claim is a copy, which teaches nothing."""
_EASY = 0.04


def held_out(case: Case) -> bool:
    """Whether a public case is kept from the adapter, for the combiner and the thresholds."""
    return fold(case.group, 10) < (1 if case.task == "claim" else 4)


def training_pairs(data_dir: Path, random: Random) -> list[Pair]:
    """Labelled claims, edits of the good ones, and our own pairs, shuffled."""
    # The tests' cases stay unseen.
    pairs = written_pairs(
        [case for case in load_written() if case.dataset != "everyday" and case.task != "agents"]
    )
    good = [pair for pair in pairs if pair.label == Label.SUPPORTED]
    for name, most in _MOST.items():
        cases = [case for case in load_fit(data_dir, name) if not held_out(case)]
        found = list(dict.fromkeys(labelled(cases)))
        if name == "ragtruth":  # Few faults, and the ones that matter most.
            found += [pair for pair in found if pair.label != Label.SUPPORTED]
        found = random.sample(found, min(len(found), most))
        pairs += found
        if name in _EDITED:
            weight = 3 if name == "summedits" else 1
            good += [pair for pair in found if pair.label == Label.SUPPORTED] * weight
    editor = Editor(good, random)
    pairs += filter(None, map(editor.edited, random.sample(good, _EDITS)))
    pairs += list(filter(None, map(editor.asked, random.sample(good, len(good)))))[:_QUESTIONS]
    pairs += [*contrasts.written(random), *contrasts.written(random)]
    pairs += (contrasts.amenities(random) for _ in range(_AMENITIES))
    pairs += (contrasts.opening_hours(random) for _ in range(_HOURS))
    random.shuffle(pairs)
    return pairs


def written_pairs(cases: Sequence[Case]) -> list[Pair]:
    """The English claims of written cases, as the scorer would put them to the model."""
    quick, pairs = QuickScorer(), []
    for case in cases:
        if case.language != "en":
            continue
        analysis, passages = quick.analyse(case.exchange), Passages(case.exchange.passages)
        for index in in_doubt(analysis, _PLAIN):
            claim, text = analysis.readings[index].claim, analysis.readings[index].text
            label = Label.FAULTY if claim_label(case, claim.start, claim.end) else Label.SUPPORTED
            is_easy = label == Label.SUPPORTED and (claim.risk or 0) < _EASY
            if is_easy and case.task in ("conversations", "long"):  # They have so many.
                continue
            pairs.append(Pair(passages.premise(text, case.exchange.question).text, text, label))
    return list(dict.fromkeys(pairs))


def labelled(cases: Sequence[Case]) -> Iterator[Pair]:
    """The English sentences whose label is known, each with its premise."""
    sound: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        if not case.bad:
            sound[case.group].update(text for _, _, text in _statements(case))
    for case in cases:
        if case.language != "en" or case.abstains or any(s in case.group for s in SERIES):
            continue
        passages = Passages(case.exchange.passages)
        for text, faulty in _labels(case, sound[case.group]):
            premise = passages.premise(text, case.exchange.question)
            yield Pair(premise.text, text, Label.FAULTY if faulty else Label.SUPPORTED)


def _labels(case: Case, sound: set[str]) -> Iterator[tuple[str, bool]]:
    statements = list(_statements(case))
    if case.bad and not case.spans:
        # The fault lies in whatever no good answer to the same source says.
        if new := [text for _, _, text in statements if text not in sound]:
            yield " ".join(new), True
        return
    for start, end, text in statements:
        if (faulty := claim_label(case, start, end)) is not None:
            yield text, faulty


def _statements(case: Case) -> Iterator[tuple[int, int, str]]:
    answer, lead = case.exchange.answer, ""
    if len(answer) < _SHORT:
        yield 0, len(answer), f"{case.exchange.question} {markup.plain(answer)}".strip()
        return
    for start, end in segmentation.sentences(answer):
        bullet = segmentation.BULLET.match(answer, start, end)
        text = markup.plain(answer[bullet.end() if bullet else start : end])
        if text.endswith(":"):
            lead = text
        elif bullet and len(text) < _SHORT:
            yield start, end, f"{lead} {text}".strip()
        elif len(text) >= _SHORT // 2 and not text.startswith("|") and not text.endswith("?"):
            yield start, end, text
