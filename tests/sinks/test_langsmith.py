import uuid
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers import LangChainTracer
from langsmith import Client, schemas, traceable, tracing_context

from rag_guard import ConfigError, Guard, Pipeline
from rag_guard.store import tables
from rag_guard_langchain import GuardCallbackHandler, GuardedRunnable
from rag_guard_langsmith import LangSmithSink
from tests.langchain.kit import GOOD, QUESTION, chain, model
from tests.sinks.helpers import check, rows, score, send_half_decided, statuses
from tests.sinks.loopback import Loopback, Refusal, require

KEY = "lsv2_loopback"
RUN = str(uuid.uuid4())


def id_of(project):
    return project and str(uuid.uuid5(uuid.NAMESPACE_URL, project))


class LangSmithServer(Loopback):
    def __init__(self):
        super().__init__()
        self.runs, self.feedback = {RUN: "shop"}, {}
        """The project of each run, which makes that project."""

    def answer(self, request):
        require(request.headers.get("x-api-key") == KEY, "Invalid key", 401)
        match request.method, request.path.split("/")[1:]:
            case "GET", ["info"]:
                return 200, {}
            case "GET", ["sessions"]:
                name = request.query["name"]
                project = {"id": id_of(name), "tenant_id": RUN, "reference_dataset_id": None}
                return 200, [project] if name in self.runs.values() else []
            case "POST", ["runs"]:
                self.runs[request.json["id"]] = request.json["session_name"]
                return 202, {}
            case "PATCH", ["runs", _]:
                return 202, {}
            case "POST", ["feedback"]:
                body = request.json
                require(set(body) <= set(schemas.FeedbackCreate.model_fields), "Unknown field", 422)
                schemas.FeedbackCreate(**{"trace_id": None, **body})
                require(round(body.get("score", 0), 4) == body.get("score", 0), "Precision", 422)
                require(body["session_id"] == id_of(self.runs.get(body["run_id"])), "No run", 404)
                require(body["id"] not in self.feedback, "Exists", 409)
                self.feedback[body["id"]] = body
                return 200, body
            case "PATCH", ["feedback", id]:
                require(set(request.json) <= {"score", "value", "comment"}, "Unknown field", 422)
                self.feedback[id] |= request.json
                return 200, self.feedback[id]
        raise Refusal(404, "Not found")


@pytest.fixture
def server(monkeypatch):
    with LangSmithServer() as running:
        for name, value in {"ENDPOINT": running.url, "API_KEY": KEY, "PROJECT": "shop"}.items():
            monkeypatch.setenv(f"LANGSMITH_{name}", value)
        yield running


def test_a_missing_key_names_itself(monkeypatch):
    monkeypatch.delenv("LANGSMITH_API_KEY", raising=False)
    monkeypatch.delenv("LANGCHAIN_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="LANGSMITH_API_KEY"):
        Guard(sinks=["langsmith"])


@pytest.mark.parametrize(("kind", "value"), [("score", 0.123456), ("score", False), ("value", "x")])
def test_the_requests_are_those_of_the_sdk(server, kind, value):
    ours = score("risk", value, run_id=RUN, comment="why")
    client = Client(api_url=server.url, api_key=KEY, auto_batch_tracing=False)
    said = {kind: value, "comment": "why"}
    client.create_feedback(
        RUN,
        "risk",
        feedback_id=ours.id,
        session_id=client.read_project(project_name="shop").id,
        source_info={"rag_guard_id": "a1"},
        extend_trace_retention=False,
        **said,
    )
    client.update_feedback(ours.id, **{"score": None, "value": None} | said)
    assert statuses(LangSmithSink(send_text=True).send([ours])) == ["accepted"]

    def timeless(request):
        return request.path, {k: v for k, v in request.json.items() if not k.endswith("_at")}

    for method in ("POST", "PATCH"):
        theirs, mine = map(timeless, server.sent(method, ""))
        assert mine == theirs


def test_scores_and_a_changed_label_end_as_one_feedback_each(server, make_guard):
    guard = make_guard(sinks=["langsmith"])
    server.fail(None, path="feedback", applied=True)
    verdict = check(guard, 60, pipeline=Pipeline(run_id=RUN))
    for grounded in (True, False):
        guard.queue.resolve(verdict.id, grounded=grounded, reviewer="r", note="private")
        assert guard.flush()
    found = {each["key"]: each for each in server.feedback.values()}
    assert len(found) == len(server.feedback)
    assert (found["action"]["value"], found["review_grounded"]["score"]) == ("block", False)
    assert found["risk"]["score"] == round(verdict.risk, 4)
    assert not any(b"private" in r.body or b"days" in r.body for r in server.requests)
    assert KEY not in repr(guard.settings)
    while guard.queue.undo("r"):
        assert guard.flush()
    assert (found["review_grounded"]["score"], found["review_grounded"]["value"]) == (
        None,
        "withdrawn",
    )


def test_a_run_is_waited_for_but_not_for_ever(server):
    unknown, long_ago = str(uuid.uuid4()), datetime.now(UTC) - timedelta(hours=2)
    scores = [
        score(run_id=unknown, repeat=True),
        score(run_id=unknown, repeat=True, timestamp=long_ago),
        score(run_id=None),
        score(run_id="not-a-uuid"),
        score(run_id=RUN),
    ]
    assert statuses(LangSmithSink().send(scores)) == ["retry", *["refused"] * 3, "accepted"]


def test_a_project_is_waited_for_and_holds_up_no_other(server):
    sink, run = LangSmithSink(project="new"), str(uuid.uuid4())
    old = score(run_id=run, repeat=True, timestamp=datetime.now(UTC) - timedelta(hours=2))
    deliveries = sink.send([score(run_id=run), old, score(run_id=RUN, run_project="shop")])
    assert statuses(deliveries) == ["retry", "refused", "accepted"]
    assert "no project 'new'" in deliveries[0].detail
    server.runs[run] = "new"
    assert statuses(sink.send([score(run_id=run)])) == ["accepted"]


@pytest.mark.parametrize("name", ["LANGCHAIN_SESSION", "HOSTED_LANGSERVE_PROJECT_NAME"])
def test_without_a_tracer_the_project_is_the_one_that_the_sdk_would_use(server, monkeypatch, name):
    monkeypatch.delenv("LANGSMITH_PROJECT")
    monkeypatch.setenv(name, "shop")
    assert statuses(LangSmithSink().send([score(run_id=RUN)])) == ["accepted"]


def guarded(form, guard, inner=()):
    """A chain, of which only the inner part has the handlers `inner`, and the config's handlers."""
    runnable = chain(model(GOOD)).with_config(callbacks=list(inner))
    if form == "wrapper":
        return GuardedRunnable(runnable, guard), []
    return RunnableLambda(str.strip) | runnable, [GuardCallbackHandler(guard)]


def client(server, **options):
    return Client(api_url=server.url, api_key=KEY, auto_batch_tracing=False, **options)


def actions(server):
    """The project of each run that has an `action`."""
    return [server.runs[f["run_id"]] for f in server.feedback.values() if f["key"] == "action"]


both_forms = pytest.mark.parametrize("form", ["wrapper", "callback"])


@both_forms
def test_the_project_is_that_of_each_calls_tracer(server, make_guard, form):
    guard, smith = make_guard(sinks=["langsmith"]), client(server)
    runnable, ours = guarded(form, guard)
    tracer = LangChainTracer(project_name="given", client=smith)
    runnable.invoke(QUESTION, {"callbacks": [*ours, tracer]})
    with tracing_context(enabled=True, project_name="context", client=smith):
        runnable.invoke(QUESTION, {"callbacks": ours})
    with tracing_context(enabled=True, client=smith):
        traceable(project_name="outer")(lambda: runnable.invoke(QUESTION, {"callbacks": ours}))()
    runnable, ours = guarded(form, guard, [LangChainTracer(project_name="bound", client=smith)])
    runnable.invoke(QUESTION, {"callbacks": ours})
    assert guard.flush()
    assert sorted(actions(server)) == ["bound", "context", "given", "outer"]


@both_forms
def test_scores_of_runs_that_are_left_out_are_neither_sent_nor_kept(server, make_guard, form):
    guard = make_guard(sinks=["langsmith"])
    runnable, ours = guarded(form, guard)
    tracer = LangChainTracer(project_name="some", client=client(server, tracing_sampling_rate=0.5))
    runs = [uuid.UUID(int=n) for n in range(1, 13)]
    for run in runs:
        runnable.invoke(QUESTION, {"callbacks": [*ours, tracer], "run_id": run})
    for handlers in (ours, [*ours, LangChainTracer(client=client(server))]):
        with tracing_context(enabled=False):
            runnable.invoke(QUESTION, {"callbacks": handlers})
    assert guard.flush()
    traced = [run for run in runs if str(run) in server.runs]
    assert 0 < len(actions(server)) == len(traced) < len(runs)
    assert {request.status for request in server.sent("POST", "feedback")} == {200}
    assert rows(tables.outbox) == []


@pytest.mark.parametrize("path", ["sessions", "feedback"])
@pytest.mark.parametrize("status", [None, 401, 403, 429, 500])
def test_an_outage_ends_the_batch_at_once(server, status, path):
    server.fail(status, path=path, headers={"Retry-After": "9"})
    deliveries = LangSmithSink().send([score(run_id=RUN) for _ in range(3)])
    assert {(d.status, d.retry_after) for d in deliveries} == {("retry", status and 9)}
    assert len(server.sent("POST", "feedback")) <= 1


@pytest.mark.parametrize("path", ["sessions", "feedback"])
def test_a_200_from_something_else_is_no_acknowledgement(server, path):
    server.fail(200, path=path, body=b"<html>Sign in</html>")
    (delivery,) = LangSmithSink().send([score(run_id=RUN)])
    assert (delivery.status, "check the URL" in delivery.detail) == ("retry", True)


def test_coverage_arrives_beside_faithfulness(server, make_guard):
    send_half_decided(make_guard, "langsmith", pipeline=Pipeline(run_id=RUN))
    sent = {each["key"]: each for each in server.feedback.values()}
    assert (sent["faithfulness"]["score"], sent["coverage"]["score"]) == (1, 0.5)
    assert sent["action"]["feedback_source"]["metadata"]["grounding"] == "undecided"
