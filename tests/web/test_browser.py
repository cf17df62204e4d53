"""Reviews in real Chromium."""

import json
import logging

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from rag_guard import Assessment, Claim, Evidence, Hop, Passage, Pipeline, ToolCall
from rag_guard.store import tokens
from rag_guard.store.tokens import Kind
from rag_guard.web import console
from tests.core.doubles import Calls
from tests.stores import store_of
from tests.web import serving
from tests.web.kit import PASSAGE, ask, served, token_of

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)


@pytest.fixture
def root(guard, page, caplog):
    """The page is signed in to a console that is mounted under a prefix."""
    caplog.set_level(logging.INFO, "uvicorn.access")
    app = FastAPI()
    app.mount("/back office/review", console(guard))
    with served(app) as address:
        link = token_of(guard, "first", Kind.LINK)
        page.goto(f"{address}/back office/review#token={link}")
        page.wait_for_selector("#visitor")
        yield f"{address}/back%20office/review/"
    log = [record.getMessage() for when in ("setup", "call") for record in caplog.get_records(when)]
    assert "sign-in" in str(log) and link not in str(log)


def shows(page, words):
    """Wait until the page has these words and takes keys."""
    expect(page.locator("body[data-state=ready] main")).to_contain_text(words)


def labels(guard, *ids):
    return [[label.grounded for label in guard.get(id).labels] for id in ids]


def test_a_whole_review(guard, page):
    first, second, third = (ask(guard, days, tags=["returns"]) for days in (90, 80, 70))
    with serving.command("--reviewer", "first") as running:
        page.goto(running.link)
        shows(page, "Is it 90 days?")
        assert page.url == running.root and page.evaluate("document.cookie") == ""

        page.keyboard.press("?")
        page.keyboard.press("g")
        expect(page.get_by_role("dialog")).to_contain_text("Undo your last label")
        page.keyboard.press("Escape")
        page.keyboard.press("Control+g")
        page.keyboard.press("n")
        page.keyboard.type("guess: zug 5?")
        page.keyboard.press("Escape")
        page.get_by_text("Start from the answer").click()
        expect(page.locator("#correction")).to_have_value("😀 Yes. The return window is 90 days.")
        page.fill("#correction", "It is 30 days.")
        page.get_by_label("Contradicted").check()
        page.keyboard.press("2")
        assert labels(guard, first) == [[]]
        page.keyboard.press("g")
        shows(page, "Is it 80 days?")
        expect(page.locator("#note")).to_have_value("")
        expect(page.locator("#last")).to_have_text("Labelled grounded: Is it 90 days?")

        page.keyboard.press("z")
        shows(page, "Is it 90 days?")
        assert labels(guard, first) == [[]]
        page.keyboard.press("u")
        shows(page, "Is it 80 days?")
        label = guard.get(first).label
        assert (label.grounded, label.reviewer, label.rating) == (False, "first", 2)
        assert (label.note, label.correction) == ("guess: zug 5?", "It is 30 days.")
        assert label.issues == ("contradicted",)

        page.keyboard.press("s")
        shows(page, "Is it 70 days?")
        page.get_by_role("button", name="Ungrounded").click()
        shows(page, "Nothing is left for you")
        assert labels(guard, first, second, third) == [[False], [], [False]]

        page.get_by_role("link", name="Answers").click()
        page.get_by_label("Search").fill("80")
        page.keyboard.press("Enter")
        page.wait_for_url("**/answers?search=80")
        expect(page.locator("tbody tr")).to_have_count(1)
        page.get_by_role("button", name="Archive old items").click()
        said = expect(page.locator("#archived"))
        for undone in (True, False):
            page.get_by_label("Days without").fill("0" if undone else "0.0")
            said.to_have_text("This archives 1 item, for 1 answer.")
            page.get_by_role("button", name="Archive", exact=True).dblclick()
            said.to_have_text("Archived 1 item, for 1 answer.")
            if undone:
                page.get_by_role("button", name="Undo the last").click()
                said.to_have_text("Brought back 1 item, for 1 answer.")
        page.get_by_role("button", name="Close").click()
        expect(page.locator("tbody tr")).to_contain_text("Archived")
        page.click("tbody a")
        shows(page, "archived without a review")

        page.get_by_role("link", name="Dashboard").click()
        expect(page.locator("#tags tbody")).to_contain_text("returns")
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_selector("#sign-in")
        page.goto(running.link)
        expect(page.get_by_role("alert")).to_contain_text("already used")
    assert running.token not in running.output and "Traceback" not in running.output


PLANS = [{"plan": name, "seats": seats} for name, seats in [("Solo", 1), ("Team", 5)]]
LONG = (
    "Hello there.\n\n"
    + "".join(f"- Point {n} is **so**.\n" for n in range(30))
    + "\n| Plan | A | B | C | D | E | Seats |\n|-|-|-|-|-|-|-|\n"
    + f"| Team |{' Notwithstanding |' * 5} 60 |\n\n"
    + "Perhaps it rains. Refunds take 9 days. ![x](x.png)"
)
SOURCES = [
    Passage(text="Error: timeout", origin="tool", call=ToolCall(name="stock", failed=True)),
    Passage(text="".join(f"Point {n} is so. {'Filler. ' * 30}" for n in range(30)), id="points"),
    Passage(
        text=json.dumps(PLANS),
        origin="tool",
        call=ToolCall(name="plans", arguments='{"all": true}'),
    ),
]


def on_long(_):
    def claim(part, status, source=None, evidence=""):
        start, at = LONG.index(part), source and SOURCES[source].text.index(evidence)
        cited = [Evidence(passage=source, start=at, end=at + len(evidence))] if source else []
        where = {"text": part, "start": start, "end": start + len(part), "evidence": cited}
        return Claim(**where, status=status, reason=f"because of {part}")

    return Assessment.of(
        [
            claim("Point 20 is **so**.", "supported", 1, "Point 20 is so."),
            claim("60", "contradicted", 2, "5"),
            claim("Perhaps it rains.", "undecided"),
            claim("Refunds take 9 days.", "unsupported"),
        ]
    )


def seen(page, selector):
    """Whether its start is on the screen, with nothing over it."""
    return page.locator(selector).first.evaluate(
        """(each) => {
            const [{ left, top, width, height }] = each.getClientRects();
            return each.contains(document.elementFromPoint(left + width / 2, top + height / 2));
        }"""
    )


def test_a_long_answer_is_read_and_judged_on_a_laptop_and_on_a_phone(make_guard, page, root):
    guard, card = make_guard(inline=Calls(on_long), off_topic=False), ".claim:visible"
    for width, height in [(1366, 700), (360, 700)]:
        page.set_viewport_size({"width": width, "height": height})
        id = guard.check(question=f"Which plan is {width}?", answer=LONG, contexts=SOURCES).id
        page.goto(root)
        shows(page, "2 doubts, 1 undecided")
        assert all(seen(page, each) for each in ("#doubts", f"{card} .reason", f"{card} .evidence"))
        assert page.locator(f"{card} .cells").all_text_contents() == [
            "PlanTeamSeats60",
            "planTeamseats5",
        ]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        expect(page.locator("#answer :is(a, img)")).to_have_count(0)
        expect(page.locator(".source summary").first).to_contain_text("Tool stock Failed")
        expect(page.locator(".call .fields")).to_have_text("alltrue")
        styles = "each => getComputedStyle(each).textDecorationStyle"
        kinds = [
            page.locator(f"#answer .{k}").first.evaluate(styles) for k in ("supported", "undecided")
        ]
        assert kinds == ["solid", "dashed"]

        page.locator(card).get_by_text("In the answer").click()
        assert seen(page, "#answer .chosen")
        page.get_by_role("button", name="Dismiss the doubt").click()
        page.get_by_role("button", name="Next doubt").click()
        expect(page.locator(card)).to_contain_text("because of Refunds take 9 days.")
        assert seen(page, "#answer .chosen")
        page.keyboard.press("h")
        expect(page.locator(card)).to_contain_text("Undecided")

        page.locator("#answer .supported").first.dispatch_event("click")
        page.locator(card).get_by_text("points").click()
        assert seen(page, ".sources .chosen")
        page.keyboard.press("j")
        page.locator(".source .support").dispatch_event("click")
        page.locator(card).get_by_text("In the answer").click()
        assert seen(page, "#answer .supported.chosen")
        page.keyboard.press("x")

        page.reload()
        shows(page, "2 doubts")
        page.get_by_role("button", name="Grounded").first.click()
        expect(page.get_by_role("alert")).to_contain_text("You marked a sentence as wrong")
        shows(page, "2 doubts")
        page.get_by_role("button", name="Ungrounded").click()
        shows(page, "The queue is empty")
        said = [(LONG[c.start : c.end], c.grounded) for c in guard.get(id).label.claims]
        assert said == [("Point 20 is **so**.", False), ("60", True)]

        page.goto(f"{root}dashboard?days=1")
        page.locator(".plot a").first.click()
        page.get_by_role("link", name="See the causes").click()
        page.get_by_role("link", name="points: Point 0").click()
        page.get_by_role("link", name=f"Which plan is {width}?").click()
        expect(page.locator("#labels")).to_contain_text("Right 60")


def test_a_hold_is_renewed_and_grounded_drops_what_an_undone_label_found(guard, page, root):
    id = ask(guard, 90)
    page.goto(root)
    shows(page, "Is it 90 days?")
    guard.queue.release("first")
    page.evaluate("const now = Date.now; Date.now = () => now() + 61_000; null")
    with page.expect_response("**/hold"):
        page.fill("#correction", "It is 30 days.")
    assert guard.queue.get(id).held_by == "first" and page.url.endswith(id)
    page.get_by_label("Invented").check()
    for key, then in [
        ("x", "90 days"),
        ("u", "is empty"),
        ("z", "earlier label"),
        ("g", "is empty"),
    ]:
        page.keyboard.press(key)
        shows(page, then)
    (undone,), label = guard.get(id).undone_labels, guard.get(id).label
    assert undone.correction and undone.issues and undone.claims
    assert (label.correction, label.issues, label.claims) == (None, (), ())

    guard.queue.resolve(id, grounded=False, reviewer="first")
    page.keyboard.press("z")
    expect(page.get_by_role("alert")).to_contain_text("Not undone. You labelled this ungrounded")
    assert labels(guard, id) == [[True, False]]


def test_a_double_press_or_a_held_key_labels_one_answer(guard, page, root):
    ids = [ask(guard, days) for days in (90, 80, 70)]
    # The page's clock stands still, so that a slow machine cannot turn one press into two.
    page.clock.install(time=0)
    page.clock.pause_at(60_000)
    page.goto(root)
    page.clock.run_for(1_000)
    with page.expect_navigation():
        page.keyboard.down("u")
        page.keyboard.press("g")
    page.wait_for_selector("[data-state=reading]")
    page.keyboard.press("g")
    page.clock.run_for(1_000)
    page.keyboard.down("u")
    shows(page, "Is it 80 days?")
    assert labels(guard, *ids) == [[False], [], []]

    with page.expect_navigation():
        page.keyboard.press("g")
    with page.expect_navigation():
        page.keyboard.press("z")
    page.keyboard.press("z")
    page.clock.run_for(1_000)
    shows(page, "Is it 80 days?")
    assert labels(guard, *ids) == [[False], [], []]


def test_a_stale_tab_acts_only_on_the_answer_that_it_shows(guard, page, root):
    ids = [ask(guard, days) for days in (90, 80)]
    stale = page.context.new_page()
    for tab in (stale, page):
        tab.goto(root)
        shows(tab, "Is it 90 days?")
    page.keyboard.press("u")
    shows(page, "Is it 80 days?")
    stale.keyboard.press("z")
    stale.keyboard.press("g")
    expect(stale.get_by_role("alert")).to_contain_text("You labelled this ungrounded")
    assert labels(guard, *ids) == [[False], []]
    shows(stale, "Is it 90 days?")
    stale.keyboard.press("g")
    shows(stale, "Is it 80 days?")
    assert labels(guard, *ids) == [[False, True], []]


def test_a_failed_save_says_so_and_loses_nothing(guard, page, root):
    id = ask(guard, 90)
    page.goto(root)
    page.fill("#note", "A long thought.")
    page.get_by_label("Invented").check()

    def fails(words):
        shows(page, "Is it 90 days?")
        page.keyboard.press("u")
        expect(page.get_by_role("alert")).to_contain_text(f"Not saved. {words}")

    page.route("**/label", lambda route: route.abort(), times=1)
    fails("The console did not answer.")
    proxy = {"status": 200, "content_type": "text/html", "body": "<p>Sign in"}
    page.route("**/label", lambda route: route.fulfill(**proxy), times=1)
    fails("The server answered with status 200.")
    tokens.revoke(store_of(guard), "first")
    fails("You are not signed in.")
    page.reload()
    page.get_by_label("Your personal token").fill(token_of(guard, "second"))
    page.keyboard.press("Enter")
    shows(page, "Is it 90 days?")
    page.keyboard.press("u")
    shows(page, "The queue is empty")
    label = guard.get(id).label
    assert (label.note, label.issues) == ("A long thought.", ("invented",))


def test_markup_stays_text_and_every_page_fits_a_phone(guard, page, root):
    evil = "</textarea></title>\"'><img id=evil src=x onerror=alert(1)>{{7*7}}" + "w" * 90
    ids = dict.fromkeys(("id", "user_id", "session_id", "trace_id", "variant", "question"), evil)
    ask(
        guard,
        90,
        before=f"{evil} ",
        contexts=[Passage(text=f"{evil} {PASSAGE}", id=evil)],
        history=[(evil, evil)],
        tags=[evil],
        metadata={evil: evil},
        pipeline=Pipeline(model=evil, hops=[Hop(query=evil)]),
        **ids,
    )
    guard.feedback(evil, helpful=False, comment=evil)
    guard.queue.resolve(evil, grounded=False, reviewer=evil, note=evil, correction=evil)
    guard.queue.undo(evil)
    guard.queue.release(evil)
    page.set_viewport_size({"width": 360, "height": 740})

    def is_safe():
        page.wait_for_load_state()
        expect(page.locator("body")).to_contain_text(evil[:60])
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.locator("#evil").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, page.url

    page.goto(root)
    shows(page, evil)
    is_safe()
    page.fill("#note", evil)
    page.get_by_role("button", name="Ungrounded").click()
    shows(page, "The queue is empty")
    is_safe()
    for path, link in (("answers", "tbody a"), ("dashboard", "#tags a"), ("causes", "td a")):
        page.goto(root + path)
        is_safe()
        with page.expect_navigation():
            page.click(link)
        is_safe()
    page.goto(f"{root}answers?search={evil}&tag={evil}")
    expect(page.get_by_label("Search")).to_have_value(evil)
    assert page.locator("#evil").count() == 0


def test_the_theme_follows_the_system_until_it_is_switched(page, root):
    def is_dark():
        return page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 19, 24)"

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Switch between light and dark").click()
    page.reload()
    assert not is_dark()
