"""The fitted weights, and what they change in the reading of an answer."""

from importlib.resources import files

import pytest

from rag_guard.scorers.text.claims import ParsedAnswer
from rag_guard.scorers.text.lexicon import languages, lexicon
from rag_guard.scorers.text.speech_acts import classifier


def read(text, language="en"):
    answer = ParsedAnswer(text, {}, lexicon(language))
    return [text[s.start : s.end] for s in answer.statements], answer.abstains


def non_claim(text, language):
    return [
        statement.non_claim for statement in ParsedAnswer(text, {}, lexicon(language)).statements
    ]


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en", "Here's the role in a nutshell."),
        ("en", "I understand that this is annoying."),
        ("nl", "Wat balen, zeg!"),
        ("ko", "많이 놀라셨겠어요."),
    ],
)
def test_talk_in_a_wording_that_no_table_lists(language, text):
    assert read(text, language) == ([], False)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en", "Towing capacity isn't in the sections of the manual that I was given."),
        ("en", "The documentation I retrieved covers alerts and logs, but says nothing about SSO."),
        ("en", "The sources cover check-in and parking, but not laundry."),
        ("de", "Im Kontext wird nicht erwähnt, ob der Garten beleuchtet ist."),
        ("ru", "Не могу подтвердить, пускают ли туда с коляской."),
    ],
)
def test_refusals(language, text):
    assert read(text, language) == ([], True)


@pytest.mark.parametrize(
    ("language", "text", "claim"),
    [
        ("en", "I understand that the sauna is free for guests.", "the sauna is free for guests."),
        ("en", "I can't find the fee, the deposit is refundable.", "the deposit is refundable."),
        ("en", "Towels are free, but the sources don't mention robes.", "Towels are free"),
        ("en", "Enjoy free bike rental at the lodge.", "Enjoy free bike rental at the lodge."),
        ("es", "No tengo ese dato, el garaje cierra de noche.", "el garaje cierra de noche."),
        ("zh", "资料里没有提到，会员可以免费停车。", "会员可以免费停车。"),
    ],
)
def test_a_claim_beside_talk_stays(language, text, claim):
    assert read(text, language)[0] == [claim]


def test_a_claim_after_a_refusal_is_no_referral():
    claim = "The passage recommends sanding the panels with fine paper, which can help paint stick."
    assert read(f"The sources don't mention primer. {claim}") == ([claim], True)


def test_a_list_item_is_no_compliment():
    assert read("- Lovely views!\n- Friendly staff")[0] == ["Lovely views!", "Friendly staff"]


def test_talk_with_a_value_stays_a_claim():
    assert read("Veel plezier met je 20 euro korting!", "nl")[0]


def test_a_statement_carries_its_chance_of_being_talk():
    chatty, plain = non_claim(
        "Your tomatoes are in luck! The hose ban exempts vegetable plots.", "en"
    )
    assert 0 < plain < 0.1 < chatty < 1


def test_no_chance_without_weights():
    assert classifier("fi") is None
    assert non_claim("Sauna on lämmin iltaisin.", "fi") == [0]


def test_every_file_of_weights_is_of_a_known_language_and_loads():
    codes = [
        path.name[:2] for path in (files("rag_guard.scorers.text") / "speech_act_weights").iterdir()
    ]
    assert "en" in codes
    assert set(codes) <= set(languages())
    assert all(0 < classifier(code).chances("", []).non_claim < 1 for code in codes)
