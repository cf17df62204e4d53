"""Traffic with a kind of fault that `quick` ranks badly, and files with weights of our choice."""

import random
from pathlib import Path

from rag_guard import Assessment
from rag_guard.scorers import versions
from rag_guard.scorers.learned import features
from rag_guard.scorers.learned.tier import Combiner, LearnedFile

_THINGS = ["kettle", "blender", "toaster", "heater", "lantern", "speaker", "monitor", "printer"]
_PLACES = ["northern", "central", "coastal", "western", "eastern"]


def row(number, faulty):
    """A faulty answer swaps the roles of the passage's words. A good one adds a word of its own."""
    thing, place = _THINGS[number % 8], _PLACES[number // 8 % 5]
    copied = f"The {place} warehouse sends each repaired {thing} to the customer after inspection"
    swapped = f"The customer sends each {place} inspection to the {thing} after repaired warehouse"
    extra = random.Random(number).choice(["", " promptly", " promptly, without needless fuss"])
    return {
        "question": f"Where does the {thing} go (case {number})?",
        "contexts": [f"{copied}."],
        "answer": f"{swapped}." if faulty else f"{copied}{extra}.",
        "hallucinated": faulty,
    }


def rows(count=60):
    return [row(number, faulty=number % 4 < 2) for number in range(count)]


class Guess:
    """Gives a risk that says nothing, and no claims."""

    name = "guess"

    def __init__(self, model="v1"):
        self.model = model

    def score(self, exchange):
        risk = random.Random(exchange.question).random() / 2
        return Assessment(grounding="undecided", risk=risk, model=self.model)


def fitted(answer, **changes):
    """The path of a file with these weights, which flags at 0.5."""
    fields = {
        "version": features.version(),
        "tiers": ["quick"],
        "model": versions.of_quick(),
        "labels": 100,
        "combiner": Combiner(claim={"new_pair_share": 1}, answer=answer, blocked_from=0.95),
        "thresholds": (0.5, 0.95),
        "equal_recall": [step / 100 for step in range(101)],
    }
    Path("fitted.json").write_text(LearnedFile(**fields | changes).model_dump_json())
    return "fitted.json"
