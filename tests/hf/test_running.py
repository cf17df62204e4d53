"""Deadlines, threads, devices, forks and exits."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile
from pathlib import Path

import pytest
import torch

from rag_guard import Exchange, Passage
from rag_guard.scorers.hf import HfScorer, network
from rag_guard.scorers.hf.network import Network
from tests.hf import kit
from tests.hf.test_scorer import GERMAN, SOURCE


def exchange(source):
    return Exchange(answer=GERMAN, contexts=(Passage(text=f"{SOURCE} {source}"),))


def test_a_late_model_leaves_the_proof_and_starts_no_more_batches(checker, make_guard, monkeypatch):
    guard, go, started = make_guard(inline=f"hf:{checker}", deadline=1), threading.Event(), []
    forward = Network._forward

    def stuck(network, batch):
        started.append(batch)
        go.wait(30)
        return forward(network, batch)

    monkeypatch.setattr(Network, "_forward", stuck)
    answer = "It takes 60 days. The store covers the postage when you send an item back."
    contexts = ["It takes 30 days.", f"{SOURCE} " * 40]
    verdict = guard.check(answer=answer, contexts=contexts)
    asked = len(started)
    go.set()
    assert (verdict.action, verdict.cause) == ("block", "the check missed its deadline")
    assert asked == 1


def test_threads_get_their_own_results(entailment):
    scorer, words = HfScorer(str(entailment)), ["confirmed", "denied"] * 12
    exchanges = [exchange(f"It is {word}{'!' * n}") for n, word in enumerate(words)]
    with ThreadPoolExecutor(8) as threads:
        found = [each.claims[0].status for each in threads.map(scorer.score, exchanges)]
    assert found == ["supported", "contradicted"] * 12


def test_a_gpu_that_fails_leaves_the_cpu(entailment, monkeypatch, caplog):
    monkeypatch.setattr(network, "_device", lambda: "cuda:99")
    assert HfScorer(str(entailment)).score(exchange("It is confirmed.")).grounding == "supported"
    assert "runs on the CPU, since the GPU failed" in caplog.text


def test_a_guard_that_leaves_the_scoring_to_a_worker_never_imports_torch(entailment):
    program = """
import sys
from rag_guard import Guard
Guard(background="hf:" + sys.argv[1], worker=False).check(answer="It is 5.", contexts="It is 6.")
assert not {"torch", "transformers", "huggingface_hub"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, entailment], check=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_busy_process_forks_and_exits_cleanly(tmp_path):
    folder = kit.seeded(tmp_path / "m", "BertForSequenceClassification", kit.THREE_WAY)
    scorer, stop = HfScorer(str(folder)), threading.Event()

    def risk(number):
        return scorer.score(exchange(f"It was order {number} that came back. " * 9)).risk

    def keep_busy():
        busy = threading.Event()

        def work():
            for number in takewhile(lambda _: not stop.is_set(), count()):
                risk(number)
                busy.set()

        threading.Thread(target=work, daemon=True).start()
        assert busy.wait(60)

    torch.set_num_threads(2)  # So that OpenMP has workers, which a child does not inherit.
    try:
        keep_busy()
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                Path("risk").write_text(str(risk(-1)))
                keep_busy()
                ctypes.pythonapi.Py_Exit(0)  # A whole exit, without a return into pytest.
            finally:
                os._exit(1)
        stop.set()
        assert os.waitpid(child, 0)[1] == 0
        assert float(Path("risk").read_text()) == pytest.approx(risk(-1))
    finally:
        stop.set()
        torch.set_num_threads(1)
