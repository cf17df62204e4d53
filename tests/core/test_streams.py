import asyncio
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rag_guard import AnswerBlocked, Guard
from tests.core.doubles import ASKED, RIGHT, WRONG, ByWord, Calls, fail

CASES = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "data" / "everyday.jsonl").read_text().splitlines()
]
REFUNDS = "Refunds are paid to the original card."
MIXED = f"{REFUNDS} {WRONG} {REFUNDS} {REFUNDS} {REFUNDS}"


class Model:
    """Tokens that remember how far they were read."""

    def __init__(self, text, size=3):
        self.text, self.size, self.read, self.closed = text, size, 0, False

    def __iter__(self):
        try:
            while self.read < len(self.text):
                self.read += self.size
                yield self.text[self.read - self.size : self.read]
        finally:
            self.closed = True

    async def tokens(self):
        for token in self:
            await asyncio.sleep(0)
            yield token


@pytest.fixture(params=["sync", "async"])
def run(request):
    """Streams a model to its end. Returns each piece with how much was read by then."""

    def sync(guard, model, **options):
        stream = guard.stream(model, **{**ASKED, **options})
        return [(piece, model.read) for piece in stream], stream.verdict

    async def in_loop(guard, model, **options):
        stream = guard.astream(model.tokens(), **{**ASKED, **options})
        return [(piece, model.read) async for piece in stream], stream.verdict

    return sync if request.param == "sync" else lambda *a, **k: asyncio.run(in_loop(*a, **k))


def joined(pieces):
    return "".join(piece for piece, _ in pieces)


def test_the_first_sentence_goes_out_before_the_second_is_complete(guard, run):
    model = Model(f"{RIGHT} {REFUNDS}")
    pieces, verdict = run(guard, model)
    assert pieces[0][0] == f"{RIGHT} "
    assert pieces[0][1] < len(RIGHT) + 10
    assert (joined(pieces), verdict.action, verdict.served) == (model.text, "pass", "original")


def test_a_blocked_sentence_stops_the_model_and_never_goes_out(guard, run):
    model = Model(MIXED)
    pieces, verdict = run(guard, model)
    assert joined(pieces) == verdict.text == f"{REFUNDS} \n\n{guard.settings.fallback_text}"
    assert (verdict.action, verdict.served) == ("block", "partial")
    assert model.closed
    assert model.read < len(MIXED) - len(REFUNDS)
    assert [(item.id, item.text) for item in guard.queue.pending()] == [(verdict.id, verdict.text)]


@pytest.mark.parametrize("answer", [WRONG, f"{WRONG} {REFUNDS}", ""])
def test_a_block_before_anything_went_out_is_a_plain_fallback(guard, run, answer):
    pieces, verdict = run(guard, Model(answer))
    assert (joined(pieces), verdict.served) == (guard.settings.fallback_text, "fallback")


@pytest.mark.parametrize(
    "holding",
    [
        {"stream": "answer"},
        {"format": "."},
        {"on_block": "retry"},
        {"inline": Calls(ByWord().score, remote=True)},
    ],
)
def test_what_holds_the_whole_answer(make_guard, run, holding):
    model = Model(f"{RIGHT} {REFUNDS} {REFUNDS}")
    pieces, _ = run(make_guard(**holding), model)
    assert [piece for piece, _ in pieces] == [model.text]


@pytest.mark.parametrize("passing", [{"stream": "after"}, {"mode": "observe", "stream": "answer"}])
def test_what_holds_nothing(make_guard, run, passing):
    pieces, verdict = run(make_guard(**passing), Model(MIXED))
    assert (pieces[0], joined(pieces)) == ((MIXED[:3], 3), MIXED)
    assert (verdict.action, verdict.served) == ("block", "original")


def test_a_block_that_only_the_whole_earns_is_recorded_as_served(make_guard, run):
    def by_length(exchange):
        assessment = ByWord().score(exchange)
        return assessment.model_copy(update={"risk": 0.95 if len(assessment.claims) > 5 else 0.1})

    guard, model = make_guard(inline=Calls(by_length)), Model(f"{RIGHT} " * 8)
    pieces, verdict = run(guard, model)
    assert (joined(pieces), verdict.action, verdict.served) == (model.text, "block", "original")
    assert [item.id for item in guard.queue.pending()] == [verdict.id]


@pytest.mark.parametrize(("last", "action"), [(REFUNDS, "flag"), ("It is FALSE.", "block")])
def test_a_flagged_sentence_waits_for_the_verdict_on_the_whole(make_guard, run, last, action):
    guard, model = make_guard(inline=ByWord()), Model(f"{RIGHT} It is DOUBTFUL. {RIGHT} {last}")
    pieces, verdict = run(guard, model)
    assert (verdict.action, [read < len(model.text) for _, read in pieces]) == (
        action,
        [True, False],
    )
    assert ("DOUBTFUL" in joined(pieces)) == (action == "flag")


def test_reasoning_goes_out_only_with_a_sound_answer(guard, run):
    pieces, _ = run(guard, Model(f"<think>I will say 60 days.</think>{MIXED}"))
    assert joined(pieces) == guard.settings.fallback_text
    pieces, _ = run(guard, Model(f"<think>\n\n</think>\n\n{RIGHT} {REFUNDS}"))
    assert pieces[0][0] == f"<think>\n\n</think>\n\n{RIGHT} "


def test_a_scorer_that_fails_cannot_open_the_gate(make_guard, run):
    guard = make_guard(inline=Calls(fail), on_unchecked="block")
    pieces, _ = run(guard, Model(f"{RIGHT} {REFUNDS} {REFUNDS}"))
    assert joined(pieces) == guard.settings.fallback_text


def test_trim_leaves_out_only_the_faulty_sentence(make_guard, run):
    pieces, verdict = run(make_guard(on_block="trim"), Model(f"{REFUNDS} {WRONG} {RIGHT}"))
    assert (joined(pieces), verdict.served) == (f"{REFUNDS} {RIGHT}", "repaired")


def test_retry_streams_only_the_second_answer(make_guard, run):
    pieces, verdict = run(make_guard(on_block="retry"), Model(MIXED), regenerate=lambda: RIGHT)
    assert (joined(pieces), verdict.served) == (RIGHT, "repaired")


def test_raise_ends_the_stream(make_guard, run):
    with pytest.raises(AnswerBlocked) as caught:
        run(make_guard(on_block="raise"), Model(MIXED))
    assert caught.value.verdict.text == f"{REFUNDS} "


def test_a_disconnect_records_what_was_seen(guard):
    model = Model(f"{RIGHT} {REFUNDS} {REFUNDS}")
    stream = guard.stream(model, **ASKED, id="left")
    seen = next(stream)
    del stream
    assert (guard.get("left").text, guard.get("left").served) == (seen, "partial")
    assert model.closed


async def test_a_cancelled_task_records_what_was_seen(guard):
    seen, stalled = [], asyncio.Event()

    async def tokens():
        yield f"{RIGHT} Refunds are"
        stalled.set()
        await asyncio.Event().wait()

    async def client():
        async for piece in guard.astream(tokens(), **ASKED, id="left"):
            seen.append(piece)

    task = asyncio.create_task(client())
    await stalled.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert guard.flush()
    assert (seen, guard.get("left").text) == ([f"{RIGHT} "], f"{RIGHT} ")


def test_the_models_own_error_passes_through_and_releases_nothing_more(guard):
    def tokens():
        yield f"{RIGHT} The return window is 60"
        raise ConnectionError

    stream = guard.stream(tokens(), **ASKED)
    assert next(stream) == f"{RIGHT} "
    with pytest.raises(ConnectionError):
        next(stream)
    assert stream.verdict.served == "partial"


@pytest.mark.parametrize("unit", [f"{RIGHT} ", f"- {RIGHT}\n", "退货期限是三十天。"])
def test_the_scorer_reads_each_character_a_bounded_number_of_times(make_guard, unit):
    def characters_read(count):
        scorer = ByWord()
        list(make_guard(inline=scorer, store=False).stream(Model(unit * count), **ASKED))
        return sum(len(exchange.answer) for exchange in scorer.seen)

    assert characters_read(200) <= 12 * characters_read(20)


@pytest.fixture(scope="module")
def plain():
    with Guard(store=False) as guard:
        yield guard


@pytest.mark.parametrize("size", [3, 10_000])
def test_everyday_answers_stream_as_they_check(plain, size):
    for case in CASES:
        asked = {"question": case["question"], "contexts": case["contexts"]}
        checked = plain.check(**asked, answer=case["answer"], id="x")
        stream = plain.stream(Model(case["answer"], size), **asked, id="x")
        text = "".join(stream)
        assert stream.verdict.action == checked.action, case["id"]
        if checked.action != "block":
            assert (text, stream.verdict) == (case["answer"], checked), case["id"]
        certain = [c for c in checked.claims if c.faulty and c.risk >= 0.95]
        if checked.action == "block":
            assert not [c for c in certain if case["answer"][: c.end] in text], case["id"]


PARTS = ["Word", " word", ". ", ".", "\n", "\n\n", "- ", "1. ", "3.5", '"', "。", "**", "```", "|"]
PARTS += [" Dr. ", "[1]", "\r\n", "\x00", "\ud800", "?", " FALSE", "# ", ":", "…", ")"]


@settings(deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(PARTS), max_size=25), st.integers(1, 9))
def test_any_text_cut_anywhere(parts, size):
    answer = "Start " + "".join(parts)
    with Guard(inline=ByWord(), store=False, off_topic=False) as guard:
        stream = guard.stream(Model(answer, size), **ASKED)
        text = "".join(stream)
        blocked = guard.check(**ASKED, answer=answer).action == "block"
    assert text == stream.verdict.text
    assert "FALSE" not in text if blocked else text == answer
