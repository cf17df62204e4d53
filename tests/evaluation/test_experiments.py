import random
from collections import Counter

import pytest

from rag_guard import InputError, assign_variant, evaluate
from rag_guard._util import stats
from rag_guard._util.stats import Moments
from rag_guard.evaluation import compare
from tests.evaluation.support import BAD, DECLINED, GOOD, saved


def tally(values):
    found = Moments()
    for value in values:
        found.add(value)
    return found


@pytest.mark.parametrize("rows", [10, 100])
@pytest.mark.parametrize("values", [[0, 1], [0] + [1] * 19, [0.5, 0.8, 1, 1, 1], [0.4, 0.5, 0.6]])
def test_intervals_hold_the_truth(rows, values):
    draw, truth, held = random.Random(0), sum(values) / len(values), Counter()
    for _ in range(400):
        a, b = (draw.choices(values, k=rows) for _ in "ab")
        for name, found, true in (
            ("mean", stats.mean(tally(a)), truth),
            ("paired", stats.paired(tally(y - x for x, y in zip(a, b, strict=True))), 0),
            ("unpaired", stats.unpaired(tally(a), tally(b)), 0),
        ):
            held[name] += found.low <= true <= found.high
    assert min(held.values()) / 400 > 0.92


def test_intervals_are_neither_empty_nor_useless():
    assert stats.mean(tally([1] * 10)) == pytest.approx((1, 0.679, 1), abs=0.001)
    assert stats.mean(tally([0, 1] * 500)) == pytest.approx((0.5, 0.469, 0.531), abs=0.001)
    assert stats.mean(tally([0.8] * 10)).value == 0.8
    assert stats.paired(tally([0.01] * 30)).low > 0


@pytest.mark.parametrize("unchanged", [0, 94])
def test_six_changes_one_way_are_the_fewest_that_count_as_in_a_sign_test(unchanged):
    assert stats.paired(tally([1] * 5 + [0] * unchanged)).low < 0
    assert stats.paired(tally([1] * 6 + [0] * unchanged)).low > 0


def rows(bad, key="id"):
    return [(BAD if n in bad else GOOD) | {key: f"Return window {'x' * n}?"} for n in range(30)]


@pytest.mark.parametrize("key", ["id", "question"])
def test_rows_pair_up_in_any_order(key):
    metrics = ["faithfulness", "hallucination_rate"]
    a, b = evaluate(rows({0}, key), metrics), evaluate(rows(range(11), key)[::-1], metrics)
    found = compare(a, b, worst=3)
    assert found.differences["faithfulness"].difference == pytest.approx(-1 / 3)
    assert [found.differences[name].outcome for name in metrics] == ["worse", "worse"]
    assert (found.worse_rows, len(found.worse)) == (10, 3)
    assert found.worse[0].changes == {"faithfulness": (1, 0), "hallucination_rate": (0, 1)}
    assert [compare(b, a).differences[name].outcome for name in metrics] == ["better", "better"]


def test_noise_is_called_noise(cli):
    a, b = saved("a.jsonl", rows({1})), saved("b.jsonl", rows({2, 3}))
    cli("eval", a, "--save", "old")
    cli("eval", b, "--save", "new")
    done = cli("compare", "old", "new")
    assert "could be noise" in done.out
    assert "2 rows got worse" in done.out
    of_runs, of_files = (cli("compare", *pair, "--json").json for pair in (("old", "new"), (a, b)))
    assert of_runs["metrics"] == of_files["metrics"]
    assert cli("compare", "old", "new", "--k", "3").code == 2


def test_a_lost_score_is_shown_and_not_averaged():
    a, b = (evaluate([GOOD, last], "faithfulness") for last in (BAD, DECLINED))
    found = compare(a, b)
    assert found.differences["faithfulness"][:3] == (1, 1, 0)
    assert (found.lost, found.worse[0].changes) == (
        {"faithfulness": 1, "coverage": 1},
        {"faithfulness": (0, None), "coverage": (1, None)},
    )


def test_runs_of_two_releases_come_with_a_caution(cli, monkeypatch):
    evaluate([GOOD], "faithfulness", save="old")
    monkeypatch.setattr("rag_guard.evaluation.engine.version", lambda name: "99")
    evaluate([GOOD], "faithfulness", save="new")
    assert "scored with different rag_guard" in cli("compare", "old", "new").out
    assert not compare("old", "old").cautions


def test_what_cannot_be_compared():
    row = {"retrieved_ids": ["a"], "relevant_ids": ["a"]}
    with pytest.raises(InputError, match="measured in two ways"):
        compare(evaluate([row], "mrr", k=1), evaluate([row], "mrr", k=5))
    with pytest.raises(InputError, match="no row in common"):
        compare(evaluate([GOOD]), evaluate([GOOD | {"question": "Why?"}]))


def test_assignment_is_stable_weighted_and_fresh_for_each_experiment():
    def assigned(variants, **options):
        return [assign_variant(f"user-{n}", variants, **options) for n in range(4000)]

    usual = assigned(["a", "b"])
    assert "".join(usual[:12]) == "aabbabbbabbb"
    assert usual == assigned(["b", "a"])
    assert assigned({"a": 9, "b": 1, "c": 0}).count("b") == pytest.approx(400, abs=60)
    same = sum(x == y for x, y in zip(usual, assigned(["a", "b"], experiment="2"), strict=True))
    assert same == pytest.approx(2000, abs=120)
    for arguments in ((None, ["a"]), ("u", []), ("u", "ab"), ("u", {"a": -1, "b": 2})):
        with pytest.raises(InputError):
            assign_variant(*arguments)


def test_live_variants_count_each_user_once_and_zero_as_data(cli, database, make_guard):
    guard = make_guard()
    for user in range(8):
        for variant, row in (("old", GOOD), ("new", BAD)):
            verdict = guard.check(**row, user_id=f"{variant}{user}", variant=variant)
            guard.feedback(verdict.id, helpful=row is GOOD)
    for _ in range(10):
        guard.check(**GOOD, user_id="busy", variant="new")
    for user, variant in (("both", "old"), ("both", "new"), (None, "old")):
        guard.check(**BAD, user_id=user, variant=variant)
    guard.check(**DECLINED, user_id="old0", variant="old")

    found = cli("compare", "old", "new", "--live", "--json", "--days", "1").json
    faithfulness = found["metrics"]["faithfulness"]
    assert (faithfulness["a"], faithfulness["b"]) == (1, pytest.approx(1 / 9))
    for name in ("faithfulness", "hallucination_rate", "blocked", "helpful"):
        assert found["metrics"][name]["outcome"] == "worse"
    assert found["metrics"]["answered"]["a"] == 7.5 / 8
    assert (found["users"], found["answers"]) == ({"old": 8, "new": 9}, {"old": 9, "new": 18})
    assert (found["users_in_both"], found["answers_without_user"]) == (1, 1)
    assert "1 user who got both" in cli("compare", "old", "new", "--live").out
    assert "there are: new, old" in cli("compare", "old", "typo", "--live").err


def test_one_busy_user_proves_nothing(cli, guard):
    for _ in range(20):
        guard.check(**GOOD, user_id="1", variant="a")
        guard.check(**BAD, user_id="2", variant="b")
    found = cli("compare", "a", "b", "--live", "--json").json
    assert found["metrics"]["faithfulness"]["outcome"] == "could be noise"
