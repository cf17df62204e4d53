"""One reply of an agent's model, from its first token to its verdict."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

from llama_index.core.agent.workflow import AgentStream, BaseWorkflowAgent
from llama_index.core.base.llms.types import ThinkingBlock
from llama_index.core.llms import ChatMessage
from llama_index.core.workflow import Context

from rag_guard import AnswerBlocked, Guard, Passage, Verdict, without_reasoning

ANSWER = "Answer:"
"""What ends the thoughts of a ReAct agent."""

_UNFINISHED_TAG = re.compile(r"(<\w*)?")
_LONGEST_TAG = 20


class AgentReply:
    """Takes the agent's `AgentStream` events, and writes checked ones to `ctx`.

    `arguments` gives those of the check. `streamed` tells whether a client reads the events.
    `hosted` grows as the provider's own tools return, which may be in the middle of the reply.
    """

    def __init__(
        self,
        ctx: Context,
        agent: BaseWorkflowAgent,
        guard: Guard,
        arguments: Callable[[], Awaitable[dict[str, Any]]],
        streamed: Callable[[], bool],
        *,
        hosted: list[Passage],
        enforced: bool,
        react: bool = False,
    ) -> None:
        self._ctx, self._agent, self._guard, self._react = ctx, agent, guard, react
        self._arguments, self._streamed, self._hosted = arguments, streamed, hosted
        self.open = not enforced
        """Whether the client gets the agent's own events."""
        self.text = ""
        """What the client has got of the checked text."""
        self.reasoning = ""
        self._live: bool | None = None
        self._heard = self._fed = ""
        self._tokens: asyncio.Queue[str | None] = asyncio.Queue()
        self._stream: asyncio.Task[Verdict | None] | None = None
        self._ended = asyncio.Event()
        self._final = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """A reply that fails or is cancelled is recorded as far as the client got it."""
        self._ended.set()
        if self._stream and self._stream.cancel():
            await asyncio.wait([self._stream])

    def hear(self, event: AgentStream) -> None:
        if self._live is None:
            # Someone who only awaits the result has seen nothing, so all of it can be withheld.
            streamed, setting = self._streamed(), self._guard.settings.stream
            self._live = streamed and setting != "answer"
            self.open = self.open or (streamed and setting == "after")
        if self.open:
            self._ctx.write_event_to_stream(event)
        self._heard += event.delta
        self.reasoning += event.thinking_delta or ""
        if self._live and event.delta:
            self._feed(self._certain())

    async def end(self, message: ChatMessage, *, final: bool) -> Verdict | None:
        """Check the rest. A reply that only calls a tool has no verdict."""
        self._final = final
        thoughts, answer = self._split(self._heard or message.content or "")
        blocks = [each.content or "" for each in message.blocks if isinstance(each, ThinkingBlock)]
        self.reasoning = "\n".join(filter(None, [*(blocks or [self.reasoning]), thoughts.strip()]))
        verdict = None
        if self._stream:
            self._feed(answer)
            self._tokens.put_nowait(None)
            self._ended.set()
            verdict = await self._stream
        elif final or answer.strip():
            arguments = await self._arguments()
            arguments |= self._last_options(arguments.pop("id", None))
            verdict = await settled(self._guard.acheck(answer=answer, **arguments))
        if verdict and (rest := verdict.text[len(self.text) :]):
            self.say(rest)
        return verdict

    def matches(self, message: ChatMessage) -> bool:
        """Whether the text of `message` is what was checked. A model's deltas may say otherwise."""
        words = ("".join(text.split()) for text in (self._heard, message.content or ""))
        return self.open or not self._heard or len(set(words)) == 1

    def say(self, delta: str = "", **fields: Any) -> None:
        self.text += delta
        if self._agent.streaming and not self.open:
            fields.update(delta=delta, response=self.text, current_agent_name=self._agent.name)
            self._ctx.write_event_to_stream(AgentStream(**fields))

    def _certain(self) -> str:
        """The text so far that is for the user, whether or not a tool call follows."""
        if self._react:
            thoughts, _, answer = self._heard.partition(ANSWER)
            return answer.strip() if "Thought:" in thoughts and "Action:" not in thoughts else ""
        start = self._heard.lstrip()[:_LONGEST_TAG]
        reasons = _UNFINISHED_TAG.fullmatch(start) or without_reasoning(start) != start
        return "" if reasons else self._heard

    def _split(self, text: str) -> tuple[str, str]:
        """The thoughts in a whole reply, and the text for the user."""
        if self._react:
            thoughts, found, answer = text.partition(ANSWER)
            if not self._final:
                return re.split("Action:|Answer:", text)[0], ""
            return (thoughts, answer.strip()) if found else ("", text)
        if self._final or self._stream or (reply := without_reasoning(text)) == text:
            return "", text
        # It may draft the answer, so it waits for that verdict and not for its own.
        return "".join(a for a, b in zip(text, reply, strict=True) if a != b), reply.strip()

    def _feed(self, text: str) -> None:
        if len(text) > len(self._fed):
            self._tokens.put_nowait(text[len(self._fed) :])
            self._fed = text
            self._stream = self._stream or asyncio.create_task(self._release())

    async def _release(self) -> Verdict | None:
        arguments = await self._arguments()
        id = arguments.pop("id", None)

        def refresh() -> dict[str, Any]:
            changes = self._last_options(id) if self._ended.is_set() else {}
            given = arguments.get("contexts")
            if given is not None and (new := [p for p in self._hosted if p not in given]):
                changes["contexts"] = [*given, *new]
            return changes

        stream = self._guard.astream(self._read(), refresh=refresh, **arguments)
        with suppress(AnswerBlocked):
            async with stream:
                async for piece in stream:
                    self.say(piece)
        return stream.verdict

    async def _read(self) -> AsyncGenerator[str]:
        try:
            while (token := await self._tokens.get()) is not None:
                yield token
        finally:
            # After a block too, since a tool call may follow, and that decides what is served.
            await self._ended.wait()

    def _last_options(self, id: str | None) -> dict[str, Any]:
        """Those that depend on whether this is the answer. Beside a call, no fallback fits."""
        options = {"id": id} if self._final else {"on_block": "raise"}
        return {**options, "enforce": False} if self.open else options


async def settled(check: Awaitable[Verdict]) -> Verdict:
    """The verdict of a check, also under `on_block="raise"`."""
    try:
        return await check
    except AnswerBlocked as blocked:
        return blocked.verdict
