import pytest

from tests.core.doubles import ASKED, RIGHT, WRONG, ByWord, fail


@pytest.mark.parametrize(
    ("answer", "left"),
    [
        ("One is so. Two is FALSE. Three is so.", "One is so. Three is so."),
        ("One is FALSE.\n\nTwo is so.", "Two is so."),
        ("One is so.\n\nTwo is FALSE.\n\nThree is so.", "One is so.\n\nThree is so."),
        ("Steps:\n- one\n- FALSE two\n- three", "Steps:\n- one\n- three"),
        ("- One is FALSE. Two is so.\n- three", "- Two is so.\n- three"),
        ("1. one\n2. FALSE two\n3. three", "1. one\n2. three"),
        ("One is so.\n\n## More\n\nSteps:\n- FALSE one", "One is so."),
        ("- FALSE parent\n  - child\n- other", "- other"),
        ("**One is so. Two is FALSE.**", "One is so."),
        ("* *One is so. Two is FALSE.*", "* One is so."),
        ("_One is FALSE. Set max_size._", "Set max_size."),
        ("One is FALSE.\n\n```\na()\n\n\nb()\n```", "```\na()\n\n\nb()\n```"),
        ("|a|b|\n|-|-|\n|1|FALSE|\n|3|4|", "|a|b|\n|-|-|\n|3|4|"),
        ("One is so.\n\n|a|b|\n|-|-|\n|1|FALSE|", "One is so."),
        ("One is so.\n\n```py\nx = 1\nFALSE()\n```\n\nTwo is so.", "One is so.\n\nTwo is so."),
        ("一是对的。二是FALSE。三是对的。", "一是对的。三是对的。"),
    ],
)
def test_trim_leaves_valid_markdown(make_guard, answer, left):
    guard = make_guard(inline=ByWord(), on_block="trim", off_topic=False)
    verdict = guard.check(**ASKED, answer=answer)
    assert (verdict.text, verdict.action, verdict.served) == (left, "block", "repaired")
    record = guard.get(verdict.id)
    assert (record.answer, record.assessments[1].answer) == (answer, left)


@pytest.mark.parametrize("answer", [WRONG, f"Sure! {WRONG} Anything else?", ""])
def test_trim_falls_back_when_nothing_useful_remains(make_guard, answer):
    assert make_guard(on_block="trim").check(**ASKED, answer=answer).served == "fallback"


def test_retry_names_the_fault_and_records_both_attempts(make_guard):
    notes = []
    guard = make_guard(on_block="retry")
    verdict = guard.check(**ASKED, answer=WRONG, regenerate=lambda n: notes.append(n) or RIGHT)
    assert (verdict.text, verdict.served) == (RIGHT, "repaired")
    (note,) = notes
    assert WRONG in note
    assert "passage 1 says 30 days" in note
    first, second = guard.get(verdict.id).assessments
    assert (first.action, second.action, second.answer) == ("block", "pass", RIGHT)


@pytest.mark.parametrize("regenerate", [None, fail, lambda: WRONG, lambda: None, lambda: 7])
def test_retry_falls_back(make_guard, regenerate):
    verdict = make_guard(on_block="retry").check(**ASKED, answer=WRONG, regenerate=regenerate)
    assert verdict.served == "fallback"


async def test_retry_awaits_and_takes_new_passages(make_guard):
    async def regenerate():
        return WRONG, [WRONG]

    guard = make_guard(on_block="retry")
    verdict = await guard.acheck(**ASKED, answer=WRONG, regenerate=regenerate)
    assert verdict.served == "repaired"
    assert guard.get(verdict.id).assessments[1].contexts[0].text == WRONG
