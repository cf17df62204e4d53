"""Takes the text out of a stream's chunks for the guard, and makes chunks of what it releases."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.runnables import AddableDict

from rag_guard import Verdict
from rag_guard_langchain._rewrite import Scrubber, replacement, with_summary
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

TextChunk = str | AIMessageChunk


class ChunkBuffer:
    """The chunks of one stream that have not gone out yet.

    Strings, message chunks and one key of addable dicts carry the answer piece by piece. Anything
    else, such as the growing object of a JSON parser, is held until the stream has ended.
    """

    def __init__(self, selector: Selector, given: Any, *, holding: bool) -> None:
        self.output: Any = None
        """The sum of the chunks so far, less the pieces of the answer once they flow."""
        self.held: list[Any] = []
        self.flowing = False
        """Whether the answer has begun, and comes piece by piece."""
        self.id: str | None = None
        self._selector, self._given, self._holding = selector, fields(given), holding
        self._key: str | None = None
        self._parts: deque[TextChunk] = deque()
        self._texts: list[str] = []
        self._dicts: list[dict[Any, Any]] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def total(self) -> Any:
        """The whole output of a stream whose answer never flowed."""
        return _merged(self._dicts) if type(self.output) is dict else self.output

    def open(self, chunk: Any, *, may_flow: bool) -> Iterator[Any]:
        """Take a chunk before the answer flows, and yield what is safe to send at once."""
        part = self._part(chunk)
        if may_flow and part is not None and text_of(part):
            self.flowing = True
            earlier, self.held = self.held, []
            for each in (*earlier, chunk):
                self.add(each, summed=each is not chunk)
            return
        self.output = _sum(self.output, chunk)
        if isinstance(chunk, dict):
            self._dicts.append(chunk)
        if not self._holding or self._is_source(chunk):
            yield chunk
        else:
            self.held.append(chunk)

    def add(self, chunk: Any, *, summed: bool = False) -> str:
        """Take a chunk while the answer flows, and return its text."""
        part = self._part(chunk)
        if part is not None and isinstance(chunk, dict):
            self._key = str(self._selector or "answer")
            chunk = AddableDict({key: chunk[key] for key in chunk if key != self._key})
        if part is None or (self._key and chunk):
            self.held.append(chunk)
            self.output = self.output if summed else _sum(self.output, chunk)
        if part is None:
            return ""
        if isinstance(part, AIMessageChunk):
            self.id = self.id or part.id
        self._parts.append(part)
        self._texts.append(text_of(part) or "")
        return self._texts[-1]

    def release(self, piece: str) -> Any:
        """The chunk for a piece that passed: the model's own chunks, up to the end of it."""
        parts, left = [], len(piece)
        while len(text := text_of(self._parts[0]) or "") < left:
            parts.append(self._parts.popleft())
            left -= len(text)
        # The last chunk's other fields may tell of the whole answer, so they stay behind.
        head, self._parts[0] = _split(self._parts[0], left)
        return self._chunk([*parts, head])

    def rest(self, verdict: Verdict, scrubber: Scrubber | None, sent: int) -> Iterator[Any]:
        """The chunks that end the stream, of which `sent` characters have gone out."""
        last: Any = _join(list(self._parts))
        if scrubber is None:
            last = with_summary(last, verdict) if isinstance(last, AIMessageChunk) else last
        elif isinstance(last, AIMessageChunk):
            last = replacement(last, verdict.text[sent:], verdict, self.id)
            last.chunk_position = "last"
        else:
            last = verdict.text[sent:]
        if last != "":
            yield self._chunk([last])
        if scrubber is None:
            yield from self.held
        elif self.held and self._key:
            # Other keys may have come in pieces too, and pieces cannot be recognised.
            held = None
            for chunk in self.held:
                held = _sum(held, chunk)
            yield scrubber.scrub(held)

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

    def _chunk(self, parts: list[TextChunk]) -> Any:
        return AddableDict({self._key: _join(parts)}) if self._key else _join(parts)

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


def _join(parts: list[Any]) -> Any:
    if isinstance(parts[0], str):
        return "".join(parts)
    return parts[0] + parts[1:] if parts[1:] else parts[0]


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


class GraphChunks:
    """The chunks of a LangGraph graph, in each of its stream modes.

    Which model call gives a graph's answer shows only at its end, so all chunks wait for it.
    """

    def __init__(self, options: Mapping[str, Any], default_mode: Any) -> None:
        """`options` are the arguments of the graph's `stream`, which decide a chunk's form."""
        self._mode = options.get("stream_mode") or default_mode
        self._typed = options.get("version") == "v2"
        self._tupled = bool(options.get("subgraphs")) or not isinstance(self._mode, str)

    def scrubbed(
        self, chunks: list[Any], state: Any, path: KeyPath, scrubber: Scrubber
    ) -> Iterator[Any]:
        """`chunks` without the withheld answer, which is at `path` in the final `state`."""
        message, verdict = at(state, path), scrubber.verdict
        kept = {m.id for m in messages_of(scrubber.output(state, path))}
        tokens = [chunk for chunk in chunks if self._mode_of(chunk) == "messages"]
        dropped = [chunk for chunk in tokens if self._payload(chunk)[0].id not in kept]
        for chunk in chunks:
            mode, payload = self._mode_of(chunk), self._payload(chunk)
            if dropped and chunk is dropped[-1]:
                id = scrubber.message(message).id if isinstance(message, AIMessage) else None
                token = replacement(AIMessageChunk(content=""), scrubber.served, verdict, id)
                yield self._with(chunk, (token, payload[1]))
            elif mode == "messages":
                if payload[0].id in kept:
                    yield self._with(chunk, (scrubber.scrub(payload[0]), payload[1]))
            # These may carry the answer in pieces, which cannot be recognised.
            elif mode not in ("custom", "tools"):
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
