"""What differs on Windows and can be staged elsewhere. `make lint` finds POSIX-only calls.

No test runs on Windows itself. There, file modes do nothing and saved runs are not locked.
"""

import asyncio
import mimetypes
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from rag_guard import InputError
from rag_guard.evaluation import evaluate, journal
from rag_guard.web import console
from tests.core.doubles import ASKED, RIGHT, ByWord, eventually
from tests.store.test_worker import working
from tests.web.kit import HOME

WINDOWS = SimpleNamespace(platform="win32", version_info=sys.version_info)


@pytest.mark.postgres
def test_the_worker_avoids_the_loop_that_psycopg_refuses(postgres, make_guard, monkeypatch):
    class Proactor(asyncio.SelectorEventLoop):
        pass

    monkeypatch.setattr(asyncio, "ProactorEventLoop", Proactor, raising=False)
    monkeypatch.setattr("asyncio.events.new_event_loop", Proactor)
    monkeypatch.setattr("psycopg.connection_async.sys", WINDOWS)
    guard = make_guard(database_url=postgres.new_database(), background=ByWord(), sample_rate=1)
    id = guard.check(**ASKED, answer=RIGHT).id
    with working(guard):
        eventually(lambda: guard.get(id).background)
    assert guard.get(id).background.scorer == "by_word"


def test_no_run_is_moved_or_removed_while_it_is_open(monkeypatch):
    opened, plain_open = [], Path.open

    def remembered(path, *arguments, **options):
        opened.append(plain_open(path, *arguments, **options))
        return opened[-1]

    def refusing(change):
        def changed(path, *arguments, **options):
            if any(file.name == str(path) and not file.closed for file in opened):
                raise PermissionError("in use")
            return change(path, *arguments, **options)

        return changed

    def interrupted(*_):
        raise InputError("stopped before the first result")

    monkeypatch.setattr(journal, "sys", WINDOWS)
    monkeypatch.setattr(Path, "open", remembered)
    for name in ("unlink", "replace", "rename"):
        monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))
    rows = [{**ASKED, "answer": RIGHT}]
    assert len(evaluate(rows, ["faithfulness"], save="whole")) == 1
    monkeypatch.setattr(journal.Journal, "add", interrupted)
    with pytest.raises(InputError, match="stopped"):
        evaluate(rows, ["faithfulness"], save="empty")
    assert [path.name for path in Path().rglob("runs/*")] == ["whole.jsonl"]


@pytest.mark.parametrize(
    ("name", "kind"), [("console.js", "text/javascript"), ("base.css", "text/css")]
)
def test_the_console_ignores_the_file_types_of_the_registry(guard, name, kind):
    mimetypes.add_type("text/plain", Path(name).suffix)
    response = TestClient(console(guard), HOME).get(f"/static/{name}")
    assert response.headers["content-type"].startswith(kind)
