"""For operators: `rag-guard purge`, `export`, `move` and `pull`."""

from __future__ import annotations

import math
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from rag_guard._util import locations
from rag_guard._util.display import counted
from rag_guard.cli.common import (
    AsJson,
    existing_store,
    listed,
    print_json,
    say,
    settings_of,
    stderr,
    warn,
)
from rag_guard.errors import InputError
from rag_guard.files.writer import line_of, private
from rag_guard.settings import Settings, scorer_name
from rag_guard.store import Store, bulk
from rag_guard.store.counters import DAY
from rag_guard.store.database import DEFAULT_PATH

Only = Annotated[str | None, typer.Option("--name", help="Only this guard's. Default: all guards.")]
User = Annotated[str | None, typer.Option(help="Only the answers of this user.")]


def purge(
    older_than: Annotated[float | None, typer.Option(metavar="DAYS", min=0)] = None,
    user: User = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    name: Only = None,
    as_json: AsJson = False,
) -> None:
    """Delete answers for good, from the store, the judge's cache and the saved runs."""
    if older_than is None and user is None:
        raise InputError("say what to purge: --older-than DAYS, --user ID, or both")
    if older_than is not None and not math.isfinite(older_than):
        raise InputError("--older-than takes a number of days")
    from rag_guard.evaluation import journal
    from rag_guard.evaluation.erasure import Erasure

    if journal.folder().exists() and not Store.of(settings := settings_of(name)).exists():
        warn(f"there is no store at {Store.of(settings).place}, so only saved runs are purged.")
        store = Store("sqlite://")
    else:
        settings, store = existing_store(name)
    before = None if older_than is None else time.time() - older_than * DAY
    which = bulk.selection(name, before=before) & bulk.of_user(store, user, settings.redact)
    runs = Erasure(store, which, name, user, before, settings.redact)
    if dry_run:
        rows, found = runs.count(), bulk.count(store, which)
    else:
        rows = runs.apply()
        found = bulk.purge(store, which, guard=name, own_tags=bool(user))
    if as_json:
        print_json({"matched": found, "deleted": 0 if dry_run else found, "run_rows": rows})
    else:
        also = f", and the texts of {counted(rows, 'row')} in saved runs" * bool(rows)
        say(f"{'Would delete' if dry_run else 'Deleted'} {counted(found, 'answer')}{also}.")
    if runs.faults:
        left = "; ".join(runs.faults)
        raise InputError(f"some saved runs may still hold their texts, so delete them: {left}")


def export(
    file: Annotated[Path | None, typer.Argument(help="Default: standard output.")] = None,
    user: User = None,
    name: Only = None,
    as_json: AsJson = False,
) -> None:
    """Write every stored answer as JSON Lines, with its assessments, labels and feedback."""
    settings, store = existing_store(name)
    which = bulk.selection(name) & bulk.of_user(store, user, settings.redact)
    written = 0
    try:
        with open(file, "xb", opener=private) if file else nullcontext(sys.stdout.buffer) as out:
            for record in bulk.export(store, which):
                out.write(line_of(record))
                written += 1
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {file or 'the output'}: {error.strerror}") from None
    if as_json and file:
        return print_json({"file": file, "exported": written})
    return stderr.print(f"Exported {counted(written, 'answer')}.")


def move(
    source: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, help="Default: the default store."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy a SQLite store, whole, into the empty PostgreSQL database that database_url names."""
    settings = Settings.load()
    target = Store.of(settings)
    source = source or locations.resolve(DEFAULT_PATH, settings.settings_file)
    if not target.on_postgres:
        raise InputError("set RAG_GUARD_DATABASE_URL to the PostgreSQL database to move to")
    copied = bulk.move(Store(f"sqlite:///{source}"), target)
    if as_json:
        return print_json({"tables": copied})
    done = f"Copied {copied['rg_records']:,} answers to {target.place}. {source} is unchanged."
    return say(done)


def pull(
    scorers: Annotated[
        list[str] | None,
        typer.Option(
            "--scorer", help="local or hf:REPOSITORY. Default: those in the settings, or local."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Download the scorers' models, which then work offline."""
    settings = Settings.load()
    names = listed(scorers) or map(scorer_name, (*settings.inline, *settings.background))
    models = dict.fromkeys(name for name in names if name == "local" or name.startswith("hf:"))
    if other := [name for name in listed(scorers) if name not in (*models, "quick")]:
        raise InputError(f"--scorer: {other[0]} has no model; give local or hf:REPOSITORY")
    for name in models or ["local"] * (not scorers):
        if name == "local":
            _pull_local(settings.local_model, as_json)
        else:
            _pull_published(name.removeprefix("hf:"), settings, as_json)


def _pull_published(model: str, settings: Settings, as_json: bool) -> None:
    from rag_guard.scorers.hf import HfScorer

    scorer = HfScorer(model, settings.settings_file)
    scorer.load()
    found = scorer.checkpoint
    if as_json:
        about = {"model": found.repository, "revision": found.commit, "folder": found.folder}
        return print_json(about | {"built": False})
    say(f"The model is ready in {found.folder}")
    if found.repository and not model.endswith(f"@{found.commit}"):
        say(f"To pin it, name it hf:{found.version()}")
    return None


def _pull_local(own: Path | None, as_json: bool) -> None:
    from rag_guard.scorers.local import LocalScorer, hub

    scorer = LocalScorer(own)
    folder = own.resolve() if own else hub.cache_folder()
    built = not folder.exists()
    if built:
        # The hub's client draws the progress bar, on standard error.
        stderr.print(f"Fetching {hub.REPOSITORY} (290 MB), then building it.", soft_wrap=True)
    scorer.load()
    if as_json:
        model, revision = (None, None) if own else (hub.REPOSITORY, hub.REVISION)
        print_json({"model": model, "revision": revision, "folder": folder, "built": built})
    else:
        say(f"The model is ready in {folder}")
