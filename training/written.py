"""Reads the model-written cases of `training/cases`, whose README gives the format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rag_guard.types.assessment import Span
from rag_guard.types.exchange import Exchange, Passage, Turn
from training.datasets import Case, conversation, load_everyday

_FOLDER = Path(__file__).parent / "cases"
_TASKS = {"languages": "everyday"}
_ROLES = {"S": "system", "U": "user", "A": "assistant", "C": "assistant"} | dict.fromkeys(
    "TOE", "tool"
)


@dataclass
class _Scenario:
    name: str
    language: str
    passages: list[Passage] = field(default_factory=list)
    history: list[Turn] = field(default_factory=list)
    question: str = ""
    good: str = ""
    """The latest supported answer, which the faulty ones after it edit."""
    messages: list[dict[str, Any]] = field(default_factory=list)

    def exchange(self, answer: str) -> Exchange:
        if self.messages:
            return conversation(self.messages, answer)
        contexts, history = tuple(self.passages), tuple(self.history)
        return Exchange(question=self.question, answer=answer, contexts=contexts, history=history)

    def add_message(self, mark: str, text: str) -> None:
        message: dict[str, Any] = {"role": _ROLES[mark], "content": text}
        if mark == "C":
            name, _, arguments = text.partition(" ")
            call = {
                "id": str(len(self.messages)),
                "function": {"name": name, "arguments": arguments},
            }
            message |= {"content": "", "tool_calls": [{"type": "function", **call}]}
        elif message["role"] == "tool":
            message["tool_call_id"] = str(len(self.messages) - 1)
            message["status"] = "error" if mark == "E" else "success"
        self.messages.append(message)


def load_written() -> list[Case]:
    """The cases to fit on and to study, with the tests' everyday ones."""
    return load_everyday() + _read_folder(_FOLDER)


def load_reserve() -> list[Case]:
    """The cases that set thresholds. Fit no part of `quick` on them, and write no rule for them."""
    return _read_folder(_FOLDER / "reserve")


def _read_folder(folder: Path) -> list[Case]:
    return [case for path in sorted(folder.glob("*.txt")) for case in _read(path)]


def _read(path: Path) -> Iterator[Case]:
    scenario, family = _Scenario("", ""), path.stem.partition("-")[0]
    for number, line in enumerate(path.read_text("utf-8").rstrip("\n").split("\n"), 1):
        mark, _, written = line.partition(" ")
        text = written.replace("\\n", "\n")
        if not line:
            continue
        if family == "agents" and mark in _ROLES:
            scenario.add_message(mark, written if mark in "CO" else text)
        elif mark == "#":
            name, language = text.split()
            scenario = _Scenario(name, language)
        elif mark in ("P", "J"):
            scenario.passages.append(Passage(text=text if mark == "P" else written))
        elif mark == "R":
            scenario.passages = []
        elif mark in ("U", "A"):
            scenario.history.append(Turn(role="user" if mark == "U" else "assistant", content=text))
        elif mark == "Q":
            scenario.question = text
        else:
            if mark[0] == "+":
                scenario.good = text
            answer, spans = _with_fault(text, scenario) if mark[0] == "-" else (text, ())
            yield Case(
                id=f"{path.stem}:{number}",
                dataset=path.stem,
                task=_TASKS.get(family, family),
                group=scenario.name,
                exchange=scenario.exchange(answer),
                bad=bool(spans),
                spans=spans,
                kind=mark[1:],
                abstains=mark == "0",
                language=scenario.language,
            )


def _with_fault(text: str, scenario: _Scenario) -> tuple[str, tuple[Span, ...]]:
    if "⟦" in text:
        before, _, rest = text.partition("⟦")
        wrong, _, after = rest.partition("⟧")
    else:
        old, wrong = text.split("=>")
        if old == "$":
            before, after = scenario.good + " " * (scenario.language not in ("zh", "ja")), ""
        else:
            before, after = scenario.good.split(old, 1)
    return before + wrong + after, (Span(len(before), len(before) + len(wrong)),)
