from tests.commands import cli
from tests.judge.conftest import server
from tests.review.conftest import make

__all__ = ["cli", "make", "server"]
