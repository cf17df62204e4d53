import pytest

from rag_guard.scorers.quick import QuickScorer
from rag_guard.types.exchange import Exchange, Passage, Turn


@pytest.fixture(scope="session")
def quick():
    return QuickScorer()


@pytest.fixture(scope="session")
def exchange():
    def make(answer, *passages, question="", history=()):
        return Exchange(
            question=question,
            answer=answer,
            contexts=tuple(Passage(text=text) for text in passages),
            history=tuple(Turn(role="user", content=text) for text in history),
        )

    return make


@pytest.fixture(scope="session")
def score(quick, exchange):
    return lambda *texts, **fields: quick.score(exchange(*texts, **fields))
