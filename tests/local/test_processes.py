"""Whole processes: pulling, working offline, forking and exiting."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rag_guard.scorers.local import ModelError, hub

ROOT = Path(__file__).parents[2]
PULL = "import typer; from rag_guard.cli.admin import pull; typer.run(pull)"
BUSY = """
import itertools, os, sys, threading, time
from rag_guard.types.exchange import Exchange, Passage
from rag_guard.scorers.local import LocalScorer

scorer = LocalScorer(threads=2)
scorer.load()

def score(number):
    passages = [Passage(text=f"Return postage for order {number} is paid by the shop.")]
    return scorer.score(Exchange(answer="Sending it back costs you nothing.", contexts=passages))

def work():
    try:
        for number in itertools.count():
            score(number)
    except Exception:
        pass

threading.Thread(target=work, daemon=True).start()
time.sleep(0.2)
"""


def start(code, *arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    environment.pop("ORT_DISABLE_TELEMETRY")  # The scorer must see to that itself.
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


@pytest.mark.model
def test_two_pulls_build_once_and_the_result_needs_no_hub(scorer, tmp_path):
    assets = tmp_path / "assets"
    left_by_a_crash = assets / "rag-guard" / f"{hub.version()}.partial"
    left_by_a_crash.mkdir(parents=True)
    (left_by_a_crash / hub.WEIGHTS).write_text("half")
    pulls = [start(PULL, "--json", HF_ASSETS_CACHE=str(assets)) for _ in range(2)]
    first, second = (json.loads(finish(pull)[0]) for pull in pulls)
    assert first["folder"] == second["folder"]
    assert first["revision"] == hub.REVISION
    assert [path for path in assets.glob("*/*") if path.is_dir()] == [Path(first["folder"])]

    nothing = {"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    output, errors = finish(start(PULL, HF_ASSETS_CACHE=str(assets), **nothing))
    assert output == f"The model is ready in {first['folder']}\n"
    assert not errors


def test_without_the_hub_the_error_says_what_to_do(tmp_path):
    process = start(
        "from rag_guard.scorers.local import LocalScorer; LocalScorer().load()",
        HF_ASSETS_CACHE=str(tmp_path / "assets"),
        HF_HUB_CACHE=str(tmp_path / "hub"),
        HF_HUB_OFFLINE="1",
    )
    last = process.communicate(timeout=120)[1].splitlines()[-1]
    assert "ModelError: cannot download" in last
    assert "rag-guard pull" in last
    assert not (tmp_path / "assets" / "rag-guard" / hub.version()).exists()


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "file"))
    with pytest.raises(ModelError, match="Set HF_HOME"):
        hub.pull()


def test_pull_checks_a_users_own_folder(own_folder):
    output, _ = finish(start(PULL, "--json", RAG_GUARD_LOCAL_MODEL=str(own_folder)))
    expected = {"model": None, "revision": None, "folder": str(own_folder), "built": False}
    assert json.loads(output) == expected


def test_the_runtime_is_imported_late_without_telemetry_and_a_missing_one_is_named():
    code = """
import os, sys
from rag_guard.scorers.local import LocalScorer
assert not {"onnxruntime", "huggingface_hub", "tokenizers"} & set(sys.modules)
sys.modules["onnxruntime"] = None
try:
    LocalScorer()
except ImportError as error:
    print(os.environ["ORT_DISABLE_TELEMETRY"], error)
"""
    assert finish(start(code))[0].startswith("1 This needs rag-guard's 'local' extra")


@pytest.mark.model
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_busy_process_forks_and_exits_cleanly_without_torch(scorer):
    code = """
for _ in range(2):
    if not (child := os.fork()):
        print(score(-1).risk, flush=True)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
print(score(-1).risk)
assert "torch" not in sys.modules
"""
    output, errors = finish(start(BUSY + code))
    assert len(output.split()) == 3
    assert len(set(output.split())) == 1
    assert not errors
