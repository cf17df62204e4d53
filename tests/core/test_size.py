"""Size is no way past the check, and a stream does no work twice."""

import itertools
import re

import pytest

from rag_guard.check import evidence, limits
from rag_guard.check.limits import MAX_ANSWER, MAX_CONTEXT, MAX_PASSAGES
from rag_guard.scorers.quick import examination, sources
from rag_guard.scorers.text import passages
from tests.core.doubles import ASKED, PASSAGE, RIGHT, WRONG

QUESTION = ASKED["question"]
NOISE = "Herons nest on the marsh, where wardens count their eggs in spring. "
INVENTED = "Write to help@fern.example for a gift voucher."
FACTS = [
    RIGHT,
    "Refunds are paid to the original card.",
    "Exchanges are free in every branch.",
    "Gift wrapping costs $4.",
    "Parcels leave the warehouse on Fridays.",
]


def words(text):
    return re.findall(r"\S+\s*", text)


@pytest.fixture
def guard(make_guard):
    return make_guard(mode="enforce", deadline=60)


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(given) or function(*given))
    return calls


def test_a_long_question_and_history_are_cut(guard):
    long = "Hello. " + NOISE * (MAX_ANSWER // 60) + QUESTION
    verdict = guard.check(question=long, answer=WRONG, contexts=[PASSAGE], history=[long] * 3)
    record = guard.get(verdict.id)
    assert verdict.action == "block"
    for text in (record.question, record.history[0].content):
        assert (text[:6], text[-len(QUESTION) :]) == ("Hello.", QUESTION)
        assert len(text) <= MAX_ANSWER


def test_a_huge_message_does_not_crowd_out_the_sources(guard):
    typed = {"role": "user", "content": "I " + "a" * MAX_CONTEXT + f" {QUESTION}"}
    verdict = guard.check(messages=[typed], contexts=[PASSAGE], answer=INVENTED)
    assert verdict.action == "block"


@pytest.mark.parametrize("streamed", [False, True])
def test_long_reasoning_is_cut_and_the_answer_is_checked(make_guard, streamed):
    guard = make_guard(mode="enforce", deadline=60, on_block="trim")
    long = NOISE * (MAX_ANSWER // 60)
    answer = f"<think>{long}</think>{FACTS[1]}\n<thought>{long}</thought>\n{WRONG}"
    if streamed:
        stream = guard.stream([answer[:500], answer[500:]], **ASKED)
        text, verdict = "".join(stream), stream.verdict
    else:
        verdict = guard.check(**ASKED, answer=answer)
        text = verdict.text
    assert (verdict.action, text.strip()) == ("block", FACTS[1])
    assert [answer[claim.start : claim.end] for claim in verdict.claims] == [FACTS[1], WRONG]
    assert [answer[slice(*mark)] for mark in verdict.claims[1].marks] == ["60 days"]
    record = guard.get(verdict.id)
    assert [record.answer[claim.start : claim.end] for claim in record.claims] == [FACTS[1], WRONG]
    assert record.exchange().answer.split() == f"{FACTS[1]} {WRONG}".split()


def test_a_sound_answer_is_served_with_all_its_reasoning(guard):
    answer = f"<think>{NOISE * (MAX_ANSWER // 60)}</think>{RIGHT}"
    verdict = guard.check(**ASKED, answer=answer)
    assert (verdict.grounding, verdict.text) == ("supported", answer)
    assert guard.get(verdict.id).text.endswith(RIGHT)


@pytest.mark.parametrize("streamed", [False, True])
def test_past_the_limit_the_relevant_passages_are_checked_under_their_numbers(guard, streamed):
    given = {"question": QUESTION, "contexts": [*[NOISE] * MAX_PASSAGES, PASSAGE, NOISE]}
    if streamed:
        stream = guard.stream(words(f"{WRONG} {FACTS[1]} That is all there is to it."), **given)
        assert WRONG not in "".join(stream)
    verdict = stream.verdict if streamed else guard.check(**given, answer=WRONG)
    assert verdict.action == "block"
    assert verdict.claims[0].reason == f"says 60 days; passage {MAX_PASSAGES + 1} says 30 days"
    kept = guard.get(verdict.id).contexts
    assert kept[MAX_PASSAGES].text == PASSAGE
    assert sum(passage.readable for passage in kept) < 20


def test_past_the_limit_a_claim_without_evidence_is_undecided(guard):
    assert guard.check(**ASKED, answer=INVENTED).action == "block"
    endless = itertools.chain([PASSAGE], itertools.repeat("Eggs."))
    verdict = guard.check(question=QUESTION, answer=f"{RIGHT} {INVENTED}", contexts=endless)
    assert [claim.status for claim in verdict.claims] == ["supported", "undecided"]
    assert verdict.action == "pass"


def test_of_a_passage_past_the_limit_the_relevant_part_is_kept(guard):
    half = NOISE * (MAX_CONTEXT // 130)
    verdict = guard.check(question=QUESTION, answer=WRONG, contexts=[f"{half}{PASSAGE} {half}"])
    text, place = guard.get(verdict.id).contexts[0].text, verdict.claims[0].evidence[0]
    assert (verdict.action, text[place.start : place.end]) == ("block", RIGHT)
    assert len(text) < 20_000


@pytest.mark.parametrize("noise", [0, 300_000])
def test_a_stream_reads_its_messages_and_each_passage_once(guard, monkeypatch, noise):
    answer = " ".join(FACTS)
    contexts = [f"{answer} Size {noise}.", *(f"{n} {NOISE * 100}" for n in range(noise // 7000))]
    given = {"contexts": contexts, "messages": [{"role": "user", "content": QUESTION}]}
    work = [
        counted(monkeypatch, evidence, "read"),
        counted(monkeypatch, sources, "IndexedPassage"),
        counted(monkeypatch, passages, "read_units"),
    ]
    checks = counted(monkeypatch, examination, "value_signals")
    stream = guard.stream(words(answer), **given, refresh=lambda: given)
    assert list(stream) == [*(f"{fact} " for fact in FACTS[:-1]), FACTS[-1]]
    assert [len(calls) for calls in work[:2]] == [1, len(contexts) if noise else 0]
    read = [(decoded.text, section) for decoded, *_, section in work[2]]
    assert 0 < len(read) == len(set(read)) < 4
    # Among many passages, the whole answer may draw in more than one sentence did.
    assert len(FACTS) <= len(checks) <= len(FACTS) * (2 if noise else 1)
    assert stream.verdict.claims == guard.check(**given, answer=answer).claims


def test_a_stream_checks_the_same_words_again_where_they_are_said_of_something_else(guard):
    contexts = ["| Plan | Price |\n|---|---|\n| Basic | $5 |\n| Plus | $9 |"]
    answer = "## Basic\nThe price is $5.\n## Plus\nThe price is $5.\nThat is all there is to it."
    stream = guard.stream(words(answer), contexts=contexts)
    list(stream)
    assert [claim.faulty for claim in stream.verdict.claims][:2] == [False, True]


def test_a_stream_reads_anew_when_its_evidence_changes(guard):
    contexts = [f"{FACTS[1]} {FACTS[2]} {WRONG}"]

    def tokens():
        yield from words(f"{WRONG} {FACTS[1]} {FACTS[2]}")
        contexts[0] = contexts[0].replace(WRONG, RIGHT)

    stream = guard.stream(tokens(), contexts=contexts, refresh=lambda: {"contexts": contexts})
    list(stream)
    assert stream.verdict.claims[0].reason == "says 60 days; passage 1 says 30 days"


def test_one_document_is_searched_as_far_as_the_limit(monkeypatch, guard):
    monkeypatch.setattr(limits, "MAX_CONTEXT", 20_000)
    monkeypatch.setattr(limits, "SEARCHED_CONTEXT", 40_000)
    document = f"{NOISE * (38_000 // len(NOISE))}\n\n{PASSAGE}"
    assert guard.check(question=QUESTION, answer=WRONG, contexts=[document]).action == "block"


def test_the_verdict_says_that_passages_were_left_out(guard):
    verdict = guard.check(
        question=QUESTION, answer=RIGHT, contexts=[PASSAGE, *[NOISE] * MAX_PASSAGES]
    )
    assert (verdict.action, verdict.grounding) == ("pass", "supported")
    assert [finding.rule for finding in verdict.findings] == ["passages_left_out"]
