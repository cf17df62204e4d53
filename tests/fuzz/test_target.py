"""Keeps the fuzz target in step with the code, without the fuzzer and without timing."""

import math

import pytest

from tests.fuzz import target


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    monkeypatch.setattr(target, "_SECONDS", math.inf)


def test_the_seeds_hold():
    for seed in list(target.seeds())[::-8]:
        target.run(seed)
    for piece in target.HUGE_LINES:
        target.huge_line(piece, 400)


def test_it_notices_an_offset_outside_the_text(monkeypatch):
    monkeypatch.setattr(target, "sentences", lambda text: [(0, len(text) + 1)])
    with pytest.raises(AssertionError):
        target.run(b"It is 30 days.")
