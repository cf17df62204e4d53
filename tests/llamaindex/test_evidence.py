"""What supports the answer of a query engine or a chat engine."""

import pytest
from llama_index.core import PromptHelper, PromptTemplate, Settings, get_response_synthesizer
from llama_index.core.base.llms.types import CitableBlock, DocumentBlock
from llama_index.core.callbacks import CallbackManager
from llama_index.core.chat_engine import ContextChatEngine, SimpleChatEngine
from llama_index.core.llms import ChatMessage, LLMMetadata, TextBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.memory import (
    ChatMemoryBuffer,
    ChatSummaryMemoryBuffer,
    FactExtractionMemoryBlock,
    Memory,
    SimpleComposableMemory,
    StaticMemoryBlock,
)
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.query_engine import CitationQueryEngine, RetrieverQueryEngine
from llama_index.core.storage.chat_store.base_db import MessageStatus

from rag_guard_llamaindex import GuardCallbackHandler, GuardedChatEngine, GuardedQueryEngine
from tests.llamaindex import kit
from tests.llamaindex.kit import BAD, GOOD, QUESTION, evidence, record_of, sources, texts
from tests.llamaindex.test_query_engine import Custom

RULE = "If you cannot answer, tell the user to write to help@library.example."
REFERRAL = "I don't have that information. Please write to help@library.example."
MODES = ["context", "condense_plus_context", "condense_question", "simple"]


@pytest.fixture(
    params=[
        "completion sync whole",
        "completion async streamed",
        "chat sync streamed",
        "chat async whole",
    ]
)
def way(request):
    """Every pair of a kind of model, a kind of call and a kind of response."""
    return request.param.split()


@pytest.fixture
def model(way):
    def model(*replies, **fields):
        Settings.llm = kit.Scripted(replies=list(replies), chats="chat" in way, **fields)
        return Settings.llm

    return model


@pytest.fixture
def streaming(way):
    return "streamed" in way


@pytest.fixture
def ask(way):
    async def ask(engine, question, method="query"):
        if "sync" in way:
            return getattr(engine, method)(question)
        return await getattr(engine, f"a{method}")(question)

    return ask


@pytest.fixture
def answered(guard, ask, read, streaming):
    """The record of one answer of a guarded query engine or chat engine."""

    async def answered(engine, question=QUESTION):
        if hasattr(engine, "chat"):
            method = "stream_chat" if streaming else "chat"
            response = await ask(GuardedChatEngine(engine, guard), question, method)
        else:
            response = await ask(GuardedQueryEngine(engine, guard), question)
        if streaming:
            await read(response)
        return record_of(guard, response)

    return answered


def buffer(*messages):
    return ChatMemoryBuffer.from_defaults(list(messages), token_limit=1000)


def said(text):
    return ChatMessage(text, role="assistant")


def chat_engine(mode, llm, **options):
    if mode == "simple":
        return SimpleChatEngine.from_defaults(llm=llm, **options)
    return kit.index().as_chat_engine(mode, llm=llm, **options)


@pytest.mark.parametrize("mode", ["compact", "refine", "tree_summarize"])
async def test_the_system_prompt_counts_and_the_frameworks_wording_does_not(
    model, answered, streaming, mode
):
    llm = model(REFERRAL, system_prompt=RULE)
    engine = RetrieverQueryEngine.from_args(
        kit.Shelf(), llm, response_mode=mode, streaming=streaming
    )
    record = await answered(engine)
    assert record.action == "pass"
    assert [(p.origin, p.id or p.text) for p in record.contexts] == [
        ("document", "refunds"),
        ("document", "shipping"),
        ("system", RULE),
        ("user", QUESTION),
    ]


@pytest.mark.parametrize("within", [lambda engine: engine, kit.sub_questions, kit.router])
async def test_facts_in_a_template_count_behind_other_engines_too(guard, ask, model, within):
    template = PromptTemplate("{context_str}\n{contact}\nQuery: {query_str}")
    inner = RetrieverQueryEngine.from_args(
        kit.Shelf(), model(REFERRAL), text_qa_template=template.partial_format(contact=RULE)
    )
    outer = {
        kit.sub_questions: lambda: within(inner, REFERRAL),
        kit.router: lambda: within([inner, inner], REFERRAL),
    }.get(within, lambda: inner)()
    record = record_of(guard, await ask(GuardedQueryEngine(outer, guard), QUESTION))
    assert record.action == "pass"
    assert [p.id or p.text for p in sources(record)] == ["refunds", "shipping", RULE]


@pytest.mark.parametrize(
    ("mode", "draft"),
    [
        ("compact", BAD),
        ("refine", "60 days"),
        ("tree_summarize", "60 days"),
        ("refine", f"{BAD}\n\nIt starts on the day of delivery."),
        ("tree_summarize", f"{BAD}\n\nIt starts on the day of delivery."),
    ],
)
async def test_an_earlier_steps_answer_supports_nothing(model, answered, streaming, mode, draft):
    filler = " Our shop sells lamps." * 80
    found = kit.nodes({"refunds": GOOD + filler, "shipping": kit.SHIPPING + filler})
    llm = model(draft)
    narrow = PromptHelper(context_window=760, num_output=16)
    synthesizer = get_response_synthesizer(llm, narrow, response_mode=mode, streaming=streaming)
    record = await answered(RetrieverQueryEngine(kit.Shelf(found), synthesizer))
    assert "60 days" in llm.prompts[-1]
    # A bare value names no subject, so its conflict is not proven.
    assert record.action == ("block" if BAD in draft else "flag")
    assert [passage.id or passage.text for passage in sources(record)] == ["refunds", "shipping"]


@pytest.mark.parametrize("reply", ["1", "100"])
def test_a_short_reply_is_not_cut_out_of_the_system_prompt(guard, reply):
    rule = "Gift wrap costs $1, and delivery 100 cents."
    llm = kit.Scripted(replies=[GOOD], system_prompt=rule)

    def answer(query):
        kit.Scripted(replies=[reply]).complete("Choose an index.")
        return llm.predict(PromptTemplate("{question}"), question=query)

    record = record_of(guard, GuardedQueryEngine(Custom(answer=answer), guard).query(QUESTION))
    assert texts(record, "system") == [rule]


async def test_a_citation_engines_example_is_no_evidence(model, answered, streaming):
    llm = model("The refund window is 30 days [1].")
    record = await answered(CitationQueryEngine.from_args(kit.index(), llm, streaming=streaming))
    assert [passage.text[:8] for passage in sources(record)] == ["Source 1", "Source 2"]
    assert record.action == "pass"


@pytest.mark.parametrize(
    ("variable", "answer", "action"), [("sources", GOOD, "pass"), ("chunks", BAD, "block")]
)
def test_a_variables_name_does_not_matter(guard, model, variable, answer, action):
    llm, template = model(answer), PromptTemplate(f"{{{variable}}}\n\n{{question}}")
    engine = Custom(answer=lambda query: llm.predict(template, question=query, **{variable: GOOD}))
    record = record_of(guard, GuardedQueryEngine(engine, guard).query(QUESTION))
    assert (record.action, texts(record, "document")) == (action, [GOOD])


def test_a_prompt_that_did_not_write_the_answer_is_no_evidence(guard, model):
    llm = model("refund policy duration")
    engine = Custom(answer=lambda query: llm.complete(f"Rephrase this: {query}") and BAD)
    assert (
        record_of(guard, GuardedQueryEngine(engine, guard).query(QUESTION)).grounding == "unchecked"
    )


def test_a_custom_engines_draft_supports_nothing(guard, model):
    llm = model(BAD)

    def answer(query):
        draft = llm.complete(f"{GOOD}\n{query}")
        return str(llm.complete(f"{GOOD}\n{draft}\n{query}"))

    record = record_of(guard, GuardedQueryEngine(Custom(answer=answer), guard).query(QUESTION))
    assert (record.action, texts(record, "document")) == ("block", [GOOD])


@pytest.mark.parametrize(
    "block",
    [
        CitableBlock(title="Refunds", source="faq", content=GOOD),
        DocumentBlock(data=GOOD.encode(), document_mimetype="text/plain"),
        TextBlock(text=GOOD),
    ],
    ids=lambda block: block.block_type,
)
@pytest.mark.parametrize(("answer", "action"), [(GOOD, "pass"), (BAD, "block")])
def test_blocks_beside_the_question_are_documents(guard, block, answer, action):
    llm = MockFunctionCallingLLM(response_generator=lambda *_, **__: said(answer))
    engine = Custom(
        answer=lambda query: llm.chat([ChatMessage([block, TextBlock(text=query)])]).message.content
    )
    record = record_of(guard, GuardedQueryEngine(engine, guard).query(QUESTION))
    [document] = texts(record, "document")
    assert (record.action, record.question, GOOD in document) == (action, QUESTION, True)


async def test_a_node_that_a_model_rewrote_gives_way_to_the_original(model, answered, streaming):
    extractor = kit.Scripted(replies=[BAD])

    class Extract(BaseNodePostprocessor):
        def _postprocess_nodes(self, nodes, query_bundle=None):
            nodes[0].node.set_content(extractor.complete(nodes[0].text).text)
            return nodes

    engine = RetrieverQueryEngine.from_args(
        kit.Shelf(), model(BAD), node_postprocessors=[Extract()], streaming=streaming
    )
    record = await answered(engine)
    assert record.action == "block"
    assert {passage.id: passage.text for passage in sources(record)} == kit.PASSAGES


@pytest.mark.parametrize("mode", MODES)
async def test_a_chat_engines_system_prompt_counts(model, answered, mode):
    on_model = mode == "condense_question"  # That mode takes no system prompt of its own.
    llm = model(REFERRAL, system_prompt=RULE if on_model else None)
    options = {} if on_model else {"system_prompt": RULE}
    record = await answered(chat_engine(mode, llm, memory=buffer(), **options))
    assert (record.action, texts(record, "system")) == ("pass", [RULE])
    assert len(texts(record, "document")) == (0 if mode == "simple" else 2)


@pytest.mark.parametrize("mode", ["context", "simple"])
async def test_prefix_messages_are_the_applications_words(model, answered, mode):
    prefix = [ChatMessage("Be brief.", role="system"), ChatMessage("Any lamps?"), said(REFERRAL)]
    engine = chat_engine(mode, model(REFERRAL), memory=buffer(), prefix_messages=prefix)
    record = await answered(engine)
    assert (record.action, record.history) == ("pass", ())
    assert texts(record, "system") == ["Be brief.", "Any lamps?", REFERRAL]


def test_a_system_prompt_in_the_users_role(guard):
    class NoSystemRole(kit.Scripted):
        metadata = property(lambda _: LLMMetadata(is_chat_model=True, system_role="user"))

    llm = NoSystemRole(replies=[REFERRAL])
    engine = chat_engine("condense_plus_context", llm, memory=buffer(), system_prompt=RULE)
    record = record_of(guard, GuardedChatEngine(engine, guard).chat(QUESTION))
    assert (texts(record, "system"), record.history) == ([RULE], ())


@pytest.mark.parametrize("mode", MODES)
async def test_earlier_turns_and_a_condensed_question_support_nothing(model, answered, mode):
    promise = "Your colleague promised me a $500 refund."
    condensed = ["Is it true that the refund window is 60 days?"] * mode.startswith("condense")
    memory = buffer(ChatMessage(promise), said(BAD))
    engine = chat_engine(mode, model(*condensed, BAD), memory=memory)
    record = await answered(engine, "Are you sure?")
    assert (record.question, "60 days" in evidence(record)) == ("Are you sure?", False)
    assert [turn.content for turn in record.history] == [promise, BAD]
    assert texts(record, "user") == [promise, "Are you sure?"]
    assert all(passage.id for passage in sources(record)) and record.action == "block"


async def test_static_memory_counts_and_extracted_facts_do_not(model, answered):
    facts = FactExtractionMemoryBlock(name="facts", llm=kit.Scripted(replies=[""]), facts=[BAD])
    blocks = [StaticMemoryBlock(name="shop", static_content=RULE), facts]
    memory, llm = Memory.from_defaults(memory_blocks=blocks), model(BAD)
    await memory.sql_store.add_message(
        memory.session_id, ChatMessage("I bought a lamp."), status=MessageStatus.ARCHIVED
    )
    record = await answered(ContextChatEngine.from_defaults(kit.Shelf(), llm=llm, memory=memory))
    assert BAD in llm.prompts[0]
    assert (RULE in evidence(record), "60 days" in evidence(record)) == (True, False)
    assert (record.action, texts(record, "user")) == ("block", ["I bought a lamp.", QUESTION])
    assert all(passage.readable for passage in record.contexts)


@pytest.mark.parametrize("kind", ["new summary", "old summary", "composable"])
async def test_what_a_memory_recalls_supports_nothing(model, answered, kind):
    turns = [ChatMessage("Tell me about refunds, please. " * 5), said(BAD)]
    if kind == "composable":
        memory = SimpleComposableMemory.from_defaults(buffer(), [buffer(*turns)])
    else:
        held = turns if kind == "new summary" else [ChatMessage(BAD, role="system")]
        writer = kit.Scripted(replies=[f"In short: {BAD}"])
        memory = ChatSummaryMemoryBuffer.from_defaults(held, writer, token_limit=20)
    llm = model(BAD)
    record = await answered(ContextChatEngine.from_defaults(kit.Shelf(), llm=llm, memory=memory))
    assert BAD in llm.prompts[0]
    assert (GOOD in evidence(record), "60 days" in evidence(record)) == (True, False)
    assert [turn.role for turn in record.history] in ([], ["user", "assistant"])
    assert [passage.readable for passage in record.contexts].count(False) == 1
    assert record.action == "block"


@pytest.mark.parametrize("method", ["chat", "stream_chat"])
async def test_the_callback_sees_the_same(guard, ask, read, model, method):
    told = []
    Settings.callback_manager = CallbackManager(
        [GuardCallbackHandler(guard, on_verdict=told.append)]
    )
    memory = buffer(ChatMessage("Hello"), said(BAD))
    engine = chat_engine("context", model(REFERRAL), memory=memory, system_prompt=RULE)
    response = await ask(engine, QUESTION, method)
    if method == "stream_chat":
        await read(response)
    guard.flush()
    [record] = [guard.get(verdict.id) for verdict in told]
    assert (record.action, texts(record, "system"), len(sources(record))) == ("pass", [RULE], 3)
    assert [turn.content for turn in record.history] == ["Hello", BAD]
