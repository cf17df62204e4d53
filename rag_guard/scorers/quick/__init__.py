"""The default scorer: it compares words and values, and needs no model.

`scorer` is the entry. For one exchange, `examination` runs steps 1 to 4:

1. `scorers.text` cuts the answer into claims. `sources` chooses what to read of the passages, and
   has that cut into *units* (sentences, cells and fields). `context` sorts the sources by what
   each can support, and `relevance` sets aside what could match a claim's value only by chance.
2. `alignment` finds the few units that a claim could rest on.
3. The checks compare the two: `values`, `measures`, `names`, `polarity`, `wording` and
   `conversation`. Each raises *signals*: signs of a fault, with the features that `features`
   declares. A signal may carry an *alternative*, which is what a source says in that place instead.
   The checks share `matching` (where the sources give a value), `places` (whether two places are
   about the same thing) and `arithmetic` (whether a value follows from others).
4. `support` tells whether the evidence says all that the claim says. If not, and no signal holds,
   the claim is undecided.
5. `signals` weighs the features with `weights.json`, into the risk of each claim and the answer.
6. `scorer` writes each claim's status and reason, and adds the findings of `citations`.

A stream checks many times, and `memory` keeps the work of steps 1 to 4 between those checks.
"""

from rag_guard.scorers.quick.memory import Memory
from rag_guard.scorers.quick.scorer import Analysis, QuickScorer, Reading
from rag_guard.scorers.quick.signals import ClaimRisk, combined, unproven

__all__ = ["Analysis", "ClaimRisk", "Memory", "QuickScorer", "Reading", "combined", "unproven"]
