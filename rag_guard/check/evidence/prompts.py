"""Separates what a user typed from the documents that were put into the same message."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from itertools import pairwise

from rag_guard.types.exchange import Passage

_CUT = "\n\ufffc\n"  # Stands where a known passage was, until the message has been split.
_SOURCES = (
    r"context|sources?|documents?|docs|passages?|excerpts?|snippets?|references|search.results?"
    r"|knowledge(?:.base)?|kontext|quellen|contexte|contexto|contesto|контекст|上下文|参考资料|資料"
)
_ASKS = r"question|query|frage|pregunta|pergunta|domanda|vraag|вопрос|问题|質問|질문"
_COLON = r"\**(?: ?[:：]\**|[ \t\r]*$)"
_FLAGS = re.IGNORECASE | re.MULTILINE
_QUESTION = re.compile(
    rf"^[#* \t]{{0,8}}(?:(?:user'?s?|customer|original|the) )?(?:{_ASKS}){_COLON}"
    rf"|<(?:user_)?(?:{_ASKS})>",
    _FLAGS,
)
_ANSWER = re.compile(rf"^[#* \t]{{0,8}}(?:\w+ )?(?:answer|antwort|réponse|回答){_COLON}", _FLAGS)
_LABEL = re.compile(
    rf"^[#* \t]{{0,8}}(?:(?:\w+ ){{0,6}}?(?:{_SOURCES})(?: \w+){{0,4}}?\**[:：]\**[ \t\r]*$"
    rf"|(?:retrieved |relevant )?(?:{_SOURCES})(?: \d+)?\** ?[:：]\**)"
    rf"|^#+ (?:\w+ )?(?:{_SOURCES})\r?$|^\[(?:\w+ )?\d+\]",
    _FLAGS,
)
_DELIMITER = re.compile(
    rf'^(?:(?P<rule>-{{3,}}|={{3,}})|"""|```\w*)[ \t\r]*$|\ufffc'
    rf"|</?(?:\w+_)?(?:{_SOURCES})\b[^<>\n]{{0,200}}>",
    _FLAGS,
)
_END_TAG = re.compile(rf"</(?:user_)?(?:{_ASKS})>", _FLAGS)
_ASKING = re.compile(r"[?？؟](?!\w+=)")
_OWN_CASE = re.compile(r"\b(?:I|[Mm][ey]|[Ii]ch|[Mm]eine?|[Jj]e|[Mm]on)\b")
_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n")
_LONG = 400
_SHORTEST_INLINE = 20


class KnownPassages:
    """Passages that the application named, and that its messages may hold too."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self.passages = passages
        bodies = dict.fromkeys(filter(None, (passage.text.strip() for passage in passages)))
        longest_first = sorted(bodies, key=len, reverse=True)
        self._forms = [(form, body) for body in longest_first for form in printed_forms(body)]

    def cut(self, text: str) -> tuple[str, list[Passage]]:
        """`text` with a mark in place of each passage that it holds, and those passages."""
        held: set[str] = set()
        for form, body in self._forms:
            pieces = text.split(form) if form in text else ()
            if pieces and all(_stands_alone(a, form, b) for a, b in pairwise(pieces)):
                text = _CUT.join(pieces)
                held.add(body)
        return text, [passage for passage in self.passages if held and passage.text.strip() in held]


def _stands_alone(before: str, passage: str, after: str) -> bool:
    """Neither is "30 days" cut out of a sentence, nor "Pro costs $10" out of "Pro costs $105"."""
    if len(passage) >= _SHORTEST_INLINE:
        return not (passage[-1].isalnum() and after[:1].isalnum())
    return not re.search(r"\w", before[-3:].rstrip(" ")[-1:] + after[:3].lstrip(" ")[:1])


def printed_forms(text: str) -> list[str]:
    """`text` as it is, and as it looks in a printed list or in JSON."""
    quoted = (repr(text), json.dumps(text, ensure_ascii=False), json.dumps(text))
    return list(dict.fromkeys([text, *(each[1:-1] for each in quoted)]))


def remainder(text: str) -> str:
    """`text` without the marks of `cut`; nothing if only a template's labels are left."""
    bare = text
    for pattern in (_DELIMITER, _LABEL, _QUESTION, _ANSWER, _END_TAG):
        bare = pattern.sub("", bare)
    return re.sub(f"(?:{_CUT}\\s*)+|\ufffc", "\n", text).strip() if re.search(r"\w", bare) else ""


def split(message: str, question: str, known: KnownPassages) -> tuple[str, str]:
    """What the user typed, and the rest. `known` passages are in neither."""
    question = question.strip()
    if message.strip() == question:
        return question, ""
    text = known.cut(message)[0].strip()
    span = _place_of(question, text) or _labelled(text) or _beside_documents(text)
    if span:
        start, end = span
        typed, rest = text[start:end], f"{text[:start].rstrip()}\n\n{text[end:].lstrip()}"
    elif _has_documents(text):
        # Its end may be a request or a source. To take evidence away would be the worse mistake.
        last = _PARAGRAPH_BREAK.split(text)[-1]
        typed, rest = last if len(last) <= _LONG and not _is_marked(last) else "", text
    else:
        typed, rest = text, ""
    return typed.replace("\ufffc", "").strip(), remainder(rest)


def _place_of(question: str, text: str) -> tuple[int, int] | None:
    if not question:
        return None
    # A document may hold the same words, so a labelled place comes first, and then the last.
    labelled = _labelled(text)
    start = text.find(question, *labelled) if labelled else -1
    if start < 0:
        start = 0 if text.startswith(question + "\n") else text.rfind(question)
    end = start + len(question)
    in_a_word = re.search("[A-Za-z0-9]", text[max(start - 1, 0) : start] + text[end : end + 1])
    return None if start < 0 or in_a_word else (start, end)


def _labelled(text: str) -> tuple[int, int] | None:
    """The text after "Question:", in a message that has documents too."""
    labels = list(_QUESTION.finditer(text))
    if not labels:
        return None
    for label in (labels[-1], labels[0]):
        start = len(text) - len(text[label.end() :].lstrip())
        stops = (pattern.search(text, start) for pattern in (_ANSWER, _LABEL, _DELIMITER, _END_TAG))
        end = min((stop.start() for stop in stops if stop), default=len(text))
        answer = _ANSWER.match(text, end)
        if answer and text[answer.end() :].strip():
            continue  # An entry of a list of questions and answers.
        before = text[: label.start()]
        if not _has_documents(before) and (gap := _PARAGRAPH_BREAK.search(text, start, end)):
            end = gap.start()
        rest = before + text[end:]
        if _has_documents(rest) or (before.strip() and not _OWN_CASE.search(rest)):
            return start, end
    return None


def _beside_documents(text: str) -> tuple[int, int] | None:
    """The text before or after the documents, of a message that has some."""
    if not _has_documents(text):
        return None
    delimiters = list(_DELIMITER.finditer(text))
    closed = len(delimiters) > 1 or "\ufffc" in text
    gaps = delimiters if closed else list(_PARAGRAPH_BREAK.finditer(text))
    gaps = gaps or list(re.finditer("\n", text))
    if not gaps:
        return None
    tail = gaps[-1].end()
    if delimiters and delimiters[-1]["rule"] and delimiters[-1].end() >= tail:
        tail = _after_last_document(text, delimiters[-1].end())
    ends = (tail, len(text)), (0, gaps[0].start())
    usable = [
        (a, b) for a, b in ends if text[a:b].strip() and (closed or not _is_marked(text[a:b]))
    ]
    asking = [(a, b) for a, b in usable if _ASKING.search(text, a, b) and b - a <= 2 * _LONG]
    if asking:
        return asking[0]
    short = ((a, b) for a, b in usable if b - a <= _LONG)
    return next(((a, b) for a, b in short if closed or _OWN_CASE.search(text, a, b)), None)


def _after_last_document(text: str, rule: int) -> int:
    """A rule may close the documents, or stand between two of them."""
    starts = [rule, *(gap.end() for gap in _PARAGRAPH_BREAK.finditer(text, rule))]
    paragraphs = pairwise([*starts, len(text)])
    typed = (a for a, b in paragraphs if _OWN_CASE.search(text, a, b) or _ASKING.search(text, a, b))
    return next(typed, rule)


def _is_marked(text: str) -> bool:
    return any(mark.search(text) for mark in (_LABEL, _DELIMITER, _ANSWER))


def _has_documents(text: str) -> bool:
    if len(_DELIMITER.findall(text)) > 1 or "\ufffc" in text:
        return True
    paragraphs = _PARAGRAPH_BREAK.split(text)
    asks_first = _ASKING.search(paragraphs[0]) and not _ASKING.search(paragraphs[-1])
    body = (paragraphs[1:] if asks_first else paragraphs[:-1]) or paragraphs
    # Some people write at length, or label their own case "Context:".
    own = sum(len(each) for each in body if _OWN_CASE.search(each[:80]))
    if 2 * own > sum(map(len, body)):
        return bool(_LABEL.search(text)) and len(text) > _LONG
    return bool(_LABEL.search(text)) or (len(paragraphs) > 1 and len(text) > _LONG)
