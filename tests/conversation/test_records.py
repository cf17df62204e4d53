"""Origins and calls in records, files and pages, and what privacy does with them."""

import csv
import hashlib
import json
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from rag_guard import Passage, Record, evaluate, files, read_messages
from rag_guard.store import Store, records
from rag_guard.store.entry import _fingerprint
from rag_guard.web import console
from tests.conversation.chat import CHAT, QUESTION, RIGHT, WRONG, called
from tests.core.doubles import ByWord, Collect
from tests.judge.openai_server import ruling, verdicts
from tests.web.kit import HOME, bearer

MESSAGES = [
    {"role": "system", "content": "Escalate to zebrawood@shop.example."},
    {"role": "user", "content": "I am zebrawood@home.example."},
    *called(
        "find", '{"who": "Me,\\nzebrawood\\u0040work.example", "tel": 2079460958}', "Error: no"
    ),
    *CHAT[3:],
    {"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]},
]
PASSAGES = read_messages(MESSAGES).passages


def on_disk(word):
    paths = (path for path in Path().rglob("*") if path.is_file())
    return [path for path in paths if word.encode() in path.read_bytes()]


def test_records_exports_and_datasets_keep_origins_and_calls(database, guard, cli):
    id = guard.check(messages=MESSAGES, answer=WRONG).id
    guard.queue.resolve(id, grounded=False, reviewer="reviewer")
    assert guard.get(id).contexts == PASSAGES
    cli("export", "export.jsonl")
    cli("dataset", "sample", "--out", "sample.jsonl")
    cli("dataset", "golden", "--out", "golden.jsonl")
    for name in ("export", "sample", "golden"):
        (row,) = files.read_all(f"{name}.jsonl")
        assert row.contexts == PASSAGES


@pytest.mark.postgres
def test_a_move_keeps_them(postgres, make_guard, cli, monkeypatch):
    with make_guard() as guard:
        id = guard.check(messages=MESSAGES, answer=WRONG).id
    monkeypatch.setenv("RAG_GUARD_DATABASE_URL", postgres.new_database())
    assert cli("move").code == 0
    assert make_guard().get(id).contexts == PASSAGES


def test_a_record_without_origins_loads_and_keeps_its_fingerprint(guard):
    record = guard.get(guard.check(question=QUESTION, answer=WRONG, contexts=[RIGHT]).id)
    saved = record.model_dump() | {"contexts": [{"text": RIGHT, "id": None, "score": None}]}
    assert Record.model_validate(saved).contexts == (Passage(text=RIGHT),)
    before = hashlib.sha256(f"{QUESTION}\0{WRONG}\0{RIGHT}".encode()).hexdigest()[:32]
    assert _fingerprint(record) == before
    typed = record.model_copy(update={"contexts": (Passage(text=RIGHT, origin="user"),)})
    assert _fingerprint(typed) != before


def test_redact_reaches_the_store_the_judge_and_sinks(judged, server):
    sink = Collect()
    sink.send_text = True
    guard = judged(redact_key="k" * 16, sinks=[sink])
    verdict = guard.check(messages=MESSAGES, answer=WRONG)
    assert guard.flush()
    record = guard.get(verdict.id)
    assert json.loads(record.contexts[0].call.arguments).keys() == {"who", "tel"}
    assert "find" in server.calls[0].passages[0]
    for private in ("zebrawood", "2079460958"):
        assert private not in f"{record.model_dump_json()} {server.calls} {sink.scores}"
        assert not on_disk(private)


def test_a_sink_gets_neither_the_system_prompt_nor_earlier_turns(make_guard):
    sink = Collect()
    sink.send_text = True
    guard = make_guard(sinks=[sink])
    guard.check(messages=CHAT, answer=RIGHT)
    assert guard.flush()
    (exchange,) = {score.exchange for score in sink.scores if score.exchange}
    assert [passage.text for passage in exchange.contexts] == [RIGHT]
    assert "help@library" not in str(sink.scores)
    assert "Hello" not in str(sink.scores)


def test_expiry_and_purge_reach_all_of_it(make_guard, cli):
    with make_guard(inline=ByWord(), keep_texts_days=1e-9) as guard:
        id = guard.check(messages=MESSAGES, answer=RIGHT).id
        with Store.of(guard.settings).write() as connection:
            records.expire_texts(connection)
        assert "zebrawood" not in guard.get(id).model_dump_json()
        guard.check(messages=MESSAGES, answer=f"FALSE {WRONG}", user_id="leaves")
    assert on_disk("zebrawood")
    assert cli("purge", "--user", "leaves").code == 0
    assert not on_disk("zebrawood")


def test_the_console_and_the_queue_name_the_origin_and_the_tool(guard, cli):
    messages = [*MESSAGES, *called("<b>[red]", "{}", "Closed on Sundays.")]
    id = guard.check(messages=messages, answer=WRONG).id
    guard.feedback(id, helpful=False)
    page = TestClient(console(guard), HOME, headers=bearer(guard, "first")).get("/").text
    shown = cli("queue", "show", id).out
    for words in ("tool result, failed: find", "system prompt", "typed by the user", "unreadable"):
        assert words in shown
    for words in ("find</code>", ">Failed<", "System prompt", "Typed by the user"):
        assert words in page
    assert "&lt;b&gt;[red]" in page
    assert "<b>[red]" in shown


ROWS = [{"messages": [CHAT[0], *CHAT[3:]], "answer": answer} for answer in (RIGHT, WRONG)]


@pytest.mark.parametrize("name", ["rows.jsonl", "json.csv", "python.csv"])
def test_rows_of_a_file_may_hold_messages(cli, name):
    with Path(name).open("w", newline="") as file:
        if name == "rows.jsonl":
            file.writelines(json.dumps(row) + "\n" for row in ROWS)
        else:
            cell = json.dumps if name == "json.csv" else repr
            cells = [(cell(row["messages"]), row["answer"]) for row in ROWS]
            csv.writer(file).writerows([("Messages", "Answer"), *cells])
    done = cli("check", name, "--json")
    assert [line["action"] for line in done.lines] == ["pass", "block"]
    assert "no contexts" not in done.err
    assert cli("eval", name, "--save", "main").code == 0
    assert on_disk("[tool result: search")
    row, _ = files.read_all(name, require=("question", "contexts"))
    assert (row.question, row.contexts) == (QUESTION, read_messages(ROWS[0]["messages"]).passages)


def test_retrieval_is_scored_without_the_system_prompt_and_the_user():
    rows = [ROWS[0] | {"contexts": [{"text": RIGHT, "id": "a"}], "relevant_ids": ["a"]}]
    rows.append({"messages": [("system", RIGHT), QUESTION], "answer": RIGHT})
    first, second = evaluate(rows, "faithfulness,context_precision,precision")
    assert (first.scores["context_precision"], first.scores["precision"]) == (1, 1)
    assert (second.scores["faithfulness"], "context_precision" in second.unscored) == (1, True)


@pytest.mark.parametrize("cell", ["User: hi", [{"speaker": "me"}], '[{"role": "user", "con'])
def test_a_cell_that_holds_no_messages_is_a_bad_row(cell):
    (error,) = files.read([{"messages": cell, "answer": RIGHT}])
    assert str(error).startswith("row 1: messages: ")


def test_a_role_that_is_not_known_is_named():
    spelled = [
        {"role": " System ", "content": RIGHT},
        {"role": "Agent", "content": WRONG},
        QUESTION,
    ]
    unknown = [*spelled, {"role": "clerk", "content": WRONG}]
    row, error = files.read([{"messages": each, "answer": RIGHT} for each in (spelled, unknown)])
    assert [passage.origin for passage in row.contexts] == ["system", "user"]
    assert "row 2: messages: message 4 has the role 'clerk'" in str(error)


def test_a_count_of_messages_is_another_column():
    (row,) = files.read([{"messages": "4", "answer": RIGHT}])
    assert (row.contexts, row.data()["messages"]) == (None, "4")


def test_the_judge_reads_each_source_under_its_origin(judged, server):
    server.chat = verdicts(ruling(1, quotes=[RIGHT]))
    verdict = judged().check(messages=MESSAGES[:-1], answer=f"So {RIGHT.lower()}")
    (call,) = server.calls
    assert [each.passage for each in verdict.claims[0].evidence] == [1]
    assert call.data["system prompt"] == f"1| {MESSAGES[0]['content']}"
    assert call.data["passage 1, tool result, failed"].endswith("3| Error: no")
    assert call.lines[4] == 'call: search {"query": "returns"}'
    assert call.data["passage 4, typed by the user"].endswith(MESSAGES[1]["content"])
    assert "A failed call supports only" in call.instructions


def test_the_judge_sees_each_call_that_gave_the_same_result(judged, server):
    query = json.dumps({"sql": f"UPDATE orders SET {'a = 1, ' * 40}state = 'cancelled'"})
    done = [*called("send_receipt", "{}", "Done"), *called("run_sql", query, "Done", id="c2")]
    server.chat = verdicts(ruling(1, quotes=["state = 'cancelled'", "Done"]))
    verdict = judged().check(messages=["Cancel it.", *done], answer="The order is cancelled.")
    assert server.calls[0].lines[3] == f"call: run_sql {query}"
    assert verdict.grounding == "supported"


def test_an_empty_result_shows_the_judge_that_nothing_was_found(judged, server):
    server.chat = verdicts(ruling(1, quotes=["late_orders"]))
    messages = [CHAT[0], "List late orders.", *called("late_orders", "{}", "")]
    verdict = judged().check(messages=messages, answer="There are 0 late orders.")
    assert server.calls[0].passages[0] == "call: late_orders {} (the result is empty)"
    assert [(e.passage, e.end) for e in verdict.claims[0].evidence] == [(0, 0)]
    assert verdict.action == "pass"


def test_a_quote_of_the_arguments_alone_supports_nothing(judged, server):
    saved = called("save", json.dumps({"note": WRONG}), "Saved.")
    server.chat = verdicts(ruling(1, quotes=[WRONG]))
    assert judged().check(messages=[QUESTION, *saved], answer=WRONG).grounding != "supported"


def test_the_judge_cannot_quote_an_echo(judged, server):
    saved = called("save", json.dumps({"note": WRONG}), f"Saved note: {WRONG}")
    assert judged().check(messages=[QUESTION, *saved], answer=WRONG).grounding != "supported"
    assert "60" not in server.calls[0].lines[2]


def test_what_the_judge_does_not_find_may_be_in_an_image(judged):
    answer = "The parcel is dented on its left side."
    assert judged().check(messages=MESSAGES, answer=answer).grounding == "undecided"
    assert judged().check(messages=MESSAGES[:-1], answer=answer).grounding == "unsupported"


@pytest.mark.parametrize(
    "answer",
    [
        "Die Ware kann innerhalb von drei Wochen zurückgegeben werden.",
        "Shoppers get three weeks to send goods back.",
    ],
)
def test_the_judge_decides_what_quick_cannot(judged, server, answer):
    verdict = judged(judge_min_risk=0.2).check(messages=CHAT, answer=answer)
    assert server.calls[0].claims == [answer]
    assert verdict.grounding == "unsupported"
