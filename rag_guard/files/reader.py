"""Opens a file, a data frame or a list, and streams its rows."""

from __future__ import annotations

import dataclasses
import gzip
import os
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rag_guard._util.logs import log
from rag_guard.errors import InputError, needs_extra
from rag_guard.files import cells, formats
from rag_guard.files.formats import Raw
from rag_guard.files.rows import Columns, Row, RowError, to_row

Source = str | os.PathLike[str] | Iterable[Any]
"""A path ("-" is standard input), a data frame, or any iterable of mappings."""

_OTHER_FORMATS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), 'save it as "CSV UTF-8"'),
    **dict.fromkeys((".zip", ".bz2", ".xz", ".zst", ".tar"), "unpack it"),
}


def read(
    source: Source,
    *,
    require: Collection[str] = ("answer",),
    columns: Mapping[str, str] | None = None,
) -> Iterator[Row | RowError]:
    """Each row, or what is wrong with it, in order.

    `require` names the fields that a row must have, and `columns` maps fields to columns of other
    names. A source that cannot be read any further, or has no rows, raises `InputError`.
    """
    known = Columns(columns)
    is_path = isinstance(source, str | os.PathLike)
    position = expired = 0
    try:
        for place, given in _rows(source, known, require):
            if isinstance(given, Mapping) and not given:
                continue
            position += 1
            if _has_expired(given):
                expired += 1
                continue
            try:
                if isinstance(given, RowError):
                    raise given
                row: Row | RowError = to_row(position, place, given, known, require)
            except RowError as error:
                row = error
            yield row
        if position == expired:
            raise InputError("has no rows" + " whose texts were still kept" * bool(expired))
        if expired:
            log.warning("Exported answers whose texts had expired are left out (%d).", expired)
    except InputError as error:
        raise InputError(f"{source if is_path else 'the data'}: {error}") from None


def read_all(
    source: Source,
    *,
    require: Collection[str] = ("answer",),
    columns: Mapping[str, str] | None = None,
) -> Iterator[Row]:
    """`read`, for work that needs every row: the first bad one raises its `RowError`."""
    for row in read(source, require=require, columns=columns):
        if isinstance(row, RowError):
            raise row
        yield row


def _has_expired(row: Any) -> bool:
    """Whether this is a stored record without its texts, which is not an empty answer."""
    exported = isinstance(row, Mapping) and "served" in row and "assessments" in row
    return exported and cells.plain(row.get("answer")) is None


def _rows(source: Any, columns: Columns, require: Collection[str]) -> Raw:
    if isinstance(source, str | os.PathLike):
        return _file(Path(source).expanduser(), columns, require)
    if isinstance(source, Mapping):
        return formats.from_mapping(dict(source), columns)
    if hasattr(source, "itertuples"):
        names = [str(name) for name in source.columns]
        formats.check_header(names, columns, require)
        if source.index.name is not None and str(source.index.name) not in names:
            return _rows(source.reset_index(), columns, require)
        rows = source.dropna(how="all").itertuples(index=False, name=None)
        source = (dict(zip(names, row, strict=True)) for row in rows)
    elif hasattr(source, "iter_rows"):  # Polars
        source = source.iter_rows(named=True)
    elif hasattr(source, "to_batches"):  # Arrow
        source = (row for batch in source.to_batches(1024) for row in batch.to_pylist())
    elif not isinstance(source, Iterable):
        raise InputError("must be a path, a data frame or a list of dicts")
    return ((f"row {number}", _fields(row)) for number, row in enumerate(source, 1))


def _fields(row: Any) -> Any:
    """The samples of RAGAS, the test cases of DeepEval and our own records are objects."""
    if isinstance(row, Row):
        return row.data()
    if hasattr(row, "model_dump"):
        return dict(row)
    return vars(row) if dataclasses.is_dataclass(row) else row


def _file(path: Path, columns: Columns, require: Collection[str]) -> Raw:
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{suffix} files are not read; {_OTHER_FORMATS[suffix]}")
    # A byte that is not UTF-8 costs its row, not the file.
    as_text: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape", "newline": ""}
    try:
        if suffix in (".parquet", ".pq"):
            yield from _parquet(path, columns, require)
            return
        opener: Any = gzip.open if name.endswith(".gz") else open
        with opener(sys.stdin.fileno() if str(path) == "-" else path, "rt", **as_text) as file:
            yield from formats.from_text(file, suffix, columns, require)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError("is not a whole gzip file") from None
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror or error})") from None


def _parquet(path: Path, columns: Columns, require: Collection[str]) -> Raw:
    with needs_extra("data"):
        import pyarrow
        import pyarrow.parquet
    try:
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw) as file:
            formats.check_header(file.schema_arrow.names, columns, require)
            batches = file.iter_batches(batch_size=256)
            yield from _rows((r for batch in batches for r in batch.to_pylist()), columns, require)
    except pyarrow.ArrowException:
        raise InputError("is not a whole Parquet file") from None
