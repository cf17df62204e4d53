"""The rows of a test run as DeepEval saves it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

_CASES, _CONVERSATIONS = "testCases", "conversationalTestCases"


def saved_run(whole: dict[Any, Any]) -> Iterator[tuple[str, Any]] | None:
    """Each test case, then each reply in a conversation. None if `whole` is no such run."""
    run = whole.get("testRunData", whole)
    if not isinstance(run, dict) or not run.keys() & {_CASES, _CONVERSATIONS}:
        return None
    cases, conversations = (run.get(name) or [] for name in (_CASES, _CONVERSATIONS))
    if not (isinstance(cases, list) and isinstance(conversations, list)):
        return None
    return _rows(cases, conversations)


def _rows(cases: list[Any], conversations: list[Any]) -> Iterator[tuple[str, Any]]:
    yield from ((f"row {number}", case) for number, case in enumerate(cases, 1))
    for number, case in enumerate(conversations, 1):
        turns = case.get("turns") if isinstance(case, dict) else None
        if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
            yield f"conversation {number}", case  # So that it is reported as a bad row.
            continue
        shared = {name: case[name] for name in ("name", "context", "tags") if name in case}
        said = [{"role": turn.get("role"), "content": turn.get("content")} for turn in turns]
        asked = None
        for index, turn in enumerate(turns):
            if turn.get("role") == "user":
                asked = index
                continue
            yield (
                f"conversation {number}, turn {index + 1}",
                shared
                | {
                    "input": None if asked is None else said[asked]["content"],
                    "actualOutput": turn.get("content"),
                    "retrievalContext": turn.get("retrievalContext"),
                    "history": said[: asked or 0],
                },
            )
