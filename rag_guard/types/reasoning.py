"""Finding the reasoning that some models write into their reply, between tags.

Reasoning is not checked. So an answer has some only if it starts with it, and a tag that is
quoted or spoken of hides nothing.
"""

from __future__ import annotations

import re

_NAME = "(?i:think|thinking|thought|reasoning|scratchpad)"
TAG = re.compile(rf"</?{_NAME}>")
_NOT_SPOKEN_OF = r"""(?! [a-z]|[`'"”’.,;:)])"""
_LEADING = re.compile(rf"\s*<({_NAME})>(?! [a-z]).*?(?:</\1>|\Z)", re.DOTALL)
# Where the chat template writes the opening tag, the reply has only the closing one.
_CLOSING = re.compile(
    rf"""(?:[^\s`'"“‘(:]|[.!?。] |[^\s:：]\s{{0,8}}\n)</{_NAME}>{_NOT_SPOKEN_OF}(?=\s*\S)"""
)
_LATER = re.compile(rf"```|~~~|(?<=[\n.!?。>])<({_NAME})>(?! [a-z])")
_LOOK_BACK = 10


def reasoning_length(answer: str) -> int:
    """The length of the reasoning that `answer` starts with."""
    end = _lone_closing(answer)
    while block := _LEADING.match(answer, end):
        end = block.end()
    return end


def reasoning_spans(answer: str) -> list[tuple[int, int]]:
    """Where the reasoning is: at the start, and in closed blocks between parts of the reply."""
    position = reasoning_length(answer)
    spans = [(0, position)] if position else []
    while spans and (opening := _LATER.search(answer, position)):
        closing = f"</{opening[1]}>" if opening[1] else opening[0]
        if (found := answer.find(closing, opening.end())) < 0:
            break
        position = found + len(closing)
        if opening[1]:
            spans.append((opening.start(), position))
    return spans


def without_reasoning(answer: str) -> str:
    """`answer` with its reasoning blanked, since drafts and doubts are no claims. Offsets hold.

    Reasoning is a block of `<think>`, `<thinking>`, `<thought>`, `<reasoning>` or `<scratchpad>` at
    the start, any closed block after such a start, or the text before a lone closing tag. A stream
    cannot know that a lone closing tag will come, so use `stream="answer"` with a model that writes
    one.
    """
    parts: list[str] = []
    position = 0
    for start, end in reasoning_spans(answer):
        parts += answer[position:start], "\n" * (end - start)
        position = end
    return "".join(parts) + answer[position:]


def _lone_closing(answer: str) -> int:
    tag = TAG.search(answer)
    if not tag or answer.count("`", 0, tag.start()) % 2 or answer.count("~~~", 0, tag.start()) % 2:
        return 0
    found = _CLOSING.search(answer, max(0, tag.start() - _LOOK_BACK))
    return tag.end() if found and found.end() == tag.end() else 0
