"""Print what guarding a LangChain chain costs beyond the chain and the check themselves."""

from __future__ import annotations

import argparse
import asyncio
import inspect
import os
import platform
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from langchain_core.documents import Document
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnablePassthrough

from benchmarks import report
from rag_guard import Guard
from rag_guard_langchain import GuardCallbackHandler, GuardedRunnable

QUESTION = "How long is the refund window, and who pays for the return?"
ANSWER = "The refund window is 30 days. Customers pay for the return unless the item is faulty."
_FILLER = " Orders from warehouse {0} leave within {0} working days and can be tracked online."
DOCUMENTS = [
    Document((ANSWER if n == 1 else "") + _FILLER.format(n) * 8, id=str(n)) for n in range(1, 5)
]
_TARGET = report.Target(1, at_most=True)
_WARM_UP = 5

Times = dict[str, list[tuple[float, float]]]


class _Retriever(BaseRetriever):
    def _get_relevant_documents(self, query: str, **_: Any) -> list[Document]:
        return DOCUMENTS


def _chain() -> Runnable[str, str]:
    context = _Retriever() | (lambda found: "\n\n".join(each.page_content for each in found))
    return (
        {"context": context, "question": RunnablePassthrough()}
        | ChatPromptTemplate.from_template("Sources: {context}\n\nQuestion: {question}")
        | FakeListChatModel(responses=[ANSWER])
        | StrOutputParser()
    )


def _sync_ways(guard: Guard) -> dict[str, Callable[[], Any]]:
    chain, handler = _chain(), GuardCallbackHandler(guard)
    guarded = GuardedRunnable(chain, guard)
    return {
        "by hand": lambda: guard.check(
            question=QUESTION, answer=chain.invoke(QUESTION), contexts=DOCUMENTS
        ),
        "GuardedRunnable": lambda: guarded.invoke(QUESTION),
        "GuardCallbackHandler": lambda: chain.invoke(QUESTION, {"callbacks": [handler]}),
    }


def _async_ways(guard: Guard) -> dict[str, Callable[[], Any]]:
    chain, handler = _chain(), GuardCallbackHandler(guard)
    guarded = GuardedRunnable(chain, guard)

    async def by_hand() -> None:
        answer = await chain.ainvoke(QUESTION)
        await guard.acheck(question=QUESTION, answer=answer, contexts=DOCUMENTS)

    return {
        "by hand": by_hand,
        "GuardedRunnable": lambda: guarded.ainvoke(QUESTION),
        "GuardCallbackHandler": lambda: chain.ainvoke(QUESTION, {"callbacks": [handler]}),
    }


def _clocks() -> tuple[float, float]:
    return 1000 * time.perf_counter(), 1000 * time.process_time()


def _time(ways: dict[str, Callable[[], Any]], rounds: int, loop: asyncio.Runner) -> Times:
    """Each round runs every way once, in random order, so that drift falls on all alike."""
    times: Times = {name: [] for name in ways}
    for _ in range(_WARM_UP + rounds):
        for name in random.sample(list(ways), len(ways)):
            started = _clocks()
            if inspect.iscoroutine(result := ways[name]()):
                loop.run(result)
            ended = _clocks()
            times[name].append((ended[0] - started[0], ended[1] - started[1]))
    return {name: each[_WARM_UP:] for name, each in times.items()}


def _rows(call: str, times: Times) -> list[list[str]]:
    plain, rows = times.pop("by hand"), []
    for name, guarded in times.items():
        pairs = list(zip(guarded, plain, strict=True))
        wall, cpu = (median(a[clock] - b[clock] for a, b in pairs) for clock in (0, 1))
        medians = (median(each[0] for each in way) for way in (plain, guarded))
        figures = (f"{figure:.2f}" for figure in (*medians, wall, cpu))
        rows.append([f"`{name}`", f"`{call}`", *figures, _TARGET.judge(wall, ".2f")])
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--rounds", type=report.positive, default=500)
    rounds = parser.parse_args(arguments).rounds
    with (
        tempfile.TemporaryDirectory() as folder,
        Guard(database_url=f"sqlite:///{folder}/store.db") as guard,
        asyncio.Runner() as loop,
    ):
        if cause := guard.check(question=QUESTION, answer=ANSWER, contexts=DOCUMENTS).cause:
            parser.exit(2, f"error: there is no check to compare with, because {cause}\n")
        rows = _rows("invoke", _time(_sync_ways(guard), rounds, loop))
        rows += _rows("ainvoke", _time(_async_ways(guard), rounds, loop))
    note = (
        f"Milliseconds over {rounds} interleaved rounds, on {os.cpu_count()} {platform.machine()} "
        f"cores with Python {platform.python_version()}. The baseline is the bare chain and then "
        "the check. The added times are medians of the differences within a round."
    )
    header = ["Class", "Call", "Baseline", "Guarded", "Added", "Added CPU", "Target"]
    print(report.section("Overhead in LangChain", note, header, rows))


if __name__ == "__main__":
    main()
