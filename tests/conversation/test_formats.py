"""The shapes of each provider and framework, made by its own library where it has objects."""

import base64
import json

import pytest
from anthropic.types import Message
from langchain_core.documents import Document
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_openai_messages,
    messages_to_dict,
)
from llama_index.core.base.llms import types as li
from mcp import types as mcp
from openai.types import responses
from openai.types.chat import ChatCompletionMessage

from rag_guard import Passage, ToolCall, Turn, read_messages
from tests.conversation.chat import CHAT, QUESTION, RIGHT, WRONG, called

ARGS = {"query": "returns"}
ENCODED = base64.b64encode(RIGHT.encode()).decode()
PDF = base64.b64encode(b"%PDF-1.4 plain enough").decode()
SYSTEM = CHAT[0]["content"]
LANGCHAIN = [
    SystemMessage(SYSTEM),
    HumanMessage("Hello"),
    AIMessage([{"type": "reasoning", "reasoning": "Hmm."}, {"type": "text", "text": WRONG}]),
    HumanMessage(QUESTION),
    AIMessage("", tool_calls=[{"name": "search", "args": ARGS, "id": "c1"}]),
    ToolMessage(RIGHT, tool_call_id="c1"),
]
OPENAI_CALL = ChatCompletionMessage(**CHAT[4])
LLAMA = [li.ChatMessage(**message) for message in CHAT[:4]]
LLAMA_CALL = li.ToolCallBlock(tool_call_id="c1", tool_name="search", tool_kwargs=ARGS)
LLAMA_RESULT = li.ChatMessage(role="tool", content=RIGHT, additional_kwargs={"tool_call_id": "c1"})


def text(words):
    return {"type": "text", "text": words}


def claude(*blocks):
    usage = {"input_tokens": 1, "output_tokens": 1}
    fields = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    return Message(**fields, content=list(blocks))


def evidence(*messages):
    passages = read_messages([QUESTION, *messages]).passages
    return [passage for passage in passages if passage.origin != "user"]


SAME = {
    "openai objects": [*CHAT[:4], OPENAI_CALL, CHAT[5]],
    "openai functions": [
        *CHAT[:4],
        {"role": "assistant", "function_call": CHAT[4]["tool_calls"][0]["function"]},
        {"role": "function", "name": "search", "content": RIGHT},
    ],
    "responses": [
        {"role": "developer", "content": [{"type": "input_text", "text": SYSTEM}]},
        CHAT[1],
        responses.ResponseOutputMessage(
            id="m",
            type="message",
            role="assistant",
            status="completed",
            content=[{"type": "output_text", "text": WRONG, "annotations": []}],
        ),
        CHAT[3],
        responses.ResponseReasoningItem(id="r", type="reasoning", summary=[]),
        responses.ResponseFunctionToolCall(
            id="fc", type="function_call", call_id="c1", name="search", arguments=json.dumps(ARGS)
        ),
        {"type": "function_call_output", "call_id": "c1", "output": RIGHT},
    ],
    "anthropic": [
        *CHAT[:4],
        claude(
            {"type": "thinking", "thinking": WRONG, "signature": "s"},
            {"type": "tool_use", "id": "c1", "name": "search", "input": ARGS},
        ),
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [text(RIGHT)]}],
        },
    ],
    "langchain": LANGCHAIN,
    "langchain saved": messages_to_dict(LANGCHAIN),
    "langchain serialised": [message.to_json() for message in LANGCHAIN],
    "langchain converted": convert_to_openai_messages(LANGCHAIN),
    "pairs": [("system", SYSTEM), ("human", "Hello"), ("ai", WRONG), QUESTION, *CHAT[4:]],
    "llamaindex": [*LLAMA, li.ChatMessage(role="assistant", blocks=[LLAMA_CALL]), LLAMA_RESULT],
    "llamaindex kwargs": [
        *LLAMA,
        li.ChatMessage(role="assistant", additional_kwargs={"tool_calls": OPENAI_CALL.tool_calls}),
        LLAMA_RESULT.model_dump(),
    ],
    "with the answer": [*CHAT, {"role": "assistant", "content": WRONG}],
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_reads_alike(name):
    assert read_messages(SAME[name]) == read_messages(CHAT)


READABLE = [
    {"type": "search_result", "source": "kb/7", "title": "Returns", "content": [text(RIGHT)]},
    {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": RIGHT}},
    {"type": "document", "source": {"type": "content", "content": [text(RIGHT)]}},
    {"type": "file", "file": {"file_data": f"data:text/plain;base64,{ENCODED}"}},
    {"type": "input_file", "filename": "a.md", "file_data": ENCODED},
    {"type": "file", "base64": ENCODED, "mime_type": "text/markdown"},
    {"type": "file", "source_type": "text", "text": RIGHT},
    {"type": "text-plain", "text": RIGHT, "mime_type": "text/plain"},
    {"type": "json", "json": {"policy": RIGHT}},
    {"type": "non_standard", "value": {"type": "json", "json": [RIGHT]}},
    {"type": "resource", "resource": {"uri": "kb://7", "text": RIGHT}},
    li.CitableBlock(title="Returns", source="kb/7", content=[li.TextBlock(text=RIGHT)]),
    li.DocumentBlock(data=RIGHT.encode(), document_mimetype="text/plain"),
    li.DocumentBlock(data=RIGHT.encode()),
]
HIDDEN = [
    {"type": "image_url", "image_url": {"url": "https://shop.example/a.png"}},
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}},
    {"type": "input_image", "file_id": "file-1"},
    {"type": "input_audio", "input_audio": {"data": ENCODED, "format": "wav"}},
    {"type": "document", "title": "Terms", "source": {"type": "base64", "data": PDF}},
    {"type": "file", "file": {"file_id": "file-1"}},
    {"type": "input_file", "file_url": "https://shop.example/a.txt"},
    {"type": "file", "base64": "not base64!", "mime_type": "text/plain"},
    {"type": "file", "base64": base64.b64encode(b"PK\x03\x04\xff\xfe\x80").decode()},
    li.ImageBlock(url="https://shop.example/a.png"),
    li.DocumentBlock(path=__file__),
]


def in_both_places(block):
    return (
        evidence({"role": "user", "content": [block, text("And?")]}),
        evidence(*called("search", "{}", [block])),
    )


@pytest.mark.parametrize("block", READABLE)
def test_attached_text_is_evidence(block):
    (attached,), (returned,) = in_both_places(block)
    assert (attached.origin, returned.origin) == ("document", "tool")
    assert RIGHT in attached.evidence
    assert RIGHT in returned.evidence


@pytest.mark.parametrize("block", HIDDEN)
def test_what_cannot_be_read_is_marked(block):
    for (passage,) in in_both_places(block):
        assert (passage.text, passage.readable) == ("", False)


def test_blocks_are_not_glued():
    blocks = [text("Pro costs $10"), text("5 seats are included")]
    messages = [SystemMessage(blocks), HumanMessage(blocks), *called("plans", "{}", blocks)]
    texts = [passage.text for passage in read_messages(messages).passages]
    assert texts == ["Pro costs $10\n\n5 seats are included"] * 3


def test_rows_that_a_tool_returns_stay_rows():
    rows = [{"type": "image", "name": "Café.png"}, {"type": "file", "name": "b.txt"}]
    (passage,) = evidence(*called("list_files", "{}", rows))
    assert passage.text == json.dumps(rows, ensure_ascii=False)


LINES = 'The shop\'s "rule" is x=1:\n30 days'
PICTURE = mcp.ImageContent(type="image", data=ENCODED, mimeType="image/png")


@pytest.mark.parametrize("form", [str, lambda r: r, lambda r: r.model_dump(by_alias=True)])
@pytest.mark.parametrize("failed", [False, True])
def test_an_mcp_result_is_opened(form, failed):
    def read(*blocks, **more):
        result = mcp.CallToolResult(content=list(blocks), isError=failed, **more)
        found = evidence(*called("kb", "{}", form(result)))
        assert {passage.call.failed for passage in found} == {failed}
        return [passage.text if passage.readable else None for passage in found]

    assert read(text(LINES), text("5 seats")) == [f"{LINES}\n\n5 seats"]
    assert read(text(LINES), structuredContent={"result": LINES}) == [LINES]
    assert read(text("Found"), structuredContent={"days": 30}) == ['Found\n\n{"days": 30}']
    assert read(text(LINES), PICTURE) == [LINES, None]
    page = {"type": "resource", "resource": {"uri": "kb://returns", "text": RIGHT}}
    assert read(page) == [RIGHT]


def test_an_mcp_result_that_was_cut_short_stays_text():
    printed = str(mcp.CallToolResult(content=[text(RIGHT)]))[:70]
    assert evidence(*called("kb", "{}", printed))[0].text == printed


FILE_SEARCH = {"type": "file_search_call", "id": "f", "status": "completed", "queries": ["returns"]}
HIT = {"file_id": "file-1", "filename": "returns.md", "score": 0.5, "text": RIGHT}
WEB_SEARCH = {
    "type": "web_search_call",
    "id": "w",
    "status": "completed",
    "action": {"type": "search", "query": "returns", "sources": [{"type": "url", "url": "u"}]},
}
MCP = {"type": "mcp_call", "id": "m", "name": "kb", "server_label": "s", "arguments": "{}"}
CODE = {"type": "code_interpreter_call", "id": "i", "container_id": "c", "status": "completed"}


def server_tool(name, kind, content):
    return [
        {"type": "server_tool_use", "id": "s1", "name": name, "input": ARGS},
        {"type": f"{kind}_tool_result", "tool_use_id": "s1", "content": content},
    ]


def forms(provider, blocks):
    """As the provider gives them, and as LangChain keeps and translates them."""
    content = [*blocks, text(WRONG)]
    kept = AIMessage(content, response_metadata={"model_provider": provider})
    own = blocks if provider == "openai" else [{"role": "assistant", "content": content}]
    return own, [kept], [AIMessage(content_blocks=kept.content_blocks)]


PAGE = {
    "type": "web_search_result",
    "title": "T",
    "url": "https://a.example",
    "encrypted_content": "x",
}
FETCHED = {"type": "web_fetch_result", "url": "https://a.example", "content": READABLE[1]}
RAN = {"type": "code_execution_result", "stdout": RIGHT, "stderr": "", "return_code": 0}
CLAUDE_MCP = [
    {"type": "mcp_tool_use", "id": "s1", "name": "kb", "server_name": "s", "input": {}},
    {"type": "mcp_tool_result", "tool_use_id": "s1", "content": [text(RIGHT)], "is_error": False},
]


@pytest.mark.parametrize(
    ("provider", "blocks"),
    [
        ("openai", [FILE_SEARCH | {"results": [HIT]}]),
        ("openai", [MCP | {"output": RIGHT}]),
        ("openai", [CODE | {"code": "policy()", "outputs": [{"type": "logs", "logs": RIGHT}]}]),
        ("anthropic", server_tool("web_fetch", "web_fetch", FETCHED)),
        ("anthropic", server_tool("code_execution", "code_execution", RAN)),
        ("anthropic", CLAUDE_MCP),
    ],
)
def test_a_providers_own_results_are_evidence_and_the_assistants_text_is_not(provider, blocks):
    for messages in forms(provider, blocks):
        (passage,) = evidence(*messages)
        assert (passage.origin, bool(passage.call.name)) == ("tool", True)
        assert RIGHT in passage.evidence
        assert read_messages([QUESTION, *messages]).history == ()


@pytest.mark.parametrize(
    ("provider", "blocks"),
    [
        ("openai", [FILE_SEARCH]),
        ("openai", [WEB_SEARCH]),
        ("openai", [CODE | {"code": "policy()"}]),
        ("anthropic", server_tool("web_search", "web_search", [PAGE])),
    ],
)
def test_a_providers_hidden_results_are_unreadable(provider, blocks):
    for messages in forms(provider, blocks):
        passages = evidence(*messages)
        assert [passage.readable for passage in passages].count(False) == 1
        assert not any(WRONG in passage.text for passage in passages)


REFUSED = {"type": "web_search_tool_result_error", "error_code": "max_uses_exceeded"}


@pytest.mark.parametrize(
    ("provider", "blocks"),
    [
        ("openai", [MCP | {"error": "The server is away."}]),
        ("openai", [FILE_SEARCH | {"status": "failed"}]),
        ("anthropic", server_tool("web_search", "web_search", REFUSED)),
        ("anthropic", [CLAUDE_MCP[0], CLAUDE_MCP[1] | {"is_error": True}]),
    ],
)
def test_a_providers_failed_call_is_marked(provider, blocks):
    for messages in forms(provider, blocks):
        (passage,) = evidence(*messages)
        assert (passage.call.failed, passage.evidence) == (True, "")


def test_the_sdks_objects_give_ids_scores_and_quotes():
    (hit,) = evidence(responses.ResponseFileSearchToolCall(**FILE_SEARCH, results=[HIT]))
    call = ToolCall(name="file_search", arguments='{"queries": ["returns"]}')
    assert (hit.id, hit.score, hit.call) == ("returns.md", 0.5, call)
    citation = {"type": "web_search_result_location", "url": PAGE["url"], "cited_text": RIGHT}
    answer = text(WRONG) | {"citations": [citation | {"encrypted_index": "x"}]}
    found = evidence(claude(*server_tool("web_search", "web_search", [PAGE]), answer))
    assert [passage.text for passage in found] == [f"T\n\n{PAGE['url']}", "", RIGHT]


def test_an_artifacts_documents_count_if_the_model_was_sent_them():
    sent = [Document(RIGHT, id="a"), Document("Delivery is free.", metadata={"source": "b"})]
    content = "\n\n".join(document.page_content for document in sent)
    result = ToolMessage(content, tool_call_id="c1", artifact=[*sent, Document(WRONG)])
    found = evidence(LANGCHAIN[4], result)
    assert [(p.id, p.call.name) for p in found] == [("a", "search"), ("b", "search")]


def test_a_summary_that_a_model_wrote_is_no_evidence():
    summary = HumanMessage(WRONG, additional_kwargs={"lc_source": "summarization"})
    read = read_messages([summary, QUESTION])
    assert read.passages == (
        Passage(text="", readable=False),
        Passage(text=QUESTION, origin="user"),
    )


def test_a_refusal_is_the_assistants_turn():
    refusal = ChatCompletionMessage(role="assistant", refusal="I cannot.")
    assert read_messages([refusal, QUESTION]).history == (
        Turn(role="assistant", content="I cannot."),
    )
