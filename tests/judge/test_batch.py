"""`rag-guard eval` through OpenAI's batch files."""

import json
from pathlib import Path

import pytest

from tests.commands import cli  # noqa: F401
from tests.judge.openai_server import Call, completion, error, literal_judge
from tests.judge.shop import INVENTED, JUDGE, PASSAGES, QUESTION, RETURNS


def run_batch(requests, output, script=literal_judge):
    """As OpenAI does, in another order."""
    lines = []
    for request in map(json.loads, Path(requests).read_text().splitlines()):
        assert (request["method"], request["url"]) == ("POST", "/v1/chat/completions")
        reply = script(Call(request["url"], {}, request["body"]))
        reply = reply if hasattr(reply, "status") else completion(reply)
        response = {"status_code": reply.status, "request_id": "1", "body": reply.body}
        lines.insert(0, {"id": "1", "custom_id": request["custom_id"], "response": response})
    Path(output).write_text("".join(json.dumps(line | {"error": None}) + "\n" for line in lines))


@pytest.fixture
def evaluate(cli, server):  # noqa: F811
    rows = [{"question": QUESTION, "answer": a, "contexts": PASSAGES} for a in (RETURNS, INVENTED)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    yield lambda *more: cli("eval", "rows.jsonl", "--metrics", "faithfulness", "--json", *more)
    assert server.calls == []


def test_the_default_metrics_need_no_embedding_model(evaluate, cli):  # noqa: F811
    assert cli("eval", "rows.jsonl", "--scorer", JUDGE, "--write-batch", "in.jsonl").code == 4


def test_calls_are_written_until_each_has_a_reply(evaluate):
    first = evaluate("--scorer", JUDGE, "--write-batch", "in1.jsonl")
    assert (first.code, first.out, "2 calls written to in1.jsonl" in first.err) == (4, "", True)
    spoilt = lambda call: error(500) if INVENTED in call.claims else literal_judge(call)  # noqa: E731
    run_batch("in1.jsonl", "out1.jsonl", spoilt)
    given = ("--scorer", JUDGE, "--read-batch", "out1.jsonl")
    assert "no reply to 1 call (1 of them again" in evaluate(*given).err
    assert evaluate(*given, "--write-batch", "in2.jsonl").code == 4
    run_batch("in2.jsonl", "out2.jsonl")
    done = evaluate(*given, "--read-batch", "out2.jsonl")
    scored = done.json["metrics"]["faithfulness"]
    assert (done.code, scored["mean"], scored["scored"]) == (0, 0.5, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--write-batch", "in.jsonl"], "a batch needs a judge"),
        (["--scorer", JUDGE, "--write-batch", "rows.jsonl"], "exists"),
        (["--scorer", JUDGE, "--read-batch", "rows.jsonl"], "line 1: this is not a batch's output"),
        (["--scorer", JUDGE, "--read-batch", "absent.jsonl"], "cannot read absent.jsonl"),
    ],
)
def test_a_wrong_file_says_why(evaluate, arguments, cause):
    done = evaluate(*arguments)
    assert (done.code, cause in done.err) == (2, True)
