"""Fits one language's weights, and writes them down."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from rag_guard.scorers.text import speech_acts
from rag_guard.scorers.text.lexicon import lexicon, lower
from rag_guard.scorers.text.tokens import tokenize
from training.speech_acts.examples import LABELS, Example

_LOOSENESS = 10
_STATEMENT_ODDS = 2
_MOST_FEATURES = {"en": 12_000}
_USUAL_FEATURES = 4_000
_PER_ENTRY = 40
_LINE = 600


def fit(examples: Sequence[Example]) -> dict[str, complex]:
    """The weights for small talk and for refusal, each against a statement."""
    vectorizer = DictVectorizer()
    rows = vectorizer.fit_transform([_features(e.text, e.language) for e in examples])
    names = vectorizer.get_feature_names_out()
    labels = np.array([LABELS.index(example.label) for example in examples])
    counts = np.array([(rows[labels == n] > 0).sum(axis=0).A1 for n in range(len(LABELS))])
    # A feature that is much commoner under one label is held back less (naive Bayes ratios).
    shares = np.log((counts + 0.5) / (counts + 0.5).sum(axis=1, keepdims=True))
    freedom = np.sqrt(np.ptp(shares, axis=0)) * [_freedom(name) for name in names]
    trust = np.array([example.weight for example in examples])
    # Every language gets the same share of statements, so that one cut serves them all.
    trust[labels == 0] *= _STATEMENT_ODDS * trust[labels > 0].sum() / trust[labels == 0].sum()

    def solve(kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        model = LogisticRegression(C=_LOOSENESS, solver="newton-cg", tol=1e-4)
        model.fit(rows[:, kept] @ sparse.diags(freedom[kept]), labels, trust)
        weights = (model.coef_[1:] - model.coef_[0]) * freedom[kept]
        return weights, model.intercept_[1:] - model.intercept_[0]

    worth = np.abs(solve(np.arange(len(names)))[0]).max(axis=0) * np.sqrt(counts.sum(axis=0))
    most = _MOST_FEATURES.get(examples[0].language, _USUAL_FEATURES)
    kept = np.argsort(-worth.round(6), kind="stable")[:most]
    weights, bias = solve(kept)
    found = zip([*names[kept], speech_acts.BIAS], [*weights.T, bias], strict=True)
    rounded = {name: complex(*np.rint(speech_acts.SCALE * pair)) for name, pair in found}
    return {name: weight for name, weight in rounded.items() if weight}


def written(weights: dict[str, complex]) -> str:
    """Entries of "small_talk,refusal,feature,feature,...", with spaces between them."""
    alike = defaultdict(list)
    for name, weight in sorted(weights.items()):
        alike[int(weight.real), int(weight.imag)].append(name)
    entries = (
        ",".join([str(small_talk), str(refusal), *names[at : at + _PER_ENTRY]])
        for (small_talk, refusal), names in sorted(alike.items())
        for at in range(0, len(names), _PER_ENTRY)
    )
    text = " ".join(entries)
    return textwrap.fill(text, _LINE, break_long_words=False, break_on_hyphens=False) + "\n"


def _freedom(name: str) -> float:
    """Parts of words are many and say little each, so they are held back most."""
    if name[0] == "#" or "_" in name:
        return 0.6
    return 0.85 if name[0] == "<" and name[-1] == ">" else 0.4


@cache
def _features(text: str, language: str) -> dict[str, float]:
    tokens = tokenize(text, lexicon(language))
    words, denies = speech_acts.words_of(lower(text)), any(token.denies for token in tokens)
    found = [
        *map("_".join, speech_acts.pairs(words)),
        *speech_acts.whole_features(text, tokens, denies),
    ]
    for word in words:
        found += speech_acts.word_features(word, denies)
    for token in tokens:
        found += speech_acts.role_features(token.roles, token.weight)
    return {name: count * speech_acts.damping(words) for name, count in Counter(found).items()}
