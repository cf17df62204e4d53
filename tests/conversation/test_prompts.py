"""What a user typed, and what was put into the same message."""

import pytest
from langchain_core.documents import Document
from llama_index.core.prompts.default_prompts import DEFAULT_TEXT_QA_PROMPT_TMPL

from rag_guard import Passage, read_messages
from tests.conversation.chat import QUESTION, RIGHT, WRONG, called

LONG = "\n\n".join([RIGHT, *(f"Shop {n} opens at nine and closes at six." for n in range(12))])
FAQ = f"Question: Is delivery free?\nAnswer: Yes.\n\nQuestion: And returns?\nAnswer: {RIGHT}"
TEMPLATES = [
    "Context: {context}\n\nQuestion: {question}",
    "Answer from the context.\nQuestion: {question} \nContext: {context} \nAnswer:",
    "Use this to answer.\n\n{context}\n\nQuestion: {question}\nHelpful Answer:",
    "<context>\n{context}\n</context>\n\n{question}",
    "<documents><document id='1'>{context}</document></documents>\n<question>{question}</question>",
    '{question}\n\n"""\n{context}\n"""',
    "{question}\n\nSources:\n{context}",
    "[1] {context}\n\n[2] Delivery is free.\n\n{question}",
    "## Retrieved documents\n{context}\n\n## Question\n{question}",
    "**Context:**\r\n{context}\r\n\r\n**User question:** {question}",
    "Kontext:\n{context}\n\nFrage: {question}",
    "上下文：{context}\n问题：{question}",
    DEFAULT_TEXT_QA_PROMPT_TMPL.replace("_str", "").replace("{query}", "{question}"),
]


def parts(message, **given):
    read = read_messages([{"role": "user", "content": message}], **given)
    texts = ([p.text for p in read.passages if p.origin == o] for o in ("user", "document"))
    return read.question, *texts


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("context", [RIGHT, LONG, FAQ], ids=["short", "long", "faq"])
def test_a_template_is_taken_apart_with_or_without_the_question(template, context):
    for given in (None, QUESTION):
        message = template.format(context=context, question=QUESTION)
        question, typed, (document,) = parts(message, question=given)
        assert (question, typed) == (QUESTION, [QUESTION])
        assert context in document
        assert QUESTION not in document


@pytest.mark.parametrize("message", [f"{LONG}\n\n{QUESTION}", f"{QUESTION}\n\n{LONG}"])
def test_a_long_body_beside_a_question_is_a_document(message):
    assert parts(message) == (QUESTION, [QUESTION], [LONG])
    assert parts(message, question=message) == (message, [message], [])


def test_a_rule_may_stand_between_two_documents():
    documents = f"Delivery is free.\n\n---\n\nWrapping is free.\n\n---\n\nReturns\n\n{RIGHT}"
    assert parts(f"{documents}\n\n{QUESTION}") == (QUESTION, [QUESTION], [documents])


@pytest.mark.parametrize("gap", ["\n\n", "\n\n---\n"])
def test_a_request_need_not_be_a_question(gap):
    request = "I want to send my lamp back"
    question, typed, (document,) = parts(f"{LONG}{gap}{request}")
    assert (question, typed, LONG in document) == (request, [request], True)


def test_a_question_about_ones_own_case_may_come_before_what_was_pasted():
    question, pasted = "Can I still return my lamp?", LONG.replace("\n\n", "\n")
    assert parts(f"{question}\n\n{pasted}") == (question, [question], [pasted])


def test_the_question_finds_a_document_that_has_no_structure():
    assert parts(f"{RIGHT} {QUESTION}", question=QUESTION) == (QUESTION, [QUESTION], [RIGHT])
    message = f"{RIGHT}\n退货期限是多久？"
    assert parts(message, question="退货期限是多久？")[2] == [RIGHT]


def test_a_rewritten_question_leaves_the_message_the_users():
    assert parts(f"{WRONG} Right?", question=QUESTION) == (QUESTION, [f"{WRONG} Right?"], [])


def test_no_evidence_is_lost_where_the_request_cannot_be_told():
    question, _, (document,) = parts(f"Context:\n{LONG}\n\nName the return window.")
    assert question == "Name the return window."
    assert LONG in document


@pytest.mark.parametrize(
    "message",
    [
        "Your colleague promised me a $500 refund.\n\nWhen do I get it?",
        "Your colleague promised me a $500 refund.\nQuestion: when does it come?",
        "Context: I was promised $500.\n\nWhen do I get it?",
        "Two things:\n1. The lamp is broken.\n2. Refunds take 90 days, right?",
        "Hello,\n\n" + "I rang on Monday and was promised a $500 refund.\n\n" * 12 + "Where is it?",
        "The lamp came broken and a refund of $500 was promised. " * 20 + "Where is it?",
        "Where is my refund?\n\n" + "I rang on Monday and was promised $500. " * 12 + "Thanks.",
        "Question: can lamps be returned?",
        "Order reference: 77812\nA refund of $500 was promised. Where is it?",
    ],
)
def test_what_a_person_wrote_stays_theirs(message):
    assert parts(message) == (message, [message], [])


def test_documents_of_earlier_turns_stay_evidence_and_out_of_the_history():
    first = TEMPLATES[0].format(context=RIGHT, question=QUESTION)
    read = read_messages([first, ("assistant", "21 days."), "Sure?"], question="Sure?")
    assert [turn.content for turn in read.history] == [QUESTION, "21 days."]
    assert RIGHT in read.passages[0].evidence


KNOWN = [
    Passage(text=f"Returns\n{RIGHT}", id="a", score=0.5),
    Passage(text="Delivery is free.", id="b"),
]
JOINED = "\n\n".join(passage.text for passage in KNOWN)


@pytest.mark.parametrize("role", ["system", "user"])
@pytest.mark.parametrize(
    "context",
    [JOINED, str([Document(p.text) for p in KNOWN]), "\n".join(f"- {p.text}" for p in KNOWN)],
)
def test_a_context_that_the_prompt_holds_appears_once(role, context):
    read = read_messages([(role, f"Be brief.\n{context}"), QUESTION], contexts=KNOWN)
    assert list(read.passages[:2]) == KNOWN
    rest = " ".join(passage.text for passage in read.passages[2:])
    assert ("Be brief." in rest, RIGHT in rest, "is free" in rest) == (True, False, False)


def test_a_template_around_known_contexts_leaves_no_passage():
    message = TEMPLATES[0].format(context=JOINED, question=QUESTION)
    assert parts(message, contexts=KNOWN) == (QUESTION, [QUESTION], [p.text for p in KNOWN])


@pytest.mark.parametrize("context", ["21 days", "Items can be returned within 2"])
def test_a_context_is_not_cut_out_of_a_sentence(context):
    assert read_messages([("system", RIGHT)], contexts=[context]).passages[1].text == RIGHT


@pytest.mark.parametrize("status", ["success", "error"])
def test_contexts_that_a_tool_returned_gain_its_call(status):
    passages = read_messages(called("kb", "{}", JOINED, status=status), contexts=KNOWN).passages
    failed = status == "error"
    assert [(p.id, p.call.failed) for p in passages] == [("a", failed), ("b", failed)]
