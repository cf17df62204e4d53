"""The database: its tables, its migrations and the queries on them."""

from sqlalchemy import Connection

from rag_guard.store.database import Store

__all__ = ["Connection", "Store"]
