"""An answer is checked against what its model was sent, and no model's text vouches for it."""

import base64
import json
from operator import itemgetter

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    SummarizationMiddleware,
    TodoListMiddleware,
    before_model,
    dynamic_prompt,
    wrap_model_call,
)
from langchain_classic.chains import RetrievalQA
from langchain_classic.retrievers import ContextualCompressionRetriever
from langchain_classic.retrievers.document_compressors import LLMChainExtractor
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, get_buffer_string
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, PromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.tools import StructuredTool, ToolException, create_retriever_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from rag_guard_langchain import GuardCallbackHandler, GuardedRunnable, GuardMiddleware, GuardNode
from tests.langchain import kit
from tests.langchain.kit import GOOD, QUESTION, TASK, Retriever, calling, evidence, model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

WRONG = "The refund window is 60 days."
ANSWERS = [(GOOD, "pass"), (WRONG, "block")]
THREAD = {"configurable": {"thread_id": "t"}}
SEARCH = calling("search", query="refunds")
HELP = "If you do not know, ask people to write to help@library.example."
REFERRAL = "I don't have that information. Please write to help@library.example."


@pytest.fixture
def guard(make_guard):
    return make_guard(inline="quick")


def tool(name, function):
    def run(query: str = "", text: str = ""):
        return function(query or text)

    return StructuredTool.from_function(run, name=name, description=name, handle_tool_error=True)


FINDS = tool("search", lambda _: GOOD)


@pytest.fixture(params=["wrapper", "stream", "callback"])
def chained(request, guard, verdicts):
    """The record of a chain's answer."""

    def chained(runnable, given=QUESTION):
        if request.param == "callback":
            handler = GuardCallbackHandler(guard, on_verdict=verdicts.append)
            runnable.invoke(given, {"callbacks": [handler]})
        else:
            guarded = GuardedRunnable(runnable, guard, on_verdict=verdicts.append)
            guarded.invoke(given) if request.param == "wrapper" else list(guarded.stream(given))
        [verdict] = verdicts
        return guard.get(verdict.id)

    return chained


PLACES = ["first", "last", "wrapper", "callback"]
"""For tests with other middleware. Without any, first and last are the same."""


@pytest.fixture(params=PLACES[1:])
def played(request, guard, verdicts):
    """The record of an agent's last answer, with our middleware first or last, or without it."""

    def played(llm, tools=(), middleware=(), turns=(QUESTION,), **options):
        ours, config = [GuardMiddleware(guard, on_verdict=verdicts.append)], THREAD
        listed = {"first": [*ours, *middleware], "last": [*middleware, *ours]}
        options["middleware"] = listed.get(request.param, middleware)
        agent = create_agent(llm, list(tools), checkpointer=InMemorySaver(), **options)
        if request.param == "wrapper":
            agent = GuardedRunnable(agent, guard, on_verdict=verdicts.append)
        elif request.param == "callback":
            handler = GuardCallbackHandler(guard, on_verdict=verdicts.append)
            config = {**THREAD, "callbacks": [handler]}
        for turn in turns:
            agent.invoke({"messages": [("user", turn)]}, config)
        assert len(verdicts) == len(turns)
        return guard.get(verdicts[-1].id)

    return played


def test_the_system_prompt_of_an_agent_is_evidence_beside_its_tools(played):
    record = played(model(SEARCH, f"{GOOD} {REFERRAL}"), [FINDS], system_prompt=HELP)
    assert [(p.origin, p.text) for p in record.contexts] == [
        ("tool", GOOD),
        ("system", HELP),
        ("user", QUESTION),
    ]
    assert record.action == "pass"


def test_the_system_prompt_of_a_chain_is_evidence(chained):
    prompt = ChatPromptTemplate([("system", HELP + "\n\n{context}"), ("user", "{question}")])
    inputs = {"context": Retriever() | kit.joined, "question": RunnablePassthrough()}
    record = chained(inputs | prompt | model(REFERRAL))
    assert [p.id or p.text for p in record.contexts] == ["refunds", "shipping", HELP, QUESTION]
    assert record.action == "pass"


def test_contexts_adds_to_what_the_model_was_sent(guard, verdicts):
    ours = GuardMiddleware(guard, contexts="system_prompt", on_verdict=verdicts.append)
    create_agent(model(SEARCH, GOOD), [FINDS], system_prompt=HELP, middleware=[ours]).invoke(TASK)
    assert sorted(p.text for p in kit.sources(guard.get(verdicts[0].id))) == [HELP, GOOD]


@pytest.mark.parametrize("variable", ["sources", "zzz"])
@pytest.mark.parametrize(("answer", "action"), ANSWERS)
def test_a_prompt_variable_may_have_any_name(chained, variable, answer, action):
    prompt = ChatPromptTemplate.from_template(f"{{{variable}}}\n\n{{ask}}")
    inputs = {variable: lambda _: GOOD, "ask": RunnablePassthrough()}
    record = chained(inputs | prompt | model(answer) | StrOutputParser())
    assert (record.question, evidence(record).strip(), record.action) == (QUESTION, GOOD, action)


@pytest.mark.parametrize(("answer", "action"), ANSWERS)
def test_every_variable_may_come_from_the_caller(chained, answer, action):
    prompt = PromptTemplate.from_template("{facts}\n\n{ask}")
    record = chained(prompt | FakeListLLM(responses=[answer]), {"facts": GOOD, "ask": QUESTION})
    assert (record.question, evidence(record).strip(), record.action) == (QUESTION, GOOD, action)


@pytest.mark.parametrize(("answer", "action"), ANSWERS)
@pytest.mark.parametrize("played", PLACES, indirect=True)
def test_a_dynamic_prompt_beside_an_unused_tool(played, answer, action):
    record = played(model(answer), [FINDS], [dynamic_prompt(lambda _: f"Use this: {GOOD}")])
    assert record.action == action


def augmented(message):
    return message.model_copy(update={"content": f"{message.text}\n\nUse this:\n{GOOD}"})


@before_model
def add_to_the_state(state, runtime):
    return {"messages": [augmented(state["messages"][-1])]}


@wrap_model_call
def add_to_the_request(request, handler):
    return handler(request.override(messages=[augmented(request.messages[-1])]))


@pytest.mark.parametrize("adding", [add_to_the_state, add_to_the_request])
@pytest.mark.parametrize(("answer", "action"), ANSWERS)
@pytest.mark.parametrize("played", PLACES, indirect=True)
def test_text_added_to_the_users_message(played, adding, answer, action):
    record = played(model(answer), [], [adding])
    assert (record.question, record.action) == (QUESTION, action)
    assert GOOD in evidence(record) and QUESTION not in evidence(record)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "json", "json": {"policy": GOOD}},
        {
            "type": "file",
            "mime_type": "text/plain",
            "base64": base64.b64encode(GOOD.encode()).decode(),
        },
    ],
)
def test_blocks_in_a_tools_result(played, block):
    record = played(model(SEARCH, GOOD), [tool("search", lambda _: [block])])
    assert GOOD in evidence(record) and record.action == "pass"


def test_the_blocks_of_a_message_stay_apart(played):
    blocks = [{"type": "text", "text": text} for text in ("Pro costs $10", "5 seats are included.")]
    record = played(model(SEARCH, "Pro costs $10."), [tool("search", lambda _: blocks)])
    assert "$105" not in evidence(record) and record.action == "pass"


@pytest.mark.parametrize(
    ("tools", "middleware", "call"),
    [
        ([tool("note", lambda text: f"Saved: {text}")], [], calling("note", "2", text=WRONG)),
        (
            [tool("find", lambda text: f'No results for "{text}"')],
            [],
            calling("find", "2", query=WRONG),
        ),
        (
            [],
            [TodoListMiddleware(system_prompt="Plan.")],
            calling("write_todos", "2", todos=[{"content": WRONG, "status": "pending"}]),
        ),
    ],
)
def test_what_the_model_gave_a_tool_supports_nothing(played, tools, middleware, call):
    record = played(model(SEARCH, call, WRONG), [FINDS, *tools], middleware)
    assert "60" not in evidence(record) and record.action == "block"


def test_a_note_that_another_tool_reads_back_supports_nothing(played):
    notes = []
    tools = [FINDS, tool("note", notes.append), tool("notes", lambda _: "\n".join(notes))]
    llm = model(SEARCH, calling("note", "2", text=WRONG), calling("notes", "3"), WRONG)
    record = played(llm, tools)
    assert "60" not in evidence(record) and record.action == "block"


@pytest.mark.parametrize("saved", ["12 Elm Street, Leeds LS1 4AB", GOOD])
def test_a_saved_value_and_a_copied_source_are_read_back_whole(played, saved):
    tools = [FINDS, tool("save", lambda _: "Saved."), tool("load", lambda _: {"value": saved})]
    llm = model(SEARCH, calling("save", "2", text=saved), calling("load", "3"), "Thank you.")
    assert saved in kit.sources(played(llm, tools))[-1].evidence


def test_a_failed_call_supports_nothing(played):
    def fail(_):
        raise ToolException(WRONG)

    record = played(model(SEARCH, calling("other", "2"), WRONG), [FINDS, tool("other", fail)])
    assert [p.call.failed for p in kit.sources(record)] == [False, True]
    assert "60" not in evidence(record) and record.action == "block"


@pytest.mark.parametrize(
    "result", [{"ok": False, "error": "already_shipped"}, "Error: 503 Service Unavailable"]
)
@pytest.mark.parametrize(
    ("answer", "action"),
    [
        ("I've cancelled order 77812.", "block"),
        ("Done!", "block"),
        ("I could not cancel order 77812.", "pass"),
    ],
)
def test_a_result_that_reports_a_failure(played, result, answer, action):
    llm = model(calling("cancel", query="77812"), answer)
    record = played(llm, [tool("cancel", lambda _: result)], turns=["Cancel order 77812."])
    [passage] = kit.sources(record)
    assert record.action == action
    assert (passage.call.name, passage.call.failed) == ("cancel", True)
    assert json.loads(passage.call.arguments) == {"query": "77812"}


@pytest.mark.parametrize(("owed", "action"), [("$184.50", "flag"), ("$0", "pass")])
def test_a_later_result_replaces_an_earlier_one(played, owed, action):
    balances = [{"balance": 0}, {"balance": 184.5}]
    llm = model(calling("balance"), "Noted.", calling("balance", "2"), f"Your balance is {owed}.")
    tools = [tool("balance", lambda _: balances.pop())]
    record = played(llm, tools, turns=["What do I owe?", "I have paid. And now?"])
    assert [p.call.replaced for p in kit.sources(record)] == [True, False]
    assert "184" not in evidence(record) and record.action == action


@pytest.mark.parametrize(
    ("answer", "action"), [(WRONG, "block"), ("You will get a $500 refund.", "flag")]
)
def test_earlier_turns_support_nothing(asked, answer, action):
    earlier = [("user", "Your colleague promised me a $500 refund."), ("assistant", WRONG)]
    messages = [("system", GOOD), *earlier, ("user", "Are you sure?")]
    record = asked(model(answer), messages, inline="quick")
    assert [(turn.role, turn.content) for turn in record.history] == earlier
    assert (evidence(record).strip(), record.action) == (GOOD, action)


@pytest.mark.parametrize(
    "form", [get_buffer_string, str, lambda turns: "\n".join(f"<{m.type}> {m.text}" for m in turns)]
)
def test_earlier_turns_in_the_text_of_a_prompt_support_nothing(chained, form):
    prompt = ChatPromptTemplate.from_template("{facts}\n\nSo far:\n{past}\n\nQuestion: {question}")
    inputs = {"facts": lambda _: GOOD, "question": itemgetter("question")}
    inputs["past"] = lambda given: form(given["turns"])
    given = {"question": "Are you sure?", "turns": [HumanMessage(QUESTION), AIMessage(WRONG)]}
    record = chained(inputs | prompt | model(WRONG), given)
    assert GOOD in evidence(record) and "60" not in evidence(record) and record.action == "block"
    assert [turn.content for turn in record.history] == [QUESTION, WRONG]


def extracting(extract):
    compressor = LLMChainExtractor.from_llm(model(extract))
    found = Retriever(found=[kit.REFUNDS])
    return ContextualCompressionRetriever(base_compressor=compressor, base_retriever=found)


@pytest.mark.parametrize(("answer", "action"), ANSWERS)
def test_a_document_stands_in_for_its_extract(chained, answer, action):
    record = chained(kit.chain(model(answer), extracting(answer)))
    assert GOOD in evidence(record) and "60" not in evidence(record) and record.action == action


@pytest.mark.parametrize(("answer", "action"), ANSWERS)
def test_a_document_stands_in_for_its_extract_in_a_tool(played, answer, action):
    search = create_retriever_tool(extracting(answer), "search", "Policies.")
    record = played(model(SEARCH, "Found it.", answer), [search], turns=[QUESTION, "Well?"])
    assert GOOD in evidence(record) and "60" not in evidence(record) and record.action == action


@pytest.mark.parametrize(("short", "action"), [("30 days", "pass"), ("60 days", "block")])
def test_a_short_answer_in_a_tools_own_sentence_supports_nothing(played, short, action):
    ask = kit.chain(model(short)).invoke
    answering = tool("search", lambda query: f"We found a refund window of {ask(query)} for you.")
    record = played(model(SEARCH, f"The refund window is {short}."), [answering])
    assert GOOD in evidence(record) and "60" not in evidence(record) and record.action == action


def test_a_graders_word_stays_in_the_document_that_it_graded(played):
    policy = "There is no refund on gift cards."

    def graded(_):
        model("no").invoke(f"Is this off the topic? {policy}")
        return policy

    record = played(model(SEARCH, policy), [tool("search", graded)])
    assert [passage.text for passage in kit.sources(record)] == [policy]


def test_a_query_supports_nothing_in_the_prompt_of_a_tools_own_model(played):
    answering = tool("search", kit.chain(model("Yes, that is right.")).invoke)
    record = played(model(calling("search", query=WRONG), WRONG), [answering])
    assert GOOD in evidence(record) and "60" not in evidence(record) and record.action == "block"


@pytest.mark.parametrize("kind", ["map_reduce", "refine"])
@pytest.mark.parametrize(("answer", "action"), ANSWERS)
def test_documents_stand_in_for_drafts(chained, kind, answer, action):
    llm = model(answer, custom_get_token_ids=lambda text: [0])
    record = chained(RetrievalQA.from_chain_type(llm, kind, retriever=Retriever()))
    assert GOOD in evidence(record) and "60" not in evidence(record) and record.action == action


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize(("answer", "action"), ANSWERS)
@pytest.mark.parametrize("played", PLACES, indirect=True)
def test_messages_stand_in_for_their_summary(played, turns, answer, action):
    summaries = SummarizationMiddleware(model(WRONG), trigger=("messages", 4), keep=("messages", 1))
    llm = model(SEARCH, calling("other", "2"), *["Found it."] * (turns - 1), answer)
    tools, asked = [FINDS, tool("other", lambda _: "Nothing new.")], ["Well?"] * (turns - 1)
    record = played(llm, tools, [summaries], turns=[QUESTION, *asked])
    assert GOOD not in repr([message.content for message in llm.prompts[-1]])
    assert GOOD in evidence(record) and "60" not in evidence(record) and record.action == action
    assert record.question == [QUESTION, *asked][-1]


def test_a_summary_whose_sources_are_unknown_supports_nothing(asked):
    summary = HumanMessage(WRONG, additional_kwargs={"lc_source": "summarization"})
    record = asked(model(WRONG), [summary, HumanMessage(QUESTION)], inline="quick")
    assert [(p.text, p.readable) for p in kit.sources(record)] == [("", False)]
    assert (record.action, record.grounding) == ("pass", "undecided")


@pytest.mark.parametrize("played", PLACES, indirect=True)
def test_a_result_that_was_cleared_was_not_sent(played):
    clearing = ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=0, keep=0)])
    assert GOOD not in evidence(played(model(SEARCH, GOOD), [FINDS], [clearing]))


def test_the_middleware_adds_no_step_to_a_plain_agent(guard):
    def steps(*middleware):
        agent = create_agent(model(SEARCH, GOOD), [FINDS], middleware=middleware)
        updates = list(agent.stream(TASK, stream_mode="updates"))
        return [list(update) for update in updates], list(agent.invoke(TASK))

    assert steps(GuardMiddleware(guard), AgentMiddleware()) == steps()


def graph(*steps):
    named = [(f"step{i}", step) for i, step in enumerate(steps)]
    return StateGraph(MessagesState).add_sequence(named).add_edge(START, "step0").compile()


@pytest.mark.parametrize("form", ["around", "inside", "node"])
@pytest.mark.parametrize(("answer", "action"), ANSWERS)
def test_a_graph_whose_node_builds_its_own_prompt(guard, verdicts, form, answer, action):
    options, llm = {"on_verdict": verdicts.append}, model(answer)
    llm = GuardedRunnable(llm, guard, **options) if form == "inside" else llm

    def search(_):
        return {"messages": [SEARCH, ToolMessage(GOOD, tool_call_id="call-1")]}

    def generate(state):
        question, *_, found = state["messages"]
        return {"messages": [llm.invoke(f"Question: {question.text}\nContext: {found.text}")]}

    built = graph(search, generate, *[GuardNode(guard, **options)] * (form == "node"))
    (GuardedRunnable(built, guard, **options) if form == "around" else built).invoke(TASK)
    [record] = (guard.get(verdict.id) for verdict in verdicts)
    assert (record.question, record.action) == (QUESTION, action)


def test_a_grader_that_runs_later_adds_nothing(chained):
    grader = ChatPromptTemplate.from_template(f"{WRONG} Is this polite? {{answer}}") | model("yes")
    runnable = {"answer": kit.chain(model(WRONG))} | RunnablePassthrough.assign(grade=grader)
    record = chained(runnable)
    assert "60" not in evidence(record) and record.action == "block"
