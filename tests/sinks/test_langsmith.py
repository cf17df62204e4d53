import uuid
from datetime import UTC, datetime, timedelta

import pytest
from langsmith import Client, schemas

from rag_guard import ConfigError, Guard, Pipeline
from rag_guard_langsmith import LangSmithSink
from tests.sinks.helpers import check, score, send_half_decided, statuses
from tests.sinks.loopback import Loopback, Refusal, require

KEY = "lsv2_loopback"
RUN, PROJECT = str(uuid.uuid4()), str(uuid.uuid4())


class LangSmithServer(Loopback):
    def __init__(self):
        super().__init__()
        self.runs, self.projects, self.feedback = {RUN}, {"shop"}, {}

    def answer(self, request):
        require(request.headers.get("x-api-key") == KEY, "Invalid key", 401)
        match request.method, request.path.split("/")[1:]:
            case "GET", ["info"]:
                return 200, {}
            case "GET", ["sessions"]:
                project = {"id": PROJECT, "tenant_id": PROJECT, "reference_dataset_id": None}
                return 200, [project] if request.query["name"] in self.projects else []
            case "POST", ["feedback"]:
                body = request.json
                require(set(body) <= set(schemas.FeedbackCreate.model_fields), "Unknown field", 422)
                schemas.FeedbackCreate(**{"trace_id": None, **body})
                require(round(body.get("score", 0), 4) == body.get("score", 0), "Precision", 422)
                require(
                    body["session_id"] == PROJECT and body["run_id"] in self.runs, "No run", 404
                )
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


def test_a_project_is_waited_for(server):
    sink = LangSmithSink(project="new")
    assert "no project 'new'" in sink.send([score(run_id=RUN)])[0].detail
    server.projects.add("new")
    assert statuses(sink.send([score(run_id=RUN)])) == ["accepted"]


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
