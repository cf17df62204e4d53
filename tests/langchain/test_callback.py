import asyncio
import time
from itertools import islice

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda

from rag_guard import AnswerBlocked, ConfigError
from rag_guard_langchain import GuardCallbackHandler, GuardedRunnable
from tests.langchain import kit
from tests.langchain.kit import BAD, GOOD, QUESTION, WAYS, chain, model, run


@pytest.fixture
def handler(guard, verdicts):
    return GuardCallbackHandler(guard, on_verdict=verdicts.append)


@pytest.mark.parametrize("way", kit.ALL_WAYS)
def test_a_blocked_answer_is_recorded_as_served(guard, handler, verdicts, way):
    assert run(chain(model(BAD)), way, QUESTION, {"callbacks": [handler]}) == BAD
    [verdict] = verdicts
    record = guard.get(verdict.id)
    assert (record.action, record.served, record.question) == ("block", "original", QUESTION)
    assert [passage.id for passage in kit.sources(record)] == ["refunds", "shipping"]
    assert not kit.open_runs(handler)


async def test_events(handler, verdicts):
    await kit.collect(chain(model(GOOD)).astream_events(QUESTION, {"callbacks": [handler]}))
    assert [(v.text, v.grounding) for v in verdicts] == [(GOOD, "supported")]


def test_it_names_the_wrapper_once(handler, caplog):
    chain(model(BAD)).batch([QUESTION], {"callbacks": [handler]})
    chain(model(BAD)).invoke(QUESTION, {"callbacks": [handler]})
    assert caplog.text.count("GuardedRunnable") == 1


@pytest.mark.parametrize("way", kit.ALL_WAYS)
def test_raising(guard, way):
    config = {"callbacks": [GuardCallbackHandler(guard, raise_on_block=True)]}
    assert run(chain(model(GOOD)), way, QUESTION, config) == GOOD
    with pytest.raises(AnswerBlocked) as caught:
        run(chain(model(BAD)), way, QUESTION, config)
    assert caught.value.verdict.served == ("original" if "stream" in way else "nothing")


async def test_raising_from_a_sync_call_on_a_loop(guard):
    with pytest.raises(AnswerBlocked):
        handler = GuardCallbackHandler(guard, raise_on_block=True)
        chain(model(BAD)).invoke(QUESTION, {"callbacks": [handler]})


async def test_a_sync_call_on_a_loop(handler, verdicts):
    chain(model(BAD)).invoke(QUESTION, {"callbacks": [handler]})
    assert [verdict.action for verdict in verdicts] == ["block"]


def test_observe_mode_never_raises(make_guard):
    handler = GuardCallbackHandler(make_guard(mode="observe"), raise_on_block=True)
    assert chain(model(BAD)).invoke(QUESTION, {"callbacks": [handler]}) == BAD


def test_the_guards_own_on_block_does_not_raise(make_guard):
    handler = GuardCallbackHandler(make_guard(on_block="raise"))
    assert chain(model(BAD)).invoke(QUESTION, {"callbacks": [handler]}) == BAD


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_a_handler_before_a_raising_one_sees_the_end(guard, way):
    class Tracer(BaseCallbackHandler):
        ended = False

        def on_chain_end(self, outputs, *, parent_run_id=None, **_):
            self.ended |= parent_run_id is None

    tracer, handler = Tracer(), GuardCallbackHandler(guard, raise_on_block=True)
    with pytest.raises(AnswerBlocked):
        run(chain(model(BAD)), way, QUESTION, {"callbacks": [tracer, handler]})
    assert tracer.ended


async def test_the_check_is_off_the_event_loop(make_guard, verdicts):
    turned = []

    class Waiting(kit.Numbers):
        def score(self, exchange):
            loop.call_soon_threadsafe(turned.append, True)
            while not turned:  # A stalled loop would make this miss the guard's deadline.
                time.sleep(0.001)
            return super().score(exchange)

    loop = asyncio.get_running_loop()
    handler = GuardCallbackHandler(make_guard(inline=Waiting()), on_verdict=verdicts.append)
    await chain(model(GOOD)).ainvoke(QUESTION, {"callbacks": [handler]})
    assert verdicts[0].grounding == "supported"


def test_bound_to_a_part_of_a_chain(handler, verdicts):
    part = chain(model(BAD)).with_config(callbacks=[handler])
    (RunnableLambda(str.strip) | part | len).invoke(QUESTION)
    assert [verdict.text for verdict in verdicts] == [BAD]
    assert not kit.open_runs(handler)


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_bound_to_the_model_it_reads_the_prompt(handler, verdicts, way):
    for answer in (GOOD, BAD):
        run(chain(model(answer, callbacks=[handler])), way, QUESTION)
    assert [verdict.action for verdict in verdicts] == ["pass", "block"]


def test_a_retriever_alone_has_no_answer(handler, verdicts):
    kit.Retriever().invoke(QUESTION, {"callbacks": [handler]})
    assert not verdicts and not kit.open_runs(handler)


@pytest.mark.parametrize("way", ["stream", "astream"])
@pytest.mark.parametrize("count", [1, 10])
@pytest.mark.parametrize("raising", [False, True])
async def test_a_stream_closed_early_records_what_was_seen(guard, verdicts, way, count, raising):
    handler = GuardCallbackHandler(guard, on_verdict=verdicts.append, raise_on_block=raising)
    stream = getattr(chain(model(kit.MIXED)), way)(QUESTION, {"callbacks": [handler]})
    seen = [next(stream) if way == "stream" else await anext(stream) for _ in range(count)]
    stream.close() if way == "stream" else await stream.aclose()
    # LangChain leaves its inner generators to the event loop, which closes them a little later.
    await asyncio.sleep(0)
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(tasks)
        await asyncio.sleep(0)
    [verdict] = verdicts
    assert (verdict.text, verdict.served) == ("".join(seen), "partial")
    assert verdict.action == ("block" if kit.leaks(seen) else "pass")
    assert guard.get(verdict.id).question == QUESTION and not kit.open_runs(handler)


@pytest.mark.parametrize("wrapped", [False, True])
async def test_a_cancelled_stream_records_only_tokens_that_left(guard, handler, verdicts, wrapped):
    llm = model("Refunds " * 999, delay=0.001)
    runnable = RunnableLambda(str.strip) | (
        GuardedRunnable(chain(llm), guard) if wrapped else chain(llm)
    )
    task = asyncio.create_task(kit.collect(runnable.astream(QUESTION, {"callbacks": [handler]})))
    while len(llm.tokens) < 5:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert [verdict.served for verdict in verdicts] == ([] if wrapped else ["partial"])


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_a_model_that_the_chain_itself_cuts_off(handler, verdicts, way):
    def first_words(prompt):
        return "".join(chunk.text for chunk in islice(model(BAD + " More").stream(prompt), 6))

    run(chain(RunnableLambda(first_words)), way, QUESTION, {"callbacks": [handler]})
    assert [(verdict.text, verdict.served) for verdict in verdicts] == [(BAD, "original")]


def test_raising_after_a_graphs_tokens_left(guard):
    config, seen = {"callbacks": [GuardCallbackHandler(guard, raise_on_block=True)]}, []
    with pytest.raises(AnswerBlocked) as caught:
        seen.extend(create_agent(model(BAD)).stream(kit.TASK, config))
    assert kit.leaks(seen) and guard.get(caught.value.verdict.id).served == "original"


@pytest.mark.parametrize("way", kit.ALL_WAYS)
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_users_exception_passes_unchanged(guard, handler, verdicts, way, wrapped):
    error = KeyError("the user's own")

    def fail(_):
        raise error

    runnable = GuardedRunnable(chain(model(fail)), guard) if wrapped else chain(model(fail))
    with pytest.raises(KeyError) as caught:
        run(runnable, way, QUESTION, {"callbacks": [handler]})
    assert caught.value is error
    assert not verdicts and not kit.open_runs(handler)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("inside", [False, True])
def test_with_a_wrapper_there_is_one_record(guard, handler, verdicts, way, inside):
    inner = chain(model(BAD)).with_config(callbacks=[handler] if inside else [])
    guarded = GuardedRunnable(inner, guard, on_verdict=verdicts.append)
    assert run(guarded, way, QUESTION, {} if inside else {"callbacks": [handler]}) == kit.FALLBACK
    assert [verdict.served for verdict in verdicts] == ["fallback"]
    assert not kit.open_runs(handler)


def test_a_footer_makes_no_second_record_but_a_model_does(guard, handler, verdicts):
    guarded, config = GuardedRunnable(chain(model(GOOD)), guard), {"callbacks": [handler]}
    (guarded | (lambda answer: f"{answer} See the help page.")).invoke(QUESTION, config)
    assert not verdicts
    (guarded | model(f"{GOOD} {BAD}")).invoke(QUESTION, config)
    assert [verdict.action for verdict in verdicts] == ["block"]


def test_a_wrapper_that_failed_covers_nothing(guard, handler, verdicts):
    broken = GuardedRunnable(chain(model(lambda _: 1 / 0)), guard)
    list(broken.with_fallbacks([chain(model(BAD))]).stream(QUESTION, {"callbacks": [handler]}))
    assert [verdict.action for verdict in verdicts] == ["block"]


@pytest.mark.parametrize("way", ["invoke", "astream"])
def test_details_come_from_the_config(guard, handler, way):
    config = {"metadata": {"rag_guard_id": way}, "configurable": {"session_id": "s"}, "tags": ["a"]}
    run(chain(model(GOOD)), way, QUESTION, {**config, "callbacks": [handler]})
    assert (guard.get(way).session_id, guard.get(way).tags) == ("s", ("a",))


def test_another_guard_makes_its_own_record(make_guard, handler, verdicts):
    guarded = GuardedRunnable(chain(model(GOOD)), make_guard(name="other"))
    guarded.invoke(QUESTION, {"callbacks": [handler]})
    assert len(verdicts) == 1


def test_wrong_arguments_fail_at_once(guard):
    with pytest.raises(ConfigError, match="guard must be a Guard"):
        GuardedRunnable(guard, chain(model(GOOD)))
    with pytest.raises(ConfigError, match="contexts must be a key or a function"):
        GuardCallbackHandler(guard, contexts=[GOOD])
