"""A chat history under a wrapper that is outside it."""

import pytest
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.runnables import RunnablePassthrough
from langchain_core.runnables.history import RunnableWithMessageHistory

from rag_guard_langchain import GuardedRunnable
from tests.langchain import kit
from tests.langchain.kit import GOOD, MIXED, QUESTION, model, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ASKED = {"question": QUESTION}, {"configurable": {"session_id": "s"}}


class AsyncOnly(InMemoryChatMessageHistory):
    """As a history on an async database connection is."""

    def add_messages(self, messages):
        raise ValueError("Use the async methods.")

    async def aadd_messages(self, messages):
        self.messages.extend(messages)


def guarded(guard, llm, history):
    inner = RunnablePassthrough.assign(context=lambda _: GOOD) | kit.PROMPT | llm
    keys = {"input_messages_key": "question", "history_messages_key": "history"}
    return GuardedRunnable(RunnableWithMessageHistory(inner, lambda _: history, **keys), guard)


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_a_block_stops_the_model(guard, way):
    llm, history = model(MIXED), InMemoryChatMessageHistory()
    served = run(guarded(guard, llm, history), way, *ASKED)
    assert [message.text for message in history.messages] == [QUESTION, served.text]
    assert len(llm.tokens) < 30


@pytest.mark.parametrize("way", ["stream", "astream"])
async def test_after_a_disconnect_it_has_what_was_seen(guard, way):
    history = InMemoryChatMessageHistory()
    stream = getattr(guarded(guard, model(MIXED), history), way)(*ASKED)
    seen = next(stream) if way == "stream" else await anext(stream)
    stream.close() if way == "stream" else await stream.aclose()
    assert [message.text for message in history.messages] == [QUESTION, seen.text]


@pytest.mark.parametrize("way", ["ainvoke", "astream"])
@pytest.mark.parametrize("answer", [GOOD, MIXED])
def test_an_async_run_writes_asynchronously(guard, way, answer):
    history = AsyncOnly()
    served = run(guarded(guard, model(answer), history), way, *ASKED)
    assert [message.text for message in history.messages] == [QUESTION, served.text]
