"""Claims that the scorer read and could not decide."""

from statistics import fmean

import pytest

from rag_guard.monitoring.prometheus import exposition
from rag_guard.store import Store
from rag_guard.store.browse import Filter, browse
from rag_guard.store.sampling import BackgroundSample, ticket
from tests.core.doubles import ASKED, ByWord, Collect, scoring

OPEN = "One is so. Two is PERHAPS so."
MIXED = "One is so. Two is PERHAPS so. Three is FALSE."


@pytest.fixture
def guard_with(make_guard):
    return lambda **settings: make_guard(inline=ByWord(), off_topic=False, **settings)


def test_an_undecided_answer_passes_by_default_and_says_how_much_was_decided(guard_with):
    guard = guard_with()
    verdict = guard.check(**ASKED, answer=OPEN)
    assert (verdict.action, verdict.text, verdict.reasons) == ("pass", OPEN, [])
    told = verdict.summary()
    assert (told["grounding"], told["faithfulness"], told["coverage"]) == ("undecided", 1, 0.5)
    assert guard.queue.pending() == []


@pytest.mark.parametrize("choice", ["flag", "block"])
def test_on_undecided_acts_and_says_why(guard_with, choice):
    guard = guard_with(on_undecided=choice)
    verdict = guard.check(**ASKED, answer=OPEN)
    assert (verdict.action, verdict.text == OPEN) == (choice, choice == "flag")
    assert verdict.reasons == [
        f'some claims are undecided, and on_undecided is "{choice}"',
        "undecided: it is reworded",
    ]
    (item,) = guard.queue.pending()
    assert (item.reason, item.reasons) == ("undecided", verdict.reasons)
    assert guard.check(**ASKED, answer="One is so.").action == "pass"


def test_it_applies_beside_a_milder_fault(guard_with):
    answer = "One is DOUBTFUL. Two is PERHAPS so."
    assert guard_with().check(**ASKED, answer=answer).action == "flag"
    assert guard_with(on_undecided="block").check(**ASKED, answer=answer).action == "block"


def test_a_flag_for_the_risk_of_undecided_claims_has_a_reason(guard_with):
    verdict = guard_with(flag_at=0.1).check(**ASKED, answer=OPEN)
    assert (verdict.action, verdict.reasons) == ("flag", ["undecided: it is reworded"])


def test_it_is_part_of_the_settings_version(guard_with):
    versions = set()
    for choice in ("pass", "pass", "flag", "block"):
        guard = guard_with(on_undecided=choice)
        versions.add(
            guard.get(guard.check(**ASKED, answer=OPEN).id).assessments[0].settings_version
        )
    assert len(versions) == 3


@pytest.mark.parametrize(
    ("choice", "left"), [("pass", OPEN), ("flag", OPEN), ("block", "One is so.")]
)
def test_trim_keeps_what_is_undecided_unless_that_is_blocked(guard_with, choice, left):
    guard = guard_with(on_block="trim", on_undecided=choice)
    verdict = guard.check(**ASKED, answer=MIXED)
    assert (verdict.served, verdict.text) == ("repaired", left)
    with guard.stream(iter(MIXED), **ASKED) as stream:
        assert "".join(stream).strip() == left


@pytest.mark.parametrize("choice", ["pass", "flag", "block"])
def test_a_retry_names_and_refuses_undecided_claims_only_if_they_are_blocked(guard_with, choice):
    notes = []
    guard = guard_with(on_block="retry", on_undecided=choice)
    verdict = guard.check(**ASKED, answer=MIXED, regenerate=lambda n: notes.append(n) or OPEN)
    assert verdict.served == ("fallback" if choice == "block" else "repaired")
    named = '"Two is PERHAPS so." (could not be verified: it is reworded' in notes[0]
    assert named == (choice == "block")
    assert "on_undecided" not in notes[0]


@pytest.mark.parametrize("choice", ["pass", "flag"])
def test_a_stream_releases_undecided_sentences_as_they_come(guard_with, choice):
    answer = "Two is PERHAPS so. One is so. Three is so. Four is so."
    tokens = iter(answer)
    with guard_with(on_undecided=choice).stream(tokens, **ASKED) as stream:
        pieces = iter(stream)
        first = next(pieces)
        assert "PERHAPS" in first
        assert tokens.__length_hint__() > 0
        assert first + "".join(pieces) == answer
    assert (stream.verdict.action, stream.verdict.coverage) == (choice, 0.75)


@pytest.mark.parametrize("after", ["", " Three is so. Four is so."])
def test_a_stream_stops_before_an_undecided_sentence_that_is_blocked(guard_with, after):
    with guard_with(on_undecided="block").stream(iter(OPEN + after), **ASKED) as stream:
        served = "".join(stream)
    assert served.startswith("One is so.")
    assert "PERHAPS" not in served
    assert (stream.verdict.action, stream.verdict.served) == ("block", "partial")


def test_it_is_stored_counted_found_and_sent(database, guard_with):
    sink = Collect()
    guard = guard_with(sinks=[sink])
    answers = (OPEN, "All is PERHAPS so.", "One is so.", MIXED)
    ids = [guard.check(**ASKED, answer=answer).id for answer in answers]
    assert guard.flush()
    stored = [guard.get(id) for id in ids]
    shares = [(1, 0.5), (None, 0), (1, 1), (0.5, 2 / 3)]
    assert [(record.faithfulness, record.coverage) for record in stored] == shares
    assert stored[0].assessments[0].coverage == 0.5
    sent = {(score.record_id, score.name): score.value for score in sink.scores}
    assert [(sent.get((id, "faithfulness")), sent[id, "coverage"]) for id in ids] == shares

    rates = guard.status().last_hour
    assert (rates.undecided, rates.undecided_rate) == (2, 0.5)
    assert (rates.faithfulness, rates.coverage) == pytest.approx((2.5 / 3, (1.5 + 2 / 3) / 4))
    for wanted in (Filter(grounding="undecided"), Filter(max_coverage=0.5)):
        assert {row.id for row in browse(Store(database), wanted).rows} == set(ids[:2])
    metrics = exposition(Store(database), guard.settings)[0].decode()
    assert 'rag_guard_undecided_total{guard="default"} 2.0' in metrics
    assert 'rag_guard_coverage_count{guard="default"} 4.0' in metrics


def test_alerts_watch_coverage_and_name_it_beside_faithfulness(guard_with):
    few = {"min_answers": 1}
    rules = {
        "low_faithfulness": few,
        "thin": {"metric": "coverage", "below": 0.8, **few},
        "open": {"metric": "undecided_rate", "above": 0.2, **few},
    }
    guard = guard_with(alerts=rules)
    for answer in (MIXED, "All is PERHAPS so."):
        guard.check(**ASKED, answer=answer)
    alerts = {alert.rule: alert for alert in guard.status().alerts}
    assert (alerts["thin"].value, alerts["open"].value) == pytest.approx((1 / 3, 0.5))
    assert alerts["low_faithfulness"].coverage == pytest.approx(1 / 3)
    assert alerts["low_faithfulness"].text.endswith("0.50, below 0.70, at a coverage of 0.33.")


@pytest.mark.parametrize("rate", [0, 0.1, 0.6, 1])
@pytest.mark.parametrize("of_ten", [0, 1, 8, 10])
def test_the_sample_costs_its_rate_however_many_answers_are_undecided(rate, of_ten):
    sample = BackgroundSample()
    chances = [sample.chance(rate, undecided=n % 10 < of_ten) for n in range(3_000)]
    assert fmean(chances) == pytest.approx(rate, rel=0.01)
    assert all(0 < chance <= 1 for chance in chances) if rate else not any(chances)
    if rate in (0, 1) or of_ten in (0, 10):
        assert set(chances) == {rate}
    elif rate == 0.1:
        assert chances[-10] == pytest.approx(4 * chances[-1])


def test_the_sample_follows_the_recorded_chances(guard_with):
    guard = guard_with(background=scoring(0.1), sample_rate=0.3)
    answers = [OPEN, "One is so."] * 150
    ids = [guard.check(**ASKED, answer=answer, id=str(n)).id for n, answer in enumerate(answers)]
    assert guard.flush()
    records = [guard.get(id) for id in ids]
    assert [record.sample_chance for record in records[-2:]] == pytest.approx([0.48, 0.12], 0.01)
    drawn = [record for record in records if record.background]
    assert drawn == [each for each in records if ticket(each.id, "sample") < each.sample_chance]
    assert sum(record.answer == OPEN for record in drawn) > 0.7 * len(drawn)
    assert sum(1 / record.sample_chance for record in drawn) == pytest.approx(300, rel=0.25)
