"""A workflow agent that streams, returns and remembers only what the guard allows."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, NoReturn, Unpack

from llama_index.core.agent.workflow import (
    AgentWorkflow,
    BaseWorkflowAgent,
    FunctionAgent,
    ReActAgent,
)
from llama_index.core.memory import BaseMemory
from llama_index.core.workflow.handler import WorkflowHandler  # type: ignore[attr-defined]

from rag_guard import CheckOptions, Guard
from rag_guard_llamaindex import _compat
from rag_guard_llamaindex._agent_run import GuardedRun, members
from rag_guard_llamaindex._check import EngineSetup
from rag_guard_llamaindex._engine_log import install

# A run's tasks inherit it.
_run: ContextVar[GuardedRun] = ContextVar("rag_guard_agent_run")


class GuardedAgent:
    """Checks what a `FunctionAgent`, `ReActAgent` or `AgentWorkflow` says, before anyone gets it.

    The options are those of `Guard.check`. `result["rag_guard"]` is the verdict's `summary()`, and
    `on_verdict` gets each whole verdict: on text beside a tool call, on the answer, and on a
    structured response. `id` names the answer's record.

    Blocked text beside a tool call is left out whatever `on_block` says, and the call is made. A
    blocked structured response is `None`, and its summary is `result["rag_guard_structured"]`.
    `on_block="retry"` asks the agent's model once more, with the same evidence and no tools.

    When the guard enforces, an `AgentInput` event has only the system prompt and the question, and
    `raw` is set only on the `AgentOutput` of an answer that passed.
    """

    def __init__(
        self,
        agent: BaseWorkflowAgent | AgentWorkflow,
        guard: Guard,
        **options: Unpack[CheckOptions],
    ) -> None:
        for each in members(agent):
            if not isinstance(each, FunctionAgent | ReActAgent):
                raise TypeError(
                    "agent must be a FunctionAgent, a ReActAgent or an AgentWorkflow of them, not "
                    f"a {type(each).__name__}; for another agent, show only the text that "
                    "acheck_agent_result gives"
                )
        self.agent, self._setup = agent, EngineSetup(guard, None, options)
        self._intercepted = _compat.intercepted(agent, _around)
        install()

    def __getattr__(self, name: str) -> Any:
        if name == "agent" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.agent, name)

    def run(self, *args: Any, **kwargs: Any) -> WorkflowHandler:
        """The agent's `run`, which returns LlamaIndex's own handler."""
        run = GuardedRun(self.agent, self._setup)
        token = _run.set(run)
        try:
            handler: WorkflowHandler = self._intercepted.run(*args, **kwargs)
        finally:
            _run.reset(token)
        memories = (each for each in (*args, *kwargs.values()) if isinstance(each, BaseMemory))
        run.owner, events = next(memories, handler.ctx), handler.stream_events

        def stream_events(*args: Any, **kwargs: Any) -> Any:
            run.streamed = True
            return events(*args, **kwargs)

        vars(handler)["stream_events"] = stream_events
        return handler

    def take_step(self, *_: Any, **__: Any) -> NoReturn:
        """Refuses: an `AgentWorkflow` would call this, and so go past the guard."""
        raise TypeError("guard the whole workflow: GuardedAgent(AgentWorkflow(agents), guard)")


async def _around(name: str, *args: Any, **kwargs: Any) -> Any:
    return await getattr(_run.get(), name)(*args, **kwargs)
