import subprocess
import sys
from pathlib import Path

import pytest

from rag_guard import ConfigError, Guard, MissingExtraError
from rag_guard.integration import needs_extra


def test_arguments_beat_variables_which_beat_the_file(make_guard, monkeypatch):
    Path("rag_guard.toml").write_text('name = "file"\ndeadline = 1\nmode = "observe"\n')
    monkeypatch.setenv("RAG_GUARD_NAME", "variable")
    monkeypatch.setenv("RAG_GUARD_DEADLINE", "2")
    settings = make_guard(name="argument").settings
    assert (settings.name, settings.deadline, settings.mode) == ("argument", 2, "observe")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampel_rate": 0.5}, "sampel_rate.*did you mean sample_rate"),
        ({"sample_rate": 0.5}, "sample_rate needs a scorer"),
        ({"flag_at": 0.9, "block_at": 0.5}, "flag_at.*above block_at"),
        ({"flag_at": 2}, "flag_at"),
        ({"flag_at": float("nan")}, "flag_at"),
        ({"flag_at": {"quik": 0.5}}, "flag_at.*quik"),
        ({"inline": "qick"}, "inline.*qick"),
        ({"sinks": ["langfus"]}, "sinks.*langfus"),
        ({"mode": "enforced"}, "mode"),
        ({"deadline": 0}, "deadline"),
        ({"min_length": 5, "max_length": 2}, "min_length"),
        ({"store": False, "background": "quick"}, "background"),
        ({"database_url": "mysql://me:hunter2@127.0.0.1/db"}, "database_url"),
    ],
)
def test_a_faulty_setting_names_itself(settings, message):
    with pytest.raises(ConfigError, match=message) as caught:
        Guard(**settings)
    assert "hunter2" not in str(caught.value)


def test_a_threshold_that_a_judge_would_ignore_is_refused(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    with pytest.raises(ConfigError, match="flag_at is a threshold on risk"):
        Guard(inline="openai:model", flag_at=0.3)


def test_an_unknown_variable_names_itself(monkeypatch):
    monkeypatch.setenv("RAG_GUARD_MOOD", "observe")
    with pytest.raises(ConfigError, match=r"RAG_GUARD_MOOD.*did you mean mode"):
        Guard()


def test_variables_that_kubernetes_injects_are_no_settings(make_guard, monkeypatch):
    monkeypatch.setenv("RAG_GUARD_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("RAG_GUARD_PORT_80_TCP", "tcp://127.0.0.1:80")
    assert make_guard().settings.name == "default"


@pytest.mark.parametrize(("text", "message"), [("mood = 1", "mood"), ("mode = ", "not valid TOML")])
def test_a_faulty_file_is_explained(text, message):
    Path("rag_guard.toml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        Guard()
    assert str(Path("rag_guard.toml").absolute()) in str(caught.value)


def test_a_missing_extra_says_how_to_install_it():
    with pytest.raises(MissingExtraError, match=r"\[local\]"), needs_extra("local"):
        import not_installed  # noqa: F401


def test_importing_has_no_side_effects():
    program = """
import logging, os, sys, threading
import rag_guard
heavy = {"langchain", "langchain_core", "llama_index", "openai", "onnxruntime", "langfuse",
         "alembic", "scipy", "torch", "fastapi", "procrastinate", "psycopg", "opentelemetry"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
assert threading.active_count() == 1
assert not logging.getLogger().handlers
assert not os.listdir()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
