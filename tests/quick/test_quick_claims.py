"""What counts as a claim, and how it is read."""

import json

import pytest

POLICY = (
    "The return window is 30 days. Refunds are paid by Ledgerly. Sale items cannot be returned."
)


def test_a_wrong_number_is_blocked_with_its_reason_marks_and_evidence(quick, score):
    answer = "The window is 60 days."
    assessment = score(answer, POLICY)
    (claim,) = assessment.claims
    assert assessment.risk >= quick.thresholds.block_at
    assert (claim.status, claim.kind) == ("contradicted", "number")
    assert claim.reason == "says 60 days; passage 1 says 30 days"
    assert [answer[start:end] for start, end in claim.marks] == ["60 days"]
    evidence = claim.evidence[0]
    assert POLICY[evidence.start : evidence.end] == "The return window is 30 days."


@pytest.mark.parametrize("passages", [(), ("",), (" \n",)])
def test_without_passages_every_claim_is_unsupported(quick, score, passages):
    assessment = score("Returns are free. They take a week.", *passages)
    assert [claim.status for claim in assessment.claims] == ["unsupported"] * 2
    assert assessment.risk >= quick.thresholds.block_at


@pytest.mark.parametrize(
    "answer",
    [
        "I don't know.",
        "Empty Response",
        "Unable to answer based on given passages.",
        "Sorry, the documents don't mention gift wrapping. Please contact support.",
        "I looked through the manual but found nothing on that.",
        "There is no information about this in the provided context.",
        "I'm sorry, but I can't help with that.",
        "Das weiß ich leider nicht.",
        "No lo sé.",
        "Je ne sais pas.",
        "Non lo so.",
        "Não encontrei essa informação nos documentos.",
        "Dat weet ik niet.",
        "Я не знаю.",
        "Nie wiem.",
        "Bu konuda bilgim yok.",
        "我不知道。",
        "わかりません。",
        "잘 모르겠습니다.",
        "لا أعرف.",
        "मुझे नहीं पता।",
    ],
)
@pytest.mark.parametrize("passages", [(), (POLICY,)])
def test_abstentions(score, answer, passages):
    assert score(answer, *passages).grounding == "abstained"


@pytest.mark.parametrize(
    "answer",
    [
        "Hello!",
        "Hi there! How can I help you today?",
        "You're welcome! Have a great day.",
        "Thanks, Maria! Let me know if you need anything else.",
        "I'm doing well, thank you for asking!",
        "Could you tell me your order number?",
        "Hallo! Wie kann ich Ihnen helfen?",
        "Bonjour !",
        "¡Hola!",
        "Grazie!",
        "你好！",
        "こんにちは！",
    ],
)
@pytest.mark.parametrize("passages", [(), (POLICY,)])
def test_small_talk_is_no_claim(score, answer, passages):
    assert score(answer, *passages).grounding == "no_claims"


@pytest.mark.parametrize(
    "answer",
    [
        "I don't know the fee, but it is usually $15.",
        "I don't know the fee. Couriers collect parcels from your doorstep overnight.",
        "Although the documents don't mention it, the fee is $15.",
        "Thanks for asking, the window is 60 days!",
        "The window is 60 days, is there anything else?",
    ],
)
def test_a_claim_beside_a_refusal_or_pleasantry_is_checked(score, answer):
    assert score(answer, POLICY).grounding == "unsupported"


def test_a_denial_about_the_product_is_no_abstention(score):
    warranty = "The warranty covers water damage."
    assert score("The warranty does not cover water damage.", warranty).grounding == "unsupported"


@pytest.mark.parametrize(
    ("question", "right", "wrong"),
    [
        ("Who pays refunds?", "Ledgerly", "Paywell"),
        ("How long is the return window?", "30 days.", "Two weeks."),
        ("Can sale items be returned?", "No.", "Yes."),
    ],
)
def test_a_short_answer_is_read_with_its_question(score, question, right, wrong):
    assert score(right, POLICY, question=question).grounding == "supported"
    assert score(wrong, POLICY, question=question).grounding == "unsupported"


@pytest.mark.parametrize(
    ("answer", "grounding"),
    [("showmanship", "undecided"), ("12%", "unsupported"), ("Ledgerly", "unsupported")],
)
def test_a_bare_answer_needs_a_passage_that_holds_it(score, answer, grounding):
    assessment = score(answer, "Glaciers move slowly downhill.", question="What won the award?")
    assert assessment.grounding == grounding


def test_a_list_item_keeps_the_subject_of_its_lead_in(quick, score, exchange):
    plans = "The Basic plan costs $10 and has 2 seats. The Pro plan costs $25 and has 9 seats."
    answer = "The Basic plan:\n\n1. costs **$10** [1]\n2. has 2 seats"
    readings = quick.analyse(exchange(answer, plans)).readings
    assert [r.text for r in readings] == [
        "The Basic plan: costs $10",
        "The Basic plan: has 2 seats",
    ]
    assert score(answer, plans).grounding == "supported"
    assert score(answer.replace("$10", "$25"), plans).claims[0].faulty


def test_readings_say_what_is_proven(quick, exchange):
    answer = "The window is 60 days. Refunds are paid by Ledgerly."
    wrong, right = quick.analyse(exchange(answer, POLICY)).readings
    assert (wrong.grade.proven, right.grade.proven) == (True, False)


def test_json_answers_are_checked(score):
    answer = {"return_window_days": 30, "refunds_paid_by": "Ledgerly", "confidence": 0.93}
    assert score(json.dumps(answer), POLICY).grounding == "supported"
    assert score(json.dumps(answer | {"return_window_days": 45}), POLICY).grounding == "unsupported"


def test_escaped_json_keeps_its_offsets(score):
    passage = json.dumps({"café": "Crème brûlée", "size": "large", "price": "€7"})
    answer = json.dumps({"dish": "Crème brûlée", "price": "€9"})
    (fault,) = [claim for claim in score(answer, passage).claims if claim.faulty]
    assert [answer[start:end] for start, end in fault.marks] == ["\\u20ac9"]
    assert passage[fault.evidence[0].start : fault.evidence[0].end] == '"price": "\\u20ac7"'


def test_code_blocks_are_checked(score):
    docs = "Run `vault sync --dry-run` to preview the changes."
    assert score("```sh\nvault sync --dry-run\n```", docs).grounding == "undecided"
    assert score("```sh\nvault sync --no-write\n```", docs).grounding == "unsupported"


@pytest.mark.parametrize(
    ("mark", "messages"),
    [
        ("[1]", []),
        ("[2]", ["cites passage 2 for what passage 1 says"]),
        ("[7]", ["cites passage 7, but 2 were retrieved"]),
    ],
)
def test_bad_citations_are_findings(score, mark, messages):
    assessment = score(f"The return window is 30 days {mark}.", POLICY, "Shipping is by rail.")
    assert [finding.message for finding in assessment.findings] == messages
    assert assessment.grounding == "supported"


def test_relevancy(score):
    question = "How long is the return window?"
    direct, beside = (score(a, POLICY, question=question) for a in ("30 days.", "Ledgerly."))
    assert direct.relevancy_method == "words"
    assert direct.relevancy > beside.relevancy
    assert score("30 days.", POLICY).relevancy is None


def test_across_languages_only_values_are_checked(quick, score):
    right = score("Sie können die Ware innerhalb von 30 Tagen an uns zurückgeben.", POLICY)
    assert (right.grounding, right.cause) == ("undecided", None)
    assert right.claims[0].reason == "it may rest on a source in another language"
    wrong = score("Sie können die Ware innerhalb von 60 Tagen an uns zurückgeben.", POLICY)
    assert quick.thresholds.flag_at <= wrong.risk < quick.thresholds.block_at


def test_a_language_without_a_table(score):
    passage = (
        "Tiketi ya basi inagharimu shilingi 500 kwa safari moja. Watoto husafiri bure kila siku."
    )
    assert score("Tiketi ya basi inagharimu shilingi 500.", passage).grounding == "supported"
    assert score("Tiketi ya basi inagharimu shilingi 800.", passage).grounding == "unsupported"
