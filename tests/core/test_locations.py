"""An application finds its settings and its store, wherever it is started from."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

from rag_guard import ConfigError, Guard
from tests.commands import cli  # noqa: F401
from tests.evaluation.support import GOOD, saved
from tests.postgres import PASSWORD

STORE = ".rag_guard/store.db"
APP = """
from rag_guard import Guard

guard = Guard()


def app(environ, start_response):
    return []
"""


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """An application's folder, seen from another."""
    home = tmp_path / "shop"
    (home / "src/shop").mkdir(parents=True)
    (home / "rag_guard.toml").write_text('mode = "observe"\n')
    (home / "src/shop/main.py").write_text(APP)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return home


def started(home):
    return runpy.run_path(str(home / "src/shop/main.py"))["guard"]


@pytest.mark.parametrize(
    "launcher",
    [
        ["../shop/src/shop/main.py"],
        ["-m", "shop.main"],
        ["-m", "gunicorn", "--check-config", "shop.main:app"],
        ["-c", "import uvicorn; uvicorn.Config('shop.main:app').load()"],
    ],
    ids=["script", "module", "gunicorn", "uvicorn"],
)
def test_every_launcher_finds_the_file_above_the_code(shop, launcher):
    path = os.pathsep.join(filter(None, [str(shop / "src"), os.environ.get("PYTHONPATH")]))
    subprocess.run([sys.executable, *launcher], env=os.environ | {"PYTHONPATH": path}, check=True)
    assert ((shop / STORE).exists(), list(Path().iterdir())) == (True, [])


def test_a_link_to_the_script_finds_it_too(shop):
    Path("main.py").symlink_to(shop / "src/shop/main.py")
    with runpy.run_path("main.py")["guard"] as guard:
        assert guard.settings.mode == "observe"


def test_a_notebook_goes_by_its_working_directory(shop, monkeypatch):
    monkeypatch.chdir(shop / "src")
    exec(APP, cell := {"__name__": "__main__"})
    with cell["guard"] as guard:
        assert (guard.settings.mode, guard.status().store) == ("observe", str(shop / STORE))


def test_another_applications_folder_lends_neither_settings_nor_store(shop, make_guard, caplog):
    Path("rag_guard.toml").write_text('name = "other"\n')
    make_guard()
    with started(shop) as guard:
        assert (guard.settings.name, guard.status().store) == ("default", str(shop / STORE))
    assert str(Path("rag_guard.toml").absolute()) in caplog.text
    assert str(Path(STORE).absolute()) in caplog.text


def test_relative_paths_start_beside_the_file(shop):
    (shop / "model").mkdir()
    (shop / "rag_guard.toml").write_text('database_url = "sqlite:///a.db"\nlocal_model = "model"\n')
    with started(shop) as guard:
        assert guard.status().store == str(shop / "a.db")
        assert guard.settings.local_model == shop / "model"


def test_a_store_in_the_working_directory_is_not_abandoned(shop, caplog):
    with Guard() as earlier:
        id = earlier.check(**GOOD).id
    with started(shop) as guard:
        assert guard.get(id).answer == GOOD["answer"]
    assert f"Move it to {shop / STORE}" in caplog.text

    Path(".rag_guard").rename(shop / ".rag_guard")
    with started(shop) as guard:
        assert (guard.get(id).answer, list(Path().iterdir())) == (GOOD["answer"], [])


def test_commands_share_the_applications_store_runs_and_file(shop, cli, monkeypatch):  # noqa: F811
    with started(shop) as guard:
        guard.check(**GOOD)
    assert "settings file: none" in cli("status").err
    monkeypatch.chdir(shop / "src/shop")
    shown = cli("status").out
    assert f"in {shop / STORE}\nSettings file: {shop / 'rag_guard.toml'}\n" in shown
    assert cli("eval", saved("a.jsonl", [GOOD]), "--save", "main").code == 0
    assert (shop / ".rag_guard/runs/main.jsonl").exists()

    monkeypatch.chdir(shop.parent / "elsewhere")
    monkeypatch.setenv("RAG_GUARD_SETTINGS_FILE", "../shop/rag_guard.toml")
    purged = cli("purge", "--older-than", "0", "--json").json
    assert (purged["deleted"], purged["run_rows"]) == (1, 1)


@pytest.mark.postgres
def test_status_shows_no_password(cli, postgres, monkeypatch):  # noqa: F811
    url = postgres.new_database()
    secret = sa.make_url(url).update_query_dict({"password": PASSWORD})
    monkeypatch.setenv("RAG_GUARD_DATABASE_URL", secret.render_as_string(hide_password=False))
    shown = cli("status").out + cli("status", "--json").out
    assert (shown.count(f":{secret.port}/{secret.database}"), PASSWORD in shown) == (2, False)


def test_a_file_in_a_shared_folder_above_is_not_read(tmp_path, monkeypatch, make_guard):
    (tmp_path / "shared/mine").mkdir(parents=True)
    (tmp_path / "shared/rag_guard.toml").write_text('name = "planted"\n')
    (tmp_path / "shared").chmod(0o1777)
    monkeypatch.chdir("shared/mine")
    assert make_guard().settings.name == "default"


def test_a_named_file_must_exist(shop, make_guard):
    assert make_guard(settings_file=shop / "rag_guard.toml").settings.mode == "observe"
    with pytest.raises(ConfigError, match=r"no file at gone\.toml"):
        Guard(settings_file="gone.toml")


@pytest.mark.parametrize("name", ["RAG_GUARD_DATABASE_URL", "RAG_GUARD_SETTINGS_FILE"])
def test_a_variable_that_failed_to_arrive_opens_no_store(monkeypatch, name):
    monkeypatch.setenv(name, "")
    with pytest.raises(ConfigError, match=f"{name} is empty"):
        Guard()
    assert list(Path().iterdir()) == []


def test_an_empty_url_matters_only_where_it_would_be_used(monkeypatch, make_guard):
    with pytest.raises(ConfigError, match="database_url: it is empty"):
        Guard(database_url="")
    monkeypatch.setenv("RAG_GUARD_DATABASE_URL", "")
    assert make_guard(database_url="sqlite:///a.db").check(**GOOD).stored
    assert make_guard(store=False).check(**GOOD).action == "pass"
