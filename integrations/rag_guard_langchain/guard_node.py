"""The node: a step that checks the answer in the state of a graph or a chain."""

from __future__ import annotations

from collections.abc import Coroutine, Mapping
from typing import Any, Literal

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langgraph.channels import BaseChannel
from langgraph.graph import add_messages
from langgraph.types import Overwrite

from rag_guard import ConfigError, Guard, InputError, Served, Verdict
from rag_guard_langchain import _compat
from rag_guard_langchain._check import AnswerCheck, CheckSetup, OnVerdict
from rag_guard_langchain._request_log import RequestLog
from rag_guard_langchain._rewrite import with_verdict
from rag_guard_langchain._shapes import FoundAnswer, Selector, fields, messages_of

_ADVICE = "To guard a chain that does not return them, use GuardedRunnable(chain, guard)."
_TOO_LATE = (
    "GuardNode cannot withhold an answer that this run streams or saves before it. Use "
    "GuardedRunnable(graph, guard) in its place, or wrap the chain in the node that answers."
)


class GuardNode(Runnable[Any, Any]):
    """Checks a state that holds the question, the answer and the passages.

    In a chain it returns the state to serve; as a node of a graph, the keys that changed.
    `question`, `answer` and `contexts` are keys or functions of the state.

    It runs after the model, so a system prompt is evidence only if it is in the state, if
    `contexts` returns it, or if a `GuardCallbackHandler` is on the same run. A state without an
    answer and passages raises `InputError`.

    It cannot take back what an earlier step has sent. So when it enforces, it raises `ConfigError`
    under `astream_events`, and in a graph that has a checkpointer or is run in any other way than
    a plain `invoke` or `batch`. If it runs in parallel with other nodes, it cannot tell `invoke`
    from a stream in exactly the modes `updates` and `values`.
    """

    def __init__(
        self,
        guard: Guard,
        *,
        question: Selector = None,
        answer: Selector = None,
        contexts: Selector = None,
        on_verdict: OnVerdict = None,
        on_block: Literal["fallback", "trim", "raise"] | None = None,
    ) -> None:
        self._setup = CheckSetup(guard, question, answer, contexts, on_verdict, on_block)
        self.guard = guard
        self.name = "GuardNode"

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        def check(state: Any, run_manager: object, config: RunnableConfig) -> Any:
            step = _NodeStep(self._setup, state, config, as_node, shown)
            return step.served(self.guard.check(**step.arguments) if step.answer else None)

        as_node, shown = _place(config)
        return self._call_with_config(check, input, config)

    def ainvoke(
        self, input: Any, config: RunnableConfig | None = None, **_: Any
    ) -> Coroutine[Any, Any, Any]:
        async def check(state: Any, run_manager: object, config: RunnableConfig) -> Any:
            step = _NodeStep(self._setup, state, config, as_node, shown)
            return step.served(await self.guard.acheck(**step.arguments) if step.answer else None)

        # Not in the coroutine, which a graph runs as a task that has none of its callers.
        as_node, shown = _place(config)
        return self._acall_with_config(check, input, config)


def _place(config: RunnableConfig | None) -> tuple[bool, bool]:
    """Whether this is a node of a graph, and whether the run has shown or saved the answer."""
    as_node, config = _compat.is_graph_node(config), ensure_config(config)
    return as_node, _compat.is_streamed(config) or (as_node and _compat.shows_steps(config))


class _NodeStep:
    def __init__(
        self, setup: CheckSetup, state: Any, config: RunnableConfig, as_node: bool, shown: bool
    ) -> None:
        if not fields(state):
            raise InputError(
                "GuardNode needs a state with the question, the answer and the passages, "
                f"not a {type(state).__name__}. {_ADVICE}"
            )
        if shown and setup.enforces(streamed=True):
            raise ConfigError(_TOO_LATE)
        self._state, self._config, self._as_node = state, config, as_node
        self._check = check = AnswerCheck.of(setup, None, RequestLog(), config)
        self.answer: FoundAnswer | None = check.answer(state)
        if self.answer is None:
            return
        check.given = state
        self.arguments = {**check.of_answer(state, self.answer), "enforce": not shown}
        if self.arguments["contexts"] is None and not self.arguments["unchecked"]:
            if not messages_of(state):
                self.arguments["unchecked"] = "the state has no passages; pass contexts="
            else:
                self.arguments["messages"] = messages_of(state)  # An agent that called no tool.
        if cause := self.arguments["unchecked"]:
            raise InputError(f"GuardNode cannot read its input: {cause}. {_ADVICE}")
        if self.answer.path is None:
            self.arguments["on_block"] = "raise"  # No other text fits into this state.
        check.claim()

    def served(self, verdict: Verdict | None) -> Any:
        state = self._state
        if self.answer and verdict and verdict.served == Served.ORIGINAL:
            state = with_verdict(state, self.answer, verdict)
        elif self.answer and verdict:
            scrubber = self._check.scrubber(self.answer.text, verdict)
            state = scrubber.output(state, self.answer.path)
        if not self._as_node:
            return state
        return _update(fields(self._state), fields(state), _compat.channels_of(self._config))


def _update(old: Mapping[str, Any], new: Mapping[str, Any], channels: Any) -> dict[str, Any]:
    changed = {key: value for key, value in new.items() if value is not old[key]}
    return {key: _replacing(old[key], value, channels.get(key)) for key, value in changed.items()}


def _replacing(old: Any, new: Any, channel: BaseChannel[Any, Any, Any] | None) -> Any:
    """An update that replaces `old` in its channel, whose reducer might add to it instead."""
    reducer = getattr(channel, "operator", None) or getattr(channel, "reducer", None)
    if reducer not in (None, add_messages):
        return Overwrite(new)
    if not (isinstance(old, list) and all(isinstance(item, BaseMessage) for item in old)):
        return new
    # `add_messages` replaces by id.
    pairs = zip(old, new, strict=True)
    return [b if a is b else b.model_copy(update={"id": a.id}) for a, b in pairs]
