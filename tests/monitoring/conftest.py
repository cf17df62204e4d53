from tests.review.conftest import guard, make

__all__ = ["guard", "make"]
