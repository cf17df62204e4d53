import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import create_model

from rag_guard import InputError, Passage, Turn, files
from rag_guard.check import evidence
from rag_guard.files import RowError
from rag_guard.files.writer import write_new

ROWS = [
    {"question": "Wo?", "answer": 'In Zürich; it\'s "near".', "contexts": ["a, b", "it's\nc"]},
    {"question": "How long?", "answer": "30 days,\nor less", "contexts": ["[1] 30 days"]},
    {"question": "Why?", "answer": "NA", "contexts": []},
    {"question": "Who?", "answer": "Ada", "contexts": None},
]


def texts(source, **options):
    return [
        {
            "question": row.question,
            "answer": row.answer,
            "contexts": None if row.contexts is None else [p.text for p in row.contexts],
        }
        for row in files.read_all(source, **options)
    ]


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def table(separator=",", header=("question", "answer", "contexts"), **options):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, **options)
    writer.writerow(header)
    writer.writerows(row.values() for row in ROWS)
    return out.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row) + "\n" for row in rows)


def one(**fields):
    (row,) = files.read([fields], require=())
    return row


def faults(source):
    return [str(row) if isinstance(row, RowError) else row.answer for row in files.read(source)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines()),
        ("a.JSONL.GZ", gzip.compress(lines().encode())),
        ("lines.json", "\ufeff\n" + lines().replace("\n", "\r\n\r\n")),
        ("array.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("jq.json", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("wrapped.json", json.dumps({"name": "mine", "rows": ROWS}, indent=2)),
        ("columns.json", json.dumps({name: [r[name] for r in ROWS] for name in ROWS[0]})),
        *(
            (f"{o}.json", pd.DataFrame(ROWS).to_json(orient=o))
            for o in ("columns", "split", "index")
        ),
        ("a.csv", table()),
        ("a.csv.gz", gzip.compress(table().encode())),
        ("a.tsv", table("\t")),
        ("tabs.txt", table("\t")),
        ("excel.csv", "\ufeffsep=;\r\n" + table(";") + ";;\r\n;;\r\n"),
        ("quoted.csv", table(quoting=csv.QUOTE_ALL, lineterminator="\r")),
        ("title.csv", "Answers of March,,\n,,\nAnswer\n" + table()),
        ("spelled.csv", table(header=(" Question", "ANSWER ", "Retrieved Contexts"))),
        ("ragas.csv", table(header=("user_input", "response", "retrieved_contexts"))),
        ("deepeval.csv", table(header=("input", "actualOutput", "retrieval_context"))),
        ("pandas.csv", pd.DataFrame(ROWS).to_csv()),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_each_way_of_saving_gives_the_same_rows(name, content):
    assert texts(saved(name, content)) == ROWS


def test_frames_parquet_and_the_numpy_arrays_that_come_back_from_it():
    pd.DataFrame(ROWS).to_parquet("a.parquet")
    frame = pd.read_parquet("a.parquet")
    assert isinstance(frame.contexts[0], np.ndarray)
    frame.to_csv("numpy.csv")
    for source in (ROWS, iter(ROWS), frame, frame.set_index("question"), "a.parquet", "numpy.csv"):
        assert texts(source) == ROWS


@settings(deadline=None, max_examples=60)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), max_size=6))
def test_a_list_cell_survives_every_writer(passages):
    array = np.array(passages, dtype=object)
    for cell in (json.dumps(passages), repr(passages), str(array), repr(array)):
        assert [passage.text for passage in one(contexts=cell).contexts] == passages


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("[1] Returns are free.", ["[1] Returns are free."]),
        ("('Tis free) to return.", ["('Tis free) to return."]),
        ("[np.str_('a'), np.str_('b')]", ["a", "b"]),
        ("[Document(metadata={'page': 1}, page_content='a')]", ["a"]),
        ([{"page_content": "a", "metadata": {}}], ["a"]),
        ("['a',\xa0'b\nc']", ["a", "b\nc"]),
        ("a|b", ["a|b"]),
    ],
)
def test_other_forms_of_contexts(cell, expected):
    assert [passage.text for passage in one(contexts=cell).contexts] == expected


@pytest.mark.parametrize("cell", [None, "", " ", "NaN", "null", "#N/A", float("nan"), pd.NA])
def test_an_empty_cell_is_not_captured_rather_than_empty(cell):
    assert one(answer="x", contexts=cell).contexts is None
    assert not one(answer="x", contexts=cell).request().checkable


@pytest.mark.parametrize(
    "cell", ["['a', 'b", "['a' 'b' ... 'z']", "[__import__('os').getpid()]", [1], [["a"]], 5]
)
def test_a_broken_list_is_a_fault_of_its_field(cell):
    assert (one(contexts=cell).place, one(contexts=cell).field) == ("row 1", "contexts")


def test_deepeval_joins_passages_with_bars_and_its_retrieved_ones_come_first():
    assert one(retrieval_context="a.|b.", context=["c"]).contexts == (
        Passage(text="a."),
        Passage(text="b."),
    )
    assert len(one(retrieval_context="| a | b |\n|---|---|\n|1|2|").contexts) == 1


@pytest.mark.parametrize("nothing", [None, float("nan"), "", " ", "None", "null"])
def test_an_empty_column_gives_way_to_another_name_of_its_field(nothing):
    row = one(retrieval_context=nothing, context="a.|b.")
    assert [passage.text for passage in row.contexts] == ["a.", "b."]
    assert one(**row.data()).contexts == row.contexts
    assert one(retrieval_context=nothing, context=nothing).contexts is None
    (row,) = files.read(
        [{"sources": nothing, "context": ["c"]}], require=(), columns={"contexts": "sources"}
    )
    assert row.contexts is None


def test_what_looks_empty_but_says_something_keeps_its_place():
    assert one(retrieval_context=[], context=["c"]).contexts == ()
    assert one(ground_truth="None", reference="x").ground_truth == "None"
    assert one(ground_truth=" ", reference="x").ground_truth == "x"
    assert one(question=None, input="Why?").question == "Why?"


DEEPEVAL_RUN = {
    "testCases": [
        {"name": "a", "input": "Wo?", "actualOutput": "Hier.", "retrievalContext": ["r"]},
        {"name": "b", "input": "Who?", "actualOutput": "Ada", "context": ["c"], "success": True},
    ],
    "conversationalTestCases": [
        {
            "name": "c",
            "context": ["shared"],
            "turns": [
                {"role": "user", "content": "How long?", "order": 0},
                {"role": "assistant", "content": "30 days", "retrievalContext": ["t"], "order": 1},
                {"role": "user", "content": "Sure?", "order": 2},
                {"role": "assistant", "content": "Yes", "order": 3},
            ],
        }
    ],
    "metricsScores": [{"metric": "Faithfulness", "scores": [1.0]}],
    "hyperparameters": {"model": "m"},
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("run", [DEEPEVAL_RUN, {"testRunData": DEEPEVAL_RUN}])
def test_deepevals_saved_run_gives_its_cases_and_the_replies_of_its_conversations(run, indent):
    file = saved(".latest_test_run.json", json.dumps(run, indent=indent))
    assert [tuple(row.values()) for row in texts(file)] == [
        ("Wo?", "Hier.", ["r"]),
        ("Who?", "Ada", ["c"]),
        ("How long?", "30 days", ["t"]),
        ("Sure?", "Yes", ["shared"]),
    ]
    *_, last = files.read(file)
    assert last.place == "conversation 1, turn 4"
    assert [turn.content for turn in last.history] == ["How long?", "30 days"]


def test_a_saved_run_that_is_empty_or_damaged_says_so():
    with pytest.raises(InputError, match="has no rows"):
        texts({"testRunData": {"testCases": [], "conversationalTestCases": []}})
    rows = files.read({"testRunData": DEEPEVAL_RUN | {"conversationalTestCases": [{"turns": 1}]}})
    assert [row.place for row in rows if isinstance(row, RowError)] == ["conversation 1"]


def test_a_users_turn_is_never_taken_for_a_reply():
    def read(role):
        turns = [{"role": role, "content": "Why?"}, {"role": "assistant", "content": "So."}]
        (row,) = files.read({"conversationalTestCases": [{"turns": turns}]})
        return row

    assert (read(" User ").question, read(" User ").answer) == ("Why?", "So.")
    assert read("customer").field == "turns"


def test_rows_are_found_under_several_keys_but_never_chosen_from_several_lists():
    assert texts({"id": 1, "result": {"models": [{"id": "m"}], "page": {"items": ROWS}}}) == ROWS
    with pytest.raises(InputError, match=r"several lists of rows \('train', 'held.test'\)"):
        texts({"train": ROWS, "held": {"test": ROWS}})


@pytest.mark.parametrize(
    "cell",
    [[1, 20], [1.0, 20.0], "[ 1 20]", "[1. 20.]", "['1' '20']", "1, 20", "[np.int64(1), 20]"],
)
def test_ids(cell):
    row = one(retrieved_ids=cell, reference_context_ids=cell)
    assert (row.retrieved_ids, row.relevant_ids) == (("1", "20"), {"1": 1, "20": 1})


def test_grades_and_an_id_with_a_comma():
    assert one(relevant_ids="{'a': 2, 'b': 0}").relevant_ids == {"a": 2}
    row = one(retrieved_ids=["Paris, Texas"], relevant_ids="Paris, Texas")
    assert row.relevant_ids == {"Paris, Texas": 1}


def test_ground_truths_and_history():
    assert one(ground_truths="['a.', 'b.']").ground_truth == "a.\nb."
    assert [one(reference=cell).ground_truth for cell in (1987, "2.0", "None", "")] == [
        *("1987", "2.0", "None", None)
    ]
    history = one(history="[{'role': 'user', 'content': 'Hi'}]").history
    assert history == (Turn(role="user", content="Hi"),)
    history = one(history=[{"speaker": "agent", "text": "Hi"}]).history
    assert history == (Turn(role="assistant", content="Hi"),)


def test_extra_columns():
    row = one(**{"Hallucinated ": "TRUE", "Risk": "0,25", "odd": "maybe", "big": "1,234", "e": ""})
    assert (row.truth("hallucinated"), row.number("risk"), row.truth("e")) == (True, 0.25, None)
    with pytest.raises(RowError, match="row 1: odd: must be true or false"):
        row.truth("odd")
    with pytest.raises(RowError, match="decimals or thousands"):
        row.number("big")


def test_a_count_of_hops_is_an_extra_column():
    assert (one(hops=2).hops, one(hops=2).get("hops")) == (None, 2)


def test_arrow_tables_and_models():
    sample = create_model("Sample", user_input=str, response=str, retrieved_contexts=list | None)
    samples = [sample(**dict(zip(sample.model_fields, r.values(), strict=True))) for r in ROWS]
    assert texts(samples) == texts(pyarrow.Table.from_pylist(ROWS)) == ROWS


def test_a_column_of_the_users_own():
    path = saved("a.csv", table(header=("question", "Bot", "sources")))
    with pytest.raises(InputError, match=r"--column answer=NAME.*question, Bot, sources"):
        texts(path)
    assert texts(path, columns={"answer": "bot", "contexts": "sources"}) == ROWS


def test_bad_lines_cost_only_themselves_and_quote_nothing():
    content = b'{"answer": "a"}\n\n{"answer": "secret\n{"answer": 7}\n[]\n{"q": 1}\n'
    found = faults(saved("a.jsonl", content + b'{"answer": "\xe9"}\n{"answer": "z"}'))
    assert (found[0], found[-1]) == ("a", "z")
    starts = ["line 3: is not valid JSON", "line 4: answer: must be text", "line 5: must be an"]
    starts += ["line 6: answer: missing", "line 7: is not UTF-8"]
    assert all(fault.startswith(start) for fault, start in zip(found[1:-1], starts, strict=True))
    assert "secret" not in str(found)


def test_an_open_quote_or_a_stray_comma_costs_one_row():
    content = 'question,answer\nq,"two\nlines"\nq,"open\nq,b\nq,c, d\nq,"e"\n'
    first, quote, b, comma, e = faults(saved("a.csv", content))
    assert (first, b, e) == ("two\nlines", "b", "e")
    assert quote.startswith("line 4: has a quote")
    assert comma.startswith("line 6: the header has 2 cells, but this row has 3")


def test_tsv_without_quoting():
    assert faults(saved("a.tsv", 'question\tanswer\nq\t"Yes," he said\n')) == ['"Yes," he said']


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", table().encode("utf-16"), "not UTF-8"),
        ("a.jsonl", lines().encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.json", "[]", "has no rows"),
        ("a.csv", "x,y\n1,2\n", "has no header"),
        ("a.csv", "answer,Answer\n1,2\n", "two columns are named"),
        ("a.json", '[\n{"answer": "a"},\n{"answer": b}]', "line 3: is not valid JSON"),
        ("a.json", '[{"answer": "a"},', "not valid JSON"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.jsonl.gz", gzip.compress(lines().encode())[:-9], "not a whole gzip"),
        ("a.parquet", "PAR1", "not a whole Parquet"),
        ("a.xlsx", "PK", "CSV UTF-8"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_an_unreadable_file_names_itself_and_the_cause(name, content, cause):
    with pytest.raises(InputError, match=f"^{name}: .*{cause}"):
        list(files.read(saved(name, content)))


def test_a_missing_file():
    with pytest.raises(InputError, match="No such file"):
        list(files.read("nowhere.csv"))


def test_huge_cells():
    rows = [{"question": "q", "answer": "a", "contexts": ["it's " * 100_000, "b"]}] * 2
    pd.DataFrame(rows).to_csv("a.csv")
    for path in ("a.csv", saved("a.json", json.dumps(rows)), saved("a.jsonl", lines(rows))):
        assert texts(path) == rows


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_rows_stream(name):
    rows = [{"question": "q", "answer": "a" * 5_000}] * 1_000
    written = {"a.jsonl": lines(rows), "a.json": json.dumps(rows)}
    saved(name, written.get(name) or pd.DataFrame(rows).to_csv())
    tracemalloc.start()
    count = sum(1 for _ in files.read_all(name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1_000
    assert peak < Path(name).stat().st_size / 4


def test_what_is_written_reads_back_and_replaces_nothing():
    row = one(
        id=7.0,
        response="a",
        contexts=[{"text": "t", "id": "d"}],
        relevant_ids={"d": 2},
        hops=[{"query": "q", "contexts": ["x"]}],
        topic="b",
    )
    assert write_new("a.jsonl", [row.data()]) == 1
    assert [each.data() for each in files.read_all("a.jsonl")] == [row.data()]
    assert row.id == "7"
    with pytest.raises(InputError, match="exists"):
        write_new("a.jsonl", [])
    assert Path("a.jsonl").stat().st_size


def test_a_right_answer_beside_the_models_is_not_guessed():
    path = saved("a.csv", "question,Answer,response\nq,right,generated\n")
    with pytest.raises(InputError, match="may be 'Answer' or 'response'; choose with --column"):
        texts(path)
    assert texts(path, columns={"ground_truth": "answer"})[0]["answer"] == "generated"


def test_a_column_that_was_passed_over_stays_so_when_the_row_is_written():
    given = {"answer": "right", "bot": "generated", "retrieval_context": [], "context": ["c"]}
    (row,) = files.read_all([given], columns={"answer": "bot"})
    (again,) = files.read_all([row.data()])
    assert (again.answer, again.contexts, again.get("answer (input)")) == (
        "generated",
        (),
        "right",
    )


@pytest.mark.parametrize(
    "passages",
    [
        ["First.\n", "Second.\n\n", "Third."],
        ["Steps:", "- one", " two"],
        ["Home | Help", "Text."],
        ["| a | b |\n|---|---|\n| 1 | 2 |", "Text."],
    ],
)
def test_deepevals_joined_passages_come_apart_as_they_were(passages):
    assert [p.text for p in one(retrieval_context="|".join(passages)).contexts] == passages


def test_deepevals_sources_become_ids():
    row = one(retrieval_context="deepeval_source=a.md,deepeval_context=One,\ntwo.|Three.")
    assert row.contexts == (Passage(id="a.md", text="One,\ntwo."), Passage(text="Three."))
    sourced = create_model("RetrievedContextData", source=str, context=str)
    row = one(retrieval_context=[sourced(source="a.md", context="One.")])
    assert row.contexts == (Passage(id="a.md", text="One."),)


@pytest.mark.parametrize("cell", ["[doc-1, doc-2]", "'doc-1', 'doc-2'", '"doc-1","doc-2"'])
def test_ids_as_people_type_them(cell):
    assert one(retrieved_ids=cell).retrieved_ids == ("doc-1", "doc-2")


@pytest.mark.parametrize("cell", ["{'a': 0.9, 'b': 0.2}", "[1 2 ... 9]", "[a, b"])
def test_ids_that_give_no_whole_ranking(cell):
    assert one(retrieved_ids=cell).field == "retrieved_ids"


@pytest.mark.parametrize("cell", [{"level": "hard"}, '{"level": "hard"}', "{'level': 'hard'}"])
def test_the_members_of_an_object_are_columns(cell):
    assert one(additional_metadata=cell).get("additional_metadata.level") == "hard"


def test_the_messages_of_a_row_are_read_once(monkeypatch):
    read = Mock(wraps=evidence.read)
    monkeypatch.setattr(evidence, "read", read)
    messages = [{"role": "system", "content": "30 days."}, {"role": "user", "content": "When?"}]
    (row,) = files.read_all([{"messages": messages, "answer": "In 30 days."}])
    assert (row.question, row.contexts[0].text, read.call_count) == ("When?", "30 days.", 1)
