"""Collects what the answering model was sent, with sources in place of what a model wrote."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from langchain_core.documents import Document
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from rag_guard import InputError, Passage, Turn, read_messages
from rag_guard.integration import printed_forms, to_passages
from rag_guard_langchain._history import TranscriptTurn, split_transcript, without_summaries
from rag_guard_langchain._request_log import ModelCall, RequestLog, ToolRun, fields_of, pieces_of
from rag_guard_langchain._rewrite import STRUCTURED_ECHO, words_of
from rag_guard_langchain._shapes import (
    CONTEXT_KEYS,
    SOURCES,
    are_documents,
    as_json,
    conversation_in,
    find_history,
    is_summary,
    messages_of,
    state_of,
    with_text,
)

_SHORTEST_QUOTE = 20

_SHORT, _LONG = 20, 60
_SENTENCE_ENDS = (".", "!", "?", "。")
_OPENS = re.compile(r"""(?:^|[:=>\]"'*-]|\\n)[ \t]*\Z""", re.MULTILINE)
_CLOSES = re.compile(r"""\.?[ \t\r]*(?:$|["'<]|\\n)""", re.MULTILINE)


class CheckInputs(NamedTuple):
    """The arguments of a check that come from a conversation."""

    question: str
    history: Sequence[Turn]
    contexts: list[Passage]


def answering(log: RequestLog, answer: str) -> list[ModelCall]:
    """The calls that wrote `answer`. A grader or a second model may have run after them."""
    calls = [call for call in list(log.calls.values()) if not call.scope.retriever]
    texts = [(call, call.text) for call in reversed(calls)]
    # The answer of a stream is only a beginning.
    for matches in (str.__eq__, str.startswith):
        if same := next((call for call, text in texts if matches(text, answer.strip())), None):
            return [same]
    wanted = words_of(answer)
    quoted = [
        call
        for call in calls
        for parts in [[words_of(piece) for piece in call.pieces()]]
        if any(wanted in p or (len(p) > _SHORTEST_QUOTE and p in wanted) for p in parts)
    ]
    if quoted or not calls:
        return quoted
    # Code may have made any text of a structured reply, unless that was a plan for a search.
    return calls[-1:] if fields_of(calls[-1].reply) and log.fetched < calls[-1].started else []


class EvidenceReader:
    """That of the model calls in one log. `given` is the run's input."""

    def __init__(
        self, log: RequestLog, given: Any = None, question: str | None = None, note: str = ""
    ) -> None:
        self._log, self._given, self._question = log, given, (question or "").strip()
        self._note = note
        self._found: dict[ModelCall, CheckInputs] = {}
        self._pieces_of = cache(ModelCall.pieces)

    def of(self, call: ModelCall, added: Sequence[Passage] = ()) -> CheckInputs:
        """What `call` was sent, in which each text of a model has given way to its sources."""
        messages = without_summaries(call.messages)
        earlier = [c for c in self._calls if c.ended is not None and c.ended <= call.started]
        prompts = [m for m in messages if not isinstance(m, AIMessage | ToolMessage)]
        documents = self._not_generated([*added, *self._shown(prompts)], earlier)
        sources = [document.text for document in documents]
        arguments = pieces_of([self._note, *(t.arguments for t in call.scope.tools)])
        behind: list[ModelCall] = []
        turns: list[TranscriptTurn] = []

        def cleaned(text: str) -> str:
            text = self._without(text, arguments, sources)
            if text.strip() in self._typed:
                return text
            for author in earlier:
                if (rest := self._without(text, self._pieces_of(author), sources)) != text:
                    behind.append(author)
                    text = rest
            text, said = split_transcript(text, self._values, sources)
            turns.extend(said)
            return text

        sent: list[BaseMessage] = []
        built: list[BaseMessage] = []
        for index, message in enumerate(messages):
            if isinstance(message, AIMessage):
                # The report of another agent, or a draft.
                final = not message.tool_calls and message.text.strip()
                behind += (c for c in earlier if final and c.text == final)
            if isinstance(message, AIMessage | ToolMessage) or is_summary(message):
                sent.append(message)
            else:
                is_built = self._is_built(message, messages[index + 1 : index + 2])
                (built if is_built else sent).append(with_text(message, cleaned))

        found = self.read([*turns, *sent, *_replying(call)], documents)
        read = read_messages([("system", m.content) for m in built], None, documents).passages
        more = [p.model_copy(update={"origin": "document"}) for p in (read or ())[len(documents) :]]
        return found._replace(contexts=merged(found.contexts, more, self._behind(behind)))

    def unseen(self, output: Any, added: Sequence[Passage] | None) -> CheckInputs | None:
        """What the run itself holds, for an answer of a model that told no callback.

        `added` is what the application named, which then makes a search for documents needless.
        """
        messages = without_summaries(max(messages_of(output), messages_of(self._given), key=len))
        if prompt := state_of(self._given).get("system_prompt"):
            messages.insert(0, SystemMessage(str(prompt)))
        documents = self.held(output) if added is None else added
        if not any(isinstance(message, ToolMessage) for message in messages):
            messages += map(_as_message, self._log.tool_results)
        if documents is None and not any(m.type in ("tool", "system") for m in messages):
            return None
        return self.read(messages, documents or ())

    def held(self, output: Any) -> list[Passage] | None:
        """The documents in the output, the input or a template; or else the retrievers'."""
        for source in (output, self._given, self._log.variables):
            named = [_passages(key, value) for key, value in state_of(source).items()]
            if any(passages is not None for passages in named):
                return merged(*(passages or () for passages in named))
        return merged(to_passages(self._log.documents) or ()) if self._log.hops else None

    def read(self, messages: Sequence[Any], documents: Sequence[Passage]) -> CheckInputs:
        kept: list[Any] = []
        behind: list[Passage] = []
        for message in messages:
            if not isinstance(message, ToolMessage):
                kept.append(message)
            elif (sources := message.response_metadata.get(SOURCES)) is not None:
                behind += map(Passage.model_validate, sources)
            elif not message.text.startswith(STRUCTURED_ECHO):
                kept.append(self._with_documents(message))
        # A message that is all the user's own may still have documents pasted into it.
        last = next((m for m in reversed(kept) if isinstance(m, HumanMessage)), None)
        question = None if last and last.text.strip() == self._question else self._question
        read = read_messages(kept, question, documents)
        return CheckInputs(read.question, read.history, merged(read.passages or documents, behind))

    def keep_sources(self, output: Any, run: ToolRun) -> None:
        """Note in a tool's result what the models that wrote it had read, for later turns too."""
        authors = [call for call in self._calls if run in call.scope.tools and call.ended]
        results = messages_of(getattr(output, "update", output)) if authors else ()
        result = next((m for m in reversed(results) if isinstance(m, ToolMessage)), None)
        if result is None or result.status == "error" or SOURCES in result.response_metadata:
            return
        stored = [document.page_content for document in self._log.stored]
        sources = [text for text in stored if text in result.text]
        rest: BaseMessage = result
        behind: list[ModelCall] = []
        for author in reversed(authors):
            without = partial(self._without, parts=self._pieces_of(author), sources=sources)
            read = "\n".join([*sources, str(run.arguments), *(m.text for m in author.messages)])
            inline = partial(_without_inline, pieces=self._pieces_of(author), read=read)
            cut = with_text(with_text(rest, without), inline)
            behind += [author] * (cut is not rest)
            rest = cut
        if behind:
            arguments = run.arguments if isinstance(run.arguments, dict) else {"": run.arguments}
            call = {"name": run.name, "args": arguments, "id": result.tool_call_id}
            own = self.read([AIMessage("", tool_calls=[call]), rest], ()).contexts
            own = [p for p in own if not p.readable or any(map(str.isalnum, p.text))]
            passages = merged(self._behind(behind), own)
            result.response_metadata[SOURCES] = [
                p.model_dump(exclude_defaults=True) for p in passages
            ]

    @cached_property
    def _calls(self) -> list[ModelCall]:
        return list(self._log.calls.values())

    @cached_property
    def _values(self) -> list[Any]:
        """Every input and variable of every step, under whatever name."""
        inputs = (self._given, *(given for _, given in list(self._log.inputs)))
        values = [v for given in inputs for v in (state_of(given).values() or [given])]
        values.append(find_history(self._given, self._log.variables))
        return list({id(v): v for v in values if isinstance(v, str | list | tuple) and v}.values())

    @cached_property
    def _documents(self) -> list[Document]:
        given = (document for value in self._values if are_documents(value) for document in value)
        every = [*self._log.documents, *given, *self._log.stored]
        first = {document.page_content: document for document in reversed(every)}
        return [
            first[text] for text in dict.fromkeys(d.page_content for d in every) if text.strip()
        ]

    @cached_property
    def _typed(self) -> set[str]:
        """The user's messages that were there before any model ran."""
        start = self._calls[0].started if self._calls else float("inf")
        inputs = (self._given, *(given for at, given in list(self._log.inputs) if at < start))
        messages = (m for given in inputs for m in without_summaries(_conversation(given)))
        return {m.text.strip() for m in messages if isinstance(m, HumanMessage)}

    def _is_built(self, message: BaseMessage, following: Sequence[BaseMessage]) -> bool:
        """Whether the application wrote all of a message that has the user's role."""
        if not isinstance(message, HumanMessage) or any(
            isinstance(m, AIMessage) for m in following
        ):
            return False
        text = message.text.strip()
        if text in self._typed or self._question in text:
            return False
        if words_of(self._question) in words_of(text):
            return False
        given = (m for value in self._values for m in conversation_in(value))
        return not any(m.text == message.text or (m.id and m.id == message.id) for m in given)

    def _shown(self, prompts: Sequence[BaseMessage]) -> Sequence[Passage]:
        """The documents that reached these whole. Of any other, what the text has is read."""
        text = "\n".join(message.text for message in prompts) if self._documents else ""
        return to_passages(list(_within(text, self._documents))) or ()

    def _with_documents(self, result: ToolMessage) -> ToolMessage:
        """Retrieved documents keep their ids and scores, though the tool returned only text."""
        if result.artifact is None and (found := list(_within(result.text, self._log.documents))):
            return result.model_copy(update={"artifact": found})
        return result

    def _not_generated(
        self, documents: Sequence[Passage], authors: list[ModelCall]
    ) -> list[Passage]:
        """Without those that hold a model's extract or summary."""
        stored = {document.page_content for document in self._log.stored}
        parts = [piece for author in authors for piece in self._pieces_of(author)]
        return [
            d
            for d in merged(documents)
            if d.text in stored or without_quoted(d.text, parts) == d.text
        ]

    def _without(self, text: str, parts: Sequence[str], sources: Sequence[str]) -> str:
        # What a model repeated from the question or a document is there in its own right.
        held = (part for part in parts if part in text and part not in self._question)
        return without_quoted(text, [p for p in held if not any(p in s for s in sources)])

    def _behind(self, authors: Sequence[ModelCall]) -> list[Passage]:
        for author in authors:
            if author not in self._found:
                self._found[author] = self.of(author)
        return merged(*(self._found[author].contexts for author in dict.fromkeys(authors)))


def merged(*groups: Iterable[Passage]) -> list[Passage]:
    """Each source once, in its first place."""
    first: dict[Any, Passage] = {}
    for passage in (passage for group in groups for passage in group):
        first.setdefault((passage.text, passage.origin == "user", passage.call), passage)
    return list(first.values())


def _within(text: str, documents: Sequence[Document]) -> Iterator[Document]:
    return (d for d in documents if any(f in text for f in printed_forms(d.page_content.strip())))


def _conversation(value: Any) -> list[BaseMessage]:
    """The messages in a step's input, but not those of a prompt, which a template wrote."""
    values = state_of(value).values() or [value]
    return [message for each in values for message in conversation_in(each)]


def _replying(call: ModelCall) -> list[BaseMessage]:
    """The reply, if it has more than text: there a provider puts the results of its own tools."""
    parts = list(call.chunks) if call.reply is None else [call.reply]
    rich = [
        part
        for part in parts
        if isinstance(part, AIMessage) and (part.additional_kwargs or type(part.content) is list)
    ]
    return [rich[0] + rich[1:]] if rich[1:] and isinstance(rich[0], AIMessageChunk) else [*rich]


def _passages(key: Any, value: Any) -> Sequence[Passage] | None:
    try:
        return (
            to_passages(value) if key in CONTEXT_KEYS or (are_documents(value) and value) else None
        )
    except (InputError, ValueError):
        return None  # The key means something else in this application.


def _as_message(result: Any) -> BaseMessage:
    if isinstance(result, ToolMessage):
        return result
    if are_documents(result) and result:
        text = "\n\n".join(document.page_content for document in result)
        return ToolMessage(text, artifact=result, tool_call_id="")
    return ToolMessage(result if isinstance(result, str) else as_json(result), tool_call_id="")


def without_quoted(text: str, pieces: Iterable[str]) -> str:
    """`text` with a line break in place of each of these pieces."""
    for piece in pieces:
        at = text.find(piece)
        while at >= 0:
            if _is_quoted(text, at, piece):
                text = f"{text[:at]}\n{text[at + len(piece) :]}"
            at = text.find(piece, at + 1)
    return text


def _without_inline(text: str, pieces: Iterable[str], read: str) -> str:
    """A tool may put its model's short answer into a sentence, as in f"It takes {answer}."

    The words stay where they and their surroundings are part of what the tool or the model `read`.
    """

    def cut(found: re.Match[str]) -> str:
        before = found.string[: found.start()].rpartition("\n")[2][-_SHORT:]
        after = found.string[found.end() :].partition("\n")[0][:_SHORT]
        sides = [before + found[0]] * bool(before.strip()) + [found[0] + after] * bool(after[1:])
        return found[0] if any(side in read for side in sides) else "\n"

    for piece in pieces:
        if piece in text:
            text = re.sub(rf"(?<![0-9A-Za-z]){re.escape(piece)}(?![0-9A-Za-z])", cut, text)
    return text


def _is_quoted(text: str, at: int, piece: str) -> bool:
    """A query or a grader's "yes" is in many a document by chance, so it must stand apart."""
    end = at + len(piece)
    if len(piece) >= _LONG or (len(piece) >= _SHORT and piece.endswith(_SENTENCE_ENDS)):
        return True
    if len(piece) < _SHORT and not (re.search(r"\d", piece) and not piece.isdigit()):
        return text[max(at - 1, 0) : at] in "\n" and text[end : end + 1] in "\n"
    return bool(_OPENS.search(text, max(at - _SHORT, 0), at) and _CLOSES.match(text, end))
