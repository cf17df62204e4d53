"""The `rag-guard` command. Each command parses, calls and shows; the work is done elsewhere."""

from rag_guard.cli.app import main

__all__ = ["main"]
