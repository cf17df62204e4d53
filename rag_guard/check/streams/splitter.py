"""Cuts a growing text into sentences, in time that grows linearly with it."""

from __future__ import annotations

import re
from collections import deque

from rag_guard.scorers.text import sentences
from rag_guard.scorers.text.markup import TABLE_RULE, depth, opens_section

_STOP = re.compile(r"[.!?…\n。！？｡।॥؟۔։።။]")
_LOOKAHEAD = 40
_LONG = 1_000
_RECENT_SENTENCES = 2
_LONGEST_CONTEXT = 1_000


class Splitter:
    """Holds the text that has arrived and not been taken."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: list[str] = []
        self._since_stop = _LOOKAHEAD + 1
        self._look_at = 0

    @property
    def text(self) -> str:
        self._parts = ["".join(self._parts)]
        return self._parts[0]

    def add(self, token: str) -> bool:
        """Append `token`. True if a sentence may have ended."""
        near_stop = self._since_stop <= _LOOKAHEAD
        self._parts.append(token)
        self.size += len(token)
        self._since_stop += len(token)
        if _STOP.search(token):
            near_stop, self._since_stop = True, 0
        return near_stop and self.size >= self._look_at

    def complete(self) -> list[str]:
        """The sentences that have ended whatever comes next, each with the space after it."""
        text = self.text
        # A long code block has many stops and no end, so it is read ever more rarely.
        self._look_at = len(text) * 5 // 4 if len(text) > _LONG else 0
        if not _STOP.search(text):
            self._since_stop = _LOOKAHEAD + 1
            return []
        last = text.rstrip()[-1:]
        # A line that ends in mid-sentence may go on in lower case.
        sequels = ("Next", "1", *(["next"] if last.isalnum() or last == "," else []))
        starts = [{span.start for span in sentences(text + sequel)[1:]} for sequel in sequels]
        cuts = sorted(start for start in set.intersection(*starts) if start <= len(text))
        return [text[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]

    def take(self, count: int) -> None:
        """Forget `count` characters from the start."""
        self._parts = [self.text[count:]]
        self.size -= count
        self._look_at = 0


class Surroundings:
    """What the next sentence needs around it to be understood, in a bounded size.

    That is the sentences just before it, and the headings, lead-ins, table header and list
    items that it stands under.
    """

    def __init__(self) -> None:
        self._recent: deque[str] = deque()
        self._above: list[tuple[int, str]] = []
        self._line = self._previous = ""

    def before(self) -> str:
        lines = [line for _, line in self._above]
        return "\n".join([*lines, self._line + "".join(self._recent)])

    def add(self, sentence: str) -> None:
        self._recent.append(sentence if len(sentence) <= _LONGEST_CONTEXT else "\n")
        if len(self._recent) > _RECENT_SENTENCES:
            *ended, rest = (self._line + self._recent.popleft()).split("\n")
            for line in ended:
                self._end_line(line)
            # The first sentence of a line has its bullet and, often, its subject.
            self._line = self._line if self._line and not ended else rest

    def _end_line(self, line: str) -> None:
        if not line.strip():
            return
        previous, self._previous = self._previous, line
        if TABLE_RULE.match(line):
            level, line = opens_section(previous, line), f"{previous}\n{line}"
        else:
            self._above = [each for each in self._above if each[0] < depth(line)]
            level = opens_section(line, "")
        if level is not None:
            self._above.append((level, line))
