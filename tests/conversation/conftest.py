from tests.commands import cli
from tests.judge.conftest import judged, server

__all__ = ["cli", "judged", "server"]
