"""The link from an answer to its trace."""

from __future__ import annotations

import hashlib
import os
import re
from urllib.parse import quote

from rag_guard.types.record import Record

_FIELD = re.compile(r"\{(\w+)\}")
_BASE = re.compile(r"https?://[\w.:\[\]-]+(/[\w./~-]*)?", re.ASCII)


def trace_link(record: Record, template: str | None) -> str | None:
    """None where the answer lacks an id that the address needs."""
    trace_id = record.trace_id
    if not trace_id and "langfuse" in record.sinks:
        # The trace that the sink makes for an answer without one.
        trace_id = hashlib.sha256(record.id.encode()).hexdigest()[:32]
    ids = {
        "id": record.id,
        "trace_id": trace_id,
        "observation_id": record.observation_id,
        "session_id": record.session_id,
        "run_id": record.pipeline.run_id,
    }
    template = template or _langfuse()
    if not template or not all(ids[name] for name in _FIELD.findall(template)):
        return None
    return _FIELD.sub(lambda field: quote(ids[field[1]] or "", safe=""), template)


def _langfuse() -> str | None:
    base = os.environ.get("LANGFUSE_BASE_URL") or os.environ.get("LANGFUSE_HOST") or ""
    if not base and os.environ.get("LANGFUSE_PUBLIC_KEY"):
        base = "https://cloud.langfuse.com"
    base = base.strip().rstrip("/")
    return f"{base}/trace/{{trace_id}}" if _BASE.fullmatch(base) else None
