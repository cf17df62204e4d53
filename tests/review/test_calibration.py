import tomllib
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from rag_guard import Assessment, Claim, ConfigError, InputError
from rag_guard.review.calibration import labels, output
from rag_guard.review.calibration.labels import CalibrationData, WeightedAnswer, WeightedAnswers
from rag_guard.review.calibration.proposal import Goals, propose, propose_by_tag
from rag_guard.settings import Settings
from tests.core.doubles import Calls
from tests.review.traffic import Stated, ask
from tests.stores import store_of

DEFAULTS = Settings.model_construct()
LENIENT = Goals(max_false_block=0.1)


def answers(good, bad, tags=()):
    pairs = [(risk, True) for risk in good] + [(risk, False) for risk in bad]
    return [
        WeightedAnswer(r, 0, int(r >= 0.5) + int(r >= 0.9), tags, grounded) for r, grounded in pairs
    ]


def evidence(rows, scorer="quick"):
    return CalibrationData(
        scorer, None, WeightedAnswers(rows), {0: 1, 1: 1, 2: 1}, WeightedAnswers(())
    )


OVERLAPPING = answers(np.linspace(0, 0.8, 1_000), np.linspace(0.3, 1, 700))


def test_block_at_is_the_lowest_that_keeps_the_exact_bound():
    proposal = propose(evidence(OVERLAPPING), Goals(), DEFAULTS)
    blocked = sum(row.grounded and row.risk >= proposal.block_at for row in OVERLAPPING)
    bounds = [stats.beta.ppf(0.95, k + 1, 1_000 - k) for k in (blocked, blocked + 2)]
    assert bounds[0] <= 0.01 < bounds[1]
    assert proposal.proposed.false_blocks.high == pytest.approx(bounds[0])
    assert proposal.proposed.false_flags.value == pytest.approx(0.05, abs=0.003)
    assert proposal.proposed.misses.value == pytest.approx(
        (proposal.flag_at - 0.3) / 0.7, abs=0.003
    )
    assert proposal.proposed.reviews_per_day is None


@pytest.mark.parametrize(("have", "needed"), [(0, 299), (100, 199), (298, 1), (299, None)])
def test_too_few_labels_give_no_thresholds_and_say_how_many_more(have, needed):
    proposal = propose(evidence(answers([0.1] * have, [])), Goals(), DEFAULTS)
    assert proposal.labels_needed == needed
    assert (proposal.block_at is None) == (proposal.flag_at is None) == bool(needed)


def test_a_scorer_that_is_sure_and_wrong_gets_no_threshold_and_no_false_hope():
    proposal = propose(evidence(answers([0.1] * 900 + [1.0] * 100, [1.0])), Goals(), DEFAULTS)
    assert (proposal.block_at, proposal.labels_needed) == (None, None)
    assert "another scorer" in proposal.notes[0]


@pytest.mark.parametrize("bad", [[], [0.98, 0.99]])
def test_a_few_ungrounded_labels_do_not_raise_flag_at(bad):
    proposal = propose(evidence(answers(np.linspace(0, 0.4, 400), bad)), Goals(), DEFAULTS)
    assert proposal.flag_at == pytest.approx(0.38, abs=0.003)
    assert any("little is known of the misses" in note for note in proposal.notes)


def test_a_misspelt_tag_is_named_as_the_cause():
    rows = answers([0.1] * 400, [], tags=["billing"])
    assert (
        "No answer has this tag" in propose(evidence(rows), Goals(), DEFAULTS, "Billing").notes[0]
    )


def test_thresholds_go_into_the_gap_between_the_kinds():
    proposal = propose(evidence(answers([0.1] * 500, [0.9] * 50)), Goals(), DEFAULTS)
    assert proposal.flag_at == proposal.block_at == pytest.approx(0.5, abs=0.002)


def test_flag_at_rises_until_the_reviews_suffice():
    def planned(reviews):
        goals = Goals(reviews_per_day=reviews, answers_per_day=1_000, max_false_flag=1)
        return propose(evidence(OVERLAPPING), goals, DEFAULTS)

    many, few, none = planned(600), planned(300), planned(20)
    assert many.flag_at < few.flag_at < none.flag_at == none.block_at
    assert 295 < few.proposed.reviews_per_day.value <= 300
    assert "already exceed" in none.notes[0]


def test_each_tag_gets_its_own_thresholds_and_thin_ones_join_the_rest():
    rows = answers([0.1] * 400, [0.3], ["easy"]) + answers([0.7] * 400, [0.9], ["hard"])
    rows += answers([0.5] * 10, [0.7], ["thin"]) + answers([0.5] * 300, [])
    proposal = propose_by_tag(evidence(rows), Goals(), DEFAULTS)
    found = {each.tag: each.block_at for each in (proposal, *proposal.tags)}
    assert found == pytest.approx({"easy": 0.2, "hard": 0.8, "thin": None, None: 0.6}, abs=0.002)
    assert proposal.labels == 311


def review_all(guard):
    for item in guard.queue.pending():
        guard.queue.resolve(item.id, grounded=item.risk < 0.7, reviewer="a")


def test_audits_of_the_store_give_thresholds_and_a_replay(database, make):
    guard = make(audit_rate=1, max_length=40)
    for n in range(45):
        ask(guard, 0.1 if n < 35 else 0.6 if n < 40 else 0.8, n, tags=["t"])
    ask(guard, 0.1, "is flagged for its length, whatever the thresholds")
    review_all(guard)
    proposal = propose(
        labels.from_store(store_of(guard), guard.settings, 30), LENIENT, guard.settings
    )
    assert (proposal.scorer, proposal.model, proposal.labels) == ("stated", "v1", 46)
    assert 0.6 < proposal.flag_at <= proposal.block_at < 0.8
    assert proposal.replay.changes["flag"] == {"pass": 5, "flag": 1, "block": 5}
    assert proposal.current.agreement.value == pytest.approx(40 / 46)
    assert proposal.proposed.agreement.value == pytest.approx(45 / 46)


def test_labels_outside_audits_and_risks_of_another_model_do_not_count(database, make):
    old, unaudited = make(audit_rate=1), make(inline=Stated("v2"))
    for n in range(6):
        ask(old, 0.1, n)
        ask(unaudited, 0.6, n)
    ask(make(inline=Stated("v2"), audit_rate=1), 0.2)
    review_all(old)
    found = labels.from_store(store_of(old), old.settings, 30)
    proposal = propose(found, LENIENT, old.settings)
    assert (proposal.model, proposal.labels, len(found.traffic)) == ("v2", 1, 7)
    assert proposal.block_at is None
    assert "scale: 6" in proposal.notes[0]
    with pytest.raises(InputError, match="no risk from an inline check by local"):
        labels.from_store(store_of(old), old.settings, 30, "local")


@pytest.mark.parametrize(
    ("statuses", "cause", "action"),
    [
        (["supported"], "a note", "pass"),
        (["supported", "unsupported"], "a note", "pass"),
        (["supported", "unchecked"], "it was late", "block"),
        (["unsupported", "unchecked"], "it was late", "block"),
        (["undecided"], "a note", "flag"),
        (["unsupported", "undecided"], None, "flag"),
    ],
)
def test_the_replay_acts_as_the_policy_did(make, statuses, cause, action):
    claims = [Claim(text="", start=0, end=0, status=status) for status in statuses]
    scorer = Calls(lambda _: Assessment.of(claims, risk=0.1, cause=cause))
    guard = make(inline=scorer, on_unchecked="block", on_undecided="flag")
    assert guard.get(ask(guard, 0.1)).action == action
    (answer,) = labels.from_store(store_of(guard), guard.settings, 30).traffic.rows
    assert answer.floor == answer.decided


@pytest.mark.parametrize(
    ("good", "bad", "lost"),
    [
        ([0.9999] * 20, [0.99] * 4, "1.0 switches blocking off: of 4 ungrounded answers"),
        ([0.995] * 20, [0.99] * 4, "blocking off: of 4 ungrounded answers that the risk blocked"),
        ([0.995] * 20, [0.99] * 3 + [0.999], "most blocking off: of 4"),
        ([0.995] * 20, [0.6], "blocking off: of 20 labelled answers"),
        ([0.92] * 20, [0.91] + [0.99] * 3, None),
        ([], [0.99] * 4, None),
        ([], [], None),
    ],
)
def test_a_proposal_says_when_it_gives_up_blocking(good, bad, lost):
    proposal = propose(evidence(answers([0.1] * 400 + good, bad)), Goals(), DEFAULTS)
    assert proposal.block_at is not None
    assert lost in proposal.blocking_lost if lost else proposal.blocking_lost is None


def test_a_tag_has_its_own_thresholds_and_the_strictest_holds(make):
    guard = make(tag_thresholds={"legal": {"block_at": 0.3}, "chat": {"flag_at": {"stated": 0.8}}})

    def action(risk, *tags):
        return guard.get(ask(guard, risk, tags=tags)).action

    assert [action(0.6), action(0.6, "other"), action(0.6, "chat")] == ["flag", "flag", "pass"]
    assert [action(0.4, "legal"), action(0.4, "chat", "legal")] == ["block", "block"]
    assert [action(0.2, "legal"), action(0.95, "chat")] == ["pass", "block"]
    with pytest.raises(ConfigError, match=r"tag_thresholds\.a\.flag_at .* is above"):
        make(tag_thresholds={"a": {"flag_at": 0.9, "block_at": 0.1}})


@pytest.mark.parametrize(
    "before",
    [
        "",
        '# ours\r\nmode = "observe"  # for now\r\n',
        "flag_at = 0.2  # by eye\nblock_at = 0.3\n\n[alerts.slow]\nabove = 9  # patient\n",
        "[flag_at]  # by scorer\nlocal = 0.2\n\n[block_at]\nlocal = 0.3\nquick = 0.4  # old\n",
        "tag_thresholds = { other = { flag_at = 0.1 } }  # inline\n",
        "flag_at.local = 0.2  # dotted\ntag_thresholds.other.flag_at = 0.1\n",
        '[tag_thresholds."a.b c"]  # ours\nflag_at = 0.1\n'
        "[alerts]\nslow = false\n[tag_thresholds.z]\nflag_at = 0.1\n",
    ],
)
def test_apply_changes_the_thresholds_and_nothing_else(before):
    path = Path("rag_guard.toml")
    path.write_bytes(before.encode())
    path.chmod(0o600)
    rows = answers([0.1] * 400, [0.3], ["a.b c"]) + answers([0.5] * 400, [0.7])
    proposal = propose_by_tag(evidence(rows), Goals(), DEFAULTS)
    old = Settings.load()
    assert output.apply(proposal, old)

    new, text = Settings.load(), path.read_text()
    assert (new.flag_at["quick"], new.block_at["quick"]) == (proposal.flag_at, proposal.block_at)
    assert new.tag_thresholds["a.b c"].block_at == {"quick": proposal.tags[0].block_at}
    assert all(line[line.index("#") :] in text for line in before.splitlines() if "#" in line)
    assert (new.mode, new.alerts) == (old.mode, old.alerts)
    assert new.tag_thresholds.get("other") == old.tag_thresholds.get("other")
    assert ("local" in new.flag_at) == ("local" in before)
    assert path.stat().st_mode & 0o777 == 0o600


def test_apply_leaves_the_inline_scorer_its_threshold():
    Path("rag_guard.toml").write_text("block_at = 0.3\n")
    proposal = propose(evidence(OVERLAPPING, "local"), Goals(), DEFAULTS)
    output.apply(proposal, Settings.load())
    written = tomllib.loads(Path("rag_guard.toml").read_text())
    assert written["block_at"] == {"quick": 0.3, "local": proposal.block_at}


def test_the_plot_shows_a_tag_as_text():
    rows = [row._replace(tags=["$x^$ <b>"]) for row in OVERLAPPING]
    output.save_plot(propose_by_tag(evidence(rows), Goals(), DEFAULTS), Path("plot.svg"))
    assert "$x^$ &lt;b&gt;" in Path("plot.svg").read_text()
