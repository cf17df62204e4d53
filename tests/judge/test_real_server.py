"""Opt-in: a real model behind a real OpenAI-compatible server. docs/judge.md has the command.

A small model rules at random, so this holds the protocol and the verification, not accuracy.
"""

import os

import pytest
from openai import OpenAI

from rag_guard import Judge
from rag_guard.store import Store, counters
from tests.judge.shop import INVENTED, RETURNS, WRONG, check, quoted

URL = os.environ.get("REAL_JUDGE_URL")
MODEL = os.environ.get("REAL_JUDGE_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
MODELS_OWN_FAULTS = ("exactly one verdict", "quote", "cut off", "not in the form")


@pytest.mark.skipif(not URL, reason="set REAL_JUDGE_URL to a server of your own")
def test_a_real_model_gives_verified_verdicts_or_none(make_guard):
    client = OpenAI(base_url=URL, api_key="none")
    judge = Judge(MODEL, client=client, options={"temperature": 0, "max_tokens": 150})
    guard = make_guard(inline=judge, deadline=120)
    answers = [RETURNS, INVENTED, WRONG]
    for answer in answers:
        verdict = check(guard, answer)
        print(answer, verdict.action, verdict.grounding, verdict.cause, sep=" | ")
        if verdict.cause:
            assert any(fault in verdict.cause for fault in MODELS_OWN_FAULTS)
            assert verdict.action != "pass"
            assert verdict.faithfulness is None
        assert all(quoted(claim) for claim in verdict.claims if claim.status == "supported")
    assert verdict.action != "pass"
    with Store.of(guard.settings).read() as connection:
        totals = counters.totals(connection, guard.settings.name)
    print(totals)
    assert totals["judge_calls"] >= len(answers)
    assert totals["judge_tokens"] > 0
