"""Pairs made from our own texts: the contrasts, and records with yes, no and missing fields."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from random import Random

from rag_guard.scorers.local.premise import Passages
from training.local.pair import Label, Pair

_CHOICE = re.compile(r"\{(.*?)\}")
_FEATURES = {
    "wifi": ("Wi-Fi", "wireless internet"),
    "parking": ("parking", "a place to park"),
    "outdoor_seating": ("outdoor seating", "tables outside"),
    "takes_reservations": ("reservations", "advance booking"),
    "delivery": ("delivery", "a delivery service"),
    "takeaway": ("takeout", "food to go"),
    "wheelchair_access": ("wheelchair access", "step-free entry"),
    "airConditioning": ("air conditioning",),
    "liveMusic": ("live music", "music"),
    "group_bookings": ("group bookings", "room for groups"),
    "petsAllowed": ("pet-friendly rooms", "access for pets"),
    "breakfast": ("breakfast", "a morning meal"),
    "cardPayments": ("card payments", "payment by card"),
    "valet": ("valet service",),
    "garage": ("a garage", "garage parking"),
    "laundry": ("laundry facilities",),
}
_PLACES = ("hotel", "café", "hostel", "restaurant", "club", "venue", "guest house", "bar")
_HAS = ("The {0} offers {1}.", "It has {1}.", "Guests can count on {1}.", "They provide {1}.")
_LACKS = ("The {0} does not offer {1}.", "However, it lacks {1}.", "They don't have {1}.")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def written(random: Random) -> Iterator[Pair]:
    """Every reading of `contrasts.txt`, each among unrelated sentences."""
    text = Path(__file__).with_name("contrasts.txt").read_text(encoding="utf-8")
    rows = [line.split(" => ") for line in text.splitlines() if not line.startswith("#")]
    for premises, claims in rows:
        for place, premise in enumerate(_readings(premises)):
            readings = _readings(claims)
            wrong = random.choice([claim for claim in readings if claim != readings[place]])
            others = [_readings(row[0])[0] for row in random.sample(rows, random.randint(0, 2))]
            others = [other for other in others if other not in _readings(premises)]
            others.insert(random.randint(0, len(others)), premise)
            fault = Label.CONTRADICTED if "{" in premises else Label.FAULTY
            yield Pair(" ".join(others), readings[place], Label.SUPPORTED)
            yield Pair(" ".join(others), wrong, Label.INVENTED if "{|" in claims else fault)


def amenities(random: Random) -> Pair:
    """A claim about a record's fields. A null supports neither "has" nor "lacks"."""
    keys = random.sample(sorted(_FEATURES), 9)
    values = {key: random.choice((True, True, False, False, None)) for key in keys[:8]}
    has, faulty = random.random() < 0.6, random.random() < 0.5
    named = keys[: random.randint(1, 3)]
    values |= dict.fromkeys(named, has)
    label = Label.SUPPORTED
    if faulty:
        values[named[0]] = random.choice((None, not has))
        label = Label.INVENTED if values[named[0]] is None else Label.CONTRADICTED
    random.shuffle(named)
    *first, last = (random.choice(_FEATURES[key]) for key in named)
    listed = f"{', '.join(first)} {'and' if has else 'or'} {last}" if first else last
    place = random.choice(_PLACES)
    claim = random.choice(_HAS if has else _LACKS).format(place, listed)
    return _about({"type": place, "features": dict(sorted(values.items()))}, claim, label)


def opening_hours(random: Random) -> Pair:
    """A claim about a range of days, which one day's hours may break."""
    opens, closes, split = random.randint(6, 11), random.randint(15, 22), random.randint(3, 6)
    form = random.choice(("{:02}:00-{:02}:00", "{}:0-{}:0", "{}:00 to {}:00"))
    hours = {day: form.format(opens, closes + (n >= split)) for n, day in enumerate(_DAYS)}
    last, label = split - 1, Label.SUPPORTED
    if random.random() < 0.5:
        label = Label.CONTRADICTED
        fault = random.randrange(3)
        last, opens, closes = last + (fault == 0), opens - (fault == 1), closes - (fault == 2)
    days = random.choice((f"from Monday to {_DAYS[last]}", f"Monday through {_DAYS[last]}"))
    times = random.choice(
        (f"{opens} AM to {closes - 12} PM", f"{opens}:00 am to {closes - 12}:00 pm")
    )
    place = random.choice(_PLACES)
    return _about({"type": place, "hours": hours}, f"The {place} is open {times} {days}.", label)


def _about(record: dict[str, object], claim: str, label: Label) -> Pair:
    return Pair(Passages([json.dumps(record)]).premise(claim, "").text, claim, label)


def _readings(text: str) -> list[str]:
    choice = _CHOICE.search(text)
    return [text.replace(choice[0], each) for each in choice[1].split("|")] if choice else [text]
