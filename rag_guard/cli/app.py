"""Gathers the commands, and turns our errors into a message and an exit code."""

from __future__ import annotations

import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from rag_guard.cli import bulk, check, compare, dataset, evaluate, queue
from rag_guard.cli.calibrate import calibrate
from rag_guard.cli.common import BAD_INPUT, warn
from rag_guard.cli.pull import pull
from rag_guard.cli.resend import resend
from rag_guard.cli.review import review, token_app
from rag_guard.cli.status import status
from rag_guard.cli.worker import worker
from rag_guard.errors import GuardError

# A traceback with local variables would show keys and users' texts.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

app.command()(check.check)
app.command("eval")(evaluate.evaluate_file)
app.command()(compare.compare)
app.add_typer(dataset.app, name="dataset")
app.command()(pull)
app.add_typer(queue.app, name="queue")
app.command()(review)
app.add_typer(token_app, name="token")
app.command()(calibrate)
app.command()(status)
app.command()(worker)
app.command()(resend)
app.command()(bulk.export)
app.command()(bulk.purge)
app.command()(bulk.move)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rag-guard {version('rag-guard')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Check RAG answers against their sources, and review the doubtful ones.

    Settings come from RAG_GUARD_* variables and rag_guard.toml.
    """


def main() -> None:
    logging.basicConfig(format="rag-guard: %(message)s")
    try:
        app(prog_name="rag-guard")
    except GuardError as error:
        warn(error)
        sys.exit(BAD_INPUT)
