"""Run by `make floors`, where only the base dependencies are installed."""

import importlib
import json
from pathlib import Path

import pytest

from rag_guard import MissingExtraError
from tests.core.doubles import ASKED, RIGHT, WRONG


def test_a_guard_checks_streams_and_stores(guard):
    verdict = guard.check(**ASKED, answer=WRONG)
    assert guard.get(verdict.id).action == "block"
    assert "".join(guard.stream(iter(RIGHT), **ASKED)) == RIGHT


@pytest.mark.parametrize(
    ("command", "variables", "named"),
    [
        ("review", {}, "[web]"),
        ("pull", {}, "[local]"),
        ("check rows.jsonl --scorer local", {}, "[local]"),
        ("check rows.jsonl --scorer hf:owner/name", {}, "[transformers]"),
        ("pull", {"BACKGROUND": "hf:owner/name"}, "[transformers]"),
        ("check rows.parquet", {}, "[data]"),
        ("eval rows.jsonl --metrics code", {}, "[data]"),
        ("calibrate rows.jsonl --plot plot.png", {}, "[plot]"),
        ("status", {"DATABASE_URL": "postgresql://127.0.0.1:9/none"}, "[postgres]"),
        ("worker", {"SINKS": "langfuse"}, "[langfuse]"),
        ("worker", {"SINKS": "langsmith"}, "[langsmith]"),
        ("worker", {"SINKS": "otel"}, "[otel]"),
        ("check rows.jsonl --scorer openai:judge", {}, "--upgrade openai"),
    ],
)
def test_a_command_names_what_it_lacks(cli, server, monkeypatch, command, variables, named):
    Path("rows.jsonl").write_text(json.dumps({**ASKED, "answer": RIGHT, "hallucinated": False}))
    assert cli("check", "rows.jsonl", "--store").code == 0
    for name, value in variables.items():
        monkeypatch.setenv(f"RAG_GUARD_{name}", value)
    done = cli(*command.split())
    assert (done.code, named in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    ("module", "extra"),
    [
        ("rag_guard_langchain", "langchain"),
        ("rag_guard_llamaindex", "llamaindex"),
        ("rag_guard.web", "web"),
    ],
)
def test_an_import_names_its_extra(module, extra):
    with pytest.raises(MissingExtraError, match=rf"\[{extra}\]"):
        importlib.import_module(module)
