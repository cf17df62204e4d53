"""The training pairs that are made by program."""

from itertools import islice
from random import Random

from training.datasets import conversation
from training.local.generated import Contrast, conversations


def first(count: int, seed: int) -> list[Contrast]:
    return list(islice(conversations(Random(seed)), count))


def test_the_seed_decides_the_pairs():
    assert first(50, 1) == first(50, 1) != first(50, 2)


def test_the_two_conversations_differ_as_a_check_reads_them():
    for claim, supporting, other, kind in first(300, 0):
        assert conversation(supporting, claim) != conversation(other, claim)
        assert kind in ("contradicted", "invented")
        assert not set(claim) & set("{}[]|~")
