"""One reply on its way out: its chunks wait here until the guard releases their sentence."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessageChunk

from rag_guard import Guard, Verdict
from rag_guard.integration import TokenFeed, strings_in
from rag_guard_langchain._rewrite import replacement, with_summary, with_words
from rag_guard_langchain._shapes import text_of

TextChunk = str | AIMessageChunk

_REASONING = ("reasoning", "reasoning_content", "thinking", "redacted_thinking")
_READABLE = (*_REASONING, "summary", "content", "text")


class SentenceBuffer:
    """Turns the sentences that pass back into the model's own chunks.

    Reasoning and tool calls wait for the end. With `in_order`, the chunks must add up to a message
    that its provider takes back, so no text overtakes reasoning that can be read.
    """

    def __init__(
        self, guard: Guard, arguments: Callable[[], dict[str, Any]], *, in_order: bool, **known: Any
    ) -> None:
        """`arguments` gives those of a check so far. `known` are `on_block` and `enforce`."""
        self.sent = ""
        self.parts: list[TextChunk] = []
        self._guard, self._in_order, self._enforce = guard, in_order, known["enforce"]
        self._feed = TokenFeed(guard, arguments, **known)
        self._texts: list[str] = []
        self._unsent: deque[TextChunk] = deque()
        self._reasoning: list[AIMessageChunk] = []
        self._waiting = False

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def stopped(self) -> bool:
        """Whether a sentence was blocked."""
        return self._feed.stopped

    def add(self, part: TextChunk) -> bool:
        """Take in a chunk. True if `release` may have something."""
        self.parts.append(part)
        if isinstance(part, AIMessageChunk) and self._enforce:
            part = self._without_reasoning(part)
            self._waiting |= bool(part.tool_call_chunks)
        self._unsent.append(part)
        self._texts.append(token := text_of(part) or "")
        return bool(token) and self._feed.add(token) and not self._waiting

    def release(self) -> TextChunk | None:
        """Check what has come, and return the chunk that may go out. This blocks."""
        if not (piece := self._feed.release()):
            return None
        self.sent += piece
        parts, left = [], len(piece)
        while len(text := text_of(self._unsent[0]) or "") < left:
            parts.append(self._unsent.popleft())
            left -= len(text)
        # The last chunk's other fields may tell of the whole answer, so they stay behind.
        head, self._unsent[0] = _split(self._unsent[0], left)
        return joined([*parts, head])

    def check(self, arguments: dict[str, Any]) -> Verdict:
        """`Guard.check`, for an answer that starts with this text."""
        begun = self._complete(arguments)
        return self._feed.end(**begun) if begun else self._guard.check(**arguments)

    async def acheck(self, arguments: dict[str, Any]) -> Verdict:
        begun = self._complete(arguments)
        return await (self._feed.aend(**begun) if begun else self._guard.acheck(**arguments))

    def break_off(self, arguments: dict[str, Any]) -> None:
        """Record what went out of a reply that will not be finished."""
        self._feed.break_off(**arguments)

    def rest(self, verdict: Verdict | None = None) -> TextChunk:
        """All that has not gone out, of a reply that passed."""
        rest = joined([*self._reasoning, *self._unsent])
        return with_summary(rest, verdict) if verdict and not isinstance(rest, str) else rest

    def calls(self, kept: str) -> TextChunk:
        """The rest of a reply that has only `kept` of its text beside its tool calls."""
        rest = self.rest() if self._in_order else joined(list(self._unsent))
        text = kept[len(self.sent) :]
        return text if isinstance(rest, str) else with_words(rest, text)

    def replaced(self, verdict: Verdict, id: str | None) -> TextChunk:
        """The rest of what is served in place of a blocked answer."""
        rest, text = joined(list(self._unsent)), verdict.text[len(self.sent) :]
        if isinstance(rest, str):
            return text
        last = replacement(rest, text, verdict, id)
        last.chunk_position = "last"
        return last

    def _complete(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments that end the feed, unless a plain check will do."""
        if not (self.sent or self.stopped):
            return None
        answer, text, last = arguments["answer"], self.text, self.parts[-1]
        if answer.startswith(text) and (added := answer[len(text) :]):
            self.add(added if isinstance(last, str) else AIMessageChunk(content=added, id=last.id))
        return {name: value for name, value in arguments.items() if name != "answer"}

    def _without_reasoning(self, part: AIMessageChunk) -> AIMessageChunk:
        blocks = part.content if isinstance(part.content, list) else []
        late = [b for b in blocks if isinstance(b, dict) and b.get("type") in _REASONING]
        if self._in_order:
            self._waiting |= any(strings_in([b.get(key) for b in late for key in _READABLE]))
            late = []
        # Providers have many names for the reasoning that they keep in `additional_kwargs`.
        if not (late or part.additional_kwargs):
            return part
        aside: Any = {"content": late or "", "additional_kwargs": part.additional_kwargs}
        self._reasoning.append(AIMessageChunk(**aside, id=part.id))
        content = [block for block in blocks if block not in late] if late else part.content
        return part.model_copy(update={"content": content, "additional_kwargs": {}})


def joined(parts: list[Any]) -> TextChunk:
    if isinstance(parts[0], str):
        return "".join(parts)
    total: AIMessageChunk = parts[0] + parts[1:] if parts[1:] else parts[0]
    return total


def _split(part: TextChunk, length: int) -> tuple[TextChunk, TextChunk]:
    """The first `length` characters, and the rest with everything else that the chunk carries."""
    if isinstance(part, str):
        return part[:length], part[length:]
    head: Any
    tail: Any
    if isinstance(part.content, str):
        head, tail = part.content[:length], part.content[length:]
    else:
        head, tail = [], []
        for block in part.content:
            text = AIMessageChunk(content=[block]).text
            if length <= 0:
                tail.append(block)
            elif len(text) <= length:
                head.append(block)
            elif isinstance(block, str):
                head.append(text[:length])
                tail.append(text[length:])
            else:
                place = {key: block[key] for key in ("type", "index") if key in block}
                head.append({**place, "text": text[:length]})
                tail.append({**block, "text": text[length:]})
            length -= len(text)
    return AIMessageChunk(content=head, id=part.id), part.model_copy(update={"content": tail})
