import pytest

from rag_guard.cli.common import stdout
from tests.review.traffic import ask


@pytest.mark.parametrize("command", ["queue", "status", "calibrate"])
def test_the_wrong_folder_is_no_good_news(cli, command):
    result = cli(command)
    assert (result.code, "there is no store" in result.err) == (2, True)


def test_a_whole_review(cli, make):
    guard = make()
    ask(guard, 0.6, "[bold]\x1b[2J", id="mild")
    ask(guard, 0.95, id="bad")
    assert [item["id"] for item in cli("queue", "--json").json["items"]] == ["bad", "mild"]
    me = ("--reviewer", "a")
    assert cli("queue", "next", *me, "--json").json["item"]["id"] == "bad"
    shown = cli("queue", "next", *me, "--skip").out
    assert "[bold]" in shown
    assert "\x1b" not in shown

    remarks = ("--issue", "invented", "--rating", "2", "--note", "made up")
    assert cli("queue", "resolve", "mild", "--ungrounded", *me, *remarks).code == 0
    assert "Nothing is left" in cli("queue", "next", *me).out
    assert "waits for review again" in cli("queue", "undo", *me).out
    assert all(
        w in cli("queue", "show", "mild").out for w in ("undone label", "rated 2", "made up")
    )
    assert cli("queue", "undo", *me).code == cli("queue", "show", "nothing").code == 2
    assert (
        "It would archive 1 item" in cli("queue", "archive", "--older-than", "0", "--dry-run").out
    )
    assert "queue unarchive" in cli("queue", "archive", "--older-than", "0").out
    assert "Brought back 1 item" in cli("queue", "unarchive").out
    assert cli("queue", "archive", "--older-than", "0", "--json").json["items"] == 1


def test_the_list_is_readable_at_80_columns(cli, make, monkeypatch):
    monkeypatch.setattr(stdout, "_width", 80)
    guard, question = make(), "How long do I have to return a jacket that I bought in the sale?"
    id, _ = (ask(guard, 0.95, question=f"{question}\n{question}") for _ in range(2))
    facts, asked, *rest = cli("queue").out.splitlines()
    assert facts == f"{id}  blocked, risk 0.95, 2 answers"
    assert (asked.startswith(f"  {question} How"), asked[-1], len(asked)) == (True, "…", 80)
    assert len(rest) <= 1


def test_status(cli, make, monkeypatch):
    ask(make(), 0.95)
    assert "No alerts and no problems." in cli("status", "--strict").out
    assert cli("status", "--json").json["last_day"]["block_rate"] == 1
    monkeypatch.setenv("RAG_GUARD_SINKS", "nowhere")
    result = cli("status", "--strict")
    assert (result.code, "no sink 'nowhere'" in " ".join(result.out.split())) == (1, True)
