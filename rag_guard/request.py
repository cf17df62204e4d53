"""Reads the arguments of a check, in whatever form the caller has them."""

from __future__ import annotations

import json
import math
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, TypedDict, get_args

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from rag_guard.errors import InputError
from rag_guard.exchange import Exchange, Passage, Turn, clean
from rag_guard.reasoning import without_reasoning
from rag_guard.record import Pipeline
from rag_guard.verdict import Verdict

MAX_ANSWER = 100_000
MAX_CONTEXT = 2_000_000
MAX_PASSAGES = 1_000
MAX_TURNS = 50
MAX_ID = 200
MAX_TAG = 200

OnBlock = Literal["fallback", "trim", "retry", "raise"]
Contexts = str | Iterable[Any] | None


class CheckOptions(TypedDict, total=False):
    """The optional arguments of `check`, `acheck`, `stream` and `astream`."""

    id: str | None
    history: Iterable[Any] | None
    """Earlier messages: `Turn`s, role and content mappings or pairs, or a framework's messages."""
    user_id: str | None
    session_id: str | None
    trace_id: str | None
    observation_id: str | None
    variant: str | None
    tags: Iterable[str] | None
    metadata: Mapping[str, Any] | None
    pipeline: Pipeline | None
    regenerate: Callable[..., Any] | None
    """Called under `on_block="retry"`, with a note that names the faults if it takes an argument.

    It returns the new answer, or a pair of that and new contexts.
    """
    on_verdict: Callable[[Verdict], object] | None
    on_block: OnBlock | None
    """Overrides the setting for this call."""
    enforce: bool
    """`False` from callers that cannot withhold the answer, so that the record tells the truth."""
    unchecked: str | None
    """Why this answer cannot be checked, from callers that could not find its parts."""


@dataclass(frozen=True)
class Request:
    """One call to the guard."""

    answer: str
    """As given, to be served byte for byte. `exchange` has the storable form."""
    exchange: Exchange
    captured: bool
    """Whether the contexts are known. If not, `exchange` has none."""
    refusal: str | None
    """Why nothing can be checked."""
    options: CheckOptions
    details: dict[str, Any]
    """The fields of the record that come from the caller."""

    @classmethod
    def parse(
        cls, question: str | None, answer: str | None, contexts: Contexts, options: CheckOptions
    ) -> Request:
        if unknown := options.keys() - CheckOptions.__optional_keys__:
            raise TypeError(f"unexpected argument: {', '.join(sorted(unknown))}")
        if options.get("on_block") not in (None, *get_args(OnBlock)):
            raise InputError(f"on_block must be one of {', '.join(get_args(OnBlock))}")
        question, answer = _text("question", question), _text("answer", answer)
        try:
            found = islice(_passages(contexts), MAX_PASSAGES + 1)
            passages = None if contexts is None else tuple(found)
            too_much = _context_over_limit(passages or ())
        except RecursionError:
            too_much = "a passage is nested too deeply"
        if too_much:
            passages = None
        elif len(question) > MAX_ANSWER:
            too_much = f"the question is longer than {MAX_ANSWER:,} characters"
        exchange = Exchange(
            question=question[:MAX_ANSWER],
            answer=without_reasoning(answer[:MAX_ANSWER]),
            contexts=passages or (),
            history=_turns(options.get("history")),
        )
        refusal = options.get("unchecked") or too_much
        return cls(answer, exchange, passages is not None, refusal, options, _details(options))

    def about(self, answer: str, *, plain: bool = False) -> Request:
        """The same request with another answer. `plain` says that none of it is reasoning."""
        read = clean(answer[:MAX_ANSWER])
        read = read if plain else without_reasoning(read)
        exchange = self.exchange.model_copy(update={"answer": read})
        return replace(self, answer=answer, exchange=exchange)

    def updated(self, changes: Mapping[str, Any]) -> Request:
        """The same request, under the same id, with some arguments of `check` replaced."""
        arguments: Any = {
            **self.options,
            **self.details,
            "question": self.exchange.question,
            "answer": self.answer,
            "contexts": self.exchange.contexts if self.captured else None,
            "history": self.exchange.history,
            **changes,
            "id": self.details["id"],
        }
        texts = (arguments.pop(name) for name in ("question", "answer", "contexts"))
        question, answer, contexts = texts
        request = Request.parse(question, answer, contexts, arguments)
        # Passages past the limits were dropped; without new ones, they are still the cause.
        if "contexts" in changes or "unchecked" in changes:
            return request
        return replace(request, refusal=request.refusal or self.refusal)

    def regenerated(self, result: Any) -> Request:
        """The same request with what `regenerate` returned."""
        if isinstance(result, tuple):
            answer, contexts = result
            return self.updated({"answer": answer, "contexts": contexts})
        return self.about(_text("the result of regenerate", result))

    @property
    def checkable(self) -> bool:
        """Whether a scorer can be given all of the answer and its passages."""
        return self.captured and self.refusal is None and len(self.answer) <= MAX_ANSWER


def to_passages(contexts: Contexts) -> tuple[Passage, ...] | None:
    """Read strings, `Passage`s, mappings, LangChain documents or LlamaIndex nodes."""
    return None if contexts is None else tuple(_passages(contexts))


def _passages(contexts: Contexts) -> Iterator[Passage]:
    # Documents and nodes are pydantic models, which iterate over their fields.
    single = isinstance(contexts, str | bytes | Mapping) or hasattr(contexts, "model_dump")
    items = [contexts] if single or not isinstance(contexts, Iterable) else contexts
    return map(_passage, items)


def _passage(item: Any) -> Passage:
    if isinstance(item, Passage):
        return item
    if isinstance(item, str):
        return Passage(text=item)
    if isinstance(item, tuple) and len(item) == 2 and hasattr(item[0], "page_content"):
        return _passage(item[0]).model_copy(update={"score": _score(item[1])})
    if hasattr(item, "page_content"):
        about = item.metadata
        text, score = item.page_content, about.get("relevance_score", about.get("score"))
        name = item.id or about.get("id", about.get("source"))
    elif hasattr(item, "node_id"):
        # The model saw the node's metadata too, so a claim may rest on it.
        text = item.get_content(sys.modules["llama_index.core.schema"].MetadataMode.LLM)
        name, score = item.node_id, getattr(item, "score", None)
    elif isinstance(item, Mapping):
        # Any key of a search hit or a database row may have reached the prompt.
        plain = item.keys() <= Passage.model_fields.keys() and isinstance(item.get("text"), str)
        text = item["text"] if plain else json.dumps(_keyed(item), ensure_ascii=False, default=str)
        name, score = item.get("id"), item.get("score")
    else:
        raise InputError(
            f"contexts holds a {type(item).__name__}; give strings, Passage objects, "
            "mappings, LangChain documents or LlamaIndex nodes"
        )
    return Passage(text=text, id=_name(name), score=_score(score))


def _keyed(value: Any) -> Any:
    """`value` with strings for keys, since JSON refuses dates, UUIDs and the like."""
    if isinstance(value, Mapping):
        return {str(key): _keyed(each) for key, each in value.items()}
    return [_keyed(each) for each in value] if isinstance(value, list | tuple) else value


def _score(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except TypeError:
        return None


def _name(value: object) -> str | None:
    return None if value is None else clean(str(value))


def _text(field: str, value: object) -> str:
    # Model clients give None for a reply without content.
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{field} must be a string, not a {type(value).__name__}")
    return str(value)


def _context_over_limit(passages: tuple[Passage, ...]) -> str | None:
    if len(passages) > MAX_PASSAGES:
        return f"there are more than {MAX_PASSAGES:,} passages"
    if sum(len(passage.text) for passage in passages) > MAX_CONTEXT:
        return f"the passages are longer than {MAX_CONTEXT:,} characters"
    return None


def _turns(history: Iterable[Any] | None) -> tuple[Turn, ...]:
    messages = [history] if isinstance(history, str) else list(history or ())
    return tuple(_turn(message) for message in messages[-MAX_TURNS:])


def _turn(message: Any) -> Turn:
    content: Any
    if isinstance(message, str):
        role, content = "user", message
    elif isinstance(message, Mapping) and "role" in message:
        role, content = message["role"], message.get("content")
    elif isinstance(message, tuple | list) and len(message) == 2:
        role, content = message
    elif hasattr(message, "content"):
        role = getattr(message, "role", None) or message.type
        content = getattr(message, "text", message.content)
    else:
        raise InputError("history must hold messages with a role and content")
    role = str(getattr(role, "value", role))
    role = {"human": "user", "ai": "assistant"}.get(role, role)
    return Turn(role=role, content=str(content or "")[:MAX_ANSWER])


def _details(options: CheckOptions) -> dict[str, Any]:
    given: Mapping[str, Any] = options
    ids = ("id", "user_id", "session_id", "trace_id", "observation_id", "variant")
    details: dict[str, Any] = {name: _name(given.get(name)) for name in ids}
    details["id"] = details["id"] or _new_id()
    if len(details["id"]) > MAX_ID:
        raise InputError(f"id is longer than {MAX_ID} characters")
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
