"""The README's way from observing to enforcing."""

import shlex
from pathlib import Path

from tests.core.doubles import ASKED, RIGHT, WRONG
from tests.review.traffic import ask


def words(done):
    return " ".join(done.out.split())


def test_observe_review_calibrate_enforce(cli, make_guard, monkeypatch):
    monkeypatch.setenv("RAG_GUARD_AUDIT_RATE", "1")
    settings = Path("rag_guard.toml")
    settings.write_text('mode = "observe"\n')
    with make_guard() as guard:
        served = [guard.check(**ASKED, answer=answer).text for answer in [RIGHT] * 35 + [WRONG]]
    assert served[-1] == WRONG
    shown = words(cli("status"))
    assert "It observes" in shown
    assert "blocked 2.8% 2.8%" in shown
    assert "withheld or cut 0% 0%" in shown

    calibrate = ("calibrate", "--max-false-block", "0.1", "--apply")
    assert "wait in the queue already" in words(cli(*calibrate))
    for label in ("--ungrounded", "--grounded"):
        advice = cli("queue", "next", "--reviewer", "first shift").out.splitlines()[-1]
        assert cli(*shlex.split(advice.replace("--grounded", label))[1:]).code == 0
    assert f"Written to {settings.absolute()}" in cli(*calibrate).out

    settings.write_text(settings.read_text().replace('mode = "observe"', ""))
    assert "started in observe mode" in words(cli("status"))
    with make_guard() as guard:
        served = [guard.check(**ASKED, answer=answer).served for answer in (RIGHT, WRONG)]
    assert served == ["original", "fallback"]
    assert cli("status", "--strict").code == 0


def test_a_quiet_application_learns_how_long_labels_take(cli, make):
    guard = make()
    ask(guard, 0.1)
    assert "No audit has been drawn yet" in words(cli("calibrate"))
    ask(make(audit_rate=1), 0.2)
    said = words(cli("calibrate"))
    assert "about 298 days" in said
    assert "raise audit_rate" in said
