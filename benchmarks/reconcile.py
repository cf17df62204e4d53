"""Put RAGTruth's QA answers through a guarded chain, with `local` in the background and Langfuse's
stand-in as the sink, and print counts that must agree."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from langchain_core.documents import Document
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable, RunnablePassthrough

from benchmarks import report
from benchmarks.cases import SETS, BenchmarkError, load
from benchmarks.runners import isolate
from rag_guard import Exchange, Guard, Record, Verdict
from rag_guard.store.sampling import ticket
from rag_guard.types.sinks import scores_of
from rag_guard_langchain import GuardedRunnable
from tests.sinks.langfuse_server import LangfuseServer


def _chain(exchange: Exchange) -> Runnable[str, str]:
    """A chain that retrieves the exchange's passages, and whose model gives its answer."""

    class Retriever(BaseRetriever):
        def _get_relevant_documents(self, query: str) -> list[Document]:
            return [Document(text) for text in exchange.passages]

    return (
        {"context": Retriever(), "question": RunnablePassthrough()}
        | ChatPromptTemplate.from_template("{context}\n\n{question}")
        | FakeListChatModel(responses=[exchange.answer])
        | StrOutputParser()
    )


def sections(data_dir: Path, limit: int | None) -> Iterator[str]:
    exchanges = [case.exchange for case in load(SETS["qa"], data_dir, limit)]
    verdicts: list[Verdict] = []
    told: list[Record] = []
    with tempfile.TemporaryDirectory() as folder, LangfuseServer() as langfuse:
        isolate(folder)
        os.environ.update(langfuse.variables, LANGSMITH_TRACING="false")
        with Guard(background="local", sinks=["langfuse"], on_flag=told.append) as guard:
            for n, exchange in enumerate(exchanges):
                guarded = GuardedRunnable(_chain(exchange), guard, on_verdict=verdicts.append)
                guarded.invoke(exchange.question, {"metadata": {"rag_guard_id": f"qa-{n}"}})
            if not guard.flush(3_600):
                raise BenchmarkError("the background work did not finish")
            records = [record for v in verdicts if (record := guard.get(v.id))]
            items = guard.queue.pending()
        delivered = list(langfuse.scores)

    sampled = [r for r in records if ticket(r.id, "sample") < r.sample_chance]
    doubted = {r.id for r in records if any(a.action != "pass" for a in r.assessments)}
    audited = {r.id for r in records if r.audit_chance}
    owed = {score.id for r in records for a in r.assessments for score in scores_of(r, a)}
    pairs = {
        "Answers; verdicts": (len(exchanges), len(verdicts)),
        "Verdicts; stored records": (len(verdicts), len(records)),
        "Drawn or not passed; scored": (len(sampled), sum(bool(r.background) for r in records)),
        "Doubted or audited; in the queue": (len(doubted | audited), sum(i.count for i in items)),
        "Doubted; calls of on_flag": (len(doubted), len(told)),
        "Scores measured; at Langfuse": (len(owed), len(delivered)),
        "Scores measured; found there by id": (len(owed), len(owed & {s["id"] for s in delivered})),
    }
    rows = [[t, f"{a:,}", f"{b:,}", "yes" if a == b else "**no**"] for t, (a, b) in pairs.items()]
    actions = Counter(verdict.action.value for verdict in verdicts)
    reasons = Counter(item.reason.value for item in items)
    note = f"Actions: {dict(actions)}. Review items: {dict(reasons)}."
    yield report.section("Counts", note, ["", "Expected", "Found", "Agree"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.new_parser("reconcile", __doc__)
    parser.add_argument("--limit", type=report.positive, help="a seeded sample of the answers")
    args = parser.parse_args(argv)
    data_dir = args.data_dir.resolve()
    report.publish(parser, lambda: sections(data_dir, args.limit))


if __name__ == "__main__":
    main()
