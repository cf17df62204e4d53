"""What a scorer reads: a question, the passages retrieved for it, and the answer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict

from rag_guard.types.echoes import Echo, find_echoes, is_free_text

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def clean(text: str) -> str:
    """Replace NULs and lone surrogates, which databases and JSON reject. Offsets hold."""
    if text.isascii() and "\x00" not in text:
        return text  # Many times faster to tell.
    return _UNSTORABLE.sub("\ufffd", text)


Text = Annotated[str, BeforeValidator(lambda v: clean(v) if isinstance(v, str) else v)]


class Model(BaseModel):
    """Base of the vocabulary: immutable, no unknown fields, no NaN, no text in errors."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )


class ToolCall(Model):
    """The call that a tool's result answers."""

    name: Text = ""
    arguments: Text = ""
    """As JSON. The model wrote them, so they say what the result is about, and prove nothing."""
    failed: bool = False
    replaced: bool = False
    """Whether a later call of the same tool, with the same arguments, gave another result."""


class Passage(Model):
    """One source, as the model saw it."""

    text: Text
    id: Text | None = None
    score: float | None = None
    """The retriever's own score."""
    origin: Literal["document", "system", "tool", "user"] = "document"
    call: ToolCall | None = None
    readable: bool = True
    """False for what the model saw and we cannot, such as an image. `text` is then empty."""

    @property
    def echoes(self) -> tuple[Echo, ...]:
        """The start and end of each part of `text` that only repeats an argument of `call`."""
        return self._echoed[0] if self.call else ()

    @property
    def evidence(self) -> str:
        """The part of `text` that can support any claim, at the same offsets.

        Echoes of free text are blank. Ids, numbers and names stay, since they name the record.
        """
        if self.origin == "user" or (self.call and (self.call.failed or self.call.replaced)):
            return ""
        return self._echoed[1] if self.call else self.text

    @cached_property
    def _echoed(self) -> tuple[tuple[Echo, ...], str]:
        call, text = self.call or ToolCall(), self.text
        echoes = find_echoes(text, call.name, call.arguments)
        pieces, at = [], 0
        for start, end in echoes:
            if is_free_text(text[start:end]):
                pieces += [text[at:start], " " * (end - start)]
                at = end
        return echoes, "".join([*pieces, text[at:]])

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        vars(copy).pop("_echoed", None)  # Its text or its call may differ.
        return copy


class Turn(Model):
    """One earlier message of the conversation."""

    role: Text
    content: Text


class Exchange(Model):
    """One answer, with everything that it should rest on."""

    question: Text = ""
    answer: Text
    contexts: tuple[Passage, ...] = ()
    history: tuple[Turn, ...] = ()

    @property
    def passages(self) -> tuple[str, ...]:
        """The `evidence` of each of `contexts`."""
        return tuple(passage.evidence for passage in self.contexts)
