"""The question, the passages and the answer are found, and only the answer is replaced."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import itemgetter

import pytest
from langchain_classic.chains import (
    ConversationalRetrievalChain,
    RetrievalQA,
    create_history_aware_retriever,
    create_retrieval_chain,
)
from langchain_classic.chains.combine_documents import create_stuff_documents_chain
from langchain_classic.retrievers import (
    ContextualCompressionRetriever,
    EnsembleRetriever,
    MultiQueryRetriever,
)
from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser, StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from pydantic import BaseModel

from rag_guard import AnswerBlocked
from rag_guard_langchain import GuardCallbackHandler, GuardedRunnable
from tests.langchain import kit
from tests.langchain.kit import BAD, FALLBACK, GOOD, QUESTION, WAYS, Retriever, chain, model, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

STUFF = ChatPromptTemplate.from_template("{context} {input}")


def retrieval_chain(llm):
    return create_retrieval_chain(Retriever(), create_stuff_documents_chain(llm, STUFF))


def retrieval_qa(llm, **options):
    return RetrievalQA.from_chain_type(llm, retriever=Retriever(), **options)


def conversational(llm):
    return ConversationalRetrievalChain.from_llm(llm, Retriever())


@pytest.fixture(params=["callback", "wrapper"])
def record_of(request, guard, verdicts):
    def record_of(runnable, given=QUESTION, **options):
        options["on_verdict"] = verdicts.append
        if request.param == "wrapper":
            GuardedRunnable(runnable, guard, **options).invoke(given)
        else:
            runnable.invoke(given, {"callbacks": [GuardCallbackHandler(guard, **options)]})
        [verdict] = verdicts
        return guard.get(verdict.id)

    return record_of


def texts(record):
    return [passage.text for passage in kit.sources(record)]


@pytest.mark.parametrize(
    ("way", "answer"), [("invoke", GOOD), ("astream", GOOD), *((way, BAD) for way in WAYS)]
)
@pytest.mark.parametrize(
    ("make", "given", "key"),
    [
        (retrieval_chain, {"input": QUESTION}, "answer"),
        (retrieval_qa, {"query": QUESTION}, "result"),
        (conversational, {"question": QUESTION, "chat_history": []}, "answer"),
    ],
)
def test_known_chains(guard, verdicts, make, given, key, answer, way):
    guarded = GuardedRunnable(make(model(answer)), guard, on_verdict=verdicts.append)
    expected = {**make(model(answer)).invoke(given), key: GOOD if answer == GOOD else FALLBACK}
    assert run(guarded, way, given) == expected
    record = guard.get(verdicts[0].id)
    assert (record.question, record.answer) == (QUESTION, answer)
    assert [passage.id for passage in record.contexts if passage.id] == ["refunds", "shipping"]


def test_a_rewritten_query_is_not_the_answer(record_of):
    llm = model("refunds in 99 days", GOOD)
    retriever = create_history_aware_retriever(
        llm, Retriever(), ChatPromptTemplate.from_template("{input}")
    )
    runnable = create_retrieval_chain(retriever, create_stuff_documents_chain(llm, STUFF))
    history = [("human", "Hello"), ("ai", "Hi")]
    record = record_of(runnable, {"input": QUESTION, "chat_history": history})
    assert (record.answer, record.action, record.question) == (GOOD, "pass", QUESTION)
    assert [hop.query for hop in record.pipeline.hops] == ["refunds in 99 days"]
    assert [turn.role for turn in record.history] == ["user", "assistant"]


def test_history_as_pairs(record_of):
    given = {"question": QUESTION, "chat_history": [("Hello", "Hi")]}
    record = record_of(conversational(model(QUESTION, GOOD)), given)
    assert [(t.role, t.content) for t in record.history] == [("user", "Hello"), ("assistant", "Hi")]


class First(BaseDocumentCompressor):
    def compress_documents(self, documents, query, callbacks=None):
        return documents[:1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ContextualCompressionRetriever(base_compressor=First(), base_retriever=Retriever()),
        lambda: EnsembleRetriever(retrievers=[Retriever(found=[kit.REFUNDS])] * 2),
        lambda: MultiQueryRetriever.from_llm(Retriever(found=[kit.REFUNDS]), model("a\nb 77")),
    ],
)
def test_only_the_outermost_retriever_counts(record_of, make):
    record = record_of(chain(model(GOOD), make()))
    [hop] = record.pipeline.hops
    assert (hop.query, [(d.id, d.score) for d in hop.documents]) == (QUESTION, [("refunds", 0.9)])
    assert texts(record) == [GOOD]


@pytest.mark.parametrize("variable", ["context", "snippets"])
def test_a_document_that_was_filtered_out_supports_nothing(record_of, variable):
    prompt = ChatPromptTemplate.from_template(f"{{{variable}}}")
    first = Retriever() | (lambda documents: documents[0].page_content)
    record = record_of({variable: first} | prompt | model("Shipping takes 5 days."))
    assert (texts(record), record.action) == ([GOOD], "block")


def test_escaped_documents_are_still_found_in_the_prompt(record_of):
    odd = Document('Café "A"\nopens at 9.')
    dumped = Retriever(found=[kit.REFUNDS, odd]) | (
        lambda d: json.dumps([x.page_content for x in d])
    )
    record = record_of({"x": dumped} | ChatPromptTemplate.from_template("{x}") | model("At 9."))
    assert texts(record)[:2] == [GOOD, odd.page_content]


@pytest.mark.parametrize("variable", ["context", "snippets"])
def test_what_the_prompt_adds_to_the_documents_is_evidence(record_of, variable):
    context = Retriever() | (lambda documents: f"Updated in 2024:\n{kit.joined(documents)}")
    prompt = ChatPromptTemplate.from_template(f"{{{variable}}}")
    assert record_of({variable: context} | prompt | model("It dates from 2024.")).action == "pass"


def test_a_models_summary_is_no_evidence(record_of):
    summary = Retriever() | kit.joined | model(BAD) | StrOutputParser()
    inputs = {"context": summary, "question": RunnablePassthrough()}
    assert record_of(inputs | kit.PROMPT | model(BAD)).action == "block"


def test_a_direct_search_is_read_from_the_prompt(record_of):
    record = record_of(chain(model(BAD), RunnableLambda(lambda _: [kit.REFUNDS])))
    assert (texts(record), record.action) == ([GOOD], "block")


def test_nothing_retrieved(record_of):
    record = record_of(chain(model(GOOD), Retriever(found=[])))
    assert (texts(record), record.grounding) == ([], "unsupported")


def test_a_retriever_that_tells_no_callback(record_of):
    def answer(question):
        with ThreadPoolExecutor() as pool:
            return model(GOOD).invoke(
                kit.joined(pool.submit(Retriever().invoke, question).result())
            )

    assert record_of(RunnableLambda(answer)).grounding == "supported"


def test_not_captured(record_of, caplog):
    record = record_of(RunnableLambda(lambda _: GOOD))
    assert (record.contexts, record.grounding, record.action) == (None, "unchecked", "flag")
    assert "contexts=" in caplog.text


def test_constructor_callbacks_of_a_classic_chain(guard, verdicts):
    handler = GuardCallbackHandler(guard, on_verdict=verdicts.append)
    retrieval_qa(model(BAD), callbacks=[handler]).invoke(QUESTION)
    retrieval_qa(model(BAD), callbacks=[handler], return_source_documents=True).invoke(QUESTION)
    assert [verdict.grounding for verdict in verdicts] == ["unchecked", "unsupported"]


def odd_chain(answer):
    return RunnableLambda(lambda given: {"reply": answer, "hits": [GOOD], "ask": given["ask"]})


ODD = {"ask": QUESTION, "locale": "en"}


def test_an_unknown_shape_says_so(record_of, caplog):
    record = record_of(odd_chain(BAD), ODD)
    assert (record.grounding, record.action) == ("unchecked", "flag")
    assert "answer=" in record.cause and "answer=" in caplog.text


@pytest.mark.parametrize("way", WAYS)
def test_an_unknown_shape_can_fail_closed(make_guard, way):
    with pytest.raises(AnswerBlocked):
        run(GuardedRunnable(odd_chain(BAD), make_guard(on_unchecked="block")), way, ODD)


@pytest.mark.parametrize("pick", [str, itemgetter])
def test_keys_and_functions(record_of, pick):
    options = {"question": pick("ask"), "answer": pick("reply"), "contexts": pick("hits")}
    record = record_of(odd_chain(BAD), ODD, **options)
    assert (record.question, record.answer, texts(record)) == (QUESTION, BAD, [GOOD])
    assert record.action == "block"


@pytest.mark.parametrize("pick", [str, itemgetter])
@pytest.mark.parametrize("wrong", ["answer", "contexts"])
def test_a_wrong_key_or_function_is_the_cause(record_of, pick, wrong):
    options = {"answer": "reply", "contexts": "hits", wrong: pick("missing")}
    assert f"correct {wrong}=" in record_of(odd_chain(BAD), ODD, **options).cause


def test_a_key_that_repeats_the_input_is_not_the_answer(record_of):
    runnable = RunnablePassthrough.assign(response=itemgetter("question") | chain(model(BAD)))
    assert record_of(runnable, {"question": QUESTION, "result": "pending"}).answer == BAD


def test_reasoning_is_not_checked(record_of):
    blocks = [{"type": "reasoning", "reasoning": "Is it 45?"}, {"type": "text", "text": GOOD}]
    assert record_of(kit.message_chain(model(AIMessage(blocks)))).action == "pass"


def test_think_tags_are_not_checked(record_of):
    assert record_of(chain(model(f"<think>Is it 45?</think>{GOOD}"))).action == "pass"


def test_a_refusal_block_abstains(record_of):
    record = record_of(kit.message_chain(model(AIMessage([{"type": "refusal", "refusal": "No"}]))))
    assert (record.answer, record.grounding, record.action) == ("No", "abstained", "pass")


@pytest.mark.parametrize("way", WAYS)
def test_a_tool_call_is_no_answer(guard, verdicts, way):
    guarded = GuardedRunnable(
        model(kit.calling("search", q="x")), guard, on_verdict=verdicts.append
    )
    handler = GuardCallbackHandler(guard, on_verdict=verdicts.append)
    message = run(guarded, way, QUESTION, {"callbacks": [handler]})
    assert message.tool_calls[0]["args"] == {"q": "x"} and not verdicts


@pytest.mark.parametrize("way", WAYS)
def test_a_replaced_message_keeps_nothing(guard, way):
    raw = AIMessage(
        [{"type": "reasoning", "reasoning": "fortnights?"}, {"type": "text", "text": BAD}],
        additional_kwargs={"parsed": {"a": BAD}},
        response_metadata={"logprobs": ["fortnights"]},
    )
    message = run(GuardedRunnable(kit.message_chain(model(raw)), guard), way, QUESTION)
    assert isinstance(message, AIMessage) and message.text == FALLBACK
    assert message.response_metadata["rag_guard"]["action"] == "block"
    assert not kit.leaks(message)


@dataclass(frozen=True)
class Page:
    html: str


@pytest.mark.parametrize("way", WAYS)
def test_other_keys_that_repeat_the_answer(guard, way):
    copies = {
        "loud": lambda state: state["answer"].upper(),
        "raw": lambda state: [{"message": AIMessage(state["answer"])}],
        "page": lambda state: Page(f"<p>{state['answer']}</p>"),
        "locale": lambda _: "en",
    }
    runnable = retrieval_chain(model(BAD)).assign(**copies)
    output = run(GuardedRunnable(runnable, guard), way, {"input": QUESTION})
    assert not kit.leaks(output)
    assert (output["answer"], output["locale"], type(output["page"])) == (FALLBACK, "en", Page)
    assert output["context"] == [kit.REFUNDS, kit.SHIPPING]


class Cited(BaseModel):
    answer: str
    unit: str


class Terms(BaseModel):
    days: int


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "parser", [JsonOutputParser(), PydanticOutputParser(pydantic_object=Cited)]
)
def test_a_structured_answer_falls_with_its_other_fields(guard, parser, way):
    def ask(answer, unit):
        reply = json.dumps({"answer": answer, "unit": unit})
        guarded = GuardedRunnable(kit.message_chain(model(reply)) | parser, guard)
        output = run(guarded, way, QUESTION, add=lambda chunks: list(chunks)[-1])
        assert isinstance(output, dict if type(parser) is JsonOutputParser else Cited)
        return dict(output)

    assert ask(GOOD, "days") == {"answer": GOOD, "unit": "days"}
    assert ask(BAD, "fortnights") == {"answer": FALLBACK, "unit": ""}


def test_an_output_that_holds_no_text_raises_when_blocked(guard, verdicts):
    def ask(days):
        runnable = chain(model(f'{{"days": {days}}}')) | Terms.model_validate_json
        options = {"answer": lambda terms: f"It is {terms.days} days."}
        return GuardedRunnable(runnable, guard, on_verdict=verdicts.append, **options)

    assert ask(30).invoke(QUESTION) == Terms(days=30)
    with pytest.raises(AnswerBlocked):
        ask(60).invoke(QUESTION)
    assert verdicts[-1].served == "nothing"


def test_the_guards_format_is_a_known_shape(make_guard, verdicts):
    runnable = chain(model('{"days": 30}')) | Terms.model_validate_json
    GuardedRunnable(runnable, make_guard(format=Terms), on_verdict=verdicts.append).invoke(QUESTION)
    assert (verdicts[0].grounding, verdicts[0].action) == ("supported", "pass")
