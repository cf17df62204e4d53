"""Engines made of engines, with the guard outside or inside."""

import pytest
from llama_index.core import QueryBundle, SummaryIndex
from llama_index.core.chat_engine import CondenseQuestionChatEngine
from llama_index.core.query_engine import (
    MultiStepQueryEngine,
    RetrieverQueryEngine,
)
from llama_index.core.retrievers import QueryFusionRetriever, RecursiveRetriever
from llama_index.core.schema import IndexNode, NodeWithScore

from rag_guard_llamaindex import GuardedQueryEngine, check_options
from tests.llamaindex import kit
from tests.llamaindex.kit import (
    BAD,
    GOOD,
    QUESTION,
    SHIPPING,
    engine,
    everything_in,
    record_of,
    router,
    sources,
    sub_questions,
    tool,
)


async def test_a_sub_answer_does_not_support_itself(guard, ask, fallback):
    response = await ask(GuardedQueryEngine(sub_questions(engine(BAD), BAD), guard), QUESTION)
    assert str(response) == fallback
    assert "60 days" not in everything_in(response)
    record = record_of(guard, response)
    assert [passage.id for passage in sources(record)] == ["refunds", "shipping"]
    assert {hop.query for hop in record.pipeline.hops} == {"Refunds?", "Shipping?"}
    assert record.pipeline.input_tokens == 400


async def test_a_passed_answer_keeps_its_sub_answers(guard, ask):
    response = await ask(GuardedQueryEngine(sub_questions(engine(GOOD), GOOD), guard), QUESTION)
    assert str(response) == GOOD
    assert response.source_nodes[0].text.startswith("Sub question:")


@pytest.mark.parametrize(("answer", "nodes"), [(GOOD, 6), (BAD, 2)])
async def test_a_stream_shows_sub_answers_only_once_it_passed(guard, ask, read, answer, nodes):
    inner = sub_questions(engine(answer), answer, streaming=True)
    response = await ask(GuardedQueryEngine(inner, guard), QUESTION)
    assert "Sub question" not in everything_in(response)
    await read(response)
    assert len(response.source_nodes) == nodes


async def test_retry_writes_from_the_passages_and_calls_no_tool(make_guard, ask):
    shop = engine(BAD)
    guarded = GuardedQueryEngine(sub_questions(shop, BAD, GOOD), make_guard(on_block="retry"))
    response = await ask(guarded, QUESTION)
    assert (str(response), shop.retriever.calls) == (GOOD, 2)
    assert "Sub question" not in kit.Settings.llm.prompts[-1]
    assert "60 days" not in everything_in(response)


async def test_the_steps_of_a_multi_step_engine_are_no_evidence(guard, ask, fallback):
    def step(query, metadata):
        return QueryBundle("Refunds?")

    inner = MultiStepQueryEngine(engine(BAD), step, num_steps=1)
    response = await ask(GuardedQueryEngine(inner, guard), QUESTION)
    assert str(response) == fallback
    assert "60 days" not in everything_in(response)


def behind_an_index_node(inner, answer):
    nodes = [IndexNode(text="The shop", index_id="shop", obj=inner)]
    return SummaryIndex(objects=nodes).as_query_engine(llm=kit.model(answer))


def behind_a_recursive_retriever(inner, answer):
    root = kit.Shelf([NodeWithScore(node=IndexNode(text="The shop", index_id="shop"), score=1)])
    retriever = RecursiveRetriever("root", {"root": root}, query_engine_dict={"shop": inner})
    return RetrieverQueryEngine.from_args(retriever, llm=kit.model(answer))


@pytest.mark.parametrize("behind", [behind_an_index_node, behind_a_recursive_retriever])
@pytest.mark.parametrize(("answer", "action"), [(SHIPPING, "pass"), (BAD, "block")])
async def test_an_answer_that_is_retrieved_gives_way_to_its_sources(
    guard, ask, behind, answer, action
):
    guarded = GuardedQueryEngine(behind(engine(answer), answer), guard)
    response = await ask(guarded, "What about shipping and refunds?")
    record = record_of(guard, response)
    assert (record.action, [p.id for p in sources(record)]) == (action, ["refunds", "shipping"])
    assert "60 days" not in everything_in(response)


def test_a_guarded_engine_behind_an_index_node_leaks_nothing_into_the_prompt(guard, fallback):
    behind_an_index_node(GuardedQueryEngine(engine(BAD), guard), GOOD).query(QUESTION)
    [prompt] = kit.Settings.llm.prompts
    assert fallback in prompt
    assert "60 days" not in prompt


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(("answer", "action"), [(GOOD, "pass"), (BAD, "block")])
async def test_a_router(guard, ask, parts, answer, action):
    inner = router([engine(answer) for _ in range(parts)], answer)
    response = await ask(GuardedQueryEngine(inner, guard), QUESTION)
    record = record_of(guard, response)
    assert (record.action, len(record.pipeline.hops)) == (action, parts)
    assert "selector_result" in response.metadata
    assert "60 days" not in everything_in(response)


async def test_a_guarded_stream_inside_a_router(guard, ask, read, fallback):
    response = await ask(router([GuardedQueryEngine(engine(BAD, streaming=True), guard)]), QUESTION)
    assert await read(response) == [fallback]
    assert response.metadata["rag_guard"].action == "block"


async def test_as_a_tool(guard, ask, fallback):
    output = await ask(tool(GuardedQueryEngine(engine(BAD), guard)), QUESTION, "call")
    assert output.content == fallback
    assert "60 days" not in everything_in(output)


async def test_a_chat_engine_can_switch_a_guarded_engine_to_streaming(guard, ask, read, fallback):
    chat = CondenseQuestionChatEngine.from_defaults(GuardedQueryEngine(engine(BAD), guard))
    assert "".join(await read(await ask(chat, QUESTION, "stream_chat"))) == fallback
    assert chat.chat_history[-1].content == fallback


async def test_a_chosen_id_names_the_outer_answer(guard, ask):
    inner = sub_questions(GuardedQueryEngine(engine(GOOD), guard), GOOD)
    with check_options(id="r1"):
        await ask(GuardedQueryEngine(inner, guard), QUESTION)
    assert (guard.get("r1").question, len(guard.get("r1").pipeline.hops)) == (QUESTION, 2)


async def test_a_fusion_of_retrievers_is_one_hop(guard, ask):
    llm = kit.model(GOOD)
    fusion = QueryFusionRetriever([kit.Shelf(), kit.Shelf()], llm=llm, num_queries=1)
    response = await ask(GuardedQueryEngine(RetrieverQueryEngine(fusion), guard), QUESTION)
    assert len(record_of(guard, response).pipeline.hops) == 1


def test_sub_engines_that_found_nothing_leave_a_claim_unsupported(guard):
    inner = sub_questions(engine(BAD, found=[]), BAD)
    record = record_of(guard, GuardedQueryEngine(inner, guard).query(QUESTION))
    assert (record.grounding, sources(record)) == ("unsupported", ())
