"""What counts as a claim, a citation or a value."""

import json
import unicodedata

import pytest

from rag_guard.scorers.quick.citations import SourceNames
from rag_guard.scorers.text.claims import ParsedAnswer
from rag_guard.scorers.text.decoding import Decoded
from rag_guard.scorers.text.language import languages_of
from rag_guard.scorers.text.lexicon import lexicon
from rag_guard.scorers.text.tokens import names, tokenize
from rag_guard.scorers.text.values import same
from rag_guard.types.exchange import Exchange, Passage, Turn

RIGHT = "Shoes can be returned within 30 days"
OTHER = "Gift cards are sold at every counter of the shop."


def read(answer, language="en", passages=()):
    return ParsedAnswer(answer, {}, lexicon(language), SourceNames(passages))


def claims(answer, language="en"):
    return [answer[each.start : each.end] for each in read(answer, language).statements]


def tokens(text):
    return tokenize(Decoded(text).text, lexicon("en"))


def values(text):
    return [token.value for token in tokens(text) if token.value]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"credit_score": 780}, ["780"]),
        ({"score": 780, "name": "Ada"}, ["780", "Ada"]),
        ({"source": "Lisbon"}, ["Lisbon"]),
        ({"energy_source": "coal", "resource": "Vault"}, ["coal", "Vault"]),
        ({"type": "Platinum", "id": "A-991"}, ["Platinum", "A-991"]),
        ({"reference": "RF-2210", "preference": "aisle"}, ["RF-2210", "aisle"]),
        ({"days": 30, "source": "Refunds take 90 days."}, ["30", "Refunds take 90 days."]),
        ({"type": "answer", "days": 30, "confidence": "high", "score": 0.9}, ["30"]),
        ({"days": 30, "sources": [{"title": "Returns", "page": 4}], "source_ids": [2]}, ["30"]),
    ],
)
def test_only_fields_about_the_answer_itself_go_unchecked(record, expected):
    assert claims(json.dumps(record)) == expected


@pytest.mark.parametrize("language", ["markdown", "md", "text", "", "html"])
def test_prose_in_a_fence_is_prose(language):
    claim = "Dogs travel free on all ferries."
    assert claims(f"```{language}\n{claim}\n```") == [claim]
    assert claims(f"Here you go:\n~~~{language}\n{claim}\n~~~") == [claim]


def test_code_inside_a_markdown_fence_hides_nothing():
    answer = "```markdown\n```sh\nls\n```\nDogs travel free on all ferries.\n```"
    assert claims(answer) == ["Dogs travel free on all ferries."]


@pytest.mark.parametrize(
    "line",
    [
        "Source: Refunds take 90 days.",
        "Reference: the fee is waived for members",
        "Source: Dogs travel free on ferries.",
        "Reference: RF-2210",
        "Sources:\n- returns.pdf, which says that refunds take 90 days",
        "(Source: refunds take 90 days)",
    ],
)
def test_a_source_line_that_goes_on_is_a_claim(line):
    assert len(claims(line)) == 1


@pytest.mark.parametrize(
    "line",
    [
        "Source: employee leave policy, page 4.",
        "*Source: help-center/audio-formats.md*",
        "Sources:\n- 30-day returns\n- How do I return an item?\n- Shipping FAQ (2025)",
    ],
)
def test_a_source_line_of_names_is_none(line):
    assert claims(line) == []


@pytest.mark.parametrize("line", ["Wi-Fi: Off", "Wi-Fi: ✗", "Wi-Fi is off.", "❌ Wi-Fi"])
def test_a_state_denies(line):
    assert sum(token.denies for token in tokens(line)) == 1


@pytest.mark.parametrize(
    "line",
    ["Wi-Fi: On", "Wi-Fi ✓", "Members get 10% off.", "Take a day off", "❌ Order: still open"],
)
def test_no_denial(line):
    assert not any(token.denies for token in tokens(line))


@pytest.mark.parametrize(
    "shape", ["**Roaming:** {}", "| Setting | State |\n|-|-|\n| Roaming | {} |"]
)
@pytest.mark.parametrize(("on", "off"), [("On", "Off"), ("Enabled", "disabled"), ("✓", "✗")])
def test_a_state_is_compared_with_a_boolean(score, shape, on, off):
    assert not any(c.faulty for c in score(shape.format(off), '{"roaming": false}').claims)
    assert score(shape.format(on), '{"roaming": false}').claims[0].status != "supported"


@pytest.mark.parametrize("passage", ['{"auto_pay": false}', "Auto-pay: Off", "Auto-pay is off."])
@pytest.mark.parametrize("answer", ["**Auto-pay:** Off", "Auto-pay: No", "Auto-pay: ✗"])
def test_a_state_denies_a_label_of_several_words(score, passage, answer):
    assert [claim.status for claim in score(answer, passage).claims] == ["supported"]
    assert score(answer, '{"auto_pay": true}').claims[0].status != "supported"


@pytest.mark.parametrize(
    ("given", "right", "wrong"),
    [
        ("2026-12", "December 2026", "November"),
        ("2026-Q1", "Q1 2026", "Q2 2026"),
        ("2026Q1", "first quarter of 2026", "Q1 2025"),
        ("14:05:09.120Z", "2:05 pm", "2:05 am"),
        ("[datetime.date(2025, 1, 31)]", "January 31", "January 30"),
        ("(Decimal('1742.18'),)", "$1,742.18", "$1,472.18"),
        ("₹4 Cr", "₹4 crore", "₹4 lakh"),
        ("Rs. 2.5L", "₹2,50,000", "₹2.5Cr"),
        ("Row(total=Decimal('4.50'))", "$4.50", "$45"),
        ("Row(due=datetime.date(2025, 1, 31))", "January 31", "January 30"),
        ("72 minutes", "1 h 12 min", "1 h 21 min"),
        ("72 minutes", "1 hour, 12 minutes", "1 hour"),
        ('"PT1H12M"', "72 minutes", "12 minutes"),
        ("187 seconds", "3m 07s", "3m17s"),
        ("28&nbsp;days", "4 weeks", "28 hours"),
        ("https://www.ferry.example/book", "ferry.example/book", "ferry.example/pay"),
        ("Tax.gov", "tax.gov", "tax.co.in"),
    ],
)
def test_values(given, right, wrong):
    (source,), (good,), (bad,) = map(values, (given, right, wrong))
    assert same(good, source)
    assert not same(bad, source)


@pytest.mark.parametrize(
    "written",
    [
        "2026-03-04T10:30:00.123Z",
        "2026-03-04T10:30+02:00",
        "2026-03-04 10:30:00-0500",
        "(datetime.datetime(2026, 3, 4, 10, 30, tzinfo=datetime.timezone.utc),)",
    ],
)
def test_a_timestamp_is_a_date_and_a_time_and_no_more(written):
    date, time = (token.value for token in tokens(written))
    assert (date.dates, time.amounts) == (((2026, 3, 4),), (630,))


@pytest.mark.parametrize("written", ["\u2212$5", "$-5", "\u22125%"])
def test_a_minus(written):
    assert [(value.amounts, value.negative) for value in values(written)] == [((5,), True)]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("(510) 555-0142https://a.example/x", ["5105550142", "a.example/x"]),
        ("help@b.exampleCall555-123-4567Open", ["help@b.example", "5551234567"]),
        ("555-0142help@c.org or visitwww.d.example", ["5550142", "help@c.org", "d.example"]),
        ("logger.info, main.tf, export.py, Socket.io, user.id, c.de", []),
    ],
)
def test_contacts(text, keys):
    assert [value.key for value in values(text)] == keys


@pytest.mark.parametrize(
    "answer",
    [
        "To narrow this down, I need a few details:\n1. Is it the 64 GB model, or the 128 GB one?\n"
        "2. **Order number:** what is it? (e.g. A-12345)\n3. Which one, 2.1 or 2.2, do you run?",
        "Could you tell me:\n1. your order number\n2. the date of purchase",
        "Would you like me to:\n- cancel the order\n- change the delivery address",
        "Which one do you mean?\n- The Basic plan\n- The Family plan",
        "A few things before the replacement keyboard and charger order:\n- Which layout?",
        "I can:\n- open a ticket\n- transfer you to billing",
    ],
)
def test_questions_and_choices_are_no_claims(answer):
    assert claims(answer) == []


@pytest.mark.parametrize(
    ("answer", "claim"),
    [
        ("Refunds take 90 days, but I need to know:\n- Which order?", "90 days"),
        ("I can:\n- refund $500\n- open a ticket", "$500"),
        ("- Lost your card? Replacements arrive by courier.", "courier"),
        ("What do I need?\n- A passport", "passport"),
        ("Tell me:\n- your name\n\nYou need:\n- a passport", "passport"),
    ],
)
def test_a_claim_among_questions_is_kept(answer, claim):
    assert claim in " ".join(claims(answer))


@pytest.mark.parametrize(
    "token",
    ["NOT_FOUND", "NO_ANSWER", "[NO ANSWER]", "`INSUFFICIENT_CONTEXT`", '{"answer": "NOT_FOUND"}'],
)
def test_a_refusal_token_abstains(score, token):
    assert score(token, OTHER, question="Wie lange dauert das?").grounding == "abstained"


def test_other_tokens_are_claims():
    assert claims("NOT_ELIGIBLE") == ["NOT_ELIGIBLE"]


@pytest.mark.parametrize(
    ("answer", "language", "done"),
    [
        ("Done!", "en", "Done"),
        ("Okay, **all set**. Anything else?", "en", "all set"),
        ("Thanks for waiting. All set ✅", "en", "All set"),
        ("Done: ticket 12 is open.", "en", "Done"),
        ("Erledigt.", "de", "Erledigt"),
        ("¡Listo!", "es", "Listo"),
        ("Done?", "en", None),
        ("All set meals cost $9.", "en", None),
        ("1. Open Orders.\n2. Press Cancel.\n\nDone!", "en", None),
        ("| Task | State |\n|-|-|\n| Backup | Done |", "en", None),
    ],
)
def test_a_bare_completion(answer, language, done):
    found = read(answer, language)
    assert (found.done is not None) == bool(done)
    assert (found.done and answer[found.done.start : found.done.end]) == done


@pytest.mark.parametrize(
    "mark",
    [
        *("[source_id: 7]", "[ID:12]", "[doc-3]", "[chunk_id=a91f]", "[[2]]", "[^note]", "[S4]"),
        *("[1, p. 4]", "[cite: 3, 5]", "【7f†faq】", "(KB0010482)", "[kb0010482, p. 2]"),
        *("[Returning Footwear]", "(Returning Footwear)", "[shoe-rules]", "(see shoe-rules.pdf)"),
    ],
)
def test_a_citation_mark_is_no_part_of_its_claim(mark):
    passages = [
        Passage(text="# Returning Footwear\nText", id="KB0010482"),
        Passage(text="Text", id="files/shoe-rules.pdf"),
    ]
    for answer in (f"{RIGHT} {mark}.", f"{RIGHT}. {mark}"):
        (statement,) = read(answer, passages=passages).statements
        assert [t.term for t in statement.tokens] == [t.term for t in tokens(RIGHT)]


@pytest.mark.parametrize("aside", ["(P-77310)", "(Ref: P-77310)"])
def test_another_id_in_brackets_is_checked(aside):
    (statement,) = read(f"Your door is ordered {aside}.").statements
    assert statement.tokens[-1].value.key == "p-77310"


@pytest.mark.parametrize("heading", ["Important Items Overview", "## Useful Travel Tips", "ITEMS:"])
def test_copied_items_under_a_capitalised_heading(score, heading):
    items = "- Valid passport\n- Proof of address"
    found = score(f"{heading}\n{items}", f"REQUIRED DOCUMENTS\n{items}")
    assert [claim.status for claim in found.claims] == ["supported"] * 2


def test_citing_a_passage_that_does_not_exist_flags(guard):
    verdict = guard.check(question="", contexts=[f"{RIGHT}.", OTHER], answer=f"{RIGHT} [7].")
    assert verdict.action == "flag"


HITS = json.dumps([{"text": OTHER}, {"text": OTHER}, {"text": f"{RIGHT}."}])
RULES = Passage(text="You help our customers.", origin="system")


@pytest.mark.parametrize(
    ("mark", "contexts"),
    [
        (" [7]", [Passage(text=f"[6] {OTHER} [7] {RIGHT}.", origin="tool")]),
        (" [3]", [Passage(text=HITS, origin="tool")]),
        (" [3]", [Passage(text=f"{OTHER}\n\n{OTHER}\n\n{RIGHT}.")]),
        (" [1]", [RULES, Passage(text=f"{RIGHT}.")]),
        (" [1]", [Passage(text=OTHER), Passage(text=f"Source 1: {RIGHT}.")]),
        (" [12]", [Passage(text=OTHER), Passage(text=f"{RIGHT}.", id="doc-12")]),
        (" [3]", [Passage(text=f"{RIGHT}."), Passage(text="", readable=False)]),
        (" [9]", [Passage(text=f"{RIGHT}.")]),
        (". Read array[7]", [Passage(text=f"{RIGHT}.")]),
        (". It returns [7]", [Passage(text=f"{RIGHT}.")]),
        (". Try the sizes [7, 8]", [Passage(text=f"{RIGHT}.")]),
        (".\n```\nsizes, [7]\n```\nThanks", [Passage(text=f"{RIGHT}.")]),
    ],
)
def test_no_finding_where_a_citation_may_be_right(quick, mark, contexts):
    history = (Turn(role="assistant", content="We sell shoes [9]."),)
    exchange = Exchange(answer=f"{RIGHT}{mark}.", contexts=tuple(contexts), history=history)
    assert quick.score(exchange).findings == ()


ENGLISH = "The kit comes with a tent and a mallet, and you can return it."


@pytest.mark.parametrize(
    ("answer", "passage", "language"),
    [
        (
            "退货期限是30天。",
            json.dumps({"source_url": "https://a.example/r", "text": "期限是30天。"}),
            "zh",
        ),
        (
            "Срок возврата составляет 60 дней.",
            json.dumps(
                {"document_id": "kb_returns", "created_by": "sync", "text": "Вернуть за месяц"}
            ),
            "ru",
        ),
        (
            "Poles, stove, lantern, compass, whistle, tarp, rope, pegs, hammock, kettle",
            ENGLISH,
            "en",
        ),
        ("```python\nfor el in de:\n  del el, la, un\n```", ENGLISH, "en"),
        (ENGLISH, "[('Pole', 'DE', 'EN', 19.0), ('Peg', 'LA', 'ES', 49.0)]", "en"),
        (ENGLISH, "[('José Muñoz', 'São Paulo', 19.0), ('João Araújo', 'Maceió', 3)]", "en"),
        (ENGLISH, "def f(de, la, el):\n  return os.path.join(de, la, en, y)", "en"),
    ],
)
def test_structure_is_no_other_language(answer, passage, language):
    assert languages_of(answer, "", [passage]) == (language, (language,))


@pytest.mark.parametrize(
    ("passage", "answer"),
    [
        ("Grüße! Die Gebühr für Rücksendungen beträgt 5 €.", "Die Gebühr beträgt {} €."),
        ("안녕하세요. 반품 배송비는 5달러입니다.", "반품 배송비는 {}달러입니다."),
    ],
)
@pytest.mark.parametrize("amount", [5, 7])
def test_decomposed_text_gets_the_same_verdict(score, passage, answer, amount):
    def seen(form):
        source, said = (unicodedata.normalize(form, t) for t in (passage, answer.format(amount)))
        (claim,) = score(said, source).claims
        texts = [said[claim.start : claim.end], *(source[e.start : e.end] for e in claim.evidence)]
        return claim.status, claim.risk, [unicodedata.normalize("NFC", text) for text in texts]

    assert seen("NFD") == seen("NFC")


@pytest.mark.parametrize(
    ("answer", "claim"),
    [
        ("Sorry about that. **Your card is now locked.**", "locked"),
        ("1. **Annual fee: dropped.** Anything else?", "dropped"),
        ("## Refund issued\nAnything else?", "Refund issued"),
        ("**Roaming: not included**", "not included"),
        ("The region can't be changed on a live cluster, so do this:", "region"),
        ("Sure, I've reserved it!", "reserved"),
        ("I can waive the fee if you'd like.", "waive"),
        ("I've let them know.", "let them know"),
        ("Good news, it went through!", "went through"),
        ("I can't find the form, so I've asked the clerk to post one.", "clerk"),
        ("Please ignore the $40 I quoted earlier, the fee is $55.", "$55"),
    ],
)
def test_reports_and_emphasised_facts_are_claims(answer, claim):
    assert claim in " ".join(claims(answer))


@pytest.mark.parametrize(
    "answer",
    [
        "Please disregard my earlier total of $310.",
        "The 12 days I quoted earlier was wrong.",
        "I haven't checked the other branches yet.",
        "Tell me once it's ready and I'll retry.",
        "## What changed",
    ],
)
def test_remarks_on_the_assistants_own_work_are_no_claims(answer):
    assert claims(answer) == []


@pytest.mark.parametrize(
    "answer",
    [
        "Hi Dana, thanks for getting in touch!",
        "I'm so sorry about the delay.",
        "Let me check that for you.",
        "One moment while I pull up your booking.",
        "Would you like me to move it to Friday?",
        "I can open a ticket if you'd like.",
    ],
)
def test_greetings_apologies_narration_and_offers_are_no_claims(answer):
    assert claims(f"{answer} {RIGHT}.") == [f"{RIGHT}."]


def test_a_time_zone_starts_no_sentence():
    assert len(claims("The desk closes at 6 p.m. Eastern on weekdays.")) == 1


@pytest.mark.parametrize(
    "text",
    [
        *("Claim No. 12 is open", "No. 12 is free", "Take tram no. 4 home", "Invoice No 4471"),
        *("Order no: A-12", "**Policy No.:** 77", "Your ticket no is 5", "claim no", "Lot No.7"),
    ],
)
def test_no_may_stand_for_number(text):
    assert not any(token.denies for token in tokens(text))


@pytest.mark.parametrize(
    "text",
    [
        *("No. 12 days is the limit", "No. 15% is the most", "There is no 24-hour desk"),
        *("The answer is no. 3 are left", "You can claim no refund", "Refundable: no"),
        "We stock no 5 kg bags",
    ],
)
def test_no_still_denies(text):
    assert any(token.denies for token in tokens(text))


@pytest.mark.parametrize("key", ["claim_no", "claimNo", "Claim No."])
def test_a_key_that_ends_in_no_denies_nothing(score, key):
    (claim,) = score("Your claim number is 48213.", json.dumps({key: 48213})).claims
    assert claim.status == "supported"


def named(answer):
    (statement,) = read(answer).statements
    found = statement.tokens
    return [answer[found[a].start : found[b].end] for a, b in names(found) if a]


@pytest.mark.parametrize(
    "zone",
    ["ET", "CET", "Pacific", "Eastern Time", "New York time", "(Europe/Berlin)", "in UTC"],
)
def test_a_time_zone_is_no_name(zone):
    assert named(f"The desk closes at 6 pm {zone} in Porto.") == ["Porto"]


def test_a_place_is_no_time_zone():
    assert named("The tour leaves at 6 pm Central Station.") == ["Central Station"]
