"""The exceptions that rag-guard raises on purpose."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class GuardError(Exception):
    """Base of every error that rag-guard raises on purpose."""


class ConfigError(GuardError, ValueError):
    """A setting is unknown, invalid or contradicts another."""


class InputError(GuardError, ValueError):
    """A file or an argument cannot be used as given."""


class LabelConflict(InputError):
    """An answer's labels have changed since the reviewer saw it."""

    revision = 0
    """The answer's, with which a label may overrule the one that stands."""


class StoreError(GuardError):
    """The store cannot be opened, read or written."""


class BatchPending(GuardError):
    """An evaluation has written a batch of the judge's calls, and needs their replies."""


class MissingExtraError(GuardError, ImportError):
    """A feature needs an optional dependency that is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into advice on installing `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs rag-guard's '{extra}' extra ({error.name} is not installed). "
            f'In a checkout of rag-guard, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
