"""Which column holds which field."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from rag_guard.errors import InputError

# Ours first, then those of RAGAS and DeepEval. The first that a row fills is used.
NAMES = {
    "id": ("id",),
    "question": ("question", "user_input", "input", "query"),
    "answer": ("answer", "response", "actual_output"),
    "contexts": ("contexts", "retrieved_contexts", "retrieval_context", "context"),
    "messages": ("messages",),
    "history": ("history",),
    "ground_truth": ("ground_truth", "ground_truths", "reference", "expected_output"),
    "retrieved_ids": ("retrieved_ids", "retrieved_context_ids"),
    "relevant_ids": ("relevant_ids", "reference_context_ids"),
    "hops": ("hops",),
}


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """What the spellings of one name share: "Ground Truth", "groundTruth", "ground_truth"."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


class Columns:
    """The known names, with those that the user chose in their place."""

    def __init__(self, chosen: Mapping[str, str] | None = None) -> None:
        self.chosen = dict(chosen or {})
        if unknown := self.chosen.keys() - NAMES.keys():
            raise InputError(f"no field {min(unknown)!r}; the fields are {', '.join(NAMES)}")
        taken = {key(name) for name in self.chosen.values()}
        self._names = {
            field: (self.chosen[field],)
            if field in self.chosen
            else tuple(name for name in names if key(name) not in taken)
            for field, names in NAMES.items()
        }
        self._keys = {key(name) for names in self._names.values() for name in names}

    def known(self, names: Iterable[str]) -> int:
        """How many of `names` stand for a field."""
        return len({key(name) for name in names if len(name) < 200} & self._keys)

    def match(self, names: Collection[str], empty: Collection[str] = ()) -> dict[str, str]:
        """The column of each field that has one. One of `empty` is the last choice."""
        found: dict[str, str] = {}
        for name in names:
            if key(name) in found and key(name) in self._keys:
                raise ValueError(f"two columns are named {name.strip()!r}; rename one")
            found[key(name)] = name
        # Question sets keep the right answer under "answer", beside the model's "response".
        if len(answers := [found[key(s)] for s in self._names["answer"] if key(s) in found]) > 1:
            either = " or ".join(map(repr, answers))
            raise ValueError(f"the answer may be {either}; choose with --column answer=NAME")
        return {
            field: min(present, key=lambda column: column in empty)
            for field, spellings in self._names.items()
            if (present := [found[key(s)] for s in spellings if key(s) in found])
        }

    def missing(self, fields: Iterable[str], matched: Collection[str]) -> str | None:
        """The first of `fields` that no column gives. Messages give a question and contexts."""
        read = {"question", "contexts"} - self.chosen.keys() if "messages" in matched else ()
        return next((field for field in fields if field not in matched and field not in read), None)

    def advice(self, field: str) -> str:
        """What to do about a field that has no column."""
        if field in self.chosen:
            return f"there is no column {self.chosen[field]!r}"
        names = ", ".join(NAMES[field])
        return f"no column has one of the names {names}; choose one with --column {field}=NAME"
