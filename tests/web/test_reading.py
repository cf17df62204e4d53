"""How an answer and its sources are laid out and marked."""

import html
import json
import re
from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st

from rag_guard import Claim, Evidence, Passage, Record, ToolCall
from rag_guard.types.record import Decision
from rag_guard.web import layout, marks
from rag_guard.web.marks import Mark
from rag_guard.web.reading import reading

TABLE = "| Plan | Seats | Price |\n|---|---|---|\n| Solo | 1 | $10 |\n| **Team** | 5 | $60 |"


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def marked(markup):
    return [html.unescape(each) for each in re.findall(r"<mark[^>]*>([^<]*)", markup)]


def shown(laid_out, part):
    start = laid_out.text.rindex(part)
    return marks.html(laid_out, [Mark(start, start + len(part), "doubt")])


def claim(answer, part, status, **more):
    start = answer.index(part)
    return Claim(text=part, start=start, end=start + len(part), status=status, **more)


def read(answer, *checks, contexts=()):
    outcome = {"action": "flag", "grounding": "unsupported"}
    decisions = [
        Decision(stage=stage, scorer="s", settings_version="", claims=claims, **outcome)
        for stage, claims in zip(("inline", "background"), checks, strict=False)
    ]
    about = {"id": "a", "served": "original", "created_at": datetime.now(UTC), **outcome}
    return reading(Record(**about, answer=answer, contexts=contexts, assessments=decisions))


def test_a_mark_stays_on_its_words_in_every_kind_of_markdown():
    for text, part, tags in [
        ("Pay **60 days** late, 60", "60 days", "<strong><mark"),
        ("3. a\n4. 4", "4", '<li value="4"><mark'),
        ("# 60\r\n\r\n> - 60", "60", "<li><mark"),
        ("```py\n\tx = 60\n  y = 60\n```", "y = 60", "\n  <mark"),
        ("Run `a  b` or \\*60\\*", "60", "*<mark"),
        (TABLE, "$60", "<td><mark"),
        ("| a | b |\n|--|--|\n| x \\| 60 | y |", "60", "x | <mark"),
        ("| a |\n|--|\n| x | 60 |", "60", "<mark"),
        ("مرحبا 😀 ~~60~~", "60", "<s><mark"),
    ]:
        found = shown(layout.markdown(text), part)
        assert (marked(found), tags in found) == ([part], True), found


def test_html_links_and_images_stay_text():
    text = "<b onclick=x>a</b> &amp; [b](javascript:c) ![d](http://e/f.png) <http://g>\n\n[h]: /i"
    assert words(found := marks.html(layout.markdown(text))) == " ".join(text.split())
    assert set(re.findall(r"<(\w+)", found)) == {"p"}


PARTS = [
    "a",
    "bc",
    "7. ",
    "- ",
    "> ",
    "#",
    "|",
    "|-|",
    "\n",
    "\r",
    "\t",
    " ",
    "*",
    "`",
    "```",
    "\\",
]
PARTS += ["<", "[", "]", "{", "}", '"', ":", ",", "(", ")", "\x0b", "\u2028", "é"]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PARTS), max_size=30).map("".join))
def test_no_letter_is_lost_or_doubled(text):
    for laid_out in (layout.markdown(text), layout.source(text)):
        found = words(marks.html(laid_out, [Mark(2, 9, "doubt"), Mark(-1, 4, "fault")]))
        assert re.findall("[a-cé]", found) == re.findall("[a-cé]", text)


def test_json_and_rows_become_tables():
    orders = json.dumps({"orders": [{"id": "é😀", "total": 5}, {"id": "<B>", "total": 60}]})
    found = shown(layout.source(orders), "60")
    assert words(found) == "orders id total é😀 5 <B> 60" and marked(found) == ["60"]
    assert found.count("<table") == 2
    rows = layout.source("[('North', Decimal('1.5')),\n ('South', None)]", columns=["area", "sum"])
    assert words(marks.html(rows)) == "area sum North Decimal('1.5') South None"
    csv = layout.source('week,queue,n\r\nW1,"a, b",\r\nW2,api,60\r\n')
    assert words(marks.quote(csv, len(csv.text) - 4, len(csv.text) - 2, ())) == "week W2 n 60"
    assert marks.html(csv).count("<td") == 6
    assert "<table" not in marks.html(layout.source("Yes, it is.\nNo, it is not."))
    for text in ('{"cut": [1, 2', "[1] A passage.", "[1], [2]", "[1] # more", "[" * 500, "{**a}"):
        assert words(marks.html(layout.source(text))) == text


def test_a_cell_comes_with_its_row_and_its_column():
    source = json.dumps([{"plan": "Solo", "price": 10}, {"plan": "Team", "price": 50}])
    evidence = [Evidence(passage=0, start=source.index("50"), end=source.index("50") + 2)]
    cell, row = (
        claim(TABLE, each, "contradicted", evidence=evidence)
        for each in ("$60", "| Solo | 1 | $10 |")
    )
    first, second = read(TABLE, [cell, row], contexts=[Passage(text=source)]).of_kind("doubt")
    assert words(first.html) == "Plan Solo Seats 1 Price $10"
    assert words(second.html) == "Plan Team Price $60"
    assert words(second.quotes[0].html) == "plan Team price 50"


def test_a_call_can_be_the_evidence():
    call = Passage(text="[]", origin="tool", call=ToolCall(name="find", arguments='{"q": "hats"}'))
    wrong = claim(
        "No coats.", "No coats.", "contradicted", evidence=[Evidence(passage=0, start=0, end=0)]
    )
    found = read("No coats.", [wrong], contexts=[call])
    assert words(found.claims[0].quotes[0].html) == "The call itself. q hats"
    assert (found.sources[0].call_claims, found.sources[0].doubts) == ([0], [1])


def test_every_sentence_can_be_chosen_and_a_later_check_settles_the_undecided():
    answer = "<think>Hm.</think>Hello there. One is so, and more. Two is so."
    earlier = [claim(answer, each, "undecided") for each in ("One is so", "Two is so.")]
    found = read(answer, earlier, [claim(answer, "One is so, and more.", "supported")])
    assert [(each.kind, words(each.html)) for each in found.claims] == [
        ("sentence", "Hello there."),
        ("supported", "One is so, and more."),
        ("undecided", "Two is so."),
    ]
    assert found.reasoning == ["<think>Hm.</think>"] and "Hm" not in found.answer


def test_a_huge_passage_is_folded_around_its_evidence_and_loses_nothing():
    text = "Filler words here. " * 5_000 + "It is 30 days." + " More of them." * 5_000
    start = text.index("It is")
    found = marks.html(layout.source(text, [(start, start + 14)]))
    assert words(re.sub("<summary>.*?</summary>", "", found)) == text
    unfolded = words(re.sub("<details.*?</details>", "", found))
    assert "It is 30 days." in unfolded and len(unfolded) < 2_000


def test_the_evidence_of_a_supported_claim_does_not_look_like_that_of_a_doubt():
    said = claim(
        "It is 30 days.", "30 days", "supported", evidence=[Evidence(passage=0, start=0, end=2)]
    )
    found = read("It is 30 days.", [said], contexts=[Passage(text="30 days.")])
    quoted = found.claims[0].quotes[0].html
    assert 'class="support"' in quoted and not marked(quoted)


def test_overlapping_and_stray_offsets_keep_the_text_whole():
    answer = "Yes. It is 60 days."
    stray = [Evidence(passage=7, start=0, end=5), Evidence(passage=0, start=6, end=999)]
    common = {"text": "", "status": "unsupported", "evidence": stray, "marks": [(-4, 2), (9, 3)]}
    claims = [Claim(start=a, end=b, **common) for a, b in [(0, 12), (5, 99), (5, 8)]]
    found = read(answer, claims, contexts=[Passage(text="It is 30 days.")])
    assert re.sub("<[^>]*>", "", found.answer) == answer
    assert re.findall(r'data-n="(.*?)"', found.answer) == ["1", "2 3"]
    assert marked(found.claims[0].quotes[0].html) == ["30 days."]
