"""The database: its tables, its migrations and all queries on them.

`database` has the connections and transactions. A check's result goes through `writer` and `entry`
into `records`, `queue` and `work`. Each other module holds the queries of one feature.
"""

from sqlalchemy import Connection

from rag_guard.store.database import Store

__all__ = ["Connection", "Store"]
