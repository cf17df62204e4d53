"""`quick`, plus an entailment model on the claims that it leaves in doubt.

For each such claim it picks 400 to 700 characters of evidence, asks the model, and combines the two
risks. A long claim is read in overlapping parts, and the worst counts. So it adds nothing for a
claim that needs more evidence than that, or whose evidence shares no word with it.
"""

from rag_guard.scorers.local.hub import ModelError
from rag_guard.scorers.local.scorer import LocalScorer

__all__ = ["LocalScorer", "ModelError"]
