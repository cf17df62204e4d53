"""Reads the arguments of a check, in whatever form the caller has them."""

from __future__ import annotations

import secrets
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypedDict, get_args

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from rag_guard.check import evidence
from rag_guard.check.evidence.documents import to_passage
from rag_guard.check.limits import (
    MAX_ANSWER,
    SEARCHED_PASSAGES,
    Shortened,
    Surplus,
    are_too_many,
    cut,
    with_less_typed,
)
from rag_guard.errors import InputError
from rag_guard.scorers.quick import Memory
from rag_guard.settings import OnBlock
from rag_guard.types.exchange import Exchange, Passage, Turn, clean
from rag_guard.types.reasoning import without_reasoning
from rag_guard.types.record import Pipeline
from rag_guard.types.verdict import Verdict

MAX_TURNS = 50
MAX_ID = 200
MAX_TAG = 200
_NO_TRACE = "0" * 32
"""What a tracer that is switched off gives as its trace's id."""

Contexts = str | Iterable[Any] | None
Messages = Iterable[Any] | None


class CheckOptions(TypedDict, total=False):
    """The optional arguments of `check`, `acheck`, `stream` and `astream`."""

    id: str | None
    """The record's key, of up to 200 characters. Repeating a check adds nothing. Another answer
    under a taken id is stored as `id~suffix`, which the verdict then carries.
    """
    history: Iterable[Any] | None
    """Earlier messages: `Turn`s, role and content mappings or pairs, or a framework's messages."""
    user_id: str | None
    """What `export`, `purge` and live comparisons find the answer by."""
    session_id: str | None
    trace_id: str | None
    """Where sinks put the scores. The default is the current OpenTelemetry span."""
    observation_id: str | None
    variant: str | None
    """The arm of an experiment, as from `assign_variant`."""
    tags: Iterable[str] | None
    """For figures and thresholds by tag. Each is cut at 200 characters."""
    metadata: Mapping[str, Any] | None
    pipeline: Pipeline | None
    regenerate: Callable[..., Any] | None
    """Called under `on_block="retry"`, with a note that names the faults if it takes an argument.

    It returns the new answer, or a pair of that and new contexts.
    """
    on_verdict: Callable[[Verdict], object] | None
    """Called with the verdict."""
    on_block: OnBlock | None
    """Overrides the setting for this call."""
    enforce: bool
    """`False` from callers that cannot withhold the answer, so that the record tells the truth."""
    refused: bool
    """Whether the provider marked the reply as a refusal. It then abstains, even without text."""
    unchecked: str | None
    """Why this answer cannot be checked, from callers that could not find its parts."""


@dataclass(frozen=True)
class Request:
    """One call to the guard."""

    answer: str
    """As given, to be served byte for byte. `exchange` has the storable form."""
    shortened: Shortened
    """What is checked and stored of it."""
    conversation: Exchange
    """With every passage, however many there are."""
    captured: bool
    """Whether the contexts are known. If not, `exchange` has none."""
    refusal: str | None
    """Why nothing can be checked."""
    options: CheckOptions
    details: dict[str, Any]
    """The fields of the record that come from the caller."""
    given: Mapping[str, Any]
    """The arguments that `exchange` was read from, to read again when one of them changes."""
    surplus: Surplus | None
    """The passages, if they are past the limits."""
    memory: Memory = field(default_factory=Memory)
    """Shared by the checks of a stream, and of a repair."""

    @classmethod
    def parse(
        cls,
        question: str | None,
        answer: str | None,
        contexts: Contexts,
        options: CheckOptions,
        messages: Messages = None,
    ) -> Request:
        if unknown := options.keys() - CheckOptions.__optional_keys__:
            raise TypeError(f"unexpected argument: {', '.join(sorted(unknown))}")
        if options.get("on_block") not in (None, *get_args(OnBlock)):
            raise InputError(f"on_block must be one of {', '.join(get_args(OnBlock))}")
        question, answer = _text("question", question), _text("answer", answer)
        history, passages = _turns(options.get("history")), None
        messages = None if messages is None else evidence.listed(messages)
        given: dict[str, Any] = {"question": question, "history": history, "messages": messages}
        refusal = options.get("unchecked")
        try:
            passages = _listed(contexts)
        except RecursionError:
            refusal, messages = refusal or "a passage is nested too deeply", None
        given["contexts"] = passages
        if messages is not None:
            read = evidence.read(messages, clean(question), passages or ())
            question, history, found = with_messages(read, question, history)
            passages = passages if found is None else found
        kept, shortened = with_less_typed(passages or ()), Shortened.of(answer)
        conversation = Exchange(
            question=cut(question),
            answer=without_reasoning(shortened.text[:MAX_ANSWER]),
            contexts=kept,
            history=history,
        )
        surplus = Surplus(kept) if are_too_many(kept) else None
        captured, details = passages is not None, _details(options)
        return cls(
            answer, shortened, conversation, captured, refusal, options, details, given, surplus
        )

    @property
    def exchange(self) -> Exchange:
        """What is checked and stored. Passages are chosen only now, off a caller's event loop."""
        if self.surplus is None:
            return self.conversation
        # A `cached_property` would make all requests wait for this one.
        if "_exchange" not in vars(self):
            contexts = self.surplus.for_answer(self.conversation)
            vars(self)["_exchange"] = self.conversation.model_copy(update={"contexts": contexts})
        exchange: Exchange = vars(self)["_exchange"]
        return exchange

    def about(self, answer: str, *, plain: bool = False) -> Request:
        """The same request with another answer. `plain` says that none of it is reasoning."""
        shortened = Shortened(answer) if plain else Shortened.of(answer)
        read = clean(shortened.text[:MAX_ANSWER])
        read = read if plain else without_reasoning(read)
        conversation = self.conversation.model_copy(update={"answer": read})
        return replace(self, answer=answer, shortened=shortened, conversation=conversation)

    def updated(self, changes: Mapping[str, Any]) -> Request:
        """The same request with some arguments of `check` replaced. Its id stays by default."""
        arguments: Any = {
            **self.options,
            **self.details,
            **self.given,
            "answer": self.answer,
            **changes,
            "id": changes.get("id") or self.details["id"],
        }
        texts = (arguments.pop(name) for name in ("question", "answer", "contexts", "messages"))
        question, answer, contexts, messages = texts
        # A stream asks at every sentence, and mostly gets the evidence that it has read already.
        with suppress(RecursionError):
            contexts = _listed(contexts)
        messages = None if messages is None else evidence.listed(messages)
        arguments["history"] = history = _turns(arguments.get("history"))
        given = {"question": _text("question", question), "history": history}
        if not self._was_read_from(given | {"contexts": contexts, "messages": messages}):
            request = Request.parse(question, answer, contexts, arguments, messages)
        else:
            other = Request.parse(None, None, None, arguments)
            request = self.about(_text("answer", answer))
            request = replace(
                request, refusal=other.refusal, options=other.options, details=other.details
            )
        # Contexts that could not be read were dropped; without new ones, they are still the cause.
        cause = None if "contexts" in changes or "unchecked" in changes else self.refusal
        return replace(request, refusal=request.refusal or cause, memory=self.memory)

    def _was_read_from(self, given: dict[str, Any]) -> bool:
        try:
            return self.captured and given == self.given
        except Exception:  # Messages may hold anything, such as arrays that do not compare.
            return False

    def regenerated(self, result: Any) -> Request:
        """The same request with what `regenerate` returned."""
        if isinstance(result, tuple):
            answer, contexts = result
            return self.updated({"answer": answer, "contexts": contexts})
        return self.about(_text("the result of regenerate", result))

    @property
    def checkable(self) -> bool:
        """Whether a scorer can be given all of the answer and its passages."""
        return self.captured and self.refusal is None and not self.too_long

    @property
    def too_long(self) -> bool:
        """Whether the answer is, even without its reasoning."""
        return len(self.shortened.text) > MAX_ANSWER


def to_passages(contexts: Contexts) -> tuple[Passage, ...] | None:
    """Read strings, `Passage`s, mappings, LangChain documents or LlamaIndex nodes."""
    return None if contexts is None else tuple(_passages(contexts))


def read_messages(
    messages: Iterable[Any], question: str | None = None, contexts: Contexts = None
) -> evidence.Conversation:
    """The `question`, `history` and `passages` that a check would find in `messages`.

    Passages are numbered in this order: `contexts`, other documents and tools' results, the system
    prompt, and the user's messages. A context that a message also holds counts once. Three things
    are told from the text, and can be mistaken:

    - A user's message is split into documents and a question at labels such as `Context:`, at tags
      and at rules. A long body beside a question is a document too.
    - A call failed if it is marked so, or if its result is plainly an error, such as `{"ok":
      false}`, `Error: ...` or a traceback.
    - A later call with the same tool and arguments replaces a result, unless the tool's name says
      that it acts (`create_ticket`, `next_page`) or the results have different ids.

    With OpenAI's `previous_response_id`, give the earlier items too. The results of its file search
    can be read only with `include=["file_search_call.results"]`.
    """
    asked = clean(_text("question", question))
    return evidence.read(evidence.listed(messages), asked, to_passages(contexts) or ())


def with_messages(
    read: evidence.Conversation, question: str, history: Iterable[Turn]
) -> tuple[str, tuple[Turn, ...], tuple[Passage, ...] | None]:
    """The question, history and passages, once what was read in messages has been added."""
    told = set(read.history)
    turns = _turns([*(turn for turn in history if turn not in told), *read.history])
    passages = read.passages and with_less_typed(read.passages)
    return question or cut(read.question), turns, passages


def _listed(contexts: Contexts) -> tuple[Passage, ...] | None:
    """No further than they are searched, and one more to show that there were more."""
    return None if contexts is None else tuple(islice(_passages(contexts), SEARCHED_PASSAGES + 1))


def _passages(contexts: Contexts) -> Iterator[Passage]:
    # Documents and nodes are pydantic models, which iterate over their fields.
    single = isinstance(contexts, str | bytes | Mapping) or hasattr(contexts, "model_dump")
    items = [contexts] if single or not isinstance(contexts, Iterable) else contexts
    return map(to_passage, items)


def _name(value: object) -> str | None:
    return None if value is None else clean(str(value))


def _text(field: str, value: object) -> str:
    # Model clients give None for a reply without content.
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{field} must be a string, not a {type(value).__name__}")
    return str(value)


def _turns(history: Iterable[Any] | None) -> tuple[Turn, ...]:
    messages = [history] if isinstance(history, str) else list(history or ())
    return tuple(filter(None, map(_turn, messages[-MAX_TURNS:])))


def _turn(message: Any) -> Turn | None:
    """`None` for an item that nobody said, such as a call of a tool."""
    if isinstance(message, str):
        message = ("user", message)
    if isinstance(message, tuple | list) and len(message) == 2:
        message = {"role": message[0], "content": message[1]}
    if not (role := evidence.role_of(message)):
        raise InputError("history must hold messages with a role and content")
    content = evidence.get(message, "blocks", "content")
    if content is None and evidence.get(message, "role") is None:
        return None
    return Turn(role=role, content=cut(evidence.text_of(content)))


def _details(options: CheckOptions) -> dict[str, Any]:
    given: Mapping[str, Any] = options
    ids = ("id", "user_id", "session_id", "trace_id", "observation_id", "variant")
    details: dict[str, Any] = {name: _name(given.get(name)) for name in ids}
    details["id"] = details["id"] or _new_id()
    if len(details["id"]) > MAX_ID:
        raise InputError(f"id is longer than {MAX_ID} characters")
    if details["trace_id"] == _NO_TRACE:
        details.update(trace_id=None, observation_id=None)
    if not details["trace_id"]:
        details.update(current_trace())
    tags = options.get("tags") or ()
    names = map(_name, [tags] if isinstance(tags, str) else tags)
    # Trends are indexed by tag, and PostgreSQL refuses a long key.
    details["tags"] = tuple(name[:MAX_TAG] for name in names if name)
    details["metadata"] = _plain(options.get("metadata"))
    try:
        details["pipeline"] = Pipeline.model_validate(options.get("pipeline") or {})
    except ValidationError:
        raise InputError("pipeline must be a Pipeline") from None
    if not details["pipeline"].trace_project and (project := _trace_project()):
        details["pipeline"] = details["pipeline"].model_copy(update={"trace_project": project})
    return details


def _new_id() -> str:
    # Ids that rise with time keep the store's index as fast at a million records as at ten.
    return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"


def _plain(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """A JSON copy. Metadata is a courtesy, so none of it may cost the answer its check."""
    plain = {}
    for key, value in (metadata or {}).items():
        try:
            # `from_json` refuses nesting that the whole record could then not be written with.
            copy = from_json(to_json(value, fallback=str, inf_nan_mode="null"))
        except Exception:  # `str` and serialisers are the user's code.
            copy = clean(value) if isinstance(value, str) else f"<{type(value).__name__}>"
        plain[clean(str(key))] = copy
    return plain


def _trace_project() -> str | None:
    """From the resource of the current span, or else of the global tracer provider."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    if not hasattr(trace, "get_tracer_provider"):
        return None
    for source in (trace.get_current_span(), trace.get_tracer_provider()):
        attributes = getattr(getattr(source, "resource", None), "attributes", {})
        if project := attributes.get("openinference.project.name"):
            return _name(project)
    return None


def current_trace() -> CheckOptions:
    """`trace_id` and `observation_id` of the current OpenTelemetry span; empty without one.

    Langfuse's `@observe` and OpenInference both set that span.
    """
    # If the application has not imported OpenTelemetry, there is no span to find.
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    span = current_span and current_span().get_span_context()
    # A span that was sampled out is never exported, so scores on it could not be found.
    if span and span.is_valid and span.trace_flags.sampled:
        return {"trace_id": f"{span.trace_id:032x}", "observation_id": f"{span.span_id:016x}"}
    return {}
