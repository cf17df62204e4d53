import json
import unicodedata

import pytest

from rag_guard.scorers.text.decoding import Decoded

WORDS = ["Gebühr", "배송비는", "ガイド", "việc", "йод", "😀"]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        *((unicodedata.normalize("NFD", word), word) for word in WORDS),
        *((json.dumps(word)[1:-1], word) for word in WORDS),
        ("e\\u0301te&#769;", "été"),
        ("o\ufb03ce", "office"),
        ("war\u00adranty", "warranty"),
        ("28&nbsp;days&#x21;", "28\u00a0days!"),
        ("R&D;&copy=1&notice;", "R&D;&copy=1&notice;"),
        ("\\ud83d", "\\ud83d"),
    ],
)
def test_a_word_reads_alike_and_leads_back_to_its_place(written, read):
    text = f"&lt;\ufb01e\u0301 {written} end"
    decoded = Decoded(text)
    assert decoded.text == f"<fié {read} end"
    assert text[slice(*decoded.original(5, 5 + len(read)))] == written
    assert text[slice(*decoded.original(6 + len(read), len(decoded.text)))] == "end"
