import pytest
from hypothesis import given
from hypothesis import strategies as st

from rag_guard.scorers.text import RELEVANT, detect_language, off_topic, relevance, sentences
from rag_guard.scorers.text.lexicon import languages, lexicon
from rag_guard.scorers.text.passages import Caption, SourceCache
from rag_guard.scorers.text.tokens import tokenize
from rag_guard.scorers.text.values import same

RETURNS = "Items can be returned within 30 days. Refunds go to the original card."


@pytest.mark.parametrize(
    "parts",
    [
        ["Dr. Lee paid $4.50, e.g. for tea. ", "It was at 5 p.m. ", "Then he left!"],
        ["It is free. [1] ", "See example.com/a.b for more."],
        ["# Title\n", "1. One step.\n", "2. Another\n", "| a | b |"],
        ["```\nx = 1. Y = 2.\n```\n", "Done."],
        ["Der Kurs beginnt am 3. Mai. ", "Er kostet ca. 40 Euro."],
        ["可以退货。", "运费是12元！", "还有问题吗？"],
        ["यह मुफ़्त है। ", "هل هذا صحيح؟ ", "Да."],
    ],
)
def test_sentences(parts):
    text = "".join(parts)
    assert [text[start:end] for start, end in sentences(text)] == [part.strip() for part in parts]


@given(st.text(st.sampled_from("aB1 .!\n-|`*[]。\x00\r")) | st.text())
def test_sentences_are_ordered_and_lose_no_word(text):
    spans = sentences(text)
    edges = [edge for span in spans for edge in span]
    assert edges == sorted(edges)
    assert "".join("".join(text[a:b] for a, b in spans).split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("en", "two hundred and fifty dollars", "$250"),
        ("en", "1.5 million", "1,500,000"),
        ("en", "a year and a half", "18 months"),
        ("en", "the 21st of May, 2026", "2026-05-21"),
        ("de", "einundzwanzig Tage", "3 Wochen"),
        ("fr", "1 200,50 €", "1200.5 euros"),
        ("es", "3 de marzo de 2026", "03/03/2026"),
        ("it", "ventotto giorni", "4 settimane"),
        ("tr", "%20", "yüzde yirmi"),
        ("zh", "百分之五", "5%"),
        ("ja", "午後3時半", "15:30"),
        ("ko", "2만 5천 원", "25,000원"),
    ],
)
def test_spellings_of_one_value(language, first, second):
    (a,), (b,) = (
        [t.value for t in tokenize(x, lexicon(language)) if t.value] for x in (first, second)
    )
    assert same(a, b)


@pytest.mark.parametrize("language", languages())
def test_every_table_reads_a_negation_and_a_duration(language):
    words = lexicon(language)
    day = words.table["units"]["day"].split()[0]
    denial, duration = tokenize(f"{words.listed('negation')[0]}, 3 {day}", words)
    assert denial.denies
    assert (duration.value.amounts, duration.value.unit.name) == ((3,), "day")


@pytest.mark.parametrize(
    ("text", "language"),
    [
        (RETURNS, "en"),
        ("Die Ware kann innerhalb von 30 Tagen an uns zurückgegeben werden.", "de"),
        ("Puedes devolver el producto en un plazo de 30 días con el recibo.", "es"),
        ("Ürünü otuz gün içinde mağazaya iade edebilirsiniz.", "tr"),
        ("返品は30日以内に受け付けます。", "ja"),
        ("Unaweza kurudisha bidhaa ndani ya siku thelathini.", None),
    ],
)
def test_detect_language(text, language):
    assert detect_language(text) == language


def test_relevance():
    assert RELEVANT <= relevance("How do I get a refund for a returned item?", RETURNS) <= 1
    assert relevance("Who painted the chapel ceiling?", RETURNS) < RELEVANT
    assert relevance("退货运费是多少？", "退货的运费由顾客承担。") >= RELEVANT
    assert relevance("", RETURNS) == relevance("refund", "") == 0


def test_an_answer_about_something_else_is_off_topic():
    assert off_topic("What is the capital of France?", RETURNS, [RETURNS], [])
    assert off_topic("How do I reset my password?", RETURNS, [RETURNS, "Reset it by e-mail."], [])


@pytest.mark.parametrize(
    ("question", "answer", "history"),
    [
        ("What is the deadline for sending things back?", "30 days.", []),
        ("Can I send back my shoes?", RETURNS, []),
        ("What about sandals and boots?", RETURNS, ["How do returns work?"]),
        ("Good morning!", RETURNS, []),
        ("Wie lange kann ich die Schuhe zurückgeben?", RETURNS, []),
    ],
)
def test_what_is_never_off_topic(question, answer, history):
    assert not off_topic(question, answer, [RETURNS], history)


def test_passages_are_remembered_within_a_bound():
    sources, english = SourceCache(), lexicon("en")
    sources.read(RETURNS, english, Caption())  # A passage is kept once it recurs.
    first = sources.read(RETURNS, english, Caption())
    assert sources.read(RETURNS, english, Caption()) is first
    for number in (0, 0, 1, 1, 2, 2):
        sources.read(f"{number}{' ' * 100_000}", english, Caption())
    assert sources.read(RETURNS, english, Caption()) is not first
