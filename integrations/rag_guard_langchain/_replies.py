"""Streams the replies of a guarded run by checked sentence: an agent's, a graph's or a chain's.

While a model writes, nobody knows yet whether its text is the answer, stands beside a tool call or
is a step on the way. So its sentences go out as they pass, and it is recorded once that is known.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langgraph.constants import TAG_NOSTREAM

from rag_guard import Served, Verdict
from rag_guard.integration import off_loop
from rag_guard_langchain._callbacks import EventFilter, ShownRun, blocking
from rag_guard_langchain._check import AnswerCheck, as_aside, has_preamble, served_preamble
from rag_guard_langchain._rewrite import key_of
from rag_guard_langchain._sentences import SentenceBuffer, TextChunk, joined

T = TypeVar("T")
Work = Callable[[], None] | None


class StreamedReply:
    """What one model writes. Chunks that may go out are shown to `run`, and put into `out`."""

    def __init__(self, buffer: SentenceBuffer, run: ShownRun, *, checked: bool = False) -> None:
        self.buffer, self._run = buffer, run
        self.checked = checked
        """Whether the same guard, further down, has seen to it."""
        self.out: deque[TextChunk] = deque()
        self.whole: Any = None
        """The message or the string, once the model has ended."""
        self.done = self.replaced = False

    @property
    def calls(self) -> list[Any]:
        return self.whole.tool_calls if isinstance(self.whole, AIMessage) else []

    def release(self) -> None:
        self.send(self.buffer.release())

    def send(self, part: TextChunk | None) -> None:
        if part is not None and part != "" and not self.done:
            self.out.append(part)
            self._run.show(part)

    def end(self, rest: TextChunk | None = None) -> None:
        self.send(rest)
        self.done = True
        self._run.end()


class ReplyStreams(BaseCallbackHandler):
    """The replies of one request. After `listen`, it takes their tokens in place of the streams.

    No model is stopped from here, since a tool call may follow a blocked sentence.
    """

    run_inline = True

    def __init__(
        self, check: AnswerCheck, events: EventFilter, source: Callable[[], Any], *, enforce: bool
    ) -> None:
        """`source` gives the output or state, as far as it is known."""
        self.guard = check.setup.guard
        self.kept: dict[str, str] = {}
        """What is left of blocked text beside tool calls, by the key of its message."""
        self._check, self._events, self._source, self._enforce = check, events, source, enforce
        self._replies: dict[UUID | None, StreamedReply] = {}
        self._of_chunk: dict[int, StreamedReply] = {}
        self._decided: set[str] = set()
        self._settling = threading.RLock()

    @property
    def open(self) -> list[StreamedReply]:
        return [r for r in list(self._replies.values()) if r.buffer.parts and not r.done]

    def listen(self) -> None:
        self._events.add(self)

    def start(self, run_id: UUID | None = None, checked: bool = False, **run: Any) -> StreamedReply:
        """Without `run_id`, the chunks are the wrapper's own output, which the caller feeds."""
        known: Any = {"on_block": self._check.setup.on_block, "enforce": self._enforce}
        buffer: SentenceBuffer = SentenceBuffer(
            self.guard, lambda: self._arguments(buffer), in_order=run_id is None, **known
        )
        reply = StreamedReply(buffer, self._events.run(**run), checked=checked)
        self._replies[run_id] = reply
        return reply

    def of_chunk(self, chunk: BaseMessage) -> StreamedReply | None:
        return self._of_chunk.get(id(chunk))

    def author(self, text: str) -> StreamedReply | None:
        """The reply that `text` is, or that it starts with."""
        ended = [(r, r.buffer.text) for r in reversed(self.open) if r.whole is not None]
        same = (r for r, said in ended if said.strip() == text.strip())
        begun = (r for r, said in ended if r.buffer.sent and text.startswith(said))
        return next(same, None) or next(begun, None)

    def decide(self, message: AIMessage, source: Any) -> None:
        """Check the text beside a message's tool calls, once. This blocks."""
        with self._settling:
            if (key := key_of(message)) in self._decided:
                return
            self._decided.add(key)
            reply = self.author(message.text)
            buffer = reply.buffer if reply else None
            text = served_preamble(message, self._check, source, buffer, enforce=self._enforce)
            if text != message.text:
                self.kept[key] = text
                if reply:
                    self.kept[key_of(reply.whole)] = text

    def has_shown(self, result: ToolMessage) -> bool:
        """Whether the call that `result` answers has gone out."""
        calls = (call for r in list(self._replies.values()) if r.done for call in r.calls)
        return any(call["id"] == result.tool_call_id for call in calls)

    def finish(
        self, text: str, author: StreamedReply | None, id: str | None, *, others: bool
    ) -> None:
        """Send the rest. `text` is served under `id`, for what `author` wrote. This blocks.

        With `others`, the replies that were not the answer go out too, unless that was withheld.
        """
        verdict, waiting = self._check.verdict, self.open
        withheld = verdict if verdict and verdict.served != Served.ORIGINAL else None
        if withheld and not author and waiting and not waiting[-1].buffer.sent:
            author = waiting[-1]  # The answer was made of it, as of a structured reply.
        # A text that has begun is not interrupted by one that has not.
        for reply in sorted(waiting, key=lambda reply: not reply.buffer.sent):
            if reply is author and withheld:
                reply.replaced = True
                reply.end(reply.buffer.replaced(withheld, id))
            elif reply is author:
                reply.end(self._rest(reply, verdict))
            elif others and not withheld and self._is_sound(reply):
                reply.end(self._rest(reply))
            else:
                self._abandon(reply, as_aside)
        said = (reply.buffer.text.strip() for reply in self._replies.values() if reply.checked)
        # The answer was made of the last reply, as a field is of JSON, and the client has that.
        last = waiting[-1] if waiting and others and not withheld else None
        shown = last and not last.calls and self._is_sound(last)
        if not (author or shown or text.strip() in said):
            self._events.show_whole(text)

    def break_off(self) -> str | None:
        """Record what was sent of a run that failed or was left, and return that reply's text."""
        begun = [reply for reply in self.open if reply.buffer.sent or reply.buffer.stopped]
        # A block that was raised has its record.
        answer = begun[-1] if begun and not self._check.verdict else None
        for reply in self.open:
            self._abandon(reply, dict if reply is answer else as_aside)
        return answer.buffer.text if answer else None

    async def run_off_loop(self, work: Callable[[], T]) -> T:
        """For `finish` and `break_off`, which have nothing to block on unless someone streams."""
        return await off_loop(self.guard, work) if self.open or self._events.hidden else work()

    def tap_output_iter(self, run_id: UUID, output: Any) -> Any:
        """A model streams only if one of its handlers has these two methods."""
        return output

    tap_output_aiter = tap_output_iter

    @blocking
    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **event: Any
    ) -> Work:
        scope, tags = self._check.log.scopes.get(run_id), event.get("tags") or ()
        if TAG_NOSTREAM not in tags and not (scope and (scope.retriever or scope.tools)):
            checked = ShownRun.is_checked(serialized, self.guard)
            self.start(run_id, checked, tags=tags, metadata=event.get("metadata"))
        answered = {m.tool_call_id for m in messages[0] if isinstance(m, ToolMessage)}
        return self._settle("id", answered)

    @blocking
    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> Work:
        reply, part = self._replies.get(run_id), getattr(chunk, "message", None)
        if not (reply and isinstance(part, AIMessageChunk)):
            return None
        self._events.raise_if_left()
        self._of_chunk[id(part)] = reply
        ready = reply.buffer.add(part)
        return partial(reply.send, part) if reply.checked else reply.release if ready else None

    @blocking
    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> Work:
        if not ((reply := self._replies.get(run_id)) and reply.buffer.parts):
            return None
        reply.whole = getattr(response.generations[0][0], "message", None)
        reply.whole = reply.whole or joined(reply.buffer.parts)
        return reply.end if reply.checked else None

    @blocking
    def on_tool_start(self, serialized: Any, input_str: str, **_: Any) -> Work:
        return self._settle("name", [(serialized or {}).get("name")])

    def _settle(self, field: str, values: Collection[Any]) -> Work:
        """Send the replies that made these calls. Until one runs, it may be a structured answer."""

        def due() -> list[StreamedReply]:
            return [r for r in self.open if any(call[field] in values for call in r.calls)]

        def settle() -> None:
            with self._settling:
                for reply in due():
                    if has_preamble(reply.whole):
                        self.decide(reply.whole, self._source())
                    reply.end(self._rest(reply))

        return settle if due() else None

    def _rest(self, reply: StreamedReply, verdict: Verdict | None = None) -> TextChunk:
        kept = self.kept.get(key_of(reply.whole)) if isinstance(reply.whole, AIMessage) else None
        return reply.buffer.rest(verdict) if kept is None else reply.buffer.calls(kept)

    def _is_sound(self, reply: StreamedReply) -> bool:
        return reply.whole is not None and (has_preamble(reply.whole) or not reply.buffer.stopped)

    def _abandon(self, reply: StreamedReply, recorded: Callable[[Any], dict[str, Any]]) -> None:
        buffer = reply.buffer
        if buffer.sent or (buffer.stopped and recorded is not as_aside):
            buffer.break_off(recorded(self._arguments(buffer)))
        reply.end()

    def _arguments(self, buffer: SentenceBuffer) -> dict[str, Any]:
        return {**self._check.arguments(self._source(), buffer.text), "enforce": self._enforce}
