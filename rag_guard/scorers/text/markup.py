"""Markdown and citation marks: finding them, blanking them, and the outline of an answer."""

from __future__ import annotations

import re
from itertools import pairwise

_BULLET = r"(?:[-*+•]|\d{1,3}[.)])[ \t]+"
_ITEM = re.compile(rf"([ \t]*)(?:{_BULLET})")
_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]|\*\*[^*\n]{1,80}\*\*:?\s*$")
_BOLD_HEADING = 7
_ROW = 100

LINE_PREFIX = re.compile(rf"(?<![^\n])[ \t]*(?:> ?)*(?:#{{1,6}}[ \t]+|{_BULLET})?")
TABLE_RULE = re.compile(r"(?=[^|\n]*\|)(?=[^-\n]*-)[ \t|:-]+\s*$")

_SOURCE = (
    r"(?i:passages?|sources?|doc(?:ument[oe]?)?s?|contexts?|chunks?|excerpts?|refs?|quellen?"
    r"|dokumente?|fuentes?|fontes?|fonti|pasajes?|passaggio|passagem|trechos?|extraits?|snippets?"
    r"|references?|citations?|bron|källa|źródło|kaynak|belge|источник|документ"
    r"|文档|来源|资料|資料|出典|文書|문서|출처)"
)
_NUMBERS = r"\d{1,3}(?: ?(?:[,&–-]|,? and|to|und|et|y) ?(?:" + _SOURCE + r" ?)?\d{1,3}){0,12}"
_BY_NUMBER = (
    rf"\[\^?(?:{_SOURCE}[ :_#]{{0,2}})?{_NUMBERS}\](?:\([^\s)]{{1,300}}\))?"
    rf"|【(?:{_SOURCE} ?)?{_NUMBERS}(?:[:†][^】]{{0,60}})?】"
    rf"|[(（](?i:see |from |in |per |source: )?{_SOURCE}[ :#]{{0,2}}{_NUMBERS}[)）]"
)
_ID = r"[A-Za-z_#-]{0,20}\d[\w.#:/-]{0,60}"
_IDS = rf"{_ID}(?:[,;] ?(?:(?:{_SOURCE}|(?i:id))[ :]{{1,2}})?{_ID}){{0,12}}"
_BY_ID = (
    rf"[\[【]\^?(?:{_SOURCE}(?:[ _-]?(?i:ids?))?|(?i:ids?|cite|kb|results?))"
    rf"[ :=_#-]{{0,3}}{_IDS}[\]】]"
    rf"|\({_SOURCE}[ _-]?(?i:ids?)[ :=#]{{0,3}}{_IDS}\)|\((?i:doc|chunk|source)[_-]\d{{1,9}}\)"
    r"|\[\[\d{1,3}\]\](?:\([^\s)]{1,300}\))?|\[(?:\^[\w-]{1,40}|[#SDC]\d{1,3})\]"
    r"|\[\d{1,3}(?:[,:] ?(?:pp?\.|page|§) ?[\d.–-]{1,9}|[a-z])\]|【[^】\n]{1,40}†[^】\n]{0,80}】"
    r"|\ue200[^\ue201]{1,200}\ue201"
)
CITATION = f"{_BY_NUMBER}|{_BY_ID}"
_CITATIONS = re.compile(rf"`[^`\n]{{1,200}}`|({CITATION}|\b(?i:passages?) {_NUMBERS}\b)")
_NUMBERED = re.compile(
    rf"(?s:```.*?(?:```|\Z))|`[^`\n]{{1,200}}`|({_BY_NUMBER}|\b(?i:passages?) {_NUMBERS}\b)"
)
# What a list, an index or an order's number never looks like.
_NAMES_SOURCE = re.compile(r"\W*(?i:passage|source|doc|chunk|context|excerpt)|【")
_ENDS_CLAUSE = re.compile(r"(?: ?\[\d{1,3}\])*[ *_]*(?:[.,;:!。，\n]|$)")
_BEFORE_VALUE = re.compile(
    r"(?:\w(?:\[\w{1,9}\])*|[)=:] ?|\b(?:is|are|was|be|to|of|as|get|(?:return|give|print|yield)s?"
    r"|press|dial|select|choose|option|key|index) )$",
    re.I | re.A,
)
_NAMED_SOURCE = re.compile(
    rf"(?i:according to|per|in|from|see|laut|selon|según|based on|согласно|根据) ?{_SOURCE} ?#?"
    rf"{_NUMBERS}(?![\d%])(?![.,]\d)"
    rf"|\b(?=[A-Z]){_SOURCE} #?{_NUMBERS}(?= (?:also )?(?:state|say|mention|note|explain|show))"
    # Not with an amount or a verb in it, and not the reference of a booking.
    rf"|[(\[](?!(?i:ref\w*): [A-Z\d-]+\)){_SOURCE}: "
    r"(?:(?! (?:is|are|will|can|costs?|takes?) |\d (?:hour|day|week|month|year))[^)\]\n$€£%])"
    r"{1,120}[)\]]"
    r"|[(\[](?:[\w -]{1,60}\.(?:pdf|docx?|md|txt|html?),? ?)?(?:pp?\.|[Pp]ages?) ?[\d–-]{1,9}[)\]]"
    r"|\[[\w -]{1,60}\.(?:pdf|docx?|md|txt|html?)\](?!\()"
    r"|<sup>[\d, \[\]]{1,20}</sup>|(?<=[a-z] )\([1-9]\)(?=\.?$)|\d\ufe0f?\u20e3"
    r"|(?i:\(?\bword count: ?\d{1,4}(?: words)?\)?|^\(\d{1,4} words\)$)"
)
_DECORATION = re.compile(
    r"`[^`\n]{1,200}`|(\*{2,3}|~~|(?<![\w*])[*_]{1,2}(?=[^\W_])|(?<=[^\W_])[*_]{1,2}(?![\w*])"
    r"|^#{1,6} |^> |</?(?:b|i|u|p|br|em|strong|li|ul|ol|sup|div|span|code) ?/?>"
    r"|!?\[(?=[^\]\n]{1,200}\]\()|\](?=\())"
)
_MAY_CITE = re.compile(
    rf"[\[【]|[(（]{_SOURCE}|[A-Za-zа-я]:? #?\d|根据|<sup|\u20e3|\(\d|\(p|\ue200"
)
_MAY_DECORATE = re.compile(r"[*_~#<>\]]")
_FOOTNOTE = re.compile(r"\[\d{1,3}\]")
_NO_UNIT = re.compile(r"^min\b|(?: per |/)\w+")
_GAP = "\u2063"
"""Stands for a removed character: invisible, and neither a letter nor a space."""
_LOOSE_SPACE = re.compile(r" (?=[.,;。，；])")


def depth(line: str) -> int:
    """Negative for headings, 0 for paragraphs, and growing with the indent of list items."""
    if heading := _HEADING.match(line):
        return (len(heading[1]) if heading[1] else _BOLD_HEADING) - 8
    if line.lstrip().startswith("|") or TABLE_RULE.match(line):
        return _ROW
    indent = len(line.expandtabs(4)) - len(line.expandtabs(4).lstrip())
    return indent + 1 if _ITEM.match(line) else indent


def opens_section(line: str, following: str) -> int | None:
    """If `line` introduces what follows, the depth above which lines belong to it."""
    level = depth(line)
    if TABLE_RULE.match(following) and "|" in line:
        return _ROW - 1
    if level < 0 or _ITEM.match(line) or line.rstrip(" \t\r*_").endswith((":", "：")):
        return level
    return None


def blank(text: str) -> str:
    """`text` at the same length, with its emphasis and citation marks turned into spaces."""
    return _masked(text).replace(_GAP, " ")


def blank_decoration(text: str) -> str:
    """`text` at the same length without emphasis and footnote marks; for passages."""
    if "[" in text:
        text = _FOOTNOTE.sub(lambda match: " " * len(match[0]), text)
    if not _MAY_DECORATE.search(text):
        return text
    return _DECORATION.sub(lambda match: " " * len(match[0]) if match[1] else match[0], text)


def plain(text: str) -> str:
    """`text` as it would be read aloud: no markdown, no citation marks."""
    words = _masked(text).replace(_GAP, "").replace("`", "").split()
    return _LOOSE_SPACE.sub("", " ".join(words))


def cited(text: str, *, certain: bool = False) -> list[int]:
    """The passage numbers that `text` cites. `certain` leaves out the likes of `array[7]`."""
    numbers: list[int] = []
    for match in _NUMBERED.finditer(text):
        if certain and not _is_surely_citation(match):
            continue
        mark = re.split(r"\]\(|†|(?<=\d):", match[1] or "")[0]
        for first, last in re.findall(r"(\d+)(?: ?[–-] ?(\d+))?", mark):
            numbers += range(int(first), int(last or first) + 1)[:20]
    return list(dict.fromkeys(numbers))


def _is_surely_citation(mark: re.Match[str]) -> bool:
    text, start = mark.string, mark.start()
    if _NAMES_SOURCE.match(mark[0]):
        return True
    if not re.match(r"\[\^?\d+\]", mark[0]) or _BEFORE_VALUE.search(
        text, max(0, start - 30), start
    ):
        return False
    return text.endswith((".", ". ", "。"), 0, start) or bool(_ENDS_CLAUSE.match(text, mark.end()))


def cells(row: str, separator: str = "|") -> list[tuple[int, int]]:
    """The offsets of the cells of a table row, empty ones included."""
    bars = [m.start() for m in re.finditer(rf"(?<!\\){re.escape(separator)}", row)]
    edges = [*([] if row.startswith("|") else [-1]), *bars]
    edges += [] if row.endswith("|") else [len(row)]
    return [(left + 1, right) for left, right in pairwise(edges)]


def separator(text: str) -> str:
    """What parts the columns, if `text` is a table of comma-separated values or the like."""
    lines = text.strip().split("\n", 6)[:6]
    if len(lines) < 3 or lines[0].rstrip().endswith((".", ":")) or "|" in lines[0]:
        return ""
    for mark in "\t;,":
        alike = len({line.count(mark) for line in lines}) == 1
        if alike and mark in lines[0] and f"{mark} " not in lines[0]:
            return mark
    return ""


def key_words(key: str) -> list[str]:
    """The words of a column's name that may be its unit, as in "Weight (kg)"."""
    return re.findall(r"[^\s()\[\],]+", _NO_UNIT.sub(" ", key.lower()))


def unbroken(text: str) -> str:
    """A JSON string at the same length, with its escaped line breaks as real ones."""
    return text.replace("\\n", " \n")


def is_rule(line: str) -> bool:
    """Whether a line only draws a rule, such as the one under a table's header."""
    return not line.strip("|-:=+_* \t")


def _masked(text: str) -> str:
    def hide(match: re.Match[str]) -> str:
        return _GAP * len(match[0]) if match[1] else match[0]

    if _MAY_CITE.search(text):
        text = _NAMED_SOURCE.sub(lambda match: _GAP * len(match[0]), _CITATIONS.sub(hide, text))
    return _DECORATION.sub(hide, text) if _MAY_DECORATE.search(text) else text
