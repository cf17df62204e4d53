"""One call of a model, and how to find the application's own words in its prompt."""

from __future__ import annotations

import re
from collections.abc import Iterable

from rag_guard_llamaindex import _compat
from rag_guard_llamaindex.run import LONG


def without(text: str, pieces: Iterable[str], *, inline: bool = True) -> str:
    """`text` less `pieces`, including the parts of them that a prompt had room for.

    A short piece is cut where it stands as a value, or else, if `inline`, once from a sentence.
    """
    missing = []
    for piece in sorted({each.strip() for each in pieces} - {""}, key=len, reverse=True):
        if piece not in text:
            missing.append(piece)
        elif len(piece) >= LONG:
            text = text.replace(piece, "\n")
        else:
            short = re.escape(piece)
            text, count = re.subn(rf"(?m)(?:^|(?<=: )){short}[ \t]*$", "", text)
            found = list(re.finditer(rf"(?<![0-9A-Za-z]){short}(?![0-9A-Za-z])", text))
            if inline and found and not count:
                text = f"{text[: found[-1].start()]}\n{text[found[-1].end() :]}"
    rest = "\n".join(missing)
    lines = text.split("\n")
    return "\n".join(x for x in lines if len(x.strip()) < LONG or x.strip() not in rest).strip()


def without_boilerplate(text: str) -> str:
    """`text` less LlamaIndex's default instructions, whose examples are not facts."""
    known = _compat.default_lines()
    kept = "\n".join(line for line in text.split("\n") if line.strip() not in known)
    return re.sub(r"\n\s*\n", "\n\n", kept).strip()
