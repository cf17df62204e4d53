"""With an inline judge, sentences go out while the model writes on."""

import asyncio
import threading
import time

import pytest

from tests.judge.openai_server import error, ruling, verdicts
from tests.judge.shop import INVENTED, PASSAGES, QUESTION, REFUNDS, RETURNS

COPIED = "Keep the receipt."


@pytest.fixture(params=["sync", "async"])
def run(request):
    """Streams `tokens` to their end, adding each piece to `seen`, and returns the verdict."""

    def sync(guard, tokens, seen):
        stream = guard.stream(tokens, question=QUESTION, contexts=PASSAGES)
        for piece in stream:
            seen.append(piece)
        return stream.verdict

    async def in_loop(guard, tokens, seen):
        stream = guard.astream(tokens, question=QUESTION, contexts=PASSAGES)
        async for piece in stream:
            seen.append(piece)
        return stream.verdict

    return sync if request.param == "sync" else lambda *args: asyncio.run(in_loop(*args))


def until(condition):
    """Tokens that finish no sentence, as a model sends while a call is in flight."""
    for _ in range(3_000):
        if condition():
            return
        time.sleep(0.01)
        yield " "
    raise AssertionError("it never happened")


def test_repeated_sentences_go_out_at_once_without_a_call(server, judged, run):
    def tokens():
        yield f"{COPIED} Shipping"
        assert seen == [f"{COPIED} "]
        yield " is free in Norway."

    seen = []
    assert (run(judged(off_topic=False), tokens(), seen).action, server.calls) == ("pass", [])


def test_one_call_at_a_time_covers_all_that_is_finished(server, judged, run):
    go, seen = threading.Event(), []

    def tokens():
        yield from (f"{RETURNS} ", f"{REFUNDS} ", f"{RETURNS} ", "Refunds")
        yield from until(lambda: server.calls)
        assert (seen, len(server.calls)) == ([], 1)
        go.set()
        yield from until(lambda: len(seen) == 3)
        yield " reach your card in 5 working days."

    server.chat = lambda call: (
        go.wait(60) and verdicts(*(ruling(n + 1, quotes=[2]) for n in range(len(call.claims))))
    )
    verdict = run(judged(), tokens(), seen)
    assert [len(call.claims) for call in server.calls] == [1, 3, 4]
    assert (verdict.action, "".join(seen)) == ("pass", verdict.text)


def test_nothing_goes_out_from_a_fault_on(server, judged, run):
    seen, guard = [], judged()
    verdict = run(guard, [f"{RETURNS} {INVENTED} {COPIED} Card", f" {REFUNDS.lower()}"], seen)
    assert "".join(seen) == verdict.text == f"{RETURNS} \n\n{guard.settings.fallback_text}"
    assert (verdict.served, len(server.calls)) == ("partial", 2)


def test_a_later_sentence_may_bring_the_missing_condition(server, judged, run):
    whole = verdicts(ruling(1, quotes=[4]), ruling(2, quotes=[4]))
    server.chat = lambda call: (
        whole if call.claims[1:] else verdicts(ruling(1, "contradicted", [4]))
    )
    seen, tokens = [], [f"{RETURNS} They", " must be unworn."]
    assert (run(judged(), tokens, seen).action, seen) == ("pass", ["".join(tokens)])


def test_a_fault_in_what_has_gone_out_ends_the_stream(server, judged, run):
    server.chat = verdicts(ruling(1, "contradicted", [4]), ruling(2, "no_claim"))
    seen, guard = [], judged()
    verdict = run(guard, [f"{COPIED} So", " send it back."], seen)
    assert (seen, verdict.served) == (
        [f"{COPIED} ", f"\n\n{guard.settings.fallback_text}"],
        "partial",
    )


def test_a_judge_that_fails_opens_nothing(server, judged, run):
    server.chat, seen = error(401), []
    guard = judged(on_unchecked="block")
    run(guard, [f"{RETURNS} {REFUNDS} Card", " refunds are slow."], seen)
    assert seen == [guard.settings.fallback_text]
