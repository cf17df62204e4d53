"""Decides which part of a stream may go out. It does no input or output of its own.

Sentences go out in order, up to the first doubtful one. From there on the rest is held until the
whole answer is decided, so a stream that ends in a block has sent none of its faults.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from rag_guard._util import deadline
from rag_guard._util.hooks import Caller
from rag_guard._util.logs import describe
from rag_guard._util.threads import Pool
from rag_guard.check import repair
from rag_guard.check.limits import MAX_ANSWER
from rag_guard.check.pipeline import Checker, CheckState
from rag_guard.check.request import Request
from rag_guard.check.streams.splitter import Splitter, Surroundings
from rag_guard.errors import InputError
from rag_guard.types.assessment import Claim, ClaimStatus, Grounding
from rag_guard.types.reasoning import TAG, reasoning_length
from rag_guard.types.record import Decision, Result
from rag_guard.types.verdict import Action, Served

Refresh = Callable[[], Mapping[str, Any]]

_JSON = re.compile(r'\s*(?:\{|\[\s*[{"])')
# This much text after a sentence settles that it did end there.
_SETTLED = re.compile(r"\S+\s+\S+\s|.{24}", re.DOTALL)


def _is_doubtful(decision: Decision) -> bool:
    """Whether only the whole answer can tell what becomes of this part."""
    gaps = decision.retryable or (decision.grounding == Grounding.UNCHECKED and decision.claims)
    return bool(gaps or decision.grounding == Grounding.UNSUPPORTED or decision.action == "block")


class _RemoteCalls:
    """Has a remote scorer read the answer so far, one call at a time, while the model writes on.

    A fault never stops the model, since the next sentence may bring the missing condition.
    """

    def __init__(
        self,
        threads: Pool,
        decide: Callable[[str], Decision],
        blamed: Callable[[Iterable[Claim]], list[Claim]],
    ) -> None:
        self.cleared = 0
        """How many characters from the answer's start may go out."""
        self.doubted = False
        """Whether what follows them is in doubt."""
        self._threads, self._decide, self._blamed = threads, decide, blamed
        self._call: Future[Decision] | None = None
        self._covers = 0

    @property
    def in_flight(self) -> bool:
        return self._call is not None

    @property
    def answered(self) -> bool:
        return self._call is not None and self._call.done()

    def start(self, text: str) -> None:
        if self._call is None:
            self._call, self._covers = self._threads.submit(self._decide, text), len(text)

    def collect(self, *, wait: bool) -> None:
        if self._call is None or not (wait or self._call.done()):
            return
        decision, self._call = self._call.result(), None
        doubts = self._blamed(decision.claims)
        doubts += [claim for claim in decision.claims if claim.status == ClaimStatus.UNCHECKED]
        self.doubted = bool(doubts) or _is_doubtful(decision)
        first = min((claim.start for claim in doubts), default=0)
        self.cleared = first if self.doubted else self._covers


class Gate:
    """The state of one stream. `add` is instant; the other steps check, and so block."""

    def __init__(
        self, checker: Checker, request: Request, refresh: Refresh | None, threads: Pool
    ) -> None:
        self.state = CheckState(request)
        self.stopped = False
        """Whether a sentence was blocked, so that the rest is not needed."""
        self.checker, self._refresh = checker, refresh
        self._waiting, self._surroundings = Splitter(), Surroundings()
        self._sent: list[str] = []
        self._length = 0
        self._suspect: str | None = None
        self._blamed = checker.policy.blamed
        settings, on_block = checker.settings, checker.on_block(request)
        self._trimming = on_block == "trim"
        self.open = on_block is None or settings.stream == "after"
        """Whether tokens go out as they come."""
        self._holding = bool(
            settings.stream == "answer"
            or settings.format
            or not checker.inline.reads_partial_answers
            or on_block == "retry"
        )
        remote = checker.inline.remote
        self._calls = _RemoteCalls(threads, self._decide, self._blamed) if remote else None

    def add(self, token: object) -> bool:
        """Take in a token. True if `release` may have something."""
        if not isinstance(token, str):
            raise InputError(f"a stream must yield strings, not a {type(token).__name__}")
        self._length += len(token)
        ended = self._waiting.add(token) or bool(self._calls and self._calls.answered)
        return self.open or (ended and not self._holding and self._length <= MAX_ANSWER)

    def release(self, *, last: bool = False) -> list[str]:
        """The pieces that may go out now. The caller reports each to `sent` as it goes.

        `last` is for the model's end: it waits for the call in flight, and starts no other.
        """
        if last and not (self._calls and self._calls.in_flight):
            return []
        if self.open:
            token = self._waiting.text
            self._waiting.take(len(token))
            return [token]
        if self._calls:
            self._calls.collect(wait=last)
        if self._holding:
            return []
        sentences = self._complete_sentences()
        if not sentences:
            return []
        self._update()
        if not self.state.request.checkable and self._refresh:
            self._holding = True  # The passages may be known by the end.
            return []
        released: list[str] = []
        text, count = self._waiting.text, 0
        for sentence in sentences:
            reply = sentence if self._sent or released else sentence[reasoning_length(sentence) :]
            if TAG.search(reply):
                self._holding = True  # Only the whole answer tells what a later tag means.
                break
            if self._calls:
                end = self._length - len(text) + count + len(sentence.rstrip())
                passes = self._is_cleared(sentence, end, self._calls)
            else:
                settled = _SETTLED.match(text, count + len(sentence))
                passes = self._passes(sentence, released, settled=bool(settled))
            if not passes:
                break
            released.append(sentence)
            count += len(sentence)
            self._surroundings.add(reply)
        self._waiting.take(count)
        if self._calls and len(released) < len(sentences) and not (last or self._holding):
            self._calls.start("".join([*self._sent, *sentences]))
        return released

    def sent(self, piece: str) -> str:
        self._sent.append(piece)
        return piece

    def end(self, caller: Caller) -> Result:
        """Decide on the whole answer, and on what the user gets of the rest."""
        state, checker = self.state, self.checker
        state.sent = "".join(self._sent)
        answer = state.request.answer if self.stopped else state.sent + self._waiting.text
        self._update()
        # The user has read the start as the answer, and no closing tag makes reasoning of it now.
        plain = bool(state.sent and not self.open and not reasoning_length(state.sent))
        state.request = state.request.about(answer, plain=plain)
        if not self.stopped:
            with state.timed():
                state.decisions.append(checker.decide(state.request))
            if self.open or (state.blocked and state.sent and self._rest_is_sound()):
                return state.result(answer, Served.ORIGINAL)
        return checker.enforce(state, caller)

    def break_off(self) -> Result | None:
        """What the user saw of a stream that did not reach its end."""
        state, seen = self.state, "".join(self._sent)
        if not (seen.strip() or self.stopped):
            return None
        self._update()
        if not self.stopped:
            state.request = state.request.about(seen)
            state.decisions = [self._decide(seen)]
        return state.result(seen, Served.PARTIAL if seen else Served.NOTHING)

    def _complete_sentences(self) -> list[str]:
        sentences = self._waiting.complete()
        if self._sent or not sentences:
            return sentences
        text = self._waiting.text
        start = reasoning_length(text)
        if _JSON.match(text, start):
            self._holding = True  # Half of a JSON value can be neither read nor used.
            return []
        if text[start:].strip() and TAG.sub("", text[:start]).strip():
            # Reasoning is not checked, so it goes out only with an answer that is not blocked.
            self._holding = True
            return []
        # Empty tags go out with the first sentence.
        length = 0
        for index, sentence in enumerate(sentences):
            length += len(sentence)
            if text[start:length].strip():
                return [text[:length], *sentences[index + 1 :]]
        return []

    def _passes(self, sentence: str, released: list[str], *, settled: bool) -> bool:
        """Check one sentence, here and now."""
        if sentence != self._suspect:
            decision = self._decide(self._surroundings.before() + sentence)
            if decision.action != Action.BLOCK or decision.retryable or not self._may_stop():
                self._holding = _is_doubtful(decision) or bool(self._blamed(decision.claims))
                return not self._holding
        # Stopping cannot be undone. So be sure where the sentence ends, and read it as `check`
        # would, after all that came before.
        self._suspect = sentence
        if not settled:
            return False
        answer = "".join([*self._sent, *released, sentence])
        decision = self._decide(answer)
        if decision.action == Action.BLOCK:
            self.state.request = self.state.request.about(answer)
            self.state.decisions.append(decision)
            self.stopped = True
        else:
            self._holding = True
        return False

    def _may_stop(self) -> bool:
        """Not if the rest may still be served: trimmed, or as the report of an action."""
        return not (self._trimming or repair.actions(self.state.request.exchange))

    def _is_cleared(self, sentence: str, end: int, calls: _RemoteCalls) -> bool:
        """Whether a call has cleared the sentence, or it needs none."""
        if end <= calls.cleared:
            return True
        self._holding = calls.doubted
        if self._holding or sentence == self._suspect:
            return False
        before = self._surroundings.before()
        request = self.state.request.about(before + sentence)
        exchange = request.exchange
        with (
            self.state.timed(),
            deadline.within(self.checker.settings.deadline),
            request.memory.offered(exchange, partial=True),
        ):
            copied = self.checker.inline.needs_only_quick(exchange, start=len(before))
        self._suspect = None if copied else sentence
        return copied

    def _rest_is_sound(self) -> bool:
        """Whether the whole answer earned its block with nothing to blame in the unsent part."""
        rest = self._waiting.text
        if not rest.strip():
            return True
        # A judge's fault in what has gone out may be what makes the rest misleading.
        if self._holding or self._calls or self._length > MAX_ANSWER or TAG.search(rest):
            return False
        claims = self._blamed(self.state.decisions[0].claims)
        blamed = any(claim.end > len(self.state.sent) for claim in claims)
        return (
            not blamed and self._decide(self._surroundings.before() + rest).action != Action.BLOCK
        )

    def _decide(self, text: str) -> Decision:
        with self.state.timed():
            return self.checker.decide_claims(self.state.request.about(text))

    def _update(self) -> None:
        try:
            if self._refresh:
                self.state.request = self.state.request.updated(self._refresh())
        except Exception as error:
            self.checker.warn(f"refresh failed ({describe(error)}); the earlier arguments stand.")
