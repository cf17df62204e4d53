"""Keeps every test in a folder of its own and away from the cloud."""

import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from rag_guard import Guard
from rag_guard.store import migrations
from tests import postgres as postgres_server
from tests import stores

ROOT = Path(__file__).parent.parent
NEVER_SKIPPED_IN_CI = ("model", "postgres", "browser")
_NOWHERE = "http://127.0.0.1:9"
# `make test-transformers` runs them, in an environment of their own.
collect_ignore = [] if find_spec("transformers") else ["hf"]

for _name in list(os.environ):
    if _name.startswith(("RAG_GUARD_", "OPENAI_", "AZURE_OPENAI_", "OTEL_", "LANGFUSE_")):
        del os.environ[_name]
os.environ.update(
    RAG_GUARD_AUDIT_RATE="0",  # Or one passed answer in a hundred would enter the queue.
    ORT_DISABLE_TELEMETRY="1",
    OPENAI_BASE_URL=_NOWHERE,
    LANGFUSE_BASE_URL=_NOWHERE,
    LANGSMITH_ENDPOINT=_NOWHERE,
    LANGCHAIN_ENDPOINT=_NOWHERE,
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
)


def pytest_addoption(parser):
    parser.addoption("--data", default=ROOT.parent / "shared" / "data", help="the public data")
    parser.addoption("--complete", action="store_true", help="fail where a service is missing")
    parser.addoption("--update-snapshots", action="store_true", help="rewrite tests/snapshots")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through all the frameworks again.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    needed = any(item.get_closest_marker(name) for name in NEVER_SKIPPED_IN_CI)
    if report.skipped and needed and item.config.getoption("--complete"):
        report.outcome = "failed"
        report.longrepr = f"skipped, which --complete forbids: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _migrate_once():
    """A new SQLite store gets what the migrations made of the first, ten times as fast."""
    upgrade, made = migrations.upgrade, []

    def replay(connection):
        listing = "SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite_%' ORDER BY rowid"
        run = connection.exec_driver_sql
        if connection.dialect.name != "sqlite" or run(listing).all():
            upgrade(connection)
        elif made:
            for statement in made:
                run(statement)
        else:
            upgrade(connection)
            version = run(f"SELECT version_num FROM {migrations.VERSION_TABLE}").scalar()
            stamp = f"INSERT INTO {migrations.VERSION_TABLE} VALUES ('{version}')"
            made[:] = [*run(listing).scalars(), stamp]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(migrations, "upgrade", replay)
        yield


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _close_stores():
    yield
    while stores.opened:
        stores.opened.popitem()[1].close()


@pytest.fixture(autouse=True)
def _patient_writer(monkeypatch):
    """On a busy machine a commit can miss the usual wait, and tests read what they wrote."""
    monkeypatch.setattr("rag_guard.store.writer.WAIT_SECONDS", 20)


@pytest.fixture(scope="session")
def data_dir(request):
    folder = request.config.invocation_params.dir / request.config.getoption("--data")
    if not folder.is_dir():
        pytest.skip(f"the public data is not at {folder}; give --data")
    return folder


@pytest.fixture(scope="session")
def postgres():
    if not postgres_server.programs():
        pytest.skip("PostgreSQL's server programs are not installed")
    with postgres_server.Server() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def database(request, tmp_path, monkeypatch):
    """Runs a test on both databases. Guards and commands find it through its variable."""
    server = request.param == "postgres" and request.getfixturevalue("postgres")
    url = server.new_database() if server else f"sqlite:///{tmp_path}/store.db"
    monkeypatch.setenv("RAG_GUARD_DATABASE_URL", url)
    yield url
    if server:  # Now, before its files reach the disk, that takes no time.
        server.sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture
def make_guard():
    """Makes guards that are closed after the test."""
    made = []

    def make(**settings):
        made.append(Guard(**settings))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def guard(make_guard):
    return make_guard()
