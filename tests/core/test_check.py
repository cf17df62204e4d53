import asyncio
import pickle
import re

import pytest
import uvloop
from pydantic import BaseModel

from rag_guard import AnswerBlocked, Assessment, Claim, InputError, Passage
from rag_guard.check.limits import MAX_ANSWER
from tests.core.doubles import ASKED, PASSAGE, RIGHT, WRONG, ByWord, Calls, Held, fail, scoring


def rules(verdict):
    return [finding.rule for finding in verdict.findings]


def test_a_supported_answer_is_served_unchanged(guard):
    verdict = guard.check(**ASKED, answer=RIGHT)
    assert (verdict.action, verdict.served, verdict.grounding) == ("pass", "original", "supported")
    assert (verdict.text, verdict.faithfulness) == (RIGHT, 1)
    (evidence,) = verdict.claims[0].evidence
    assert PASSAGE[evidence.start : evidence.end] == RIGHT


def test_a_wrong_number_is_blocked_with_its_reason(guard):
    verdict = guard.check(**ASKED, answer="The window is 60 days.")
    assert (verdict.action, verdict.served) == ("block", "fallback")
    assert verdict.text == guard.settings.fallback_text
    assert verdict.claims[0].status == "contradicted"
    assert verdict.reasons == ["says 60 days; passage 1 says 30 days"]


@pytest.mark.parametrize("contexts", [[PASSAGE], [], None])
@pytest.mark.parametrize(
    ("answer", "grounding"),
    [("Hello! How can I help you today?", "no_claims"), ("I don't know.", "abstained")],
)
def test_an_answer_without_claims_passes_unscored(make_guard, answer, grounding, contexts):
    guard = make_guard(min_length=100, min_faithfulness=0.9, min_relevancy=0.9)
    verdict = guard.check(question=ASKED["question"], answer=answer, contexts=contexts)
    assert (verdict.action, verdict.grounding, verdict.faithfulness) == ("pass", grounding, None)


def test_a_right_one_word_answer_passes(guard):
    asked = {"question": "What is the capital of Peru?", "contexts": "Lima is the capital of Peru."}
    assert guard.check(**asked, answer="Lima").action == "pass"


@pytest.mark.parametrize("answer", ["", " \n", None, "\u200b", "<think>It is 30 days"])
def test_an_empty_answer_is_blocked(guard, answer):
    verdict = guard.check(**ASKED, answer=answer)
    assert (verdict.action, rules(verdict), verdict.risk) == ("block", ["empty"], None)


def test_reasoning_is_no_claim(guard):
    answer = f"<think>Was it 60 days? Or 90 days.</think>\n{RIGHT}"
    verdict = guard.check(**ASKED, answer=answer)
    assert (verdict.action, verdict.text) == ("pass", answer)
    assert answer[verdict.claims[0].start : verdict.claims[0].end] == RIGHT


def test_nothing_retrieved_differs_from_not_captured(guard):
    nothing = guard.check(question="How long?", answer=RIGHT, contexts=[])
    assert (nothing.action, nothing.grounding) == ("block", "unsupported")
    assert "no_passages" in rules(nothing)
    unknown = guard.check(question="How long?", answer=RIGHT, contexts=None)
    assert (unknown.action, unknown.grounding, unknown.risk) == ("flag", "unchecked", None)
    assert unknown.cause == "the context was not captured"


@pytest.mark.parametrize("limit", [{"max_length": 10}, {"min_length": 100}])
def test_length_flags(make_guard, limit):
    verdict = make_guard(**limit).check(**ASKED, answer=RIGHT)
    assert (verdict.action, verdict.text, rules(verdict)) == ("flag", RIGHT, ["length"])


def test_off_topic_flags(guard):
    answer = "The cafeteria serves vegetarian lunches on weekdays in the north building."
    verdict = guard.check(question=ASKED["question"], answer=answer, contexts=[answer])
    assert (verdict.action, rules(verdict)) == ("flag", ["off_topic"])


class Window(BaseModel):
    days: int


@pytest.mark.parametrize("form", [Window, re.compile(r"^\{"), r"^\{"])
def test_a_broken_format_blocks(make_guard, form):
    guard = make_guard(format=form, inline=ByWord(), off_topic=False)
    assert guard.check(**ASKED, answer='{"days": 30}').action == "pass"
    broken = guard.check(**ASKED, answer=RIGHT)
    assert (broken.action, rules(broken)) == ("block", ["format"])


@pytest.mark.parametrize(
    ("risk", "settings", "action"),
    [
        (0.49, {}, "pass"),
        (0.5, {}, "flag"),
        (0.9, {}, "block"),
        (0.3, {"block_at": 0.2}, "block"),
        (0.92, {"flag_at": 0.95}, "pass"),
        (0.3, {"flag_at": {"calls": 0.3}}, "flag"),
        (0.3, {"min_faithfulness": 0.8}, "flag"),
        (0.3, {"min_relevancy": 0.8}, "pass"),
    ],
)
def test_thresholds(make_guard, risk, settings, action):
    guard = make_guard(inline=scoring(risk), **settings)
    assert guard.check(**ASKED, answer=RIGHT).action == action


@pytest.mark.parametrize(
    ("status", "action"),
    [("contradicted", "block"), ("unsupported", "flag"), ("unchecked", "flag")],
)
def test_without_a_risk_the_claims_decide(make_guard, status, action):
    claims = [Claim(text=RIGHT, start=0, end=len(RIGHT), status=status)]
    guard = make_guard(inline=Calls(lambda _: Assessment.of(claims)))
    assert guard.check(**ASKED, answer=RIGHT).action == action


def test_observe_mode_records_the_block_and_serves_the_answer(make_guard):
    guard = make_guard(mode="observe", on_block="raise")
    verdict = guard.check(**ASKED, answer=WRONG)
    assert (verdict.action, verdict.served, verdict.text) == ("block", "original", WRONG)
    assert [item.id for item in guard.queue.pending()] == [verdict.id]


def test_raise_carries_the_verdict_and_quotes_nothing(make_guard):
    with pytest.raises(AnswerBlocked) as caught:
        make_guard(on_block="raise").check(**ASKED, answer=WRONG)
    assert (caught.value.verdict.served, caught.value.verdict.text) == ("nothing", "")
    assert "60 days" not in f"{caught.value} {caught.value!r}"
    assert pickle.loads(pickle.dumps(caught.value)).verdict == caught.value.verdict


@pytest.mark.parametrize("score", [fail, lambda _: None, lambda _: 0.3, lambda _: exit(3)])
def test_a_broken_scorer_gives_unchecked_and_no_score(make_guard, score, caplog):
    verdict = make_guard(inline=Calls(score)).check(**ASKED, answer=RIGHT)
    assert (verdict.action, verdict.grounding, verdict.text) == ("flag", "unchecked", RIGHT)
    assert (verdict.risk, verdict.faithfulness) == (None, None)
    assert "private words" not in caplog.text + verdict.cause


def test_a_broken_scorer_lets_nothing_through_that_quick_would_stop(make_guard):
    verdict = make_guard(inline=Calls(fail)).check(**ASKED, answer=WRONG)
    assert (verdict.action, verdict.risk) == ("block", None)


def test_a_late_scorer_can_fail_closed(make_guard):
    held = Held()
    guard = make_guard(inline=held, deadline=0.1, on_unchecked="block")
    verdict = guard.check(**ASKED, answer=RIGHT)
    held.go.set()
    assert (verdict.action, verdict.cause) == ("block", "the check missed its deadline")


def test_an_answer_past_the_limit_never_reaches_the_scorer(make_guard):
    scorer, answer = ByWord(), "a" * (MAX_ANSWER + 1)
    guard = make_guard(inline=scorer)
    verdict = guard.check(question="?", answer=answer, contexts=[PASSAGE])
    assert (verdict.grounding, verdict.text, scorer.seen) == ("unchecked", answer, [])
    assert "answer is longer" in guard.get(verdict.id).cause


@pytest.mark.parametrize(
    "contexts",
    [PASSAGE, (PASSAGE,), iter([PASSAGE]), [Passage(text=PASSAGE)], [{"text": PASSAGE}]],
)
def test_contexts_in_any_form(guard, contexts):
    verdict = guard.check(answer=RIGHT, contexts=contexts)
    assert guard.get(verdict.id).contexts == (Passage(text=PASSAGE),)


@pytest.mark.parametrize(
    ("wrong", "named"),
    [({"answer": 3}, "answer"), ({"contexts": [3]}, "contexts"), ({"history": [3]}, "history")],
)
def test_a_wrong_argument_is_named(guard, wrong, named):
    with pytest.raises(InputError, match=named):
        guard.check(**{**ASKED, "answer": RIGHT, **wrong})


def test_a_failing_listener_never_reaches_the_caller(guard):
    assert guard.check(**ASKED, answer=RIGHT, on_verdict=fail).text == RIGHT


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_acheck_leaves_the_loop_free(make_guard, run):
    held = Held()
    guard = make_guard(inline=held, deadline=30)

    async def main():
        check = asyncio.ensure_future(guard.acheck(**ASKED, answer=RIGHT))
        await asyncio.to_thread(held.entered.wait)
        held.go.set()  # Reached only if the loop runs while the scorer waits.
        return await check

    assert run(main()).grounding == "supported"


async def test_concurrent_checks_keep_to_their_own_passages(guard):
    def check(n):
        fact = f"The price of the kettle is {n + 10} euros."
        return guard.acheck(answer=fact, contexts=fact, id=str(n))

    verdicts = await asyncio.gather(*map(check, range(200)))
    assert {verdict.action for verdict in verdicts} == {"pass"}
    assert guard.flush()
    assert all(f" {n + 10} " in guard.get(str(n)).contexts[0].text for n in range(200))
