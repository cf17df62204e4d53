"""Compare candidate models, as the hub has them, on claims of the fit data: ROC AUC.

python -m training.local.compare DATA_DIR MODEL...
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from random import Random

import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from training.datasets import load_fit
from training.local.examples import held_out, labelled
from training.local.pair import Label, Pair
from training.written import load_reserve

_OF_EACH_LABEL = 50


def samples(data_dir: Path) -> dict[str, list[Pair]]:
    """For each set, as many supported as faulty claims, from sources kept from the adapter."""
    random = Random(0)
    sets = {n: [c for c in load_fit(data_dir, n) if held_out(c)] for n in ("ragtruth", "summedits")}
    sets["everyday"] = [case for case in load_reserve() if case.task == "everyday"]
    found: dict[str, list[Pair]] = {}
    for name, cases in sets.items():
        pairs = list(dict.fromkeys(labelled(cases)))
        random.shuffle(pairs)
        good = [pair for pair in pairs if pair.label == Label.SUPPORTED]
        faulty = [pair for pair in pairs if pair.label != Label.SUPPORTED]
        found[name] = good[:_OF_EACH_LABEL] + faulty[:_OF_EACH_LABEL]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    sets = samples(arguments.data_dir)
    for name in arguments.models:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
        entailment, started, figures = model.config.label2id["entailment"], time.monotonic(), []
        for title, pairs in sets.items():
            ordered = sorted(pairs, key=lambda pair: len(pair.premise + pair.claim))
            risks = []
            for start in range(0, len(ordered), 10):
                batch = [(pair.premise, pair.claim) for pair in ordered[start : start + 10]]
                logits = model(**tokenizer(batch, padding=True, return_tensors="pt")).logits
                risks += (-logits.double().log_softmax(-1)[:, entailment]).tolist()
            auc = roc_auc_score([pair.label != Label.SUPPORTED for pair in ordered], risks)
            figures.append(f"{title} {auc:.3f} ({len(pairs)})")
        print(name, *figures, f"{time.monotonic() - started:.0f} s", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
