import numpy as np
import pytest
from scipy import stats

from benchmarks import simulation
from rag_guard.review.calibration.labels import WeightedAnswer
from rag_guard.review.estimates import AuditSample, share
from rag_guard.store.audits import Audit


@pytest.mark.parametrize(("events", "size"), [(0, 1), (0, 50), (1, 10), (7, 300), (20, 20)])
def test_equal_weights_give_the_exact_binomial_interval(events, size):
    found = share(np.full(events, 40.0), np.full(size - events, 40.0), 40)
    exact = stats.binomtest(events, size).proportion_ci()
    assert (found.value, found.low, found.high) == pytest.approx((events / size, *exact))


def test_no_sample_gives_no_figure():
    assert share(np.array([]), np.array([]), 1) is None


@pytest.mark.parametrize("hidden", [0.005, 0.02, 0.06])
def test_the_interval_holds_when_rare_events_carry_heavy_weights(hidden):
    rng, held = np.random.default_rng(0), 0
    truth = (10_000 * hidden + 500 * 0.5) / 10_500
    for _ in range(500):
        heavy, light = rng.random(50) < hidden, rng.random(250) < 0.5
        weights, events = np.r_[np.full(50, 200.0), np.full(250, 2.0)], np.r_[heavy, light]
        found = share(weights[events], weights[~events], 200)
        held += found.low <= truth <= found.high
    assert held >= 475


def test_a_day_with_few_reviews_still_weighs_as_much_as_its_traffic():
    good_day = [Audit(n, 0, "pass", 0.1, True, True, "original") for n in range(100)]
    bad_day = [Audit(n, 1, "pass", 0.1, n < 25, False, "original") for n in range(100)]
    sums = {"pass": 2_000, "flag": 0, "block": 0, "served_original": 2_000}
    found = AuditSample(
        good_day + bad_day, {"pass": 2_000, "flag": 0, "block": 0}
    ).ungrounded_served(sums)
    assert (found.rate.value, found.audits, found.waiting) == (pytest.approx(0.5), 125, 75)


def test_answers_that_no_audit_speaks_for_could_all_be_ungrounded():
    passed = [Audit(n, 0, "pass", 0.1, True, True, "original") for n in range(90)]
    traffic = {"pass": 900, "flag": 100, "block": 500}
    assert (
        0.1
        < AuditSample(passed, traffic)
        .ungrounded_served(traffic | {"served_original": 1_000})
        .rate.high
        < 0.16
    )
    flagged = [audit._replace(action="flag") for audit in passed]
    assert (
        AuditSample(flagged, traffic).ungrounded_served(traffic | {"served_original": 1_000}).rate
        is None
    )


def test_bound_and_interval_hold_in_a_small_simulation():
    rng = np.random.default_rng(1)
    kinds = {True: rng.beta(1, 3.5, 3_000), False: rng.beta(3, 1.5, 1_000)}
    answers = [
        WeightedAnswer(risk, 0, (risk >= 0.5) + (risk >= 0.8), (), grounded)
        for grounded, risks in kinds.items()
        for risk in risks.tolist()
    ]
    population = simulation.Population(answers, 0.05)
    week = simulation.Period(answers=(1_000, 3_000, 500), reviews=(60, 70, 0))
    audited, filed = (
        simulation.on_audits(population, 50, week),
        simulation.on_a_file(population, 50),
    )
    assert min(audited.covered, filed.bound_held) >= 46
    # So short a week sometimes has too few labels, and then nothing is proposed.
    assert len(audited.false_blocks) - 2 <= audited.bound_held >= 30
    assert abs(np.mean(audited.errors)) < 0.01
    # A threshold that blocks nothing would hold too.
    assert min(np.mean(audited.false_blocks), np.mean(filed.false_blocks)) > 0.001


def test_a_tag_with_only_flagged_audits_has_no_estimate():
    passed = [Audit(n, 0, "pass", 0.01, True, True, "original") for n in range(9)]
    flagged = [Audit(9, 0, "flag", 0.1, True, False, "original", ["rare"])]
    sample = AuditSample(passed + flagged, {"pass": 900, "flag": 10, "block": 0})
    assert (
        sample.ungrounded_served({"pass": 90, "flag": 9, "served_original": 99}, "rare").rate
        is None
    )
    assert sample.ungrounded_served({"pass": 0, "flag": 9, "served_original": 9}, "rare").rate
