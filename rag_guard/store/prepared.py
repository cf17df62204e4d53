"""The statements that every check runs: compiled by SQLAlchemy once, and given to the driver.

Running one through SQLAlchemy costs more than the database needs for it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json

_BoundValues = Mapping[str, Any]


def json_text(value: object) -> str:
    return to_json(value).decode()


class Prepared:
    """One statement, or a function that builds it from the name of a dialect."""

    def __init__(self, statement: sa.ClauseElement | Callable[[str], sa.ClauseElement]) -> None:
        self._build = statement if callable(statement) else lambda _: statement
        self._compiled: dict[tuple[str, ...], _Compiled] = {}

    def __call__(self, connection: sa.Connection, values: _BoundValues | None = None) -> Any:
        """Run it, and return the driver's cursor. Rows are plain tuples, with JSON as text."""
        dialect, values = connection.dialect, values or {}
        shape = (dialect.name, *values)
        if (compiled := self._compiled.get(shape)) is None:
            compiled = self._compiled[shape] = _Compiled(self._build(dialect.name), dialect, values)
        driver, failure = connection.connection, dialect.loaded_dbapi.Error
        try:
            # psycopg keeps what it has worked out about a statement in the cursor that ran it.
            if (cursor := driver.info.get(compiled)) is None:
                cursor = driver.info[compiled] = driver.cursor()
            cursor.execute(compiled.sql, compiled.parameters(values))
        except failure as error:
            if dialect.is_disconnect(error, driver, None):
                connection.invalidate()
                connection.engine.dispose()  # The idle connections went with it.
            raise sa.exc.DBAPIError.instance(None, None, error, failure) from None
        return cursor


class _Compiled:
    def __init__(
        self, statement: sa.ClauseElement, dialect: sa.Dialect, values: _BoundValues
    ) -> None:
        compiled: Any = statement.compile(dialect=dialect, column_keys=list(values))
        self.sql: str = compiled.string
        self._order: list[str] | None = compiled.positiontup
        self._constants = {n: value for n, value in compiled.params.items() if n not in values}
        self._json = [name for name in values if isinstance(compiled.binds[name].type, sa.JSON)]

    def parameters(self, values: _BoundValues) -> _BoundValues | list[Any]:
        named = {**self._constants, **values}
        for name in self._json:
            if named[name] is not None:
                named[name] = json_text(named[name])
        return named if self._order is None else [named[name] for name in self._order]
