"""What a scorer reads: a question, the passages retrieved for it, and the answer."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def clean(text: str) -> str:
    """Replace NULs and lone surrogates, which databases and JSON reject. Offsets hold."""
    return _UNSTORABLE.sub("\ufffd", text)


Text = Annotated[str, BeforeValidator(lambda v: clean(v) if isinstance(v, str) else v)]


class Model(BaseModel):
    """Base of the vocabulary: immutable, no unknown fields, no NaN, no text in errors."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )


class Passage(Model):
    """One retrieved text, as the model saw it."""

    text: Text
    id: Text | None = None
    score: float | None = None
    """The retriever's own score."""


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
        """The texts of `contexts`."""
        return tuple(passage.text for passage in self.contexts)
