"""Reasoning between tags is no claim, and a tag in the reply hides nothing."""

import pytest

from rag_guard.types.reasoning import without_reasoning

RIGHT = "Shoes can be returned within 30 days."
WRONG = "Shoes can be returned within 60 days."
ASKED = {"question": "How long can I return shoes?", "contexts": [RIGHT]}
REASONING = [
    f"<thinking>{WRONG} No.</thinking>\n",
    f"<reasoning>\n{WRONG}\n```\n</reasoning>",
    f"<think>Hm.</think>\n<think>{WRONG}</think>\n\n",
    f"{WRONG} No, wait.\n</think>\n\n",
    f"{WRONG}</think>",
]
QUOTED = [
    f"{WRONG} Close it with </think> and go on.",
    f"{WRONG} It ends in `</think>`. Thanks!",
    f"{WRONG} It ends in </think>\nThanks!",
    f"{WRONG} The tag is:\n</think>\nThanks!",
    f"{WRONG}\n```\nHm.\n</think>\n```\nThanks!",
    f"{WRONG}</think>",
    f"Like this.\n<think>\n{WRONG}\n</think>\nThanks!",
    f"<think> opens it. {WRONG} </think> closes it.",
    f"<think>Hm.</think>Like this.\n```\n<think>{WRONG}</think>\n```",
    f"<think>Hm.</think>{RIGHT}\n<think>{WRONG}",
]


@pytest.mark.parametrize("reasoning", REASONING)
def test_only_the_reply_is_checked(guard, reasoning):
    assert guard.check(**ASKED, answer=reasoning + RIGHT).action == "pass"
    assert guard.check(**ASKED, answer=reasoning + WRONG).action == "block"


@pytest.mark.parametrize("answer", QUOTED)
def test_a_quoted_tag_hides_nothing(answer):
    assert WRONG in without_reasoning(answer)


@pytest.mark.parametrize("reasoning", REASONING)
def test_trimming_drops_the_reasoning(make_guard, reasoning):
    verdict = make_guard(on_block="trim").check(**ASKED, answer=f"{reasoning}{WRONG} {RIGHT}")
    assert verdict.text == RIGHT


@pytest.mark.parametrize("reasoning", REASONING[:3])
def test_a_stream_passes_blocks_between_the_parts_of_its_reply(guard, reasoning):
    answer = f"{reasoning}{RIGHT}\n<think>{WRONG} No. Not so.</think>\n{RIGHT}"
    stream = guard.stream(iter(answer), **ASKED)
    assert "".join(stream) == answer
    assert stream.verdict.action == "pass"


@pytest.mark.parametrize("start", [f"{RIGHT} ", f"{RIGHT} {RIGHT} {RIGHT}\n"])
@pytest.mark.parametrize(
    "rest", [f"{WRONG}</think>{RIGHT} Bye!", f"{WRONG}</think>\nBye!", f"<think>\n\n\n{WRONG} Bye!"]
)
def test_a_tag_late_in_a_stream_lets_no_claim_out_unchecked(guard, start, rest):
    assert WRONG not in "".join(guard.stream(iter(start + rest), **ASKED))
