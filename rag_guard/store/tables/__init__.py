"""Every table. A change here needs a migration; a test compares the two."""

from rag_guard.store.tables.access import tokens
from rag_guard.store.tables.answers import assessments, records, texts
from rag_guard.store.tables.base import metadata
from rag_guard.store.tables.monitoring import alerts, notices, rollups
from rag_guard.store.tables.review import audits, feedback, labels, review_items, skips, undos
from rag_guard.store.tables.work import cache, counters, jobs, mirrored, notes, outbox

__all__ = [
    "alerts",
    "assessments",
    "audits",
    "cache",
    "counters",
    "feedback",
    "jobs",
    "labels",
    "metadata",
    "mirrored",
    "notes",
    "notices",
    "outbox",
    "records",
    "review_items",
    "rollups",
    "skips",
    "texts",
    "tokens",
    "undos",
]
