"""Guards an agent from within its steps, so that nothing unchecked has to be taken back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from llama_index.core.agent.react.types import (
    ActionReasoningStep,
    ObservationReasoningStep,
    ResponseReasoningStep,
)
from llama_index.core.agent.workflow import (
    AgentInput,
    AgentOutput,
    AgentSetup,
    AgentStream,
    AgentStreamStructuredOutput,
    AgentWorkflow,
    ReActAgent,
    ToolCall,
    ToolCallResult,
)
from llama_index.core.base.llms.types import ThinkingBlock, ToolCallBlock
from llama_index.core.llms import ChatMessage, ChatResponse, MessageRole, TextBlock
from llama_index.core.tools import ToolOutput
from llama_index.core.workflow import Context, Event, StopEvent

from rag_guard import AnswerBlocked, Served, Verdict, without_reasoning
from rag_guard_llamaindex import _compat
from rag_guard_llamaindex._agent_evidence import (
    SOURCES,
    AgentRun,
    AgentTurn,
    read_output,
    turn_start,
)
from rag_guard_llamaindex._agent_reply import ANSWER, AgentReply, settled
from rag_guard_llamaindex._check import EngineSetup
from rag_guard_llamaindex._compat import tapped
from rag_guard_llamaindex._engine_log import EngineLog
from rag_guard_llamaindex._responses import KEY, NodeTracker, safe_outputs
from rag_guard_llamaindex.agent import AgentCheck, as_json, repair_turn

Step = Callable[..., Awaitable[Any]]


def members(workflow: Any) -> list[Any]:
    return list(workflow.agents.values()) if isinstance(workflow, AgentWorkflow) else [workflow]


class GuardedRun:
    """One run. Each public method stands around a method of the agent, which it gets as `step`."""

    def __init__(self, workflow: Any, setup: EngineSetup) -> None:
        self.owner: object = None
        """The caller's memory or context, by which earlier turns' sources are remembered."""
        self.streamed = False
        """Whether a client reads the events."""
        self._run, self._setup, self._guard = AgentRun(workflow, None, None), setup, setup.guard
        options, settings = setup.options(), setup.guard.settings
        self._enforced = settings.mode == "enforce" and options.get("enforce") is not False
        self._raises = (options.get("on_block") or settings.on_block) == "raise"
        self._verdict: Verdict | None = None
        """On the answer."""
        self._last: AgentReply | None = None
        self._reasoning: list[str] = []
        self._withheld = False
        """Whether any text of this run was."""
        self._sources: dict[str, str] = {}
        """By each tool result that a model wrote."""

    async def model_step(self, step: Step, ctx: Context, ev: AgentSetup) -> AgentOutput:
        self._run.saw(ev)
        agent = self._run.agent(ev)
        react, key = isinstance(agent, ReActAgent), _steps_key(agent)
        reply = self._reply(ctx, agent, react=react)

        def write(event: Event) -> None:
            if isinstance(event, AgentStream):
                reply.hear(event)
            elif isinstance(event, AgentInput) and self._enforced:
                ctx.write_event_to_stream(self._input(ev))
            elif not isinstance(event, AgentOutput):
                ctx.write_event_to_stream(event)

        before = list(await ctx.store.get(key, default=[]))
        async with reply:
            with EngineLog(hosted=self._run.hosted).active():
                output: AgentOutput = await step(tapped(ctx, write), ev)
            # Out of the context while it is unchecked: the run may be saved or cancelled.
            added = (await ctx.store.get(key, default=[]))[len(before) :]
            await ctx.store.set(key, before)
            final = not (output.tool_calls or output.retry_messages)
            verdict = await reply.end(output.response, final=final)
        self._note(reply, verdict, final=final)
        withheld = _withholds(verdict) or not reply.matches(output.response)
        if withheld and not react:
            output.response = _with_text(output.response, reply.text, thinking=not final)
            added = [output.response]
        elif withheld and final:
            output.response = _assistant(f"{ANSWER} {reply.text}")
            added = [ResponseReasoningStep(thought="", response=reply.text)]
        if withheld:
            output.raw = None
        await ctx.store.set(key, [*before, *added])
        if output.tool_calls:
            reply.say(tool_calls=output.tool_calls)
        fields = {name: getattr(output, name) for name in AgentOutput.model_fields}
        if not reply.open and (react or not final):
            fields.update(response=_with_text(output.response, reply.text), retry_messages=[])
            fields["raw"] = output.raw if final else None
        ctx.write_event_to_stream(AgentOutput(**fields, **_summary(verdict)))
        return output

    async def early_stop(self, step: Step, ctx: Context, *args: Any) -> ChatResponse:
        """The answer that `early_stopping_method="generate"` asks for."""
        async with self._reply(ctx, await self._agent(ctx)) as reply:
            with EngineLog(hosted=self._run.hosted).active():
                response: ChatResponse = await step(tapped(ctx, reply.hear), *args)  # type: ignore[arg-type]
            verdict = await reply.end(response.message, final=True)
        self._note(reply, verdict, final=True)
        withheld = _withholds(verdict) or not reply.matches(response.message)
        return ChatResponse(message=_assistant(reply.text)) if withheld else response

    async def tool_step(self, step: Step, ctx: Context, ev: ToolCall) -> ToolCallResult:
        def write(event: Event) -> None:
            if not (isinstance(event, ToolCallResult) and event.tool_id == ev.tool_id):
                ctx.write_event_to_stream(event)

        log = EngineLog(self._guard)
        with log.active():
            result: ToolCallResult = await step(tapped(ctx, write), ev)
        self._run.calls.append((result, log))
        output = result.tool_output
        found = self._setup.warn_once.on_error(read_output)(output, log)
        if found is None or found.generated:
            result[SOURCES] = found.text() if found else ""
        if result.return_direct and not output.is_error and result.tool_name != "handoff":
            result = await self._check_direct(ctx, result, log)
        ctx.write_event_to_stream(self._shown(result))
        return result

    async def closing_step(self, step: Step, ctx: Context, ev: Event) -> Event | None:
        """A step that may write the turn to the memory, and end the run."""
        held: list[Event] = []

        def write(event: Event) -> None:
            whole = isinstance(event, AgentOutput | AgentStreamStructuredOutput)
            (held.append if whole else ctx.write_event_to_stream)(event)

        state = await _compat.agent_state(ctx)
        calls = [*(state["calls"] or ()), *([ev] if isinstance(ev, ToolCallResult) else ())]
        self._sources.update((c.tool_output.content, c[SOURCES]) for c in calls if SOURCES in c)
        if self._withheld and self._verdict:
            await self._clean_steps(ctx)
        stop: Event | None = await step(tapped(ctx, write), ev)
        if not isinstance(stop, StopEvent):
            return stop
        result: AgentOutput = stop.result
        result.tool_calls = [self._shown(each) for each in result.tool_calls]
        result.to_dict().update(_summary(self._verdict))
        blocked = self._verdict if _withholds(self._verdict) else None
        if result.structured_response is not None:
            blocked = await self._check_structured(ctx, result, calls) or blocked
        if self._withheld:
            await self._clean_steps(ctx)  # An early stop leaves them in the context.
            await self._clean_memory(state["memory"])
        elif self._last and any(self._reasoning):
            self._last.say(thinking_delta="\n\n".join(filter(None, self._reasoning)))
        for event in held:
            if isinstance(event, AgentOutput) or result.structured_response is not None:
                ctx.write_event_to_stream(event)
        if blocked and self._raises:
            raise AnswerBlocked(blocked)
        return stop

    def _input(self, ev: AgentSetup) -> AgentInput:
        """Without the agent's turns, which hold reasoning and tool results that a model wrote."""
        first = (self._run.first or ev).input
        asked = first[: turn_start(first)][-1:]
        system = [each for each in ev.input if each.role == MessageRole.SYSTEM]
        return AgentInput(input=[*system, *asked], current_agent_name=ev.current_agent_name)

    def _reply(self, ctx: Context, agent: Any, *, react: bool = False) -> AgentReply:
        arguments = partial(self._arguments, ctx, agent)
        enforced = self._enforced
        return AgentReply(
            ctx,
            agent,
            self._guard,
            arguments,
            lambda: self.streamed,
            hosted=self._run.hosted,
            enforced=enforced,
            react=react,
        )

    def _note(self, reply: AgentReply, verdict: Verdict | None, *, final: bool) -> None:
        self._last, self._withheld = reply, self._withheld or _withholds(verdict)
        self._reasoning.append("" if reply.open else reply.reasoning)
        self._verdict = verdict if final else None

    async def _agent(self, ctx: Context) -> Any:
        workflow = self._run.workflow
        if isinstance(workflow, AgentWorkflow):
            return workflow.agents[(await _compat.agent_state(ctx))["agent"]]
        return workflow

    async def _arguments(self, ctx: Context, agent: Any, *more: ToolCallResult) -> dict[str, Any]:
        state = await _compat.agent_state(ctx)
        memory, calls = state["memory"], [*(state["calls"] or ()), *more]
        stored = list(await memory.aget_all())
        turn = AgentTurn(self._run, calls, state["question"], memory, stored, self.owner)
        check = AgentCheck(turn, self._setup.options())

        async def regenerate(note: str) -> str | None:
            response: ChatResponse = await agent.llm.achat(check.prompt(note))
            return response.message.content

        return {"regenerate": regenerate, **check.arguments}

    async def _check_direct(
        self, ctx: Context, call: ToolCallResult, log: EngineLog
    ) -> ToolCallResult:
        """The result of a tool with `return_direct` is the answer."""
        arguments = partial(self._arguments, ctx, await self._agent(ctx))
        check = self._guard.acheck(answer=call.tool_output.content, **await arguments(call))
        self._verdict = await settled(check)
        if not _withholds(self._verdict):
            return call
        self._withheld, served = True, _with_output(call, self._verdict.text, log.sources)
        served.to_dict().update(call.to_dict())
        await arguments(served)  # So that later turns find its sources under the new text.
        return served

    async def _check_structured(
        self, ctx: Context, result: AgentOutput, calls: list[ToolCallResult]
    ) -> Verdict | None:
        """The verdict, if it is withheld. A model call of its own wrote it, after the answer."""
        if self._verdict and self._verdict.served not in (Served.ORIGINAL, Served.REPAIRED):
            result.structured_response = None  # It was made of the fallback text.
            return None
        arguments = await self._arguments(ctx, await self._agent(ctx), *calls)
        arguments.update(answer=as_json(result.structured_response), id=None, on_block="raise")
        verdict = await settled(self._guard.acheck(**arguments))
        result[f"{KEY}_structured"] = verdict.summary()
        if not _withholds(verdict):
            return None
        result.structured_response, self._withheld = None, True
        return verdict

    def _shown(self, call: Any) -> Any:
        """A tool's result as the client gets it: with the sources of what a model wrote."""
        if not (self._enforced and isinstance(call, ToolCallResult) and SOURCES in call):
            return call
        logs = (log for each, log in self._run.calls if each is call)
        return _with_output(call, call[SOURCES], next(logs, EngineLog()).sources)

    async def _clean_steps(self, ctx: Context) -> None:
        """Before the memory takes them, since it may embed or share a message at once."""
        for key in {_steps_key(each) for each in members(self._run.workflow)}:
            steps = await ctx.store.get(key, default=[])
            await ctx.store.set(key, list(filter(None, map(self._cleaned, steps))))

    async def _clean_memory(self, memory: Any) -> None:
        """For what it has taken earlier, as at a hand-off."""
        messages = list(await memory.aget_all())
        turn = messages[turn_start(messages) :]
        if (cleaned := list(filter(None, map(self._cleaned, turn)))) != turn:
            await repair_turn(memory, cleaned)

    def _cleaned(self, step: Any) -> Any:
        """A step of the turn without what may hold the withheld claim. Its calls stay."""
        if isinstance(step, ActionReasoningStep | ResponseReasoningStep):
            return step.model_copy(update={"thought": "(omitted)"})
        if isinstance(step, ObservationReasoningStep):
            seen = self._sources.get(step.observation, step.observation)
            return step.model_copy(update={"observation": seen})
        text = step.content or ""
        if step.role == MessageRole.ASSISTANT:
            reply = without_reasoning(text)
            step = _with_text(step, text if reply == text else reply.strip())
            return step if step.blocks or "tool_calls" in step.additional_kwargs else None
        if text in self._sources:
            return step.model_copy(update={"blocks": [TextBlock(text=self._sources[text])]})
        return step


def _steps_key(agent: Any) -> str:
    """Where the context has the turn's steps, until the memory takes them."""
    return str(agent.reasoning_key if isinstance(agent, ReActAgent) else agent.scratchpad_key)


def _withholds(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.served != Served.ORIGINAL


def _summary(verdict: Verdict | None) -> dict[str, Any]:
    # Events are sent to clients whole, and a verdict quotes what it blocked.
    return {KEY: verdict.summary()} if verdict else {}


def _assistant(text: str) -> ChatMessage:
    return _with_text(ChatMessage(), text)


def _with_text(message: ChatMessage, text: str, *, thinking: bool = False) -> ChatMessage:
    """`text` and the calls of `message`. A provider needs `thinking` to go on from a call."""
    blocks: list[Any] = [b for b in message.blocks if thinking and isinstance(b, ThinkingBlock)]
    blocks += [TextBlock(text=text)] if text else []
    blocks += [each for each in message.blocks if isinstance(each, ToolCallBlock)]
    kept = {k: v for k, v in message.additional_kwargs.items() if thinking or k == "tool_calls"}
    return ChatMessage(role=MessageRole.ASSISTANT, blocks=blocks, additional_kwargs=kept)


def _with_output(call: ToolCallResult, text: str, sources: NodeTracker) -> ToolCallResult:
    old = call.tool_output
    [safe] = safe_outputs([old], text, sources)
    raw = text if safe.raw_output is old.raw_output else safe.raw_output
    output = ToolOutput(old.tool_name, text, raw_input=old.raw_input, raw_output=raw)
    fields = {name: getattr(call, name) for name in ToolCallResult.model_fields}
    return ToolCallResult(**fields | {"tool_output": output})
