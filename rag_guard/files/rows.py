"""One row of a file: which column holds which field, and how its cells become fields."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from rag_guard.check.evidence import ROLES, get, role_of
from rag_guard.check.request import MAX_ID, Request, read_messages, to_passages, with_messages
from rag_guard.errors import InputError
from rag_guard.files import cells
from rag_guard.privacy.redaction import users_in
from rag_guard.types.exchange import Passage, Turn, clean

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
T = TypeVar("T")
# DeepEval saves its passages joined by "|". The first group finds the bars that are a table's.
_JOINED = ("retrievalcontext", "context")
_BAR = re.compile(r"(^ *\|(?: .* |.*(?=\|\s*$))\|| \| |[:-]\|(?=:?--))|\|", re.MULTILINE)
_SOURCED = re.compile(r"deepeval_source=(?P<id>.*?),deepeval_context=(?P<text>.*)", re.DOTALL)
_COUNTS, _COUNT = ("hops", "messages"), re.compile(r"[\d.]+")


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


_TEXTS = {key(name) for name in NAMES["question"] + NAMES["ground_truth"]}
_FIELDS = {key(name) for names in NAMES.values() for name in names}.difference(_COUNTS)


class RowError(InputError):
    """One row cannot be used. The message names its place and field, and quotes nothing."""

    def __init__(self, place: str, field: str | None, problem: str) -> None:
        super().__init__(place, field, problem)
        self.place, self.field, self.problem = place, field, problem

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.place, self.field, self.problem)))


class RowHop(NamedTuple):
    """One retrieval of a multi-hop pipeline."""

    query: str
    contexts: tuple[Passage, ...]


@dataclass(frozen=True)
class Row:
    """One case. A field that the row lacks is `None`."""

    position: int
    """Counts the rows from 1, bad ones too."""
    place: str
    """For messages: "line 7", or "row 6" where there are no lines."""
    id: str | None = None
    question: str | None = None
    answer: str | None = None
    contexts: tuple[Passage, ...] | None = None
    """`None`: not captured. Empty: nothing was retrieved."""
    history: tuple[Turn, ...] = ()
    ground_truth: str | None = None
    retrieved_ids: tuple[str, ...] | None = None
    relevant_ids: Mapping[str, float] | None = None
    """Each with its grade."""
    hops: tuple[RowHop, ...] | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The other columns, as they were read."""

    def request(self) -> Request:
        """The row as a call to the guard."""
        # `purge --user` must find a row that was stored, and a tag may have its own thresholds.
        options: Any = {"id": self.id, "history": self.history, "tags": self.tags}
        for name in ("user_id", "session_id", "variant"):
            value = self.get(name if self.has(name) else f"metadata.{name}")
            if isinstance(value, str | int | float):
                options[name] = cells.name(value)
        options["user_id"] = options.get("user_id") or next(users_in(self.columns), None)
        return Request.parse(self.question, self.answer, self.contexts, options)

    @property
    def retrieved(self) -> tuple[Passage, ...] | None:
        """The contexts that a retriever answers for. `None` if the row has only other sources."""
        if not self.contexts:
            return self.contexts
        found = (p for p in self.contexts if p.origin in ("document", "tool"))
        return tuple(p for p in found if p.readable and not (p.call and p.call.failed)) or None

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The extra columns, with an object's members as columns too: "metadata.category"."""
        flat: dict[str, Any] = {}
        for name, value in self.extra.items():
            if isinstance(value, str) and value.startswith("{"):
                with suppress(ValueError):
                    value = cells.literal(value)
            if isinstance(value, dict):
                flat |= {f"{name}.{member}": each for member, each in value.items()}
            else:
                flat[name] = self.extra[name]
        return flat

    @cached_property
    def tags(self) -> tuple[str, ...]:
        """Those of the column `tags`, or `tag`."""
        given = next((value for name in ("tags", "tag") if (value := self.get(name))), ())
        if not isinstance(given, list | tuple):
            # A spreadsheet holds a list as text: a, b or ["a", "b"].
            given = [tag.strip(" \"'") for tag in re.split("[,;]", str(given).strip("[] "))]
        return tuple(str(tag) for tag in given if tag != "")

    def has(self, column: str) -> bool:
        return any(key(name) == key(column) for name in self.columns)

    def get(self, column: str) -> Any:
        """The cell of an extra column, however its name is spelled; `None` if it is empty."""
        value = next((v for name, v in self.columns.items() if key(name) == key(column)), None)
        return None if isinstance(value, str) and not value.strip() else value

    def truth(self, column: str) -> bool | None:
        """An extra column as true or false. Raises `RowError` if it is neither."""
        return _read(self.place, column, cells.truth, self.get(column))

    def number(self, column: str) -> float | None:
        """An extra column as a number. Raises `RowError` if it is none."""
        return _read(self.place, column, cells.number, self.get(column))

    def data(self) -> dict[str, Any]:
        """The row under our names, which the reader reads back to the same row."""
        grades = self.relevant_ids
        fields = {name: getattr(self, name) for name in NAMES if name != "messages"} | {
            "contexts": self.contexts and _written(self.contexts),
            "history": [dict(turn) for turn in self.history] or None,
            "relevant_ids": list(grades) if grades and set(grades.values()) == {1} else grades,
            "hops": self.hops and [{"query": q, "contexts": _written(c)} for q, c in self.hops],
        }
        # A column that was passed over must not be taken for the field when it is read back.
        extra = {f"{n} (input)" if key(n) in _FIELDS else n: v for n, v in self.extra.items()}
        return {name: value for name, value in fields.items() if value is not None} | extra


def to_row(
    position: int, place: str, given: Any, columns: Columns, require: Collection[str]
) -> Row:
    """Raises `RowError`."""
    if not isinstance(given, Mapping):
        raise RowError(place, None, f"must be an object with named fields, not {cells.kind(given)}")
    values = {str(name): _read(place, str(name), cells.plain, v) for name, v in given.items()}
    empty = {column for column, value in values.items() if _is_empty(column, value)}
    matched = _read(place, None, partial(columns.match, empty=empty), values)
    if missing := columns.missing(require, matched):
        raise RowError(place, missing, f"missing ({columns.advice(missing)})")
    fields: dict[str, Any] = {}
    for name, column in matched.items():
        value = values.pop(column)
        if name in ("question", "answer"):
            fields[name] = _read(place, column, cells.text, value)
        elif name == "ground_truth":  # "None" can be the right answer.
            fields[name] = _read(place, column, _ground_truth, value)
        elif name == "relevant_ids" and value in (fields.get("retrieved_ids") or ()):
            fields[name] = {value: 1.0}  # One id, even if it holds a comma.
        elif name in _COUNTS and not isinstance(value, list) and _COUNT.fullmatch(str(value)):
            values[column] = value  # Some sets give the number of these under their name.
        elif not cells.is_nothing(value):
            joined = name == "contexts" and key(column) in _JOINED
            fields[name] = _read(place, column, _joined if joined else _READERS[name], value)
    if (messages := fields.pop("messages", None)) is not None:
        fields |= _read(place, matched["messages"], partial(_conversation, fields), messages)
    return Row(position, place, **fields, extra=values)


def _is_empty(column: str, value: Any) -> bool:
    if isinstance(value, str) and key(column) in _TEXTS:  # "None" can be the right answer.
        return not value.strip()
    return cells.is_nothing(value)


def _read(place: str, column: str | None, reader: Callable[[Any], T], value: Any) -> T:
    try:
        return reader(value)
    except ValueError as error:
        raise RowError(place, column, str(error)) from None
    except RecursionError:
        raise RowError(place, column, "is nested too deeply") from None


def _id(value: Any) -> str:
    if len(name := cells.name(value)) > MAX_ID:
        raise ValueError(f"is longer than {MAX_ID} characters")
    return name


def _contexts(value: Any) -> tuple[Passage, ...]:
    passages = []
    for item in cells.items(value):
        if item is None or isinstance(item, int | float | list):
            found = "an empty item" if item is None else cells.kind(item)
            raise ValueError(f"must be text or a list of texts, but holds {found}")
        if isinstance(item, Mapping) and isinstance(item.get("page_content"), str):
            about = item.get("metadata")
            named = about.get("id", about.get("source")) if isinstance(about, Mapping) else None
            item = {"text": item["page_content"], "id": item.get("id") or named}
        elif isinstance(item, str) and (sourced := _SOURCED.fullmatch(item)):
            item = sourced.groupdict()
        elif type(item).__name__ == "RetrievedContextData":  # DeepEval's, before it is saved.
            item = {"text": item.context, "id": item.source}
        passages.append(item)
    return to_passages(passages) or ()


def _joined(value: Any) -> tuple[Passage, ...]:
    if isinstance(value, str) and cells.items(value) == [value]:
        cuts = [-1, *(bar.start() for bar in _BAR.finditer(value) if not bar[1]), len(value)]
        value = [piece for a, b in pairwise(cuts) if (piece := value[a + 1 : b]).strip()]
    return _contexts(value)


def _history(value: Any) -> tuple[Turn, ...]:
    turns = [
        (turn["speaker"], turn["text"])
        if isinstance(turn, Mapping) and {"speaker", "text"} <= turn.keys()
        else turn
        for turn in cells.items(value)
    ]
    return Request.parse("", "", None, {"history": turns}).exchange.history


def _conversation(fields: Mapping[str, Any], messages: list[Any]) -> dict[str, Any]:
    """The fields that messages add to, as a check would read them."""
    question, contexts = fields.get("question"), fields.get("contexts")
    # Text alone is more likely a transcript than the messages of a user.
    transcript = messages and all(isinstance(message, str) for message in messages)
    if transcript or (read := read_messages(messages, question, contexts)).passages is None:
        raise ValueError('must be a list of messages, such as objects with "role" and "content"')
    for number, message in enumerate(messages, 1):
        # A live check must go on without such a message. A file can be mended.
        if get(message, "role") is not None and (role := role_of(message)) not in ROLES:
            known = ", ".join(ROLES)
            raise ValueError(f"message {number} has the role {role[:40]!r}; give one of {known}")
    question, history, contexts = with_messages(read, question or "", fields.get("history", ()))
    return {"question": question or None, "history": history, "contexts": contexts}


def _ground_truth(value: Any) -> str | None:
    parts = [part for part in cells.items(value) if part is not None]
    if any(isinstance(part, list | dict) for part in parts):
        # A structured answer, or code that starts with a bracket.
        return clean(value if isinstance(value, str) else json.dumps(value, default=str))
    texts = (clean(part) if isinstance(part, str) else cells.name(part) for part in parts)
    return "\n".join(texts).strip() or None


def _hops(value: Any) -> tuple[RowHop, ...]:
    steps = []
    for hop in cells.items(value):
        if not isinstance(hop, Mapping) or hop.get("query") is None or hop.get("contexts") is None:
            raise ValueError('must be a list of objects, each with "query" and "contexts"')
        steps.append(RowHop(clean(cells.text(hop["query"])), _contexts(hop["contexts"])))
    return tuple(steps)


def _written(passages: tuple[Passage, ...]) -> list[Any]:
    written = [passage.model_dump(exclude_defaults=True) for passage in passages]
    return [p.text for p in passages] if all(len(each) == 1 for each in written) else written


_READERS: dict[str, Callable[[Any], Any]] = {
    "id": _id,
    "contexts": _contexts,
    "messages": cells.items,
    "history": _history,
    "retrieved_ids": cells.ranking,
    "relevant_ids": cells.ids,
    "hops": _hops,
}
