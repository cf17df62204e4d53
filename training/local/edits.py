"""Small edits that turn a supported claim into an unsupported one.

Half are made to the premise instead of the claim, so that the model cannot learn to spot an
edited claim without reading its evidence.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random

from rag_guard.scorers.text.lexicon import lexicon
from training.local.pair import Label, Pair

_OPPOSITES = """before/after more/less more/fewer most/least increase/decrease increased/decreased
increases/decreases increasing/decreasing higher/lower high/low rose/fell rise/fall first/last
won/lost win/lose gain/loss profit/loss large/small larger/smaller largest/smallest long/short
longer/shorter early/late earlier/later old/young older/younger minimum/maximum above/below
always/never include/exclude includes/excludes included/excluded including/excluding with/without
allow/forbid allows/prohibits allowed/banned accept/reject accepted/rejected approved/denied
support/oppose supports/opposes supported/opposed agree/refuse agrees/refuses agreed/refused
positive/negative good/bad better/worse best/worst strong/weak stronger/weaker success/failure
successful/unsuccessful improve/worsen improves/worsens improved/worsened reduce/raise
reduces/raises reduced/raised buy/sell bought/sold open/closed opened/closed start/end
started/ended began/stopped north/south east/west hot/cold warm/cool fast/slow quickly/slowly
easy/difficult simple/complex safe/dangerous public/private legal/illegal common/rare often/rarely
many/few major/minor same/different similar/different required/optional add/remove added/removed
enable/disable inside/outside internal/external friendly/rude happy/unhappy love/hate likes/dislikes
cheap/expensive available/unavailable possible/impossible effective/ineffective able/unable
male/female men/women father/mother son/daughter husband/wife brother/sister born/died
growth/decline expand/shrink confirmed/denied praised/criticized joined/left arrive/leave
prevent/cause prevents/causes daily/weekly monthly/yearly days/weeks weeks/months months/years
hours/minutes million/billion morning/evening summer/winter today/tomorrow"""
_SWAPS: dict[str, list[str]] = defaultdict(list)
for _entry in _OPPOSITES.split():
    _left, _right = _entry.split("/")
    _SWAPS[_left].append(_right)
    _SWAPS[_right].append(_left)

_NUMBER = re.compile(r"(?<![\w.,])\d+(?![\w]|[.,]\d)")
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{2,}(?: [A-Z][a-z]{2,})*")
_WORD = re.compile(r"\b[a-z]{3,}\b")
_NOUN = re.compile(r"\b(the|a|an|of|for|and|to|with|in) ([a-z]{4,})\b")
_AUXILIARY = re.compile(r"\b(is|are|was|were|will|can|should|must|may|could)( not|not|n't)? ")
_CLAUSE = re.compile(
    r"(?:, (?:and|which|including|with|as)| because| due to| after) [^,.]{15,80}\b"
)


class Editor:
    """Makes the edits, borrowing words and clauses from `pairs`."""

    def __init__(self, pairs: Sequence[Pair], random: Random) -> None:
        self._random = random
        self._clauses = [clause for pair in pairs for clause in _CLAUSE.findall(pair.claim)]
        self._names = [name for pair in pairs for name in _NAME.findall(pair.claim)]
        self._after: dict[str, list[str]] = defaultdict(list)
        for pair in pairs:
            for leader, word in _NOUN.findall(pair.claim):
                if lexicon("en").word(word).weight == 1:
                    self._after[leader].append(word)

    def edited(self, pair: Pair) -> Pair | None:
        """`pair` with one fault, of a kind drawn from those that its words allow."""
        kinds = (self._number, self._name, self._opposite, self._noun, self._negated, self._added)
        options = [list(kind(pair)) for kind in kinds]
        weights = [
            w * bool(found) for w, found in zip((3, 3, 5, 1.5, 1, 0.8), options, strict=True)
        ]
        if not any(weights):
            return None
        return self._random.choice(self._random.choices(options, weights)[0])

    def asked(self, pair: Pair) -> Pair | None:
        """The claim as a question with "Yes" or "No" for an answer, rightly or wrongly."""
        verb = _AUXILIARY.search(pair.claim)
        if not verb or verb.start() > 40 or len(pair.claim) > 110 or "," in pair.claim:
            return None
        subject, rest = pair.claim[: verb.start()], pair.claim[verb.end() :].rstrip(".")
        subject = re.sub(r"^(The|An?|You|It|There)\b", lambda word: word[0].lower(), subject)
        true = (pair.label == Label.SUPPORTED) != bool(verb[2])
        yes = self._random.random() < 0.5
        claim = f"{verb[1].capitalize()} {subject}{rest}? {'Yes' if yes else 'No'}."
        return Pair(pair.premise, claim, Label.SUPPORTED if yes == true else Label.CONTRADICTED)

    def _swapped(self, pair: Pair, old: str, new: str, label: Label = Label.FAULTY) -> list[Pair]:
        """`old`, which both texts must hold, replaced in one of them."""
        pattern = re.compile(rf"\b{re.escape(old)}\b")
        if not pattern.search(pair.premise) or new in pair.claim or new in old or old in new:
            return []
        if new not in pair.premise and self._random.random() < 0.5:
            return [Pair(pattern.sub(new, pair.premise), pair.claim, label)]
        return [Pair(pair.premise, pattern.sub(new, pair.claim, count=1), label)]

    def _number(self, pair: Pair) -> Iterator[Pair]:
        for old in _NUMBER.findall(pair.claim):
            others = [n for n in _NUMBER.findall(pair.premise) if abs(len(n) - len(old)) < 2]
            new = self._random.choice([*others, str(int(old) + self._random.choice((1, 2, 5, 10)))])
            yield from self._swapped(pair, old, new, Label.CONTRADICTED)

    def _name(self, pair: Pair) -> Iterator[Pair]:
        for old in _NAME.findall(f"a {pair.claim}"):
            if not lexicon("en").word(old.lower()).weight:
                continue
            others = [*_NAME.findall(pair.premise), self._random.choice(self._names)]
            yield from self._swapped(pair, old, self._random.choice(others))

    def _opposite(self, pair: Pair) -> Iterator[Pair]:
        for old in _WORD.findall(pair.claim):
            for new in _SWAPS.get(old, ()):
                yield from self._swapped(pair, old, new, Label.CONTRADICTED)

    def _noun(self, pair: Pair) -> Iterator[Pair]:
        for leader, old in _NOUN.findall(pair.claim):
            new = self._random.choice(self._after[leader])
            if lexicon("en").word(old).weight == 1 and new not in pair.premise:
                yield from self._swapped(pair, old, new)

    def _negated(self, pair: Pair) -> Iterator[Pair]:
        if verb := _AUXILIARY.search(pair.claim):
            turned = f"{verb[1]} " if verb[2] else f"{verb[1]} not "
            claim = pair.claim[: verb.start()] + turned + pair.claim[verb.end() :]
            yield Pair(pair.premise, claim, Label.CONTRADICTED)

    def _added(self, pair: Pair) -> Iterator[Pair]:
        claim = f"{pair.claim.rstrip('.')}{self._random.choice(self._clauses)}."
        yield replace(pair, claim=claim, label=Label.INVENTED)
