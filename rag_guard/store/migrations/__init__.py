"""Brings a database to this release's tables.

Each file in `versions/` is named `<revision>_<subject>.py`, and revisions sort in their order.
"""

from __future__ import annotations

from pathlib import Path

import sqlalchemy as sa

from rag_guard._util.threads import Lock
from rag_guard.errors import StoreError

VERSION_TABLE = "rg_version"

_FOLDER = Path(__file__).parent
# Alembic keeps the running migration in module globals.
_ALEMBIC = Lock()


class NewerStoreError(StoreError):
    """A later release of rag-guard has written to the store."""


def is_behind(connection: sa.Connection) -> bool:
    """Whether `upgrade` has work to do. It reads only, and spares importing Alembic."""
    known = sorted(path.name.partition("_")[0] for path in _FOLDER.glob("versions/[0-9]*.py"))
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return True
    found = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if found is not None and found not in known:
        raise NewerStoreError(
            f"the store has format {found}, and this release knows up to {known[-1]}; "
            "upgrade rag-guard"
        )
    return bool(found != known[-1])


def upgrade(connection: sa.Connection) -> None:
    """Migrate inside the caller's transaction, which must keep other processes out."""
    with _ALEMBIC:
        from alembic import command
        from alembic.config import Config

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
        command.upgrade(config, "head")
