"""`GuardedQueryEngine` around one engine."""

import copy
import json
import subprocess
import sys

import pytest
from llama_index.core import PromptTemplate, QueryBundle
from llama_index.core.base.response.schema import PydanticResponse, Response
from llama_index.core.chat_engine import ContextChatEngine
from llama_index.core.query_engine import CitationQueryEngine, CustomQueryEngine
from llama_index.core.schema import NodeWithScore, TextNode
from pydantic import BaseModel, TypeAdapter

from rag_guard import AnswerBlocked
from rag_guard_llamaindex import GuardedChatEngine, GuardedQueryEngine, check_options
from tests.llamaindex import kit
from tests.llamaindex.kit import (
    BAD,
    GOOD,
    QUESTION,
    SHIPPING,
    engine,
    everything_in,
    record_of,
    sources,
)


class Policy(BaseModel):
    summary: str


class Custom(CustomQueryEngine):
    answer: object

    def custom_query(self, query_str):
        return self.answer(query_str)


def policy(text):
    return json.dumps({"summary": text})


async def test_a_supported_answer_is_served_with_its_record(guard, ask):
    told = []
    response = await ask(GuardedQueryEngine(engine(GOOD), guard, on_verdict=told.append), QUESTION)
    assert type(response) is Response
    assert str(response) == GOOD
    assert response.metadata == {"refunds": {}, "shipping": {}, "rag_guard": told[0]}
    record = record_of(guard, response)
    assert (record.action, record.question) == ("pass", QUESTION)
    assert [(p.id, p.score) for p in sources(record)] == [("refunds", 0.75), ("shipping", 0.5)]
    pipeline = record.pipeline
    [hop] = pipeline.hops
    assert (hop.query, [d.id for d in hop.documents]) == (QUESTION, ["refunds", "shipping"])
    assert (pipeline.model, pipeline.input_tokens, pipeline.output_tokens) == ("scripted-1", 100, 7)
    assert 0 < pipeline.retrieval_ms < pipeline.retrieval_ms + pipeline.generation_ms
    assert pipeline.retrieval_ms + pipeline.generation_ms < pipeline.total_ms


async def test_a_blocked_answer_is_nowhere_in_the_response(guard, ask, fallback):
    inner = kit.index().as_query_engine(llm=kit.model(BAD))
    response = await ask(GuardedQueryEngine(inner, guard), QUESTION)
    assert str(response) == fallback
    assert len(response.source_nodes) == 2
    assert "60 days" not in everything_in(response)
    assert record_of(guard, response).answer == BAD


async def test_raise_trim_and_observe(make_guard, ask):
    def guarded(**settings):
        return GuardedQueryEngine(engine(f"{SHIPPING} {BAD}"), make_guard(**settings))

    with pytest.raises(AnswerBlocked):
        await ask(guarded(on_block="raise"), QUESTION)
    assert str(await ask(guarded(on_block="trim"), QUESTION)).strip() == SHIPPING
    observed = await ask(guarded(mode="observe"), QUESTION)
    assert BAD in str(observed)
    assert observed.metadata["rag_guard"].action == "block"


async def test_retry_names_the_claim_and_does_not_retrieve_again(make_guard, ask):
    invented = "For a refund, write to refunds@lamps.shop."
    guard, inner = make_guard(on_block="retry"), engine(invented, GOOD)
    response = await ask(GuardedQueryEngine(inner, guard), QUESTION + " {context_str}")
    assert (str(response), response.metadata["rag_guard"].served) == (GOOD, "repaired")
    assert invented in kit.Settings.llm.prompts[1]
    assert "Items must be unused" in kit.Settings.llm.prompts[1]
    assert inner.retriever.calls == 1
    assert [each.stage for each in record_of(guard, response).assessments] == ["inline", "repair"]


@pytest.mark.parametrize("second", [BAD, ConnectionError()])
async def test_a_failed_retry_falls_back(make_guard, ask, fallback, second):
    guarded = GuardedQueryEngine(engine(BAD, second), make_guard(on_block="retry"))
    assert str(await ask(guarded, QUESTION)) == fallback


async def test_a_structured_answer_keeps_its_type(guard, ask):
    guarded = GuardedQueryEngine(engine(policy(GOOD), output_cls=Policy), guard)
    response = await ask(guarded, QUESTION)
    assert type(response) is PydanticResponse
    assert (response.summary, response.metadata["rag_guard"].action) == (GOOD, "pass")


@pytest.mark.parametrize("on_block", ["fallback", "trim"])
async def test_a_blocked_object_is_gone(make_guard, ask, fallback, on_block):
    inner = engine(policy(f"{SHIPPING} {BAD}"), output_cls=Policy)
    response = await ask(GuardedQueryEngine(inner, make_guard(on_block=on_block)), QUESTION)
    assert isinstance(response, PydanticResponse)
    assert response.response is response.summary is None
    assert str(response) == str(response.get_response()) == fallback
    assert "60 days" not in everything_in(response)


async def test_a_retried_object_is_an_object(make_guard, ask):
    inner = engine(policy(BAD), policy(GOOD), output_cls=Policy)
    response = await ask(GuardedQueryEngine(inner, make_guard(on_block="retry")), QUESTION)
    assert response.response == Policy(summary=GOOD)


async def test_no_nodes_is_an_abstention(guard, ask):
    response = await ask(GuardedQueryEngine(engine(BAD, found=[]), guard), QUESTION)
    assert str(response) == "Empty Response"
    record = record_of(guard, response)
    assert (record.action, record.grounding, sources(record)) == ("pass", "abstained", ())


@pytest.mark.parametrize(("hidden", "action"), [([], "pass"), (["note"], "block")])
def test_metadata_counts_only_where_the_model_saw_it(guard, hidden, action):
    text = "The refund window is 30 days."
    about = {"note": "For a refund, write to refunds@lamps.shop."}
    node = TextNode(text=text, metadata=about, excluded_llm_metadata_keys=hidden)
    inner = engine(about["note"], found=[NodeWithScore(node=node)])
    record = record_of(guard, GuardedQueryEngine(inner, guard).query(QUESTION))
    assert record.action == action
    assert (about["note"] in record.contexts[0].text) == (not hidden)
    assert record.metadata == {}


def test_sources_are_a_superset_of_a_truncated_prompt(guard):
    found = kit.nodes({"long": "Our shop sells lamps. " * 2000, "refunds": GOOD})
    inner = engine(GOOD, found=found, response_mode="simple_summarize")
    record = record_of(guard, GuardedQueryEngine(inner, guard).query(QUESTION))
    assert record.contexts[0].text not in kit.Settings.llm.prompts[0]
    assert (record.action, len(sources(record))) == ("pass", 2)


def test_prompts_keep_their_keys(guard):
    inner = engine(GOOD)
    guarded = GuardedQueryEngine(inner, guard)
    assert guarded.get_prompts().keys() == inner.get_prompts().keys()
    template = PromptTemplate("Be brief. {context_str} {query_str}")
    guarded.update_prompts({"response_synthesizer:text_qa_template": template})
    guarded.query(QUESTION)
    assert kit.Settings.llm.prompts[0].startswith("Be brief.")


async def test_retrieve_is_passed_on_and_synthesize_is_guarded(guard, ask, fallback):
    guarded, query = GuardedQueryEngine(engine(BAD), guard), QueryBundle(QUESTION)
    nodes = await ask(guarded, query, "retrieve")
    assert [node.node_id for node in nodes] == ["refunds", "shipping"]
    response = await ask(guarded, query, "synthesize", nodes=nodes)
    assert (str(response), record_of(guard, response).question) == (fallback, QUESTION)


def test_copies_and_derived_engines_stay_guarded(guard, fallback):
    guarded = GuardedQueryEngine(engine(BAD), guard)
    for twin in (copy.copy(guarded), copy.deepcopy(guarded), guarded.with_retriever(kit.Shelf())):
        assert isinstance(twin, GuardedQueryEngine)
        assert str(twin.query(QUESTION)) == fallback


def test_a_citation_engine(guard):
    kit.model("The refund window is 30 days [1].")
    response = GuardedQueryEngine(CitationQueryEngine(kit.Shelf()), guard).query(QUESTION)
    assert response.metadata["rag_guard"].action == "pass"


@pytest.mark.parametrize(("answer", "action"), [(GOOD, "pass"), (BAD, "block")])
async def test_a_custom_engine_is_checked_against_what_it_retrieved(guard, ask, answer, action):
    inner = Custom(answer=lambda query: kit.Shelf().retrieve(query) and answer)
    record = record_of(guard, await ask(GuardedQueryEngine(inner, guard), QUESTION))
    assert (record.action, len(sources(record))) == (action, 2)


def test_an_engine_without_sources_says_so_once_and_takes_a_function(guard, fallback, caplog):
    inner = Custom(answer=lambda _: BAD)
    guarded = GuardedQueryEngine(inner, guard)
    for _ in range(2):
        verdict = guarded.query(QUESTION).metadata["rag_guard"]
        assert (verdict.action, verdict.grounding) == ("flag", "unchecked")
    assert caplog.text.count("contexts=") == 1
    told = GuardedQueryEngine(inner, guard, contexts=lambda _: [GOOD])
    assert str(told.query(QUESTION)) == fallback


def test_a_cached_response_is_left_alone_and_its_metadata_does_not_leak(guard):
    cached = Response(BAD, kit.nodes(), {"raw": {"text": BAD}, "table": "policies"})
    response = GuardedQueryEngine(Custom(answer=lambda _: cached), guard).query(QUESTION)
    assert response.metadata.keys() == {"table", "rag_guard"}
    assert (cached.response, cached.metadata.keys()) == (BAD, {"raw", "table"})


def test_an_unknown_response_is_unchecked(make_guard, fallback):
    inner, told = Custom(answer=lambda _: {"answer": BAD}), []
    served = GuardedQueryEngine(inner, make_guard(), on_verdict=told.append).query(QUESTION)
    assert (served, told[0].cause) == ({"answer": BAD}, "the engine returned a dict")
    strict = GuardedQueryEngine(inner, make_guard(on_unchecked="block"))
    assert str(strict.query(QUESTION)) == fallback


async def test_the_engines_error_passes_and_a_hooks_does_not(guard, ask):
    error = ConnectionError("the model is down")
    with pytest.raises(ConnectionError) as raised:
        await ask(GuardedQueryEngine(engine(error), guard), QUESTION)
    assert raised.value is error
    broken = GuardedQueryEngine(engine(GOOD), guard, on_verdict=lambda _: 1 / 0, contexts=int)
    response = await ask(broken, QUESTION)
    assert str(response) == GOOD
    assert response.metadata["rag_guard"].cause == "reading the response raised TypeError"


async def test_options_for_one_request(guard, ask):
    guarded = GuardedQueryEngine(engine(GOOD), guard, tags=["shop"], user_id="nobody")
    with check_options(user_id="u1", session_id="s1"), check_options(id="r1", tags="eu"):
        await ask(guarded, QUESTION)
    record = guard.get("r1")
    assert (record.user_id, record.session_id, record.tags) == ("u1", "s1", ("shop", "eu"))
    later = record_of(guard, await ask(guarded, QUESTION))
    assert (later.user_id, later.tags) == ("nobody", ("shop",))


def test_wrong_arguments_name_the_fix(guard):
    with pytest.raises(TypeError, match="GuardedChatEngine"):
        GuardedQueryEngine(kit.index().as_chat_engine(), guard)
    with pytest.raises(TypeError, match="GuardedQueryEngine"):
        GuardedChatEngine(engine(GOOD), guard)
    with pytest.raises(TypeError, match="user"):
        GuardedQueryEngine(engine(GOOD), guard, user="u1")
    with pytest.raises(TypeError, match="must be a Guard"):
        GuardedQueryEngine(engine(GOOD), None)


def test_importing_starts_no_thread_and_changes_no_setting():
    program = """
import threading
from llama_index.core import Settings
def state():
    return threading.enumerate(), {**vars(Settings)}
before = state()
import rag_guard_llamaindex
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("chats", [False, True])
async def test_a_response_that_is_sent_whole_quotes_no_blocked_claim(guard, read, chats, streams):
    if chats:
        inner = ContextChatEngine.from_defaults(kit.Shelf(), llm=kit.model(BAD))
        chat = GuardedChatEngine(inner, guard)
        response = (chat.stream_chat if streams else chat.chat)(QUESTION)
    else:
        response = GuardedQueryEngine(engine(BAD, streaming=streams), guard).query(QUESTION)
    if streams:
        await read(response)
    sent = TypeAdapter(dict).dump_json(response.metadata).decode()
    assert '"block"' in sent and "60 days" not in sent + repr(response)
    assert response.metadata["rag_guard"].claims[0].text == BAD
