"""Claims that the scorer read and could not decide."""

import pytest

from tests.core.doubles import ASKED, ByWord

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
