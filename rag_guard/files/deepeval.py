"""The rows of a test run as DeepEval saves it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rag_guard.check.evidence import role_of
from rag_guard.files.rows import RowError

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
        place = f"conversation {number}"
        turns = case.get("turns") if isinstance(case, dict) else None
        if not isinstance(turns, list) or not all(map(_is_turn, turns)):
            problem = 'must be a list of objects, each with the role "user" or "assistant"'
            yield place, RowError(place, "turns", problem)
            continue
        shared = {name: case[name] for name in ("name", "context", "tags") if name in case}
        said = [{"role": role_of(turn), "content": turn.get("content")} for turn in turns]
        asked = None
        for index, turn in enumerate(turns):
            if role_of(turn) == "user":
                asked = index
                continue
            yield (
                f"{place}, turn {index + 1}",
                shared
                | {
                    "input": None if asked is None else said[asked]["content"],
                    "actualOutput": turn.get("content"),
                    "retrievalContext": turn.get("retrievalContext"),
                    "history": said[: asked or 0],
                },
            )


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and role_of(turn) in ("user", "assistant")
