"""The statistics, against scikit-learn's."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from benchmarks import learning
from benchmarks.cases import Case
from rag_guard.check.pipeline import Checker
from rag_guard.check.request import Request
from rag_guard.review.calibration.labels import WeightedAnswer
from rag_guard.review.learning import fit, study
from rag_guard.review.learning.labels import Labelled, conversations
from rag_guard.scorers.learned.features import Observed
from rag_guard.settings import Settings
from rag_guard.store.ledger import memory_ledger
from rag_guard.types.record import ClaimLabel
from tests.core.doubles import ASKED, RIGHT
from tests.learning.kit import rows


@pytest.fixture
def checker():
    settings = Settings.load().offline()
    with closing(Checker(settings, memory_ledger(settings))) as made:
        yield made


def examples(values, faulty, weights):
    return [
        fit.Example(
            WeightedAnswer(0.1, 0, 0, grounded=not bad, weight=weight),
            True,
            Observed(0.1, dict(zip("abc", row, strict=True)), [{"risk": 0}]),
            [None],
        )
        for row, bad, weight in zip(values.tolist(), faulty.tolist(), weights, strict=True)
    ]


def test_the_fit_is_a_weighted_ridge_regression_without_negative_weights():
    random = np.random.default_rng(0)
    values, weights = random.normal(size=(400, 3)), random.choice([1.0, 5.0], 400)
    faulty = values @ [1.5, 0.7, -1] + random.logistic(size=400) > 0
    found = fit.fit(examples(values, faulty, weights), 0.95).answer

    spread = np.sqrt(np.cov(values.T, aweights=weights, ddof=0).diagonal())[:2]
    worth = weights * weights.sum() / (weights @ weights)
    theirs = LogisticRegression(C=1 / 20, tol=1e-8).fit(values[:, :2] / spread, faulty, worth)
    expected = [*theirs.coef_[0] / spread, 0, *theirs.intercept_]
    assert [found[name] for name in ("a", "b", "c", "bias")] == pytest.approx(expected, abs=1e-3)


def test_no_risk_rests_on_a_label_of_its_own_conversation():
    random = np.random.default_rng(0)
    values, groups = random.normal(size=(60, 3)), np.arange(60) // 3
    faulty = values[:, 0] > 0
    plain, flipped = (
        fit.held_out(examples(values, each, [1] * 60), groups, 0.95)
        for each in (faulty, faulty ^ (groups == 4))
    )
    assert (plain == flipped)[groups == 4].all() and (plain != flipped).sum() > 50


def test_auc_and_judge_calls_count_weights_and_ties():
    risks, faulty = np.array([0.9, 0.5, 0.5, 0.2, 0.1]), np.array([1, 1, 0, 1, 0], dtype=bool)
    weights = np.array([1.0, 8, 3, 1, 7])
    expected = roc_auc_score(faulty, risks, sample_weight=weights)
    assert study._auc(weights[None], faulty, risks) == pytest.approx([expected])
    assert [study.judge_calls(risks, faulty, weights, r) for r in (0.9, 1)] == [12 / 20, 13 / 20]
    assert [study.caught(risks, faulty, weights, flags) for flags in (0.29, 0.3)] == [0.1, 1]


def test_a_better_auc_that_catches_fewer_faults_is_not_used():
    def objection(caught):
        return study.Study(None, np.full(9, 0.6), np.full(9, 0.7), (1, 1), caught, None).objection

    assert objection((0.3, 0.3)) is None and "fewer faults" in objection((0.3, 0.25))


def test_turns_and_repeats_are_one_conversation():
    def asked(question, session=None, history=()):
        request = Request.parse(question, "Yes.", ["A passage."], {"history": history})
        return Labelled(request, True, "file", conversation=session)

    turns = [asked("a", "s"), asked("b", "s"), asked("b", "t"), asked("c")]
    a, b, repeat, c, later = conversations([*turns, asked("d", history=[("user", "c")])])
    assert a == b == repeat != c == later


def test_labels_on_sentences_teach_which_claim_to_name(checker):
    odd = "Refunds are paid to the nearest charity."
    request = Request.parse(ASKED["question"], f"{RIGHT} {odd}", ASKED["contexts"], {})
    parts = [ClaimLabel(start=len(RIGHT) + 1, end=len(request.answer), grounded=False)]
    one = fit.example(Labelled(request, False, "reviewers", claims=parts), checker)
    assert one.faulty_claims == [None, True]
    parts.append(ClaimLabel(start=0, end=len(RIGHT), grounded=True))
    both = fit.example(Labelled(request, False, "reviewers", claims=parts), checker)
    first, second = fit.fit([both] * 30, 0.95).claim_risks(both.observed)
    assert first < 0.3 and second > 0.7
    assert fit.fit([one] * 30, 0.95).claim == {"risk": 1}


def test_the_benchmark_reports_a_gain(checker):
    texts = ("question", "answer", "contexts")
    cases = [
        Case(str(n), Request.parse(*map(row.get, texts), {}).exchange, row["hallucinated"])
        for n, row in enumerate(rows(40))
    ]
    answers, _, after, _, _, _, applied, *_ = learning.row(cases, checker, 30)
    assert (answers, after[:4], applied) == ("40", "1.00", "yes")
    assert not list(Path().iterdir())
