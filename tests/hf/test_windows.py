import re

import pytest

from rag_guard.scorers.hf.windows import Excerpts, SourceText, Windows, cut
from rag_guard.types.assessment import Evidence, Span

TABLE = "| Plan | Price |\n|---|---|\n" + "\n".join(f"| plan{n} | {n} |" for n in range(60))


def tokenize(text):
    return [Span(*found.span()) for found in re.finditer(r"[a-zA-Z0-9]+|\S", text)]


@pytest.mark.parametrize("room", [1, 7, 50])
@pytest.mark.parametrize("text", ["It is so. " * 40, "word " * 200, "馆" * 200, TABLE, " "])
def test_parts_fit_and_leave_no_token_out(text, room):
    tokens = tokenize(text)
    parts = [{t for t in tokens if a <= t.start and t.end <= b} for a, b in cut(text, tokens, room)]
    assert max(map(len, parts)) <= room
    assert set().union(*parts) == set(tokens)


def test_each_part_of_a_table_has_its_header_and_caption():
    windows = Windows([SourceText(3, TABLE, "list plans")], 80, tokenize, "en").all
    stretches = [stretch for window in windows for stretch in window]
    assert len(stretches) > 3
    assert all(each.text.startswith("list plans: | Plan | Price |\n") for each in stretches)
    assert all(each.text.endswith(TABLE[each.place.start : each.place.end]) for each in stretches)


def test_an_excerpt_has_the_neighbours_and_the_header():
    at = TABLE.index("plan30")
    [found] = Excerpts([SourceText(0, TABLE)]).around([Evidence(passage=0, start=at, end=at + 6)])
    assert found.text == "| Plan | Price |\n| plan29 | 29 |\n| plan30 | 30 |\n| plan31 | 31 |"


def test_escapes_are_read_as_letters():
    text = '{"city": "K\\u00f6ln"}'
    [[stretch]] = Windows([SourceText(0, text)], 80, tokenize, "de").all
    assert (stretch.text, stretch.place.end) == ('{"city": "Köln"}', len(text))
