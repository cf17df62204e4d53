"""Words for generated pairs, and the shapes in which a tool returns them."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

Message = dict[str, Any]
Row = Mapping[str, object]

WORDS = tomllib.loads(Path(__file__).with_name("vocabulary.toml").read_text(encoding="utf-8"))
_CHOICE = re.compile(r"\[([^][]*)\]")


class Writer(Random):
    """Writes one pair. Its style is drawn once, so both conversations share it."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._shape = self.choice(("json", "json", "sql", "csv", "markdown", "lines"))
        self._spelling = self.choice(("snake", "snake", "camel", "title"))
        self._null = self.say("[null|NULL|unknown|not recorded]")
        self._booleans = self.say("[false true|No Yes|False True|no yes]").split()

    def say(self, template: str, **blanks: object) -> str:
        return _CHOICE.sub(lambda m: self.choice(m[1].split("|")), template).format(**blanks)

    def parts(self, entry: str) -> list[str]:
        """The fields of a vocabulary entry, with its choices made and its blanks left."""
        return self.say(entry, s="{s}", v="{v}").split("; ")

    def names(self, count: int) -> list[str]:
        return self.sample(WORDS["names"].split(), count)

    def asides(self) -> str:
        """Sentences beside the point, around a blank."""
        return " ".join(self.sample(["{}", *self.sample(WORDS["asides"], 3)], 4))

    def table(self, rows: Sequence[Row]) -> str:
        keys = [self._key(key) for key in rows[0]]
        values = [tuple(row.values()) for row in rows]
        cells = [[self._cell(value) for value in row] for row in values]
        if self._shape == "json":
            records = [dict(zip(keys, row, strict=True)) for row in values]
            return json.dumps(records if len(rows) > 1 else records[0], ensure_ascii=False)
        if self._shape == "sql":
            return f"columns: {', '.join(keys)}\n{values}"
        if self._shape == "csv":
            return "\n".join(",".join(row) for row in [keys, *cells])
        if self._shape == "markdown":
            return "\n".join(f"| {' | '.join(row)} |" for row in [keys, ["-"] * len(keys), *cells])
        return "\n\n".join("\n".join(map("{}: {}".format, keys, row)) for row in cells)

    def _key(self, key: str) -> str:
        first, *rest = words = re.split("[_ ]", key)
        if self._spelling == "camel":
            return first + "".join(word.title() for word in rest)
        return " ".join(words).capitalize() if self._spelling == "title" else "_".join(words)

    def _cell(self, value: object) -> str:
        if isinstance(value, bool):
            return self._booleans[value]
        return self._null if value is None else str(value)


def chat(question: str, tool: str, result: str, *, raised: bool = False) -> list[Message]:
    call = {"id": "1", "type": "function", "function": {"name": tool, "arguments": "{}"}}
    status = "error" if raised else "success"
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result, "status": status},
    ]
