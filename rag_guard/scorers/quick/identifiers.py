"""Weighs a contact, link or piece of code that no source has: invented, or an example?"""

from __future__ import annotations

import re
from collections.abc import Collection

from rag_guard.scorers.quick.alignment import Alignment
from rag_guard.scorers.quick.features import Features
from rag_guard.scorers.quick.places import value_at
from rag_guard.scorers.quick.signals import EXAMPLE, Signal, SourcePlace
from rag_guard.scorers.text.passages import ParsedSource
from rag_guard.scorers.text.values import Value

_RESERVED = re.compile(r"(?:^|[@.])example\.(?:com|org|net)\b")
_PLACEHOLDER = re.compile(
    r"(?<![a-z])(?:your|my|foo|bar|xxx+|example|sample|localhost)(?![a-z])"
    r"|your[a-z]|my(?:app|company|domain|site)|[<{$]|^0*1?234567|^127\.0|\.\.\.|…"
)
_OPEN_CALL = re.compile(r"\b(\w+)\([^()]*$")
_WITH_LITERALS = re.compile(r"""(?:\w+\.)*(\w+)\((?:[\d., ]+|["'][^"']*["'])\)""")
_MASK = re.compile(r"\w[*•…]+$")
_MEMBER = re.compile(r"\w\.$")
_KEY_END = re.compile(r"[\"']?(?:=(?!=)|: )")
_LONGEST_CALL = 200
_BEFORE = 6
_LONGEST_MASK = 9


def is_example(claim: Alignment, index: int) -> bool:
    """Whether the value stands where a writer makes one up to show how a thing is used."""
    words, statement = claim.context.lexicon, claim.statement
    before = {token.term for token in claim.tokens[max(0, index - _BEFORE) : index]}
    before |= words.terms(statement.lead).keys()
    return statement.form == "code" or not before.isdisjoint(words.group("examples"))


def follows_example(claim: Alignment, index: int) -> bool:
    """Whether an earlier part of the answer chose the value in a piece of code."""
    token, answer = claim.tokens[index], claim.context.answer
    written = re.escape(answer[token.start : token.end])
    code = answer[: claim.statement.start].replace("```", "`").split("`")[1::2]
    return any(re.search(rf"[ =(]{written}\b", piece) for piece in code)


def is_masked(claim: Alignment, index: int) -> bool:
    """Whether it is what is left of a contact that a source has, as in "j***g@post.example"."""
    token, context = claim.tokens[index], claim.context
    if not token.value or not _MASK.search(
        context.answer[max(0, token.start - _LONGEST_MASK) : token.start]
    ):
        return False
    sources = context.all_sources.values()
    return bool(token.value.key) and any(source.has(token.value.key) for source in sources)


def identifier_signal(
    claim: Alignment, index: int, kind: str, alternative: SourcePlace | None
) -> Signal:
    """`alternative` is what a source has for the same thing."""
    token, context = claim.tokens[index], claim.context
    said = claim.value(index)
    sources = context.all_sources.values()
    written = context.answer[token.start : token.end]
    parts = re.findall(r"[^\W_]{2,}", written if said.kind == "phone" else said.key)
    known = [part for part in parts if any(source.has(part) for source in sources)]
    options = re.findall(r"(?<!\S)--[\w-]+", said.key)
    is_option = any(not any(source.spells(option) for source in sources) for option in options)
    is_parameter = said.kind == "code" and _is_parameter(claim, index)
    # "Example.com" is as much a company's name as a link.
    bare_name = (
        said.kind == "url" and "/" not in said.key and token.end - token.start == len(said.key)
    )
    features: Features = {
        "contact": kind == "contact",
        "alternative": alternative is not None,
        "option": is_option,
        "parameter": is_parameter,
        "used_again": context.answer.count(written) > 1,
        "parts_of_a_phone": said.kind == "phone" and known == parts,
        "file_name": bool(re.search(r"\.[a-z]{2,4}$|/$", said.key)) and kind != "contact",
        "measure": bool(re.fullmatch(r"v?\d+[a-z]{0,2}", said.key)),
        "code_block": claim.statement.form == "code",
        "known_parts": len(known) / (len(parts) or 1),
        "several_parts": " " in said.key,
        "asked": bool(parts)
        and all(context.lexicon.word(p).term in context.mentioned for p in parts),
        "bare_name": bare_name,
        "is_id": kind != "contact" and bool(re.fullmatch(r"[a-z-]*\d[\w.-]*", said.key)),
    }
    reserved = _RESERVED.search(said.key)
    made_up = reserved and not any(source.has(reserved[0].lstrip("@.")) for source in sources)
    # A link whose host and parts are all given may follow a pattern that the sources show.
    built = said.kind == "url" and not alternative and known == parts and "/" in said.key
    if said.kind == "url":
        # So may the start of a longer link, and the home page of a body that the sources name.
        host = said.key.split(".")[-2:-1] if "/" not in said.key else []
        built |= any(s.has(said.key) or any(map(s.spells, host)) for s in sources)
    # "(800) 345-VOTE (8683)" has all the parts of a number.
    built |= said.kind == "phone" and any(all(map(source.has, parts)) for source in sources)
    placeholder = made_up or (
        _PLACEHOLDER.search(said.key.removesuffix(".example").replace(".example/", "/"))
        and not (alternative and kind == "contact")
    )
    callee = _WITH_LITERALS.fullmatch(said.key)
    placeholder = placeholder or (callee and any(s.spells(callee[1]) for s in sources))
    waived = placeholder or (is_example(claim, index) and not (is_option or is_parameter))
    caveat = EXAMPLE if waived or _extends_a_link(said, sources) else ""
    # With `history` alone, we lack the sources that earlier answers had.
    repeated = not context.instructed and written.lower() in context.answered
    proof = kind == "contact" and not (caveat or built or bare_name or repeated)
    marks = claim.span(index, index)
    same_subject = alternative is not None and value_at(alternative).kind == said.kind
    return Signal(
        "missing_identifier", features, kind, marks, alternative, proof, caveat, same_subject
    )


def _extends_a_link(said: Value, sources: Collection[ParsedSource]) -> bool:
    """Whether it is a link of the sources, followed by their words and any numbers."""
    links = (value.key for source in sources for value in source.values if value.kind == "url")
    base = max((link for link in links if said.key.startswith(link + "/")), key=len, default="")
    words = re.findall(r"(?<![\w-])[a-z]{2,}(?![\w-])", said.key[len(base) :])
    return (
        bool(base and words)
        and all(any(s.has(w) for s in sources) for w in words)
        and (any(source.has("/" + words[0]) for source in sources))
    )


def _is_parameter(claim: Alignment, index: int) -> bool:
    """Whether it names a member, or an argument of a function that a source describes."""
    token, context = claim.tokens[index], claim.context
    before = context.answer[max(0, token.start - _LONGEST_CALL) : token.start]
    if _MEMBER.search(before):
        return True
    call = _KEY_END.match(context.answer, token.end) and _OPEN_CALL.search(before)
    return bool(call and any(s.spells(call[1].lower()) for s in context.sources.values()))
