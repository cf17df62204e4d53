"""What the answering model was sent, with sources in place of what another model wrote."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from llama_index.core.llms import ChatMessage, MessageRole, TextBlock
from llama_index.core.memory import BaseMemory, ChatSummaryMemoryBuffer, Memory
from llama_index.core.memory.simple_composable_memory import (
    DEFAULT_INTRO_HISTORY_MESSAGE,
    DEFAULT_OUTRO_HISTORY_MESSAGE,
)

from rag_guard import Passage
from rag_guard.integration import UNREADABLE
from rag_guard_llamaindex import _compat
from rag_guard_llamaindex._engine_log import LONG, EngineLog, LLMCall

_SYSTEM = (MessageRole.SYSTEM, MessageRole.DEVELOPER)
_MOST_STORED = 200

_BLOCKS = re.compile(r"<memory>.*</memory>", re.DOTALL)
# Facts that a model extracted, and earlier turns that a vector store found.
_RECOLLECTION = re.compile(r"<(fact|message)\b.*?(?:</\1>|\Z)", re.DOTALL)
_EMPTY_TAGS = re.compile(r"<([^<>\n]+)>\s*</\1>")


@dataclass
class PromptParts:
    """The messages before an answer, in the parts that are treated differently."""

    question: str
    system: list[ChatMessage] = field(default_factory=list)
    earlier: list[Any] = field(default_factory=list)
    beside: ChatMessage = field(default_factory=ChatMessage)
    """What the last user message holds beside the question."""
    later: list[Any] = field(default_factory=list)
    hosted: list[Passage] = field(default_factory=list)
    """What the provider's own tools found."""
    lost: bool = False
    """Whether the model was told of sources that are no longer there."""

    @classmethod
    def of(cls, question: str, messages: Sequence[ChatMessage]) -> PromptParts:
        """Sort `messages` into the parts. `beside` still holds the question."""
        system = [each for each in messages if each.role in _SYSTEM]
        rest = [each for each in messages if each.role not in _SYSTEM]
        last = max((i for i, each in enumerate(rest) if each.role == MessageRole.USER), default=-1)
        if last < 0:
            return cls(question, system, later=rest)
        return cls(question, system, rest[:last], rest[last], rest[last + 1 :])

    def arguments(self, contexts: Iterable[Passage] = ()) -> dict[str, Any]:
        """`messages` and `contexts`. The guard finds the question, and what was pasted into it."""
        blocks = self.beside.blocks
        added = [Passage(text=each.text) for each in blocks if isinstance(each, TextBlock)]
        attached = [each for each in blocks if not isinstance(each, TextBlock)]
        asked = {"role": "user", "content": [*attached, self.question]}
        return {
            "messages": [*self.system, *self.earlier, asked, *self.later],
            "contexts": [*contexts, *added, *self.hosted, *[UNREADABLE] * self.lost],
        }

    def edit(self, change: Callable[[str], str]) -> None:
        """Change the texts that the application and the framework put around the turns."""
        self.system = [edited(each, change) for each in self.system]
        self.beside = edited(self.beside, change)

    def recall(self, memory: BaseMemory | None, stored: list[ChatMessage]) -> bool:
        """Put the `stored` turns in place of what a memory made of them. False if it made none."""
        before = self.system, self.beside
        # A summary passes for a system message. One of this very turn is cut as any reply is.
        if isinstance(memory, ChatSummaryMemoryBuffer) and memory.llm is not None:
            held = {each.content for each in (*stored, *memory.get_all()) if each.role in _SYSTEM}
            self.system = [each for each in self.system if each.content not in held]
            self.lost = bool(held)
        self.edit(without_recollections)
        if before == (self.system, self.beside) and not self.lost:
            return False
        if isinstance(memory, Memory) and stored:  # Only this kind keeps an archive.
            self.earlier = [each for each in stored[-_MOST_STORED:] if each.role not in _SYSTEM]
        else:
            self.lost = True
        return True


def edited(message: ChatMessage, change: Callable[[str], str]) -> ChatMessage:
    blocks: list[Any] = []
    for block in message.blocks:
        if not isinstance(block, TextBlock):
            blocks.append(block)
        elif text := change(block.text):
            blocks.append(block if text == block.text else TextBlock(text=text))
    return message if blocks == message.blocks else message.model_copy(update={"blocks": blocks})


def prompt_parts(
    log: EngineLog, question: str, answering: LLMCall, prefix: Sequence[ChatMessage] = ()
) -> PromptParts:
    """The prompt of the answer less its nodes, which are given apart, with their ids."""
    found = _read(log, question, answering, prefix)
    found.hosted = list(log.hosted)
    # An earlier step of a synthesizer, or a sub-engine, may have had facts in its own template.
    known = {each.content for each in (*found.system, found.beside)}
    for prompt in log.prompts:
        if prompt.synthesizes and prompt is not answering:
            step = _read(log, question, prompt, prefix)
            new = [each for each in (*step.system, step.beside) if each.content not in known]
            known.update(each.content for each in new)
            found.system += [_as_system(each) for each in new]
    return found


def _read(
    log: EngineLog, question: str, prompt: LLMCall, prefix: Sequence[ChatMessage]
) -> PromptParts:
    messages = prompt.messages()
    own = {(each.role, each.content) for each in prefix}
    # Some models take their system prompt in the user's role.
    system_role = prompt.template and prompt.template.llm.metadata.system_role
    marked = [
        _as_system(each)
        if (each.role, each.content) in own or (i == 0 and each.role == system_role)
        else each
        for i, each in enumerate(messages[:-1])
    ]
    found = PromptParts.of(question, [*marked, *messages[-1:]])
    generated = log.generated[: prompt.generated]
    queries = [question, *log.queries]
    pieces = [*log.sources.texts(), *generated]
    pieces += [*prompt.chunks(pieces), *(each for each in queries if len(each) >= LONG)]
    short = [each for each in queries if len(each) < LONG]
    found.system = [
        edited(each, lambda text: without(text, pieces, inline=False)) for each in found.system
    ]
    found.beside = edited(found.beside, lambda text: without(text, [*pieces, *short]))
    found.later = [edited(each, lambda text: without(text, generated)) for each in found.later]
    found.edit(without_boilerplate)
    return found


def _as_system(message: ChatMessage) -> ChatMessage:
    return message.model_copy(update={"role": MessageRole.SYSTEM})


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


def without_recollections(text: str) -> str:
    """`text` less what a memory put there about earlier turns. Static blocks stay."""
    before, found, rest = text.partition(DEFAULT_INTRO_HISTORY_MESSAGE)
    if found:
        text = before + rest.rpartition(DEFAULT_OUTRO_HISTORY_MESSAGE)[2]
    if "</memory>" not in text:
        return text
    return _BLOCKS.sub(_without_recollections, text)


def _without_recollections(blocks: re.Match[str]) -> str:
    kept, count = _RECOLLECTION.subn("", blocks[0])
    return _EMPTY_TAGS.sub("", _EMPTY_TAGS.sub("", kept)) if count else kept
