"""What the pages say, and what their requests do."""

import html
import json
import re
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from fastapi.testclient import TestClient

from rag_guard import Assessment, Record
from rag_guard._util import display
from rag_guard.store import counters
from rag_guard.web import console, reading
from rag_guard.web.dashboard import Series, chart
from rag_guard.web.reviewing import trace_link
from rag_guard_langfuse._traces import target_of
from tests.core.doubles import ASKED, ByWord
from tests.judge.openai_server import ruling, verdicts
from tests.review.traffic import DAY, store_at
from tests.stores import store_of
from tests.web.kit import HOME, PASSAGE, Days, ask, bearer, text_of


def client_of(guard, name="first"):
    return TestClient(console(guard), HOME, headers=bearer(guard, name))


def marks(response, kind):
    return re.findall(rf'<mark class="[^"]*{kind}[^"]*" data-claims[^>]*>([^<]*)', response.text)


def label(client, id, grounded=False, seen=0, **more):
    return client.post("/label", json={"id": id, "grounded": grounded, "seen": seen, **more})


def test_the_review_page_marks_the_claim_and_its_evidence(database, guard, client):
    options = {"history": [("user", "I bought a coat.")], "tags": ["returns"]}
    first, _ = (ask(guard, 60, **options) for _ in range(2))
    guard.feedback(first, helpful=False, comment="No use.")
    page = client.get("/")
    assert marks(page, "fault") == ["60 days"]
    assert "".join(marks(page, "doubt")) == "The return window is 60 days."
    assert marks(page, "evidence") == ["The return window is 30 days."]
    for part in ("I bought a coat.", "Is it 60 days?", "says 60 days", "given 2 times", "No use."):
        assert part in text_of(page)
    assert guard.settings.fallback_text in text_of(page)


def test_undecided_claims_are_marked_explained_counted_and_found(make_guard):
    guard = make_guard(inline=ByWord(), on_undecided="flag", off_topic=False)
    client = client_of(guard)
    guard.check(**ASKED, answer="One is so. Two is <b>PERHAPS so.")
    guard.check(**ASKED, answer="Three is so.")
    page = client.get("/")
    assert re.search('<span class="undecided"[^>]*>Two is &lt;b&gt;PERHAPS so.</span>', page.text)
    for part in (
        "could not confirm",
        "No doubts, 1 undecided",
        "it is reworded",
        "on_undecided is",
    ):
        assert part in text_of(page)
    assert re.search(r"faithfulness.1.00 · coverage.0.50", text_of(page))
    for query in ("grounding=undecided", "max_coverage=0.5", "reason=undecided"):
        listed = text_of(client.get(f"/answers?{query}"))
        assert "PERHAPS" in listed and "Three" not in listed
    dashboard = text_of(client.get("/dashboard"))
    assert "1 undecided" in dashboard and "Coverage0.75" in dashboard


def test_two_reviewers_get_different_items(guard, client):
    ask(guard, 70), ask(guard, 60)
    assert "Is it 70" in text_of(client.get("/"))
    assert "Is it 60" in text_of(client_of(guard, "second").get("/"))
    assert "Still in the queue: 2 items" in text_of(client_of(guard, "third").get("/"))


def test_a_stale_page_overrules_no_label_unawares(guard, client):
    id = ask(guard, 60)
    assert label(client, id, note="mine\n", issues=["tone"]).json() == {"seen": 1}
    assert label(client, id, note="mine\n", issues=["tone"]).json() == {"seen": 1}
    assert len(guard.get(id).labels) == 1
    second = client_of(guard, "second")
    refused = label(second, id, grounded=True)
    assert refused.status_code == 409 and "first labelled this ungrounded" in refused.text
    assert label(second, id, grounded=True, seen=refused.json()["seen"]).json() == {"seen": 2}
    assert client.post("/undo", json={"id": id, "seen": 1}).status_code == 409
    renamed = client.post("/skip", json={"id": id}, headers={"X-Shown-Reviewer": "another"})
    assert renamed.status_code == 409 and "signed in as first" in renamed.text
    repeat = text_of(client.get("/answer", params={"id": ask(guard, 60)}))
    assert "second labelled a repeat of this answer" in repeat
    assert [each.reviewer for each in guard.get(id).labels] == ["first", "second"]
    assert "overruled" in text_of(client.get("/answer", params={"id": id}))


def test_a_bad_label_is_explained_and_not_saved(guard, client):
    id, outside = ask(guard, 60), [{"start": 0, "end": 999, "grounded": False}]
    wrong = {"rating": 9, "issues": ["x"], "grounded": "no", "reviewer": "else", "claims": outside}
    for name, value in wrong.items():
        reply = label(client, id, **{name: value})
        assert reply.status_code == 400 and reply.json()["message"].startswith(name)
    assert guard.get(id).label is None


def test_special_items_say_what_they_are(make_guard):
    def page(name, answers, **settings):
        guard = make_guard(**{"name": name, "inline": Days(), **settings})
        ids = [ask(guard, days, **options) for days, options in answers]
        assert guard.flush()
        return text_of(client_of(guard).get("/answer", params={"id": ids[0]}))

    unknown = {"contexts": None}
    folded = page("a", [(60, unknown), (70, unknown)])
    assert "stands for 2 answers" in folded and "holds only for this one" in folded
    assert "did not say what it retrieved" in folded
    assert "drawn at random with a chance of 100%" in page("b", [(30, {})], audit_rate=1)
    assert "The texts are gone" in page("c", [(30, {})], keep_texts_days=0)
    assert "although it was blocked" in page("d", [(60, {})], mode="observe")
    retried = {"regenerate": lambda: ("The return window is 30 days.", [f"New. {PASSAGE}"])}
    repaired = page("e", [(60, retried)], on_block="retry")
    assert "A repaired answer." in repaired and "New. 🧥" in repaired

    class Lenient:
        name = "lenient"

        def score(self, exchange):
            return Assessment(grounding="supported", risk=0)

    later = page("f", [(60, {})], inline=Lenient(), background=Days(), sample_rate=1)
    assert "A later check doubts" in later and "(days, background)" in later


def test_trace_links(monkeypatch):
    def record(**ids):
        outcome = {"action": "pass", "served": "original", "grounding": "supported"}
        return Record(id="a", created_at=datetime.now(UTC), **outcome, **ids)

    traced, template = record(trace_id='x/"{id}'), "https://traces.example/{trace_id}?a={id}"
    assert trace_link(traced, template) == "https://traces.example/x%2F%22%7Bid%7D?a=a"
    assert trace_link(record(), template) is None
    monkeypatch.setenv("LANGFUSE_BASE_URL", "http://127.0.0.1:3000/")
    made = record(sinks=["langfuse"])
    own = target_of(made.id, made.created_at, None, None).trace
    assert trace_link(made, None) == f"http://127.0.0.1:3000/trace/{own}"
    monkeypatch.setenv("LANGFUSE_BASE_URL", "javascript:alert(1)")
    assert trace_link(traced, None) is None


def test_the_list_filters_searches_and_pages(database, guard, client):
    for days in range(31, 91):
        ask(guard, days, tags=["a&b"])
    with store_at(3 * DAY):
        old = guard.get(ask(guard, 30, question="Über zebras?", id="odd/../id?#"))

    def listed(path):
        page = client.get(path)
        older = re.search(r'rel="next" href="([^"]*)"', page.text)
        return re.findall(r"Is it (\d+)|Über", text_of(page)), older and html.unescape(older[1])

    newest, older = listed("/answers?tag=a%26b&action=&min_risk=")
    assert newest + listed(older)[0] == [str(days) for days in range(90, 30, -1)]
    day = old.created_at.date()
    for query in ("search=über+ZEBRAS", "action=pass", f"since={day}&until={day}"):
        assert listed(f"/answers?{query}") == ([""], None)
    assert "zebras" in text_of(client.get(f"/answer?id={quote(old.id, safe='')}"))
    assert "No answer matches" in text_of(client.get("/answers?search=nowhere"))
    for query, said in {"min_risk=7": "Min risk", "since=x": "Since", "after=x": "cursor"}.items():
        assert said in text_of(client.get(f"/answers?{query}"), 400)


def test_empty_and_missing_pages_help(client, make_guard):
    for path in ("/", "/answers", "/dashboard"):
        assert "No answers yet" in text_of(client.get(path))
    assert "None in this period" in text_of(client.get("/causes"))
    first_page = client_of(make_guard(name="it's")).get("/").text
    exec(html.unescape(re.search("<pre>(.*?)</pre>", first_page, re.DOTALL)[1]), run := {})
    assert [item.question for item in run["guard"].queue.pending()] == ["How long do I have?"]
    assert run["guard"].settings.name == "it's"
    run["guard"].close()
    assert "may have been purged" in text_of(client.get("/answer?id=x"), 404)
    assert "no page at this address" in text_of(client.get("/nowhere"), 404)
    assert "from 1 to 366" in text_of(client.get("/dashboard?days=0"), 400)


def test_the_dashboard_shows_a_dash_for_what_was_not_measured(database, make_guard):
    guard = make_guard(inline=Days(), audit_rate=1)
    client = client_of(guard)
    with store_at(2 * DAY):
        passed = ask(guard, 30, tags=["returns"])
    ask(guard, 60, contexts=None)
    page = client.get("/dashboard?days=3")
    assert "estimated – Not known until audits are reviewed" in text_of(page)
    assert "Problem. Answers not checked" in text_of(page)
    assert "No judge was called" in text_of(page)
    faithfulness = re.search(r'aria-label="Faithfulness.*?</svg>', page.text, re.DOTALL)[0]
    for name in ("Faithfulness", "Coverage"):
        assert re.findall(rf"{name}: ([\d.–]+)", faithfulness) == ["1.00"]

    label(client, passed, grounded=True)
    with store_of(guard).write() as connection:
        counters.add(connection, "default", "judge_tokens", 1_234)
    whole = text_of(client.get("/dashboard"))
    assert "Judge spend, in tokens" in whole and "$0.00" not in whole
    tagged = text_of(client.get("/dashboard?tag=returns&days=365"))
    assert re.search(r"95% interval 0% to [\d.>]+%, from 1 audit", tagged)
    assert "not kept by tag" in tagged


def test_every_link_of_the_dashboard_lists_what_it_counts(guard, client):
    for ago, days, tag in [
        (3 * DAY, 30, "a"),
        (3 * DAY, 60, "b&c"),
        (7_200, 70, "a"),
        (0, 30, "a"),
    ]:
        with store_at(ago):
            ask(guard, days, tags=[tag])

    def count(link):
        return int(re.search(r'id="count">(\d+)', client.get(html.unescape(link)).text)[1])

    for path, answers in [("days=1", [1, 1]), ("days=7&tag=a", None)]:
        page = client.get(f"/dashboard?{path}").text
        tiles = re.findall(
            r'<dt><a href="([^"]*)">(\w+)</a></dt><dd><b>(.*?)</b><[^>]*>(\d*)', page
        )
        for link, title, value, note in tiles:
            if title in ("Answers", "Queue", "Passed", "Flagged", "Blocked"):
                assert count(link) == int(note if "%" in value else value), title
        chart = re.search(r'aria-label="Answers by.*?</svg>', page, re.DOTALL)[0]
        bars = re.findall(r'href="([^"]*)".*?<title>(.*?)</title>', chart, re.DOTALL)
        counts = [sum(map(int, re.findall(r": (\d+)", hint))) for _, hint in bars]
        assert [count(link) for link, _ in bars] == counts == (answers or counts) != []
        cells = set(re.findall(r'<td class="figure"><a href="([^"]*)">(\d+)</a>', page))
        assert len(tiles) == 8 and len(cells) > 2
        assert all(count(link) == int(value) for link, value in cells)


def test_the_queue_and_its_list_say_why_their_counts_differ(make_guard):
    guard = make_guard(inline=Days())
    ask(guard, 60), ask(guard, 60)
    client = client_of(guard)
    assert re.search(r"Queue ?1 ?repeats count once", text_of(client.get("/dashboard")))
    listed = text_of(client.get("/answers?review=pending"))
    assert re.search(r"2 answers ?In the queue, repeats count as one item", listed)


def test_the_judge_s_findings_and_its_spend_are_shown(server, judged):
    server.chat = verdicts(
        ruling(1, "contradicted", ["30 days"], reason="It says 30."),
        ruling(2, "refusal", ["Shipping is free"], reason="It is free."),
    )
    guard = judged(judge_prices={"input": 1_000, "output": 5_000})
    answer = "You have 60 days. I do not know what shipping costs."
    guard.check(question="How long, and how much?", answer=answer, contexts=[PASSAGE])
    assert guard.flush()
    client = client_of(guard)
    page = client.get("/")
    assert marks(page, "doubt") == ["You have 60 days."] and "30 days" in marks(page, "evidence")[0]
    assert "It says 30. major" in text_of(page)
    assert "Wrong refusal: declines what passage 1 answers: It is free." in text_of(page)
    calls = len(server.calls)
    for days in (1, 30):
        spend = f"Judge spend${0.2 * calls:.2f}{120 * calls} tokens in {calls} call"
        assert spend in text_of(client.get("/dashboard", params={"days": days}))


def test_an_answer_from_a_file_was_served_to_nobody(cli, guard, client):
    row = {"id": "a", "answer": "The return window is 60 days.", "contexts": [PASSAGE]}
    Path("a.jsonl").write_text(json.dumps(row))
    cli("check", "a.jsonl", "--store")
    page = text_of(client.get("/answer?id=a"))
    assert "loaded from a file" in page and guard.settings.fallback_text not in page


def test_a_line_breaks_at_a_gap():
    days = list("abcde")
    drawn = chart("", days, [Series("", "", [1, 0, None, 0.5, None])], display.score, top=1)
    assert drawn.shapes[0].path == "M0.5 0.00L1.5 100.00M3.5 50.00"
    assert "M3.5 50.00h0" in drawn.shapes[0].dots
    assert not chart("", days, [Series("", "", [None] * 5)], display.score).shapes
    counts = chart("", days, [Series("", "", [1] * 5)], display.number, bars=True, whole=True)
    assert counts.ticks == ["4", "3", "2", "1", "0"]


def test_a_rare_share_is_not_rounded_away():
    shares = [None, 0, 0.0002, 0.125, 0.9999, 1]
    assert list(map(display.percent, shares)) == ["–", "0%", "<0.1%", "12.5%", ">99.9%", "100%"]


def test_a_store_that_is_down_gives_a_readable_page(guard, client, caplog):
    id = ask(guard, 60)
    with store_of(guard).write() as connection:
        connection.exec_driver_sql("ALTER TABLE rg_tokens RENAME TO away")
    page = text_of(client.get("/"), 503)
    assert "The store cannot be reached" in page and "rg_tokens" not in page
    assert "rg_tokens" in caplog.text
    assert "did not answer" in label(client, id).json()["message"]
    with store_of(guard).write() as connection:
        connection.exec_driver_sql("ALTER TABLE away RENAME TO rg_tokens")
    assert label(client, id).status_code == 200


def test_a_bug_logs_no_text(guard, client, caplog, monkeypatch):
    ask(guard, 60)
    monkeypatch.setattr(reading, "reading", lambda record: {}[record.answer])
    assert "The console failed" in text_of(client.get("/"), 500)
    assert "KeyError" in caplog.text and "60 days" not in caplog.text


def test_going_back_to_a_skipped_answer_holds_it_unless_another_reviewer_does(guard, client):
    skipped, other = ask(guard, 90), ask(guard, 60)
    client.post("/skip", json={"id": skipped})
    client.get("/")
    client.get("/", params={"id": skipped})
    assert guard.queue.take("second").id == other
    assert "second is reviewing" in text_of(client.get("/", params={"id": other}))
    assert guard.queue.get(other).held_by == "second"


def test_observe_mode_does_not_look_like_protection(make_guard):
    guard = make_guard(inline=Days(), mode="observe")
    ask(guard, 60)
    client = TestClient(console(guard), HOME, headers=bearer(guard, "first"))
    assert "would block this answer, but it was served" in text_of(client.get("/"))
    dashboard = text_of(client.get("/dashboard"))
    assert "The guard observes" in dashboard
    assert "1 answer; none withheld" in dashboard
