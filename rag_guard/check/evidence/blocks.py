"""Reads the content of one message or tool result, as mappings or as a library's objects."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from rag_guard.check.evidence.documents import as_json, is_document, to_passage
from rag_guard.types.exchange import Passage

UNREADABLE = Passage(text="", readable=False)
"""Stands in for evidence that the model had and that we cannot read."""
SEPARATOR = "\n\n"
"""Between blocks, or "$10" and "5 seats" would read as "$105"."""

_TEXTS = ("text", "input_text", "output_text", "refusal", "logs")
_MEDIA = ("image", "audio", "video", "screenshot", "container_upload")
_FILES = ("file", "input_file", "document", "text-plain", "resource")
_PAYLOADS = ("source", "file", "resource", "input_audio", "data", "base64", "file_data", "blob")
_REFERENCES = ("url", "image_url", "file_url", "file_id", "path", "image", "audio", "video")
_MIME_TYPES = ("mime_type", "media_type", "mimeType", "document_mimetype")
_NOT_CONTENT = ("cache", "thinking", "redacted_thinking", "reasoning", "tool_reference")


def get(item: Any, *names: str) -> Any:
    """The first of these keys or attributes that `item` has a value for."""
    for name in names:
        value = item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)
        if value is not None:
            return value
    return None


def kind_of(block: Any) -> str:
    kind = get(block, "block_type", "type")
    return kind if isinstance(kind, str) else ""


def blocks_of(content: Any) -> list[Any]:
    if content is None:
        return []
    blocks = content if isinstance(content, list | tuple) else [content]
    # LangChain wraps the blocks of a provider for which it has no form of its own.
    return [get(block, "value") if kind_of(block) == "non_standard" else block for block in blocks]


def text_of(content: Any) -> str:
    """The text blocks alone."""
    return SEPARATOR.join(filter(None, map(_text, blocks_of(content))))


def _text(block: Any) -> str | None:
    if isinstance(block, str):
        return block
    bare = isinstance(block, Mapping) and block.keys() == {"text"}
    text = get(block, "text", "refusal", "logs") if bare or kind_of(block) in _TEXTS else None
    return text if isinstance(text, str) else None


def parts_of(content: Any, *, data: bool = False) -> Iterator[str | Passage]:
    """Running text as strings, and what is attached to it as passages.

    With `data`, as in a tool's result, what is no known block is a record.
    """
    blocks = blocks_of(content)
    known = [_parts(block) for block in blocks]
    if data and blocks and all(parts is None for parts in known):
        yield as_json(content)
        return
    for block, parts in zip(blocks, known, strict=True):
        yield from [as_json(block) if data else UNREADABLE] if parts is None else parts


def _parts(block: Any) -> list[str | Passage] | None:
    kind = kind_of(block)
    if (text := _text(block)) is not None:
        return [text]
    if isinstance(block, Passage) or is_document(block):
        return [to_passage(block)]
    if kind in _NOT_CONTENT or block is None or get(block, "cachePoint"):
        return []
    if kind == "json" and get(block, "json") is not None:
        return [as_json(get(block, "json"))]
    if kind in ("search_result", "citable", "web_fetch_result") and get(block, "content"):
        source = get(block, "source", "url")
        return _titled(list(parts_of(get(block, "content"))), get(block, "title"), source)
    if kind in ("web_search_result", "text_result"):
        snippet = get(block, "snippet") or ""
        return [*_titled([snippet], get(block, "title"), get(block, "url")), UNREADABLE]
    if get(block, "encrypted_stdout", "encrypted_content"):
        return [UNREADABLE]
    if get(block, "file_id") and isinstance(get(block, "text"), str) and not kind:
        hit = {"text": get(block, "text"), "score": get(block, "score")}  # Of a file search.
        name, about = get(block, "filename", "file_id"), get(block, "attributes")
        return _titled([to_passage(hit), as_json(about) if about else ""], None, name)
    # A row of a tool's result may have such a type too, but it has nothing attached.
    attached = get(block, *_PAYLOADS, *_REFERENCES, "text") is not None
    if kind in _FILES and attached:
        name = get(block, "title", "filename") or get(get(block, "file"), "filename")
        return _titled([*_file(block), get(block, "context") or ""], name, None)
    if attached and any(medium in kind for medium in _MEDIA):
        return [UNREADABLE]
    return None


def _titled(parts: list[str | Passage], title: Any, source: Any) -> list[str | Passage]:
    """One document, under the title and source that the model saw with it."""
    passages = [part for part in parts if isinstance(part, Passage)]
    body = [part if isinstance(part, str) else part.text for part in parts]
    name = str(source or title or "") or None
    hidden = [UNREADABLE.model_copy(update={"id": name})] * any(not p.readable for p in passages)
    if hidden and not any(body):
        return [*hidden]
    text = SEPARATOR.join(str(each) for each in (title, source, *body) if each)
    return [Passage(text=text, id=name, score=passages[0].score if passages else None), *hidden]


def _file(block: Any) -> list[str | Passage]:
    """A path or a URL is never opened: messages may come from anyone."""
    inner = get(block, "source", "file", "resource")
    holder = block if inner is None or isinstance(inner, str) else inner
    if kind_of(holder) == "content":
        return list(parts_of(get(holder, "content")))
    text = get(holder, "data") if kind_of(holder) == "text" else get(holder, "text")
    if not isinstance(text, str):
        mime_type = str(get(holder, *_MIME_TYPES) or "")
        text = _decoded(get(holder, "base64", "file_data", "data", "blob", "url"), mime_type)
    return [UNREADABLE if text is None else text]


def _decoded(data: Any, mime_type: str) -> str | None:
    """The text of a file in base64 or in a data URL, if it is a text file."""
    try:
        data = data.decode("ascii") if isinstance(data, bytes) else data
        if not isinstance(data, str):
            return None
        encoded = True
        if data.startswith("data:"):
            mime_type, _, data = data.partition(",")
            encoded = mime_type.endswith(";base64")
        # By its first bytes, since LlamaIndex calls every file of an unknown type a PDF.
        if data.startswith("JVBER") or any(medium in mime_type for medium in _MEDIA):
            return None
        content = (
            base64.b64decode("".join(data.split()), validate=True)
            if encoded
            else unquote_to_bytes(data)
        )
        text = content.decode(json.detect_encoding(content))
    except ValueError:
        return None
    return None if "\0" in text else text
