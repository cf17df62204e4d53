"""`python -m rag_guard` is the `rag-guard` command."""

from rag_guard.cli import main

main()
