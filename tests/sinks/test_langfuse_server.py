"""The stand-in serves the real SDK, and refuses what the SDK's reference says is wrong."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest
from langfuse import api
from langfuse.api.client import LangfuseAPI

from rag_guard_langfuse import LangfuseSink
from tests.sinks.helpers import SPAN, TRACE, check, named
from tests.sinks.langfuse_server import PUBLIC_KEY, SECRET_KEY

NOON = datetime(2026, 5, 4, 12, tzinfo=UTC)


def sdk(server, key=SECRET_KEY):
    return LangfuseAPI(base_url=server.url, username=PUBLIC_KEY, password=key)


def request(**fields):
    return api.CreateScoreRequest(**{"name": "risk", "value": 0.5, "trace_id": TRACE} | fields)


def test_the_sdk_reads_back_what_the_guard_wrote(server, make_guard):
    guard = make_guard(sinks=[LangfuseSink(environment="staging")])
    verdict = check(guard, 60, trace_id=TRACE, observation_id=SPAN)
    guard.feedback(verdict.id, helpful=False)
    assert guard.flush()
    found = {s.name: s for s in sdk(server).scores.get_many(fields="subject,details").data}
    assert found["faithfulness"].value == verdict.faithfulness
    assert found["risk"].value == verdict.risk
    assert (found["action"].data_type, found["action"].value) == ("CATEGORICAL", "block")
    assert (found["user_helpful"].data_type, found["user_helpful"].value) == ("BOOLEAN", False)
    assert [s.value for n, s in found.items() if n.startswith("relevancy_")] == [verdict.relevancy]
    for each in found.values():
        assert (each.subject.trace_id, each.subject.id) == (TRACE, SPAN)
        assert (each.environment, each.metadata["rag_guard_id"]) == ("staging", verdict.id)


@pytest.mark.parametrize(
    "fields",
    [
        {"trace_id": None},
        {"session_id": "two targets"},
        {"trace_id": None, "session_id": "s", "observation_id": SPAN},
        {"data_type": "BOOLEAN", "value": 0.5},
        {"data_type": "NUMERIC", "value": "high"},
        {"data_type": "CATEGORICAL", "value": 1},
        {"data_type": "TEXT", "value": "x" * 501},
        {"environment": "Production"},
        {"environment": "langfuse-x"},
        {"surprise": 1},
    ],
)
def test_a_bad_score_among_good_ones_gives_207(server, fields):
    reply = sdk(server).scores.create(request=[request(), request(**fields)])
    assert (reply.accepted, reply.rejected, len(server.scores)) == (1, 1, 1)


@pytest.mark.parametrize(
    "fields",
    [{"trace_id": TRACE}, {"dataType": "FLOAT"}, {"value": True}, {"timestamp": "2026-05-04"}],
)
def test_it_refuses_what_the_sdk_would_never_send(server, fields):
    body = [{"name": "risk", "value": 1, "traceId": TRACE} | fields]
    url = f"{server.url}/api/public/scores"
    assert httpx.post(url, json=body, auth=(PUBLIC_KEY, SECRET_KEY)).json()["rejected"] == 1


def write(server, **fields):
    sdk(server).scores.create(request=[request(**{"id": "s", "timestamp": NOON} | fields)])


def test_versions_merge_by_timestamp_and_not_by_arrival(server):
    write(server, comment="first")
    write(server, value=0.9, timestamp=NOON + timedelta(1))
    write(server, value=0.7, timestamp=NOON + timedelta(hours=1))
    (stored,) = server.scores
    assert (stored["value"], stored["comment"]) == (0.9, "first")
    assert datetime.fromisoformat(stored["timestamp"]) == NOON


def test_once_the_events_have_expired_only_the_same_day_overwrites(server):
    for value, later in [(0.1, timedelta()), (0.2, timedelta(hours=1)), (0.3, timedelta(1))]:
        server.events.clear()
        write(server, value=value, timestamp=NOON + later)
    assert [each["value"] for each in named(server, "risk")] == [0.2, 0.3]


def test_keys_and_the_body_cap_are_enforced(server):
    with pytest.raises(api.UnauthorizedError):
        sdk(server, "sk-lf-wrong").scores.create(request=[request()])
    with pytest.raises(api.core.ApiError) as caught:
        sdk(server).scores.create(request=[request(comment="x" * 1_000_000)])
    assert (caught.value.status_code, server.scores) == (413, [])


@pytest.mark.parametrize("server", [4.16], indirect=True)
def test_an_older_server_refuses_a_list(server):
    with pytest.raises(api.Error):
        sdk(server).scores.create(request=[request()])


def test_the_sdk_can_work_an_annotation_queue(server):
    client = sdk(server)
    config = client.score_configs.create(name="grounded", data_type="BOOLEAN")
    queue = client.annotation_queues.create_queue(name="q", score_config_ids=[config.id])
    for _ in range(2):
        client.annotation_queues.create_queue_item(queue.id, object_id=TRACE, object_type="TRACE")
    assert len(client.annotation_queues.list_queue_items(queue.id).data) == 2
    server.annotate(server.items[0], 1)
    (found,) = client.scores.get_many(source="ANNOTATION", fields="subject,annotation").data
    assert (found.value, found.queue_id, found.subject.id) == (True, queue.id, TRACE)
