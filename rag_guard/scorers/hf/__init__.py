"""`quick`, plus a published classifier that runs through transformers.

1. `checkpoint` finds the model's files, and `convention` says what its inputs and labels mean.
2. `network` runs it. No other module imports torch or transformers.
3. `windows` deals the sources out into texts that fit the model.
4. `pairs` reads each claim with a sequence classifier, and `spans` reads the whole answer with a
   token classifier. Both give a `Belief` for each claim.
5. `decision` joins those with what `quick` found. `scorer` is the entry.
"""

from rag_guard.scorers.hf.scorer import HfScorer

__all__ = ["HfScorer"]
