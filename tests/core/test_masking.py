import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rag_guard import Masker

mask = Masker("a key for these tests")


@pytest.mark.parametrize(
    "value",
    [
        *("first.last+tag@mail.example.co.uk", "jörg@example.de", "o'brien@example.ie"),
        *("buyer%40example.com", "buyer [at] example [dot] com", "buyer\uff20example.com"),
        *(r"first\_last@example.com", "张三丰@example.com", "用户名@例子网.广告"),
        *("+44 20 7946 0958", "(415) 555-0134", "415.555.0134", "555-0134", "415- 555- 0134"),
        *("030/1234567", "030 / 123456", "030.1234567", "06 12 34 56 78", "13800138000"),
        *("415\u2212555\u22120134", "090\uff0d1234\uff0d5678", "06\u2009123\u2009456\u200978"),
        *("612 345 000", "612.345.000", "34 612 345 000", "612\u00a0345\u00a0678"),
        *("4111 1111 1111 1111", "4111-1111-1111-1111", "378282246310005", "3782 822463 10005"),
        *("4111  1111  1111  1111", "4111 1111\n1111 1111", "4111\n1111\n1111\n1111"),
    ],
)
@pytest.mark.parametrize("around", ["Use {}.", "请用{}联系", "tel:{}"])
def test_no_part_of_a_private_value_survives(value, around):
    text = around.format(value)
    parts = set(re.findall(r"[^\W_]{3,}", value.replace("%40", "@"))) - {"dot"}
    assert [part for part in parts if part in mask(text)] == []
    assert len(mask(text)) == len(text)
    assert mask(text) != Masker("another key, as long")(text)


@pytest.mark.parametrize(
    "text",
    [
        *("2024-03-15 10:30", "15.03.2024", "2024-03-15 - 2024-03-20", "01/02/24 - 03/04/24"),
        *("2019-2024", "2019 2020 2021 2022", "$1,200,000.50", "1.200.000", "3.14159265358979"),
        *("250 000 000", "1 250 000 000", "12 345 000", "50%20off", "R&amp;D", r"C:\\users\\x"),
        *("10000-20000", "100.5-200.5", "3000\n4000\n5000\n6500", "react@18.2.0"),
    ],
)
def test_dates_and_amounts_stay(text):
    assert mask(f"It is {text}.") == f"It is {text}."


@pytest.mark.parametrize("value", ["buyer@example.com", "415-555-0134", "4111 1111 1111 1111"])
@pytest.mark.parametrize(
    "around", ["请用{}联系我们", "'{}'", "_{}_", r"Desk:\n{}", "{} 24 hours", "2024-03-15 {}"]
)
def test_a_mask_ends_where_its_value_ends(value, around):
    """Or the answer's copy of a value would differ from the passage's."""
    assert mask(around.format(value)) == around.format(mask(value))


@pytest.mark.parametrize(
    "value",
    [
        *("jörg.müller@bücher.example", "张三丰@example.com", "buyer\uff20example.com"),
        *("06\u00a012\u00a034\u00a056\u00a078", "4111 1111\r\n1111 1111", "٠٥٠ ١٢٣ ٤٥٦٧"),
        *("<buyer@example.com>", "+44 20 7946 0958", "030/1234567"),
    ],
)
def test_a_value_in_json_gets_the_mask_that_it_has_in_plain_text(value):
    text = f"Desk:\r{value}"
    assert mask(text) != text
    once = json.dumps(text)
    # Go, .NET and PHP escape more than they must.
    eager = re.sub("[<>@+]", lambda c: f"\\u{ord(c[0]):04X}", once).replace("/", "\\/")
    for written in (once, eager):
        assert (json.loads(mask(written)), len(mask(written))) == (mask(text), len(written))
        assert json.loads(json.loads(mask(json.dumps(written)))) == mask(text)


@pytest.mark.parametrize(
    "value",
    [
        *("buyer&#x40;example&#46;com", "buyer&commat;example.com", "bu&yuml;er@example.com"),
        *("bu%C3%BFer%40example%2Ecom", "%2B44%2020%207946%200958", r"020\xa07946\xa00958"),
        "020&nbsp;7946&nbsp;0958",
    ],
)
def test_html_urls_and_reprs_hide_no_value(value):
    masked = mask(value)
    assert (re.findall("^bu|example|7946|0958", masked), len(masked)) == ([], len(value))


def test_equal_values_stay_equal_and_different_ones_different():
    def digits(text):
        return re.sub(r"\D", "", mask(text))

    assert digits("+1 415 555 0134").endswith(digits("(415) 555-0134"))
    assert mask("Help@Example.com") == mask("help@example.com")
    assert len({mask(f"+1 415 555 {n:04}") for n in range(200)}) == 200
    assert len({mask(f"user{n:03}@example.com") for n in range(200)}) == 200


_ESCAPES = ["%40", "%C0%80", r"\u00e9", r"\x34", r"\n", "&#01;", "&#52;", "&fjlig;", "&ampere;"]


@given(st.lists(st.sampled_from([*"0123456789٣@.-+() aİ字\\_\ud800\n", "4111", "[at]", *_ESCAPES])))
def test_a_mask_keeps_the_length(pieces):
    assert len(mask("".join(pieces))) == len("".join(pieces))
