"""Rebuilds `rag_guard/scorers/text/speech_act_weights/`, and prints cross-validated figures."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rag_guard.scorers.text.lexicon import lexicon, lower
from rag_guard.scorers.text.non_claims import SURE
from rag_guard.scorers.text.speech_acts import SpeechActClassifier
from rag_guard.scorers.text.tokens import tokenize
from training.datasets import fold
from training.speech_acts.examples import Example, load_examples
from training.speech_acts.fitting import fit, written

_WEIGHTS = Path(__file__).parents[2] / "rag_guard/scorers/text/speech_act_weights"
_FOLDS = 4


def cross_validated(examples: Sequence[Example]) -> Iterator[tuple[Example, float]]:
    """Each example's chance of stating nothing, under weights fitted without its group."""
    for held_out in range(_FOLDS):
        classifier = SpeechActClassifier(
            fit([e for e in examples if fold(e.group, _FOLDS) != held_out])
        )
        for example in examples:
            if fold(example.group, _FOLDS) == held_out:
                tokens = tokenize(example.text, lexicon(example.language))
                yield example, classifier.chances(lower(example.text), tokens).non_claim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", action="store_true", help="also cross-validate")
    arguments = parser.parse_args()
    by_language = defaultdict(list)
    for example in load_examples():
        by_language[example.language].append(example)
    for language, examples in sorted(by_language.items()):
        (_WEIGHTS / f"{language}.txt").write_text(written(fit(examples)), "utf-8")
        sure = defaultdict(list)
        for example, chance in cross_validated(examples) if arguments.folds else ():
            is_hard = example.written and example.label == "statement"
            sure["hard statement" if is_hard else example.label].append(chance >= SURE)
        shares = (f"{name} {sum(s) / len(s):.1%} of {len(s)}" for name, s in sorted(sure.items()))
        print(language, f"{len(examples)} examples", *shares, sep="; ")


if __name__ == "__main__":
    main()
