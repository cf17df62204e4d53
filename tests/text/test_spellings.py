"""One value in its many spellings, and the marks around it that are no values."""

from pathlib import Path

import pytest

from rag_guard.scorers.text.language import languages_of
from rag_guard.scorers.text.lexicon import entries, languages, lexicon
from rag_guard.scorers.text.markup import blank
from rag_guard.scorers.text.segmentation import sentences
from rag_guard.scorers.text.tokens import hedge, tokenize
from rag_guard.scorers.text.values import same

LINES = Path(__file__).with_name("spellings.txt").read_text("utf-8").splitlines()[1:]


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


def is_borne_out(said, given, language):
    tokens, theirs = tokenize(said, lexicon(language)), values(given, language)
    ours = [(token.value, hedge(tokens, at)) for at, token in enumerate(tokens) if token.value]
    ours = [pair for pair in ours if not pair[0].loose] or ours[-1:]
    assert ours, said
    return all(any(same(value, other, leeway) for other in theirs) for value, leeway in ours)


@pytest.mark.parametrize("line", LINES)
def test_spellings_in_each_language(line):
    language, given, right, wrong = line.split(" | ")
    assert [said for said in right.split("; ") if not is_borne_out(said, given, language)] == []
    assert [said for said in wrong.split("; ") if is_borne_out(said, given, language)] == []


@pytest.mark.parametrize(
    ("language", "text", "kinds"),
    [
        ("en", "rated 8/10 and 4/5", ["number"] * 4),
        ("en", "a 3/16 inch bit", ["number"] * 2),
        ("en", "on May 5 and 10 days later", ["date", "number"]),
        ("en", "June 16 - 9 am", ["date", "time"]),
        ("en", "1.25 hours", ["number"]),
        ("de", "so 3 Stunden", ["number"]),
        ("de", "Version 2.10 kostet 14.05 €", ["number"] * 2),
        ("vi", "mỗi tháng 2 triệu", ["number"]),
        ("zh", "快一点", []),
        ("zh", "住15晚，晚10分钟", ["number"] * 2),
        ("ru", "через два дня на 3 ночи", ["number"] * 2),
        ("vi", "vé 2 chiều", ["number"]),
        ("ko", "네, 3시간", ["number"]),
        ("it", "se sei in regola", []),
    ],
)
def test_what_only_looks_like_a_date_or_time(language, text, kinds):
    assert [value.kind for value in values(text, language) if not value.loose] == kinds


@pytest.mark.parametrize(
    "text",
    [
        "지원은 2026. 6. 30.에 종료됩니다.",
        "Platí do 30. 6. 2026 včetně.",
        "Sie muss bis zum 30.09. bei uns sein.",
    ],
)
def test_a_date_does_not_end_its_sentence(text):
    assert len(sentences(text)) == 1


@pytest.mark.parametrize(
    ("answer", "passage", "found"),
    [
        ("Su póliza vence el 15 de octubre.", '{"póliza": "HS-4", "vencimiento": 3}', ("es", "es")),
        ("Su póliza vence el 15 de octubre.", '{"policy": "HS-4", "end_date": 3}', ("es", "en")),
        ("自転車の運賃は700円です。", "| 区分 | 片道運賃 |\n| 自転車 | 700円 |", ("ja", "ja")),
        ("Tak.", "Paczka czeka w automacie przez 48 godzin i nie dłużej.", ("pl", "pl")),
    ],
)
def test_the_language_of_records_and_short_answers(answer, passage, found):
    own, (theirs,) = languages_of(answer, "", [passage])
    assert (own, theirs) == found


def test_danish_and_norwegian_are_read_as_one():
    passages = ["Vi aflyser turen ved torden, og så får du alle pengene af os."]
    found = languages_of("Du får pengene av oss etter at turen er avlyst.", "", passages)
    assert found.passages == (found.answer,)


@pytest.mark.parametrize("language", languages())
def test_a_negation_denies_once(language):
    words = lexicon(language)
    assert [w for w in words.listed("negation") if "negative" in words.word(w).roles] == []


@pytest.mark.parametrize("language", sorted(set(languages()) - {"en"}))
def test_no_word_is_in_two_lines_of_synonyms(language):
    words = lexicon(language)
    lines = [set(map(words.stem, entries(x))) for x in words.table.get("synonyms", "").splitlines()]
    assert sum(map(len, lines)) == len(set().union(*lines))


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("ja", "収集しません"),
        ("ja", "配布していません"),
        ("ko", "못 받습니다"),
        ("cs", "to nelze"),
        ("zh", "不支持退款"),
    ],
)
def test_no_listed_word_hides_a_denial(language, text):
    assert sum(token.denies for token in tokenize(text, lexicon(language))) == 1
