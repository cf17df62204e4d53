"""The judge, on a LangChain chat model that the application already has."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableLambda
from pydantic import BaseModel

from rag_guard import ConfigError
from rag_guard.integration import BaseJudge, Completion, Prompt, Usage, fit_for_judging, options_of
from rag_guard_langchain import _compat

# The model's own callbacks may stream to the user, or be a guard's. Its cache would keep failures.
_ISOLATED = {"callbacks": None, "cache": False, "disable_streaming": True}
_MODEL_NAMES = ("model_name", "model", "model_id")
_FINISH = ("finish_reason", "stop_reason", "stopReason", "done_reason")


class ChatModelJudge(BaseJudge):
    """The judge, on any LangChain chat model: `Guard(inline=ChatModelJudge(llm))`.

    It calls a copy of `llm` without its callbacks, cache, tools, fallbacks, stop words and any low
    limit on tokens, with structured output where the model has it. `max_chars` is how much text
    one call may hold; more is split.
    """

    def __init__(self, llm: Runnable[Any, Any], *, max_chars: int = 40_000) -> None:
        super().__init__("langchain", _ChatModel(llm), max_chars)


class _ChatModel:
    def __init__(self, llm: object) -> None:
        model, bound = _unwrapped(llm)
        fields = {field.alias or name: name for name, field in type(model).model_fields.items()}
        named = {fields.get(key, key): value for key, value in bound.items() if key in _MODEL_NAMES}
        self._llm = model.model_copy(update=named | fit_for_judging(model) | _ISOLATED)
        self.options = options_of(self._llm)
        names = (self.options.get(field) for field in _MODEL_NAMES)
        self.model = str(next(filter(None, names), type(llm).__name__))

    def load(self) -> None:
        """The application has loaded its model."""

    def complete(
        self, messages: Prompt, shape: type[BaseModel] | None, timeout: float
    ) -> Completion:
        model: Runnable[Any, Any] = self._llm
        if shape:
            # The raw message, since LangChain's parsers would complete a reply that was cut off.
            model = self._structured(shape) | RunnableLambda(lambda output: output["raw"])
        try:
            reply = model.invoke(list(messages))
        except OutputParserException:  # It answered in text, as a model that thinks first may.
            raise NotImplementedError from None
        except NotImplementedError:
            reply = asyncio.run(model.ainvoke(list(messages)))
        return _completion(reply)

    def _structured(self, shape: type[BaseModel]) -> Runnable[Any, Any]:
        if (self.options.get("thinking") or {"type": "disabled"}) != {"type": "disabled"}:
            raise NotImplementedError  # Claude cannot be made to call a tool while it thinks.
        try:
            return self._llm.with_structured_output(shape.model_json_schema(), include_raw=True)
        except (TypeError, ValueError):  # Some models take no JSON schema, or keep no raw message.
            raise NotImplementedError from None


def _unwrapped(llm: object) -> tuple[BaseChatModel, dict[str, Any]]:
    """The model inside bindings, retries, fallbacks and guards, and the arguments bound to it."""
    bound: dict[str, Any] = {}
    while not isinstance(llm, BaseChatModel):
        fields = getattr(llm, "__dict__", {})
        bound = fields.get("kwargs", {}) | bound
        wrapped = (fields[name] for name in ("bound", "runnable", "default") if name in fields)
        if (inner := next(wrapped, None) or _compat.configured_model(llm)) is None:
            raise ConfigError(
                f"ChatModelJudge needs a chat model, such as ChatOpenAI, not a {type(llm).__name__}"
            )
        llm = inner
    return llm, bound


def _completion(reply: AIMessage) -> Completion:
    about, usage = reply.response_metadata, reply.usage_metadata
    finish = next(filter(None, map(about.get, _FINISH)), None)
    finish = (about.get("incomplete_details") or {}).get("reason") or finish
    blocks = [block for block in reply.content if isinstance(block, dict)]
    if reply.additional_kwargs.get("refusal") or any(b.get("type") == "refusal" for b in blocks):
        finish = "refusal"
    return Completion(
        json.dumps(reply.tool_calls[0]["args"]) if reply.tool_calls else str(reply.text),
        finish and str(finish),
        Usage(usage["input_tokens"], usage["output_tokens"]) if usage else None,
    )
