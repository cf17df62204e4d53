"""A language model as the judge of an answer.

`scorer` numbers the answer's sentences and has `sources` number the lines of the passages.
`prompt` says what is asked, and `client` asks it, behind a cache, a budget and the deadline.
A `transport` carries the call: `endpoint` for OpenAI's SDK, or one of an integration.
"""

from rag_guard.scorers.judge.batch import Batch
from rag_guard.scorers.judge.client import JudgeClient
from rag_guard.scorers.judge.scorer import BaseJudge, Judge
from rag_guard.scorers.judge.transport import BUDGET_SPENT, JudgeError

__all__ = ["BUDGET_SPENT", "BaseJudge", "Batch", "Judge", "JudgeClient", "JudgeError"]
