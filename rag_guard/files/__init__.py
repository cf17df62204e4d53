"""The one reader of rows, which every command that takes a file uses."""

from rag_guard.files.reader import Source, read, read_all
from rag_guard.files.rows import Row, RowError, Step

__all__ = ["Row", "RowError", "Source", "Step", "read", "read_all"]
