"""The judge on an application's own model object."""

import json

import pytest
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_anthropic import ChatAnthropic
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_openai import ChatOpenAI
from llama_index.core import Document, SummaryIndex
from llama_index.core.callbacks import CallbackManager, LlamaDebugHandler
from llama_index.core.llms import ChatMessage, ChatResponse, MockLLM
from llama_index.llms.openai import OpenAI

from rag_guard import ConfigError
from rag_guard_langchain import (
    ChatModelJudge,
    GuardCallbackHandler,
    GuardedRunnable,
    GuardMiddleware,
)
from rag_guard_llamaindex import GuardedQueryEngine, LLMJudge
from tests.judge.conftest import on_langchain
from tests.judge.openai_server import KEY, Raw, completion, error, literal_judge
from tests.judge.shop import INVENTED, PASSAGES, QUESTION, RETURNS, check, exchange

GOOD = {"faults": [], "supported": [[1, 4]], "no_claim": [], "relevancy": "full"}


def structured(call):
    return bool({"response_format", "tools"} & call.body.keys())


def answering(answer):
    """One server for the application's calls and the judge's."""
    return lambda call: literal_judge if structured(call) else answer


async def test_it_shares_the_cache_the_budget_and_the_mask(server, any_judge, judged):
    server.chat = lambda call: completion(literal_judge(call), usage=(700, 30))
    guard = judged(inline=any_judge, redact=lambda text: text.replace("Norway", "######"))
    first = check(guard)
    again = await guard.acheck(question=QUESTION, answer=RETURNS, contexts=PASSAGES)
    (call,) = server.calls
    assert (first.action, again.action, structured(call)) == ("pass", "pass", True)
    assert "Norway" not in str(call.body)
    assert guard.status().budget.spent.tokens == 730
    spent = judged(inline=any_judge, judge_budget_tokens=730)
    assert "budget" in check(spent, INVENTED).cause


def test_an_endpoint_without_structured_output_is_asked_in_words(server, any_judge):
    refusal = error(400, said={"message": "response_format and tools are not supported"})
    server.chat = lambda call: refusal if structured(call) else literal_judge
    assert [any_judge.score(exchange()).grounding for _ in range(2)] == ["supported"] * 2
    assert [structured(call) for call in server.calls] == [True, False, False]
    assert '"required"' in server.calls[-1].instructions


def test_a_model_is_found_in_its_wrappers_and_sheds_its_settings_for_answering(server):
    llm = ChatOpenAI(model="m", base_url=server.url, streaming=True, max_tokens=60, stop=["}"])
    configurable = init_chat_model("openai:m", configurable_fields="any")
    for wrapped in (llm.with_retry(), llm.with_fallbacks([llm]), configurable, llm.bind(model="o")):
        assert ChatModelJudge(wrapped).score(exchange()).grounding == "supported"
    assert [call.body["model"] for call in server.calls] == ["m", "m", "m", "o"]
    sent = server.calls[0].body
    assert (sent["max_completion_tokens"], sent.get("stop"), sent["stream"]) == (2000, None, False)


def test_models_that_differ_share_no_cached_reply(server, judged):
    for temperature in (0, 1, 1):
        check(judged(inline=on_langchain(server, temperature=temperature)))
    assert len(server.calls) == 2


@pytest.mark.parametrize(
    ("stop", "cause"),
    [("tool_use", None), ("end_turn", None), ("max_tokens", "cut off"), ("refusal", "refused")],
)
def test_anthropic(server, stop, cause):
    def message(call):
        tools = call.body.get("tools")
        block = {"type": "text", "text": json.dumps(GOOD)}
        if tools:
            block = {"type": "tool_use", "id": "1", "name": tools[0]["name"], "input": GOOD}
        fields = {"id": "1", "type": "message", "role": "assistant", "model": "claude"}
        usage = {"input_tokens": 9, "output_tokens": 3}
        return Raw(fields | {"content": [block], "stop_reason": stop, "usage": usage})

    server.chat = message
    llm = ChatAnthropic(model="claude-sonnet-4-5", base_url=server.url, api_key=KEY, max_tokens=900)
    if stop == "end_turn":
        llm.thinking = {"type": "enabled", "budget_tokens": 1024}
    found = ChatModelJudge(llm).score(exchange())
    assert ("tools" in server.calls[0].body) == (stop != "end_turn")
    assert cause in found.cause if cause else found.grounding == "supported"


def test_models_that_are_plain_or_only_async():
    class Awaited(FakeListChatModel):
        def _generate(self, *args, **kwargs):
            raise NotImplementedError

        async def _agenerate(self, *args, **kwargs):
            return super()._generate(*args, **kwargs)

    class AwaitedLlm(MockLLM):
        def chat(self, messages, **kwargs):
            raise NotImplementedError

        async def achat(self, messages, **kwargs):
            return ChatResponse(message=ChatMessage(content=json.dumps(GOOD)))

    judges = [ChatModelJudge(k(responses=[json.dumps(GOOD)])) for k in (FakeListChatModel, Awaited)]
    for judge in (*judges, LLMJudge(AwaitedLlm())):
        assert judge.score(exchange()).grounding == "supported"


@pytest.mark.parametrize(("answer", "action"), [(RETURNS, "pass"), (INVENTED, "block")])
def test_an_agent_is_judged_by_its_own_model_unseen(server, make_guard, answer, action):
    class Watcher(BaseCallbackHandler):
        def on_chat_model_start(self, *args, **kwargs):
            started.append(1)

    server.chat, started = answering(answer), []
    llm = ChatOpenAI(model="m", base_url=server.url, disable_streaming=True, callbacks=[Watcher()])
    guard = make_guard(inline=ChatModelJudge(llm))
    agent = create_agent(llm, system_prompt=" ".join(PASSAGES), middleware=[GuardMiddleware(guard)])
    modes, config = ["messages", "values"], {"callbacks": [Watcher()]}
    streamed = list(agent.stream({"messages": [QUESTION]}, config, stream_mode=modes))
    served = answer if action == "pass" else guard.settings.fallback_text
    assert [message.text for message in streamed[-1][1]["messages"]] == [QUESTION, served]
    assert "no_claim" not in str(streamed)
    assert (len(server.calls), len(started), guard.status().totals["answers"]) == (2, 2, 1)


@pytest.mark.parametrize(("middle", "action"), [(RETURNS, "pass"), (INVENTED, "block")])
async def test_an_agent_streams_under_its_judge(server, judged, middle, action):
    server.chat, verdicts = literal_judge, []
    guard, answer = judged(inline=on_langchain(server)), f"{RETURNS} {middle} {RETURNS}"
    ours = GuardMiddleware(guard, on_verdict=verdicts.append)
    llm = FakeListChatModel(responses=[answer])
    agent = create_agent(llm, system_prompt=" ".join(PASSAGES), middleware=[ours])
    stream = agent.astream({"messages": [QUESTION]}, stream_mode="messages")
    streamed = "".join([message.text async for message, _ in stream])
    assert [(v.action, v.text) for v in verdicts] == [(action, streamed)]
    assert INVENTED not in streamed and server.calls


def test_the_call_of_a_guarded_model_is_not_guarded(server, guard):
    llm = ChatOpenAI(model="m", base_url=server.url, callbacks=[GuardCallbackHandler(guard)])
    judge = ChatModelJudge(
        GuardedRunnable(llm.bind_tools([{"name": "t", "description": "", "parameters": {}}]), guard)
    )
    assert judge.score(exchange()).grounding == "supported"
    assert ("tools" in server.calls[0].body, guard.flush(), guard.status().totals) == (
        False,
        True,
        {},
    )


def test_an_engine_is_judged_by_its_own_llm_unseen(server, make_guard):
    server.chat, debug = answering(INVENTED), LlamaDebugHandler(print_trace_on_end=False)
    manager = CallbackManager([debug])
    llm = OpenAI(model="gpt-4.1", api_base=server.url, callback_manager=manager)
    guard = make_guard(inline=LLMJudge(llm))
    index = SummaryIndex.from_documents([Document(text=PASSAGES[1])], callback_manager=manager)
    response = GuardedQueryEngine(index.as_query_engine(llm=llm), guard).query(QUESTION)
    assert (str(response), len(server.calls)) == (guard.settings.fallback_text, 2)
    assert "no_claim" not in str(debug.get_events())
    assert guard.status().totals["answers"] == 1


def test_what_is_no_model_says_so(server, make_guard):
    for kind in (ChatModelJudge, LLMJudge):
        with pytest.raises(ConfigError, match="not a str"):
            kind("gpt-5.4-mini")
    with pytest.raises(ConfigError, match="embedding_model needs"):
        make_guard(inline=on_langchain(server), embedding_model="small")
