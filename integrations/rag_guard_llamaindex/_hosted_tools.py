"""Reads what a provider's own tools found, which LlamaIndex leaves out of its messages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from llama_index.core.base.llms.types import ToolCallBlock

from rag_guard import Passage, read_messages
from rag_guard.integration import UNREADABLE


def hosted_results(response: Any) -> tuple[Passage, ...]:
    """Those in a model's whole response, or in one chunk of it."""
    raw = response.raw
    delta = field_of(raw, "delta")
    if field_of(delta, "type") == "input_json_delta":
        # Anthropic's integration drops the results from a stream. What shows that a tool of the
        # provider ran is arguments without a call.
        blocks = response.message.blocks if hasattr(response, "message") else ()
        return () if any(isinstance(each, ToolCallBlock) for each in blocks) else (UNREADABLE,)
    if citation := field_of(delta, "citation"):
        items: Any = [{"type": "text", "text": "", "citations": [citation]}]
    elif field_of(raw, "type") == "response.output_item.done":
        items = [field_of(raw, "item")]
    else:
        items = field_of(raw, "output") or field_of(raw, "content")
    if not isinstance(items, list):
        return ()
    return read_messages([{"role": "assistant", "content": items}]).passages or ()


def field_of(holder: object, name: str) -> object:
    """A raw response is a mapping or an SDK's object."""
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
