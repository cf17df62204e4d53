from tests.commands import cli
from tests.judge.conftest import server

__all__ = ["cli", "server"]
