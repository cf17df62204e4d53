"""One value in its many spellings, and the marks around it that are no values."""

import pytest

from rag_guard.text.language import languages_of
from rag_guard.text.lexicon import lexicon
from rag_guard.text.markup import blank
from rag_guard.text.tokens import hedge, tokenize
from rag_guard.text.values import same


def values(text, language="en"):
    return [token.value for token in tokenize(text, lexicon(language)) if token.value]


@pytest.mark.parametrize(
    ("given", "right", "wrong"),
    [
        ("14 days", "2 wks", "3 wks"),
        ("5 March 2024", "the fifth of March", "the sixth of March"),
        ("2024-03-21", "March twenty-first", "March twenty-second"),
        ("March 2025", "03/2025", "04/2025"),
        ("17:30", "half past five", "half past six"),
        ("16:45", "quarter to five", "quarter past five"),
        ("17:00", "five o'clock", "six o'clock"),
        ("17:00", "five pm", "five am"),
        ("17h30", "17 h 30", "18 h 30"),
        ("90 minutes", "1h30m", "1h50m"),
        ("90 minutes", "1 h 30 min", "2 h 30 min"),
        ("$0.50", "$.50", "$.60"),
        ("£0.50", "50p", "60p"),
        ("$20", "AU$20", "AU$25"),
        ("$500,000", "half a million dollars", "half a billion dollars"),
        ("₹5,00,000", "₹5 lakh", "₹5 crore"),
        ("-18°C", "minus 18 degrees Celsius", "18°C"),
        ("−18 °C", "0°F", "-18°F"),
        ("75%", "three quarters", "two thirds"),
        ("two thirds", "2/3", "3/4"),
        ("1-800-555-0199", "1‑800‑555‑0199", "1‑800‑555‑0198"),
        ("2.4.1", "v2.4.1", "v2.4.2"),
        ("3.11", "v3.11", "v3.12"),
        ("2", "two", "2,000"),
    ],
)
def test_values_are_compared_by_meaning(given, right, wrong):
    (source,), (good,), (bad,) = map(values, (given, right, wrong))
    assert same(good, source)
    assert not same(bad, source)


@pytest.mark.parametrize(
    ("text", "amounts"), [("10x20x30cm", [10, 20, 30]), ("10°C-18°C", [10, 18]), ("2-8°C", [2, 8])]
)
def test_several_values_in_one_word(text, amounts):
    assert [value.amounts[0] for value in values(text)] == amounts
    assert not any(value.negative for value in values(text))


def test_a_tilde_hedges_unless_it_makes_a_range():
    assert hedge(tokenize("~500", lexicon("en")), 0) == "about"
    assert hedge(tokenize("300~500", lexicon("en")), 1) == ""


@pytest.mark.parametrize(
    "text",
    [
        "Document 2 states that it lasts 30 days.",
        "According to documents 1 and 2, it lasts 30 days.",
        "It lasts 30 days<sup>2</sup>.",
        "It lasts 30 days (2).",
        "It lasts 30 days [policy.pdf, p. 4].",
        "It lasts 30 days (page 12).",
        "It lasts 30 days [Источник 2].",
        "It lasts 30 days (Kaynak 2).",
        "2️⃣ It lasts 30 days.",
        "It lasts 30 days. (Word count: 4)",
    ],
)
def test_marks_are_no_values(text):
    assert [value.amounts for value in values(blank(text))] == [(30,)]


def test_a_few_words_take_the_language_of_the_passage_that_holds_them():
    passages = [
        "It is open in the summer.",
        "Hunde sind im Haus nicht erlaubt.",
        "It is by the sea.",
    ]
    assert languages_of("Hunde sind erlaubt.", "", passages).answer == "de"


def test_a_terse_passage_is_not_english_for_a_shared_word():
    found = languages_of("Die Tour dauert zwei Stunden.", "", ["Die Tour dauert 90 Minuten."])
    assert found == ("de", ("de",))


@pytest.mark.parametrize(
    ("said", "given"),
    [("-5.11°C", "-5.11"), ("5%", "-5%"), ("about -5°C", "-5.11°C"), ("March 2014", "2014, March")],
)
def test_signs_and_orders_that_change_nothing(said, given):
    (ours,), (theirs,) = values(said), values(given)
    assert same(ours, theirs)
