"""What the store keeps about one answer."""

from __future__ import annotations

from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from pydantic import Field

from rag_guard.types.assessment import Assessment
from rag_guard.types.exchange import Exchange, Model, Passage, Text, Turn
from rag_guard.types.reasoning import without_reasoning
from rag_guard.types.verdict import Action, Outcome, Verdict


class Retrieved(Model):
    """One document that a retrieval returned."""

    id: Text | None = None
    score: float | None = None
    """The retriever's own score."""
    relevance: float | None = None
    """Our estimate of its relevance to the query, where one was made."""


class Hop(Model):
    """One retrieval."""

    query: Text | None = None
    documents: tuple[Retrieved, ...] = ()
    latency_ms: float | None = None


class Pipeline(Model):
    """How the application produced an answer, as far as its framework tells."""

    hops: tuple[Hop, ...] = ()
    model: Text | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    retrieval_ms: float | None = None
    generation_ms: float | None = None
    total_ms: float | None = None
    run_id: Text | None = None
    """The framework's own id of the run, such as LangChain's."""
    run_project: Text | None = None
    """The LangSmith project that the run was traced to."""
    run_dropped: bool = False
    """Whether the tracer left the run out, as sampling does."""
    trace_project: Text | None = None
    """The OpenInference project of the application's spans, by which Phoenix files a trace."""
    from_file: bool = False
    """Whether the answer was read from a file, so that the guard served nobody."""


class Stage(StrEnum):
    """When an assessment was made. An answer has at most one per stage."""

    INLINE = "inline"
    REPAIR = "repair"
    """Of the trimmed or regenerated answer."""
    RECHECK = "recheck"
    """By the inline scorer, later, because it failed the first time."""
    BACKGROUND = "background"


class Decision(Assessment):
    """An assessment, who made it, and what the policy made of it."""

    stage: Stage
    scorer: str
    settings_version: str
    action: Action
    min_action: Action = Action.PASS
    """The action that holds whatever thresholds the scorer is given."""
    answer: Text | None = None
    """The text that was assessed, where it is not the record's answer."""
    contexts: tuple[Passage, ...] | None = None
    """Its passages, where they are not the record's."""


class Issue(StrEnum):
    """What a reviewer found wrong with an answer."""

    CONTRADICTED = "contradicted"
    INVENTED = "invented"
    INCOMPLETE = "incomplete"
    OFF_TOPIC = "off_topic"
    BAD_RETRIEVAL = "bad_retrieval"
    OUTDATED_SOURCE = "outdated_source"
    TONE = "tone"
    OTHER = "other"


class ClaimLabel(Model):
    """A reviewer's judgement of `answer[start:end]`, in the answer as it is stored."""

    start: int = Field(ge=0)
    end: int = Field(ge=1)
    grounded: bool


class Label(Model):
    """A reviewer's judgement of an answer. Later labels outrank earlier ones."""

    grounded: bool
    reviewer: Text
    correction: Text | None = Field(None, max_length=100_000)
    note: Text | None = Field(None, max_length=100_000)
    issues: tuple[Issue, ...] = ()
    rating: int | None = Field(None, ge=1, le=5)
    claims: tuple[ClaimLabel, ...] = ()
    """The parts of the answer that were judged on their own, in order."""
    created_at: datetime
    undone_at: datetime | None = None
    given_on: Text | None = None
    """The id of the repeat on which it was given, if not on this answer."""


class Feedback(Model):
    """What an end user thought of an answer."""

    helpful: bool | None = None
    rating: float | None = None
    comment: Text | None = None
    created_at: datetime


class Record(Outcome):
    """A stored answer. Once its texts have expired they are `None`, and it has no claims."""

    created_at: datetime
    question: Text | None = None
    answer: Text | None = None
    text: Text | None = None
    """What the user was served."""
    contexts: tuple[Passage, ...] | None = None
    history: tuple[Turn, ...] = ()
    assessments: tuple[Decision, ...] = ()
    labels: tuple[Label, ...] = ()
    """Its own and those of its repeats, oldest first, without those that were undone."""
    undone_labels: tuple[Label, ...] = ()
    feedback: tuple[Feedback, ...] = ()
    sample_chance: float = 0
    """The chance that this answer had of being scored in the background."""
    audit_chance: float | None = None
    """If this answer was drawn for an audit, the chance that it had."""
    check_ms: float | None = None
    pipeline: Pipeline = Pipeline()
    user_id: Text | None = None
    session_id: Text | None = None
    trace_id: Text | None = None
    observation_id: Text | None = None
    variant: Text | None = None
    tags: tuple[Text, ...] = ()
    metadata: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    sinks: tuple[str, ...] = ()
    """Where its scores go, so that a label from another process follows them."""

    @property
    def background(self) -> Decision | None:
        """The background scorer's assessment, once it has arrived."""
        return next((a for a in self.assessments if a.stage == Stage.BACKGROUND), None)

    @property
    def label(self) -> Label | None:
        """The label that stands."""
        return self.labels[-1] if self.labels else None

    @property
    def revision(self) -> int:
        """Grows with every label and every undo."""
        return len(self.labels) + 2 * len(self.undone_labels)

    def exchange(self) -> Exchange | None:
        """The texts as a scorer reads them, or `None` if they are not all there."""
        if self.answer is None or self.contexts is None:
            return None
        return Exchange(
            question=self.question or "",
            answer=without_reasoning(self.answer),
            contexts=self.contexts,
            history=self.history,
        )


class Result(NamedTuple):
    """What the pipeline returns: a verdict for the caller, and a record for the store."""

    verdict: Verdict
    record: Record
    scorable: bool
    """Whether a later tier would have an answer and its passages to read."""
