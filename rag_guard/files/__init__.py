"""The one reader of rows, which every command that takes a file uses."""

from rag_guard.files.reader import Source, read, read_all
from rag_guard.files.rows import Row, RowError, RowHop

__all__ = ["Row", "RowError", "RowHop", "Source", "read", "read_all"]
