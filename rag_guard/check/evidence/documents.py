"""Makes a passage of a string, a mapping, a LangChain document or a LlamaIndex node."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from rag_guard.errors import InputError
from rag_guard.types.exchange import Passage


def is_document(item: Any) -> bool:
    return hasattr(item, "page_content") or hasattr(item, "node_id")


def to_passage(item: Any) -> Passage:
    if isinstance(item, Passage):
        return item
    if isinstance(item, str):
        return Passage(text=item)
    if isinstance(item, tuple) and len(item) == 2 and hasattr(item[0], "page_content"):
        return to_passage(item[0]).model_copy(update={"score": _score(item[1])})
    if hasattr(item, "page_content"):
        about = item.metadata
        text, score = item.page_content, about.get("relevance_score", about.get("score"))
        name = item.id or about.get("id", about.get("source"))
    elif hasattr(item, "node_id"):
        # The model saw the node's metadata too, so a claim may rest on it.
        text = item.get_content(sys.modules["llama_index.core.schema"].MetadataMode.LLM)
        name, score = item.node_id, getattr(item, "score", None)
    elif isinstance(item, Mapping):
        plain = item.keys() <= {"text", "id", "score"} and isinstance(item.get("text"), str)
        if not plain and item.keys() <= Passage.model_fields.keys():
            # A passage that was saved, unless it is a row such as {"text": …, "origin": "Peru"}.
            with suppress(ValidationError):
                return Passage.model_validate(dict(item), strict=True)
        # Any key of a search hit or a database row may have reached the prompt.
        text = item["text"] if plain else as_json(item)
        name, score = item.get("id"), item.get("score")
    else:
        raise InputError(
            f"contexts holds a {type(item).__name__}; give strings, Passage objects, "
            "mappings, LangChain documents or LlamaIndex nodes"
        )
    return Passage(text=text, id=None if name is None else str(name), score=_score(score))


def as_json(value: Any) -> str:
    return json.dumps(_keyed(value), ensure_ascii=False, default=str)


def _keyed(value: Any) -> Any:
    """`value` with strings for keys, since JSON refuses dates, UUIDs and the like."""
    if isinstance(value, BaseModel):
        value = {name: each for name, each in value if each is not None}
    if isinstance(value, Mapping):
        return {str(key): _keyed(each) for key, each in value.items()}
    return [_keyed(each) for each in value] if isinstance(value, list | tuple) else value


def _score(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except TypeError:
        return None
