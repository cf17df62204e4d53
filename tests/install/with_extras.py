"""Run by `make floors`. Each extra does its work once, with no development dependency."""

import json
import runpy
from pathlib import Path
from uuid import uuid4

import pandas as pd
import pytest
from fastapi.testclient import TestClient

from rag_guard import Pipeline
from rag_guard.evaluation import evaluate
from rag_guard.store.tokens import Kind
from rag_guard.web import console
from tests.conftest import ROOT
from tests.core.doubles import ASKED, PASSAGE, RIGHT, WRONG, ByWord, eventually
from tests.sinks.helpers import SPAN, TRACE
from tests.sinks.loopback import Loopback
from tests.store.test_worker import working
from tests.web.kit import HOME, bearer

ROWS = [{**ASKED, "answer": answer, "hallucinated": answer == WRONG} for answer in (RIGHT, WRONG)]


@pytest.mark.parametrize(
    "name", ["langchain_callback", "langchain_agent", "llamaindex_engine", "llamaindex_agent"]
)
def test_the_frameworks(name, capsys):
    runpy.run_path(str(ROOT / "tests/install/programs" / f"{name}.py"), run_name="__main__")
    assert "block" in capsys.readouterr().out


def test_the_console_and_the_worker(database, make_guard):
    guard = make_guard(background=ByWord(), sample_rate=1)
    id = guard.check(**ASKED, answer=WRONG).id
    with working(guard):
        eventually(lambda: guard.get(id).background)
    client = TestClient(console(guard), HOME, headers=bearer(guard, "first"))
    assert [client.get(path).status_code for path in ("/", "/answers", "/dashboard")] == [200] * 3
    assert "rag_guard_" in client.get("/metrics", headers=bearer(guard, "m", Kind.METRICS)).text


def test_the_judge(server, make_guard):
    guard = make_guard(inline="openai:judge", deadline=60)
    verdicts = [guard.check(answer=answer, contexts=PASSAGE) for answer in (RIGHT, WRONG)]
    assert [verdict.action for verdict in verdicts] == ["pass", "block"]


@pytest.mark.model
def test_the_local_model(make_guard):
    guard = make_guard(inline="local", deadline=60)
    assert [guard.check(**ASKED, answer=a).action for a in (RIGHT, WRONG)] == ["pass", "block"]


def test_data_and_plots(cli):
    pd.DataFrame(ROWS).to_parquet("rows.parquet")
    assert len(evaluate("rows.parquet", ["faithfulness"]).to_pandas()) == 2
    Path("code.jsonl").write_text(json.dumps({**ASKED, "answer": "```python\nprint(x)\n```"}))
    assert "code.lint" in cli("eval", "code.jsonl", "--metrics", "code").out
    assert cli("calibrate", "rows.parquet", "--plot", "plot.png").code == 0
    assert Path("plot.png").stat().st_size


class Accepting(Loopback):
    def answer(self, request):
        return 200, b""


@pytest.mark.parametrize("sink", ["langfuse", "langsmith", "otel"])
def test_the_sinks_reach_their_servers(sink, make_guard, monkeypatch):
    with Accepting() as server:
        for name in ("LANGFUSE_BASE_URL", "LANGSMITH_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"):
            monkeypatch.setenv(name, server.url)
        for name in ("LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY", "LANGSMITH_API_KEY"):
            monkeypatch.setenv(name, "key")
        monkeypatch.setattr("rag_guard.guard._CLOSE_SECONDS", 0.1)
        with make_guard(sinks=[sink]) as guard:
            traced = {"trace_id": TRACE, "observation_id": SPAN}
            guard.check(**ASKED, answer=WRONG, pipeline=Pipeline(run_id=str(uuid4())), **traced)
            guard.flush(0.1)
            eventually(lambda: server.requests)
