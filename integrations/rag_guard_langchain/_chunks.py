"""Takes the text out of a stream's chunks for the guard, and makes chunks of what it releases."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.runnables import AddableDict

from rag_guard_langchain._memory import IN_PIECES
from rag_guard_langchain._replies import ReplyStreams, StreamedReply
from rag_guard_langchain._rewrite import Scrubber, replacement
from rag_guard_langchain._sentences import TextChunk
from rag_guard_langchain._shapes import (
    CONTEXT_KEYS,
    KeyPath,
    Selector,
    are_documents,
    at,
    fields,
    messages_of,
    text_of,
)


class ChunkBuffer:
    """The chunks of a chain's stream that have not gone out yet.

    Strings, message chunks and one key of addable dicts carry the answer piece by piece. Anything
    else, such as the growing object of a JSON parser, is held until the stream has ended.
    """

    def __init__(self, selector: Selector, given: Any, *, holding: bool) -> None:
        self.output: Any = None
        """The sum of the chunks so far, less the pieces of the answer once they flow."""
        self.held: list[Any] = []
        self._selector, self._given, self._holding = selector, fields(given), holding
        self._key: str | None = None
        self._dicts: list[dict[Any, Any]] = []

    def total(self, answer: TextChunk | None) -> Any:
        """The whole output, given the sum of the pieces that flowed."""
        if answer is None:
            return _merged(self._dicts) if type(self.output) is dict else self.output
        return AddableDict({**fields(self.output), self._key: answer}) if self._key else answer

    def has_text(self, chunk: Any) -> bool:
        return bool(text_of(self._part(chunk)))

    def hold(self, chunk: Any) -> Iterator[Any]:
        """Take a chunk before the answer flows, and yield it if it is safe to send at once."""
        self.output = _sum(self.output, chunk)
        if isinstance(chunk, dict):
            self._dicts.append(chunk)
        if not self._holding or self._is_source(chunk):
            yield chunk
        else:
            self.held.append(chunk)

    def begin(self) -> list[TextChunk]:
        """The pieces of the answer among the held chunks, now that it flows."""
        earlier, self.held = self.held, []
        return [part for each in earlier if (part := self.add(each, summed=True)) is not None]

    def add(self, chunk: Any, *, summed: bool = False) -> TextChunk | None:
        """Take a chunk while the answer flows, and return its piece of that."""
        part = self._part(chunk)
        if part is not None and isinstance(chunk, dict):
            self._key = str(self._selector or "answer")
            chunk = AddableDict({key: chunk[key] for key in chunk if key != self._key})
        if part is None or (self._key and chunk):
            self.held.append(chunk)
            self.output = self.output if summed else _sum(self.output, chunk)
        return part

    def chunk(self, part: TextChunk) -> Any:
        return AddableDict({self._key: part}) if self._key else part

    def rest(self, scrubber: Scrubber | None) -> list[Any]:
        """The chunks that follow an answer that flowed."""
        if scrubber is None:
            return self.held
        # Other keys may have come in pieces too, and pieces cannot be recognised.
        return [scrubber.scrub(reduce(_sum, self.held))] if self.held and self._key else []

    def unsent(self, served: Any) -> Any:
        """`served` without the keys that went out early, which a client would add up twice."""
        if not isinstance(served, AddableDict):
            return served
        keys = {key for chunk in self.held for key in fields(chunk)}
        return AddableDict({key: value for key, value in served.items() if key in keys})

    def _part(self, chunk: Any) -> TextChunk | None:
        if callable(self._selector):
            return None
        if isinstance(chunk, AddableDict):
            chunk = chunk.get(self._selector or "answer")
        elif self._selector:
            return None
        return chunk if isinstance(chunk, str | AIMessageChunk) else None

    def _is_source(self, chunk: Any) -> bool:
        """Whether a chunk holds only the caller's own input and retrieved documents."""
        return isinstance(chunk, AddableDict) and all(
            (key in self._given and value is self._given[key])
            or (key in CONTEXT_KEYS and are_documents(value))
            for key, value in chunk.items()
        )


def _sum(total: Any, chunk: Any) -> Any:
    """As LangChain adds chunks up: one that cannot be added replaces those before it."""
    try:
        return chunk if total is None else total + chunk
    except TypeError:
        return chunk


def _merged(values: list[Any]) -> Any:
    """Plain dicts do not add up. A parser's hold all so far; a generator's may hold one token."""
    if all(_grows(value, values[-1]) for value in values):
        return values[-1]
    if not all(isinstance(value, dict) for value in values):
        return reduce(_sum, values)
    keys = dict.fromkeys(key for value in values for key in value)
    return {key: _merged([value[key] for value in values if key in value]) for key in keys}


def _grows(early: Any, last: Any) -> bool:
    if isinstance(early, dict):
        return isinstance(last, dict) and all(
            k in last and _grows(early[k], last[k]) for k in early
        )
    # A partial JSON string may end in half of a surrogate pair.
    text = (text_of(early) or "").encode(errors="ignore").decode()
    return (text_of(last) or "").startswith(text)


class GraphChunks:
    """The chunks of a LangGraph graph, in each of its stream modes.

    The tokens of its models give way to checked sentences. Any other chunk may hold the answer,
    and which step wrote that shows only at the end, so they wait.
    """

    def __init__(self, options: Mapping[str, Any], default_mode: Any) -> None:
        """`options` are the arguments of the graph's `stream`, which decide a chunk's form."""
        self._mode = options.get("stream_mode") or default_mode
        self._typed = options.get("version") == "v2"
        self._tupled = bool(options.get("subgraphs")) or not isinstance(self._mode, str)
        self.has_tokens = "messages" in ([self._mode] if type(self._mode) is str else self._mode)
        self.held: list[Any] = []
        self._tokens: dict[StreamedReply, Any] = {}
        """One of each reply's own chunks, which has the namespace and the metadata."""

    def add(self, chunk: Any, replies: ReplyStreams) -> Iterator[Any]:
        """Take a chunk, and yield those that may go out now."""
        message = self._payload(chunk)[0] if self._mode_of(chunk) == "messages" else None
        if reply := message and replies.of_chunk(message):
            self._tokens[reply] = chunk
        shown = isinstance(message, ToolMessage) and replies.has_shown(message)
        yield from self.released()
        if shown:
            yield chunk
        elif not reply:
            self.held.append(chunk)

    def released(self) -> Iterator[Any]:
        # A text that has begun is not interrupted by one that has not.
        begun_first = sorted(self._tokens, key=lambda reply: not (reply.buffer.sent or reply.calls))
        for reply in begun_first:
            chunk = self._tokens[reply]
            while reply.out:
                yield self._with(chunk, (reply.out.popleft(), self._payload(chunk)[1]))

    def scrubbed(
        self, chunks: list[Any], state: Any, path: KeyPath, scrubber: Scrubber
    ) -> Iterator[Any]:
        """`chunks` without the withheld answer, which is at `path` in the final `state`."""
        message, verdict = at(state, path), scrubber.verdict
        kept = {m.id for m in messages_of(scrubber.output(state, path))}
        tokens = [chunk for chunk in chunks if self._mode_of(chunk) == "messages"]
        dropped = [chunk for chunk in tokens if self._payload(chunk)[0].id not in kept]
        if any(reply.replaced for reply in self._tokens):
            dropped = []
        for chunk in chunks:
            mode, payload = self._mode_of(chunk), self._payload(chunk)
            if dropped and chunk is dropped[-1]:
                id = scrubber.message(message).id if isinstance(message, AIMessage) else None
                token = replacement(AIMessageChunk(content=""), scrubber.served, verdict, id)
                yield self._with(chunk, (token, payload[1]))
            elif mode == "messages":
                if payload[0].id in kept:
                    yield self._with(chunk, (scrubber.scrub(payload[0]), payload[1]))
            elif mode not in IN_PIECES:
                yield self._with(chunk, scrubber.scrub(payload))

    def _mode_of(self, chunk: Any) -> Any:
        if self._typed:
            return chunk["type"]
        return self._mode if isinstance(self._mode, str) else chunk[-2]

    def _payload(self, chunk: Any) -> Any:
        return chunk["data"] if self._typed else chunk[-1] if self._tupled else chunk

    def _with(self, chunk: Any, payload: Any) -> Any:
        if self._typed:
            return {**chunk, "data": payload}
        return (*chunk[:-1], payload) if self._tupled else payload
