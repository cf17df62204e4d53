"""The judge, on a LlamaIndex LLM that the application already has."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from llama_index.core.callbacks import CallbackManager
from llama_index.core.llms import LLM, ChatMessage, ChatResponse
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.program.function_program import get_function_tool
from pydantic import BaseModel

from rag_guard import ConfigError
from rag_guard.integration import BaseJudge, Completion, Prompt, Usage, fit_for_judging, options_of


class LLMJudge(BaseJudge):
    """The judge, on any LlamaIndex LLM: `Guard(inline=LLMJudge(llm))`.

    It calls a copy of `llm` without its callbacks, retries, stop words and any low limit on
    tokens, through a tool call where the model has them.
    `max_chars` is how much text one call may hold; more is split.
    """

    def __init__(self, llm: LLM, *, max_chars: int = 40_000) -> None:
        super().__init__("llamaindex", _Llm(llm), max_chars)


class _Llm:
    def __init__(self, llm: object) -> None:
        if not isinstance(llm, LLM):
            raise ConfigError(f"LLMJudge needs an LLM, such as OpenAI, not a {type(llm).__name__}")
        silent = CallbackManager()
        silent.set_handlers([])  # A new one has the global handler.
        self._llm = llm.model_copy(update={**fit_for_judging(llm), "callback_manager": silent})
        self.options = options_of(self._llm)
        self.model = str(self.options.get("model") or type(llm).__name__)

    def load(self) -> None:
        """The application has loaded its model."""

    def complete(
        self, messages: Prompt, shape: type[BaseModel] | None, timeout: float
    ) -> Completion:
        llm, chat = self._llm, [ChatMessage(role=m["role"], content=m["content"]) for m in messages]
        if not shape:
            reply = _called(llm.chat, llm.achat, chat)
            return _completion(reply, reply.message.content or "")
        if not (isinstance(llm, FunctionCallingLLM) and llm.metadata.is_function_calling_model):
            raise NotImplementedError
        tools, options = [get_function_tool(shape)], {"chat_history": chat, "tool_required": True}
        reply = _called(llm.chat_with_tools, llm.achat_with_tools, tools, **options)
        calls = llm.get_tool_calls_from_response(reply, error_on_no_tool_call=False)
        text = json.dumps(calls[0].tool_kwargs) if calls else reply.message.content or ""
        return _completion(reply, text)


def _called(plain: Any, awaited: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return plain(*args, **kwargs)
    except NotImplementedError:
        return asyncio.run(awaited(*args, **kwargs))


def _completion(reply: ChatResponse, text: str) -> Completion:
    """LlamaIndex passes on neither why a reply ended nor its cost, so they come from `raw`."""
    choice = (_field(reply.raw, "choices") or [reply.raw])[0]
    finish = _field(choice, "finish_reason", "stop_reason", "stopReason", "done_reason")
    finish = _field(_field(reply.raw, "incomplete_details"), "reason") or finish
    if _field(_field(choice, "message"), "refusal"):
        finish = "refusal"
    usage = _field(reply.raw, "usage")
    read = _field(usage, "prompt_tokens", "input_tokens")
    written = _field(usage, "completion_tokens", "output_tokens")
    return Completion(text, finish and str(finish), Usage(read, written or 0) if read else None)


def _field(value: object, *names: str) -> Any:
    found = (value.get(n) if isinstance(value, Mapping) else getattr(value, n, None) for n in names)
    return next(filter(None, found), None)
