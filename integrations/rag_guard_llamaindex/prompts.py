"""One call of a model, and how to find the application's own words in its prompt."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from llama_index.core.agent.react import prompts as react_prompts
from llama_index.core.agent.workflow import prompts as agent_prompts
from llama_index.core.chat_engine import (
    condense_plus_context,
    context,
    multi_modal_condense_plus_context,
    multi_modal_context,
)
from llama_index.core.llms import LLM, ChatMessage, MessageRole
from llama_index.core.prompts import BasePromptTemplate, chat_prompts, default_prompts
from llama_index.core.query_engine import citation_query_engine

LONG = 20
"""A text of this many characters does not occur in another by chance."""

_VARIABLE = re.compile(r"\{+ ?\w+ ?\}+")
_TEMPLATE_MODULES = (
    agent_prompts,
    chat_prompts,
    citation_query_engine,
    condense_plus_context,
    context,
    default_prompts,
    multi_modal_condense_plus_context,
    multi_modal_context,
    react_prompts,
)


@dataclass
class Template:
    """The arguments of `LLM.predict` and its relatives."""

    llm: LLM
    template: BasePromptTemplate
    values: Mapping[str, Any]

    def messages(self) -> list[ChatMessage]:
        """The prompt with its roles, which the string for a completion model has lost."""
        system = self.llm.system_prompt
        first = [ChatMessage(role=MessageRole.SYSTEM, content=system)] if system else []
        return [*first, *self.template.format_messages(llm=self.llm, **self.values)]


@dataclass
class Prompt:
    """What a model was sent, and its reply once that is complete."""

    written: int
    """How many of the run's written texts were there before it."""
    synthesizes: bool = False
    template: Template | None = None
    sent: list[ChatMessage] | None = None
    reply: str | None = None

    def messages(self) -> list[ChatMessage]:
        if self.sent is None:
            self.sent = self.template.messages() if self.template else []
        return self.sent

    def chunks(self, texts: Iterable[str]) -> Iterator[str]:
        """The template's values that were made by splitting and joining `texts`."""
        whole = "\n".join(texts)
        for value in self.template.values.values() if self.template else ():
            parts = value if isinstance(value, list) else [value]
            lines = (line.strip() for part in parts for line in str(part).split("\n"))
            # A short value of the application's own may be in a text by chance.
            if (self.synthesizes or len(str(value)) >= LONG) and all(x in whole for x in lines):
                yield str(value)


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
    known = _default_lines()
    kept = "\n".join(line for line in text.split("\n") if line.strip() not in known)
    return re.sub(r"\n\s*\n", "\n\n", kept).strip()


@cache
def _default_lines() -> frozenset[str]:
    text = "\n".join(_default_templates())
    # A variable's value is either cut from its line, or left empty.
    lines = "\n".join(_VARIABLE.sub(gap, text) for gap in ("\n", ""))
    lines = lines.replace("{{", "{").replace("}}", "}")
    return frozenset(line.strip() for line in lines.split("\n")) - {""}


def _default_templates() -> Iterator[str]:
    for module in _TEMPLATE_MODULES:
        for name, value in vars(module).items():
            if isinstance(value, str) and name.isupper():
                yield value
            elif isinstance(value, BasePromptTemplate):
                messages = getattr(value, "message_templates", None)
                yield from (
                    [m.content or "" for m in messages] if messages else [value.get_template()]
                )
