"""Verdicts, records and the commands' JSON, as users get them.

A change that is meant to alter them runs with `--update-snapshots`, and its diff shows how.
"""

import json
import re
from pathlib import Path

import pytest

from rag_guard import AnswerBlocked
from tests.commands import cli  # noqa: F401
from tests.core.doubles import ASKED, PASSAGE, RIGHT, WRONG, ByWord, Calls, Collect, fail

HERE = Path(__file__).parent
EVERYDAY = HERE.parent / "data" / "everyday.jsonl"
REFUND = "Refunds are paid to the original card."
VARYING = re.compile(r".+_(at|ms|seconds)|since|timestamp|model|methods|store|run|source")
CALL = {"id": "1", "type": "function", "function": {"name": "policy", "arguments": "{}"}}
MESSAGES = [
    {"role": "system", "content": "For anything else, write to help@shop.example."},
    {"role": "user", "content": "How long is the return window?"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": PASSAGE},
]
# The settings, and the arguments of the check.
CHECKS = {
    "passed": ({}, {"answer": RIGHT}),
    "blocked": ({}, {"answer": WRONG, "tags": ["shop"], "user_id": "u"}),
    "observed": ({"mode": "observe"}, {"answer": WRONG}),
    "empty": ({}, {"answer": " "}),
    "abstained": ({}, {"answer": "I don't know."}),
    "uncaptured": ({}, {"answer": RIGHT, "contexts": None}),
    "no passages": ({}, {"answer": RIGHT, "contexts": []}),
    "messages": ({}, {"answer": WRONG, "contexts": None, "messages": MESSAGES}),
    "reasoning": ({}, {"answer": f"<think>{WRONG}</think>{RIGHT}"}),
    "too long": ({"max_length": 10}, {"answer": RIGHT}),
    "trimmed": ({"on_block": "trim"}, {"answer": f"{REFUND} {WRONG}"}),
    "retried": ({"on_block": "retry"}, {"answer": WRONG, "regenerate": lambda: RIGHT}),
    "retried in vain": ({"on_block": "retry"}, {"answer": WRONG, "regenerate": lambda: WRONG}),
    "raised": ({"on_block": "raise"}, {"answer": WRONG}),
    "masked": ({"redact": lambda text: text.replace("60", "##")}, {"answer": WRONG}),
    "own scorer": ({"inline": ByWord()}, {"answer": f"{WRONG} The window is DOUBTFUL."}),
    "undecided": ({"inline": ByWord(), "on_undecided": "flag"}, {"answer": "PERHAPS 30 days."}),
    "scorer failed": ({"inline": Calls(fail)}, {"answer": RIGHT}),
    "scorer failed on a fault": ({"inline": Calls(fail)}, {"answer": f"{REFUND} {WRONG}"}),
    "background": ({"background": ByWord(), "sample_rate": 1}, {"answer": "It is FALSE, 30 days."}),
}


def steady(value):
    """`value` as JSON data, without what differs from run to run."""
    if hasattr(value, "model_dump"):
        value = value.model_dump(mode="json", exclude_defaults=True)
    if isinstance(value, dict):
        return {key: steady(each) for key, each in value.items() if not VARYING.fullmatch(key)}
    if isinstance(value, list | tuple):
        return [steady(each) for each in value]
    return round(value, 4) if isinstance(value, float) else value


@pytest.fixture
def snapshot(request):
    def compare(file, found):
        path, found = HERE / f"{file}.jsonl", [[name, steady(each)] for name, each in found.items()]
        if request.config.getoption("--update-snapshots"):
            lines = (json.dumps(line, ensure_ascii=False) + "\n" for line in found)
            path.write_text("".join(lines), "utf-8")
        assert dict(found) == dict(map(json.loads, path.read_text("utf-8").splitlines()))

    return compare


def test_verdicts_records_and_scores(make_guard, snapshot):
    found = {}
    for name, (settings, arguments) in CHECKS.items():
        sink = Collect()
        guard = make_guard(name=name, sinks=[sink], deadline=60, **settings)
        try:
            verdict = guard.check(**ASKED | arguments, id="a")
        except AnswerBlocked as error:
            verdict = error.verdict
        assert guard.flush()
        found[f"{name}: verdict"], found[f"{name}: record"] = verdict, guard.get("a")
        found[f"{name}: scores"] = sorted((score.name, score.value) for score in sink.scores)
        found[f"{name}: queue"] = [item.reason for item in guard.queue.pending()]
        guard.close()
    snapshot("checks", found)


def test_streams(make_guard, snapshot):
    found = {}
    for stream in ("sentence", "answer", "after"):
        for on_block in ("fallback", "trim"):
            guard = make_guard(stream=stream, on_block=on_block, store=False, deadline=60)
            for answer in (f"{REFUND} {RIGHT}", f"{REFUND} {WRONG} {REFUND} {REFUND}"):
                pieces = guard.stream((word + " " for word in answer.split()), **ASKED, id="a")
                found[f"{stream}, {on_block}: {answer}"] = [list(pieces), pieces.verdict.summary()]
    snapshot("streams", found)


def test_commands(cli, snapshot):  # noqa: F811
    verdicts = cli("check", EVERYDAY, "--json", "--store").lines
    found = {
        each["id"]: [each["action"], each["risk"], [c["reason"] for c in each["claims"]]]
        for each in verdicts
    }
    found["check"] = verdicts[:2]
    status = cli("status", "--json").json
    found["status"] = status | {"alerts": [alert["rule"] for alert in status["alerts"]]}
    queue = cli("queue", "list", "--json").json
    found["queue"] = queue | {"items": [[each["id"], each["reason"]] for each in queue["items"]]}
    found["item"] = queue["items"][0]
    found["export"] = cli("export").lines[:2]
    found["eval"] = cli("eval", EVERYDAY, "--json", "--save", "a").json
    snapshot("commands", found)
