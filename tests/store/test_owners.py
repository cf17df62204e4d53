"""Applications in one folder, under the default name, get only their own records."""

import runpy
import sys
from pathlib import Path

import pytest

from rag_guard.cli.common import imported
from tests.commands import cli  # noqa: F401
from tests.core.doubles import Collect, eventually, scoring
from tests.evaluation.support import BAD, GOOD
from tests.review.traffic import later
from tests.stores import stop_worker

APP = """
from rag_guard import Guard

told = []


def tell(record):
    told.append(record.id)


guard = Guard(**{"on_flag": tell, "worker": True} | settings)
"""


@pytest.fixture
def start(request):
    """Starts the application in a file. With `idle`, it leaves its work as a killed one would."""

    def start(file, *, idle=False, code=APP, **settings):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text(code)
        module = runpy.run_path(file, {"settings": settings}, "__main__")
        guard, told = module["guard"], module["told"]
        if idle:
            stop_worker(guard)
        request.addfinalizer(guard.close)
        return guard, told

    return start


def exchange(start, first, second, **settings):
    """What the second application and then the first are told of the first one's answer."""
    id = start(first, idle=True, **settings)[0].check(**BAD).id
    other, told_other = start(second, **settings)
    own = other.check(**BAD, id="own").id
    assert other.flush()
    restarted, told = start(first, **settings)
    assert restarted.flush()
    assert (told_other, told) == ([own], [id])


def test_a_hook_gets_only_its_own_applications_records(database, start):
    exchange(start, "shop.py", "clinic.py")


def test_scripts_of_one_name_and_builtin_hooks_are_told_apart(start, capsys):
    exchange(start, "shop/main.py", "clinic/main.py")
    start("a.py", idle=True, on_flag=print)[0].check(**BAD)
    assert start("b.py", on_flag=print)[0].flush()
    assert capsys.readouterr().out == ""


def test_guards_from_one_factory_differ_by_their_hooks(start):
    start("factory.py", idle=True)[0].check(**BAD)
    told = []
    assert start("factory.py", on_flag=told.append)[0].flush()
    assert told == []


@pytest.mark.parametrize("has_hook", [True, False])
def test_a_doubt_that_another_application_found_goes_to_the_records_own(start, has_hook):
    hook = {} if has_hook else {"on_flag": None}
    scored = {"background": "quick", "sample_rate": 1}
    id = start("shop.py", idle=True, inline=scoring(0.0), **scored, **hook)[0].check(**BAD).id
    other, told_other = start("clinic.py", **scored)
    assert other.flush()
    assert other.get(id).background.action != "pass"
    restarted, told = start("shop.py")
    assert restarted.flush()
    assert (told_other, told) == ([], [id] * has_hook)


def test_scorer_and_sink_objects_get_only_their_own_applications_records(database, start):
    def objects():
        return {"background": scoring(0.0), "sample_rate": 1, "sinks": [Collect()]}

    id = start("shop.py", idle=True, **objects())[0].check(**GOOD).id
    for file, own in (("clinic.py", False), ("shop.py", True)):
        guard, _ = start(file, **(given := objects()))
        assert guard.flush()
        assert (bool(guard.get(id).background), bool(given["sinks"][0].scores)) == (own, own)


def to(told):
    def send(record):
        told.append(record.id)

    return send


def test_work_that_is_left_to_a_worker_waits_for_its_own_application(database, start, cli):  # noqa: F811
    def objects(told):
        return {"on_flag": to(told), "sinks": [Collect()], "worker": False}

    told, told_other = [], []
    id = start("m.py", **objects([]))[0].check(**BAD).id
    assert start("n.py", **(other := objects(told_other)))[0].flush()
    assert (told_other, other["sinks"][0].scores) == ([], [])
    with later(700):
        assert "rag-guard resend --adopt m`" in " ".join(cli("status").out.split())
    assert start("m.py", **objects(told))[0].flush()
    assert told == [id]


@pytest.mark.parametrize("folder", [".", "store_app"])
def test_a_worker_does_the_work_of_the_script_that_it_loads(database, start, monkeypatch, folder):
    Path("store_app").mkdir()
    Path("store_app/__init__.py").touch()
    monkeypatch.chdir(folder)
    file = Path("store_app/served.py" if folder == "." else "served.py")
    id = start(str(file), code="settings = {'worker': False}" + APP)[0].check(**BAD).id
    monkeypatch.syspath_prepend(Path.cwd())
    name = ".".join(file.with_suffix("").parts)
    with imported("--app", f"{name}:guard") as guard:
        assert guard.flush()
    told = sys.modules.pop(name).told
    sys.modules.pop("store_app", None)
    assert told == [id]


@pytest.mark.parametrize("worker", [True, False])
def test_one_application_in_two_modules_shares_its_work(database, start, worker):
    told, settings = [], {"name": "shop", "worker": worker}
    id = start("web.py", idle=True, on_flag=told.append, **settings)[0].check(**BAD).id
    assert start("work.py", on_flag=told.append, **settings | {"worker": True})[0].flush()
    assert [record.id for record in told] == [id]


def test_waiting_work_keeps_its_owner_in_a_move(postgres, start, cli, monkeypatch):  # noqa: F811
    with start("shop.py", worker=False)[0] as guard:
        id = guard.check(**BAD).id
    monkeypatch.setenv("RAG_GUARD_DATABASE_URL", postgres.new_database())
    assert cli("move").code == 0
    (other, told_other), (moved, told) = start("clinic.py"), start("shop.py")
    assert other.flush()
    assert moved.flush()
    assert (told_other, told) == ([], [id])


def test_work_of_a_renamed_application_is_named_and_can_be_adopted(database, start, cli, caplog):  # noqa: F811
    id = start("old.py", idle=True)[0].check(**BAD).id
    guard, told = start("new.py")
    with later(700):
        assert guard.flush()
        eventually(lambda: "waits for another application" in caplog.text)
        assert "rag-guard resend --adopt old`" in " ".join(cli("status").out.split())
    assert cli("resend", "--adopt", "other").code == 2
    assert cli("resend", "--adopt", "old", "--json").json["adopted"] == 1
    assert guard.flush()
    assert told == [id]
