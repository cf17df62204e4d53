"""Gathers the commands, and turns our errors into a message and an exit code."""

from __future__ import annotations

import io
import logging
import sys
import traceback
from importlib.metadata import version
from typing import Annotated

import typer

from rag_guard.cli import admin, check, dataset, evaluate
from rag_guard.cli.calibrate import calibrate
from rag_guard.cli.common import BAD_INPUT, CRASHED, GATE_FAILED, GateFailed, shown, warn
from rag_guard.cli.learn import learn
from rag_guard.cli.resend import resend
from rag_guard.cli.review import queue_app, review, token_app
from rag_guard.cli.status import status
from rag_guard.cli.worker import worker
from rag_guard.errors import GuardError

# A traceback with local variables would show keys and users' texts.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_LIVE, _FILES, _OPERATION = "Watch, review and tune", "Score files", "Operate"
app.command(rich_help_panel=_LIVE)(status)
app.command(rich_help_panel=_LIVE)(review)
app.add_typer(queue_app, name="queue", rich_help_panel=_LIVE)
app.command(rich_help_panel=_LIVE)(calibrate)
app.command(rich_help_panel=_LIVE)(learn)
app.command(rich_help_panel=_FILES)(check.check)
app.command("eval", rich_help_panel=_FILES)(evaluate.evaluate_file)
app.command("compare", rich_help_panel=_FILES)(evaluate.compare_versions)
app.add_typer(dataset.app, name="dataset", rich_help_panel=_FILES)
app.add_typer(token_app, name="token", rich_help_panel=_OPERATION)
for command in (admin.pull, worker, resend, admin.export, admin.purge, admin.move):
    app.command(rich_help_panel=_OPERATION)(command)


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


class _Printable(logging.Formatter):
    """A warning may name a file, a column or an id."""

    def format(self, record: logging.LogRecord) -> str:
        return shown(super().format(record)).plain


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable("rag-guard: %(message)s"))
    logging.basicConfig(handlers=[handler])
    # A pipe on Windows takes only the characters of its code page.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rag-guard")
    except GateFailed:
        sys.exit(GATE_FAILED)
    except GuardError as error:
        warn(error)
        sys.exit(BAD_INPUT)
    except SystemExit as ended:
        # Typer and rich exit with 1 on a closed pipe, and so may users' code.
        if isinstance(ended.code, str):
            warn(ended.code)
        elif ended.code != GATE_FAILED:
            raise
        sys.exit(CRASHED)
    except Exception:
        warn(traceback.format_exc().rstrip())
        sys.exit(CRASHED)
