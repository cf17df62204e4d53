"""Removes what the model wrote with one call from the results of its other calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rag_guard.types.echoes import Notes
from rag_guard.types.exchange import Passage, ToolCall

_GAP = "…"  # It shows a reviewer the cut, and leaves JSON valid.


def without_notes(
    events: Iterable[Passage | ToolCall], given: Iterable[Passage]
) -> Iterator[Passage]:
    """The passages among `events`, which are in order. The model had `given` from the start."""
    notes = Notes()
    writers: set[tuple[str, str]] = set()
    sources = [passage.text for passage in given]
    for event in events:
        if isinstance(event, ToolCall):
            if notes.add(event.name, event.arguments, sources):
                writers.add((event.name, event.arguments))
            continue
        call = event.call
        by_others = call and not writers <= {(call.name, call.arguments)}
        passage = _cut(event, notes) if by_others else event
        # A record that is read again after a change still has its other fields.
        sources.append(passage.text if call and call.replaced else passage.evidence)
        yield passage


def _cut(passage: Passage, notes: Notes) -> Passage:
    """What repeats the call's own arguments stays in the text, as one of its `echoes`."""
    own, kept, at = set(passage.echoes), [], 0
    for note in notes.find(passage.text):
        if note not in own:
            kept.append(passage.text[at : note.start])
            at = note.end
    if not kept:
        return passage
    return passage.model_copy(update={"text": _GAP.join([*kept, passage.text[at:]])})
