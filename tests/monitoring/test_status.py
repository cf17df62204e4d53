from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from rag_guard import Delivery
from rag_guard.monitoring.prometheus import GuardCollector, exposition
from rag_guard.store import counters, tables
from tests.core.doubles import Collect, eventually
from tests.review.traffic import Stated, ask, later
from tests.stores import store_of


def problems(guard):
    return {problem.kind: problem.message for problem in guard.status().problems}


def test_a_healthy_guard_has_no_problems(guard):
    ask(guard, 0.1)
    ask(guard, 0.95)
    status = guard.status()
    assert (status.last_hour.block_rate, status.queue.by_reason) == (0.5, {"blocked": 1})
    assert (status.problems, status.alerts) == ((), ())


def test_work_that_no_process_takes_up_and_work_set_aside(database, make):
    later_scorer = Stated()
    later_scorer.name = "later"
    guard = make(background=later_scorer, sinks=[Collect()], worker=False)
    ask(guard, 0.6)
    assert problems(guard) == {}
    with later(600):
        assert problems(guard).keys() == {"jobs_neglected", "scores_neglected", "app_neglected"}
    with store_of(guard).write() as connection:
        connection.execute(tables.jobs.update().values(due_at=None, error="it crashed"))
    assert "Score jobs set aside: 1 (it crashed)" in problems(guard)["jobs_set_aside"]


def test_refused_and_failing_deliveries(make):
    class Picky(Collect):
        def send(self, scores):
            refusal, later = (
                Delivery(status="refused", detail="400"),
                Delivery(status="retry", detail="503"),
            )
            return [refusal if score.name == "risk" else later for score in scores]

    guard = make(sinks=[Picky()])
    ask(guard, 0.1)
    eventually(lambda: "scores_set_aside" in problems(guard))
    (lane,) = guard.status().deliveries
    assert (lane.set_aside, lane.failing) == (1, lane.waiting)
    assert "(400)" in problems(guard)["scores_set_aside"]
    assert "(503)" in problems(guard)["scores_failing"]


def test_losses_and_misconfiguration(guard, make):
    ask(guard, 0.1, contexts=None)
    ask(guard, 0.95, enforce=False)
    with store_of(guard).write() as connection:
        for name in ("records_lost", "samples_shed", "judge_skipped"):
            counters.add(connection, "default", name, 3)
    found = problems(guard)
    assert found.keys() == {
        "records_lost",
        "samples_shed",
        "judge_skipped",
        "unchecked",
        "not_enforced",
    }
    assert "the context was not captured" in found["unchecked"]
    assert "'default'" in problems(make(name="misspelt"))["wrong_name"]


def test_metrics_of_several_guards_and_of_a_store_that_is_down(guard, make, tmp_path):
    for risk in (0.25, 0.6, 0.6):
        ask(guard, risk)
    (tmp_path / "file").touch()
    broken = make(name='b"\n', database_url=f"sqlite:///{tmp_path}/file/store.db")
    registry = CollectorRegistry()
    registry.register(GuardCollector(guard, broken))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    found = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert found["rag_guard_answers_total", "flag", "default"] == 2
    assert found["rag_guard_queue_items", "default", "flagged"] == 1
    assert found["rag_guard_faithfulness_count", "default"] == 3
    assert found["rag_guard_events_total", "records_lost", "default"] == 0
    assert (found["rag_guard_up", "default"], found["rag_guard_up", 'b"\n']) == (1, 0)
    body, kind = exposition(store_of(guard), guard.settings)
    assert b"# TYPE rag_guard_answers_total counter" in body
    assert kind.startswith("text/plain")
