import gzip
import json
import re
import sys
from collections import Counter

import numpy as np
import pytest
from sklearn import metrics

from benchmarks import accuracy, figures, judge, languages, speed, stats, verdicts
from benchmarks.cases import ROOT, SETS, Case, load
from benchmarks.report import Target
from rag_guard.types.assessment import Assessment, Claim, Span, Thresholds
from rag_guard.types.exchange import Exchange, Passage
from tests.judge.openai_server import ruling
from tests.judge.openai_server import verdicts as verdicts_of
from tests.judge.test_batch import run_batch


class Scripted:
    """Does what the answer's first word says: a risk, a claim's status, or to abstain or fail."""

    name = "scripted"
    thresholds = Thresholds(0.5, 0.9)

    def score(self, exchange):
        word = exchange.answer.split()[0]
        if word == "abstain":
            return Assessment(grounding="abstained")
        if word == "fail":
            return Assessment.unchecked("the model is down")
        risk = None if word.isalpha() else float(word)
        status = word if risk is None else "unsupported" if risk >= 0.5 else "supported"
        return Assessment.of([Claim(text=word, start=0, end=len(word), status=status)], risk=risk)


SCRIPTED = "tests.test_benchmarks:Scripted"
WINDOW = "The return window is 30 days."
GERMAN = "Sie können die Ware innerhalb von 30 Tagen an uns zurückgeben."


@pytest.fixture(autouse=True)
def scratch_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "BUILD", tmp_path / "cache")


def write_set(path, answers, **fields):
    """`answers` maps each answer to the number of its first characters that are faulty."""
    path.parent.mkdir(exist_ok=True)
    with gzip.open(path, "wt") as file:
        for source, (answer, wrong) in enumerate(answers.items()):
            row = {"task": "qa", "source_id": source, "question": "", "contexts": [answer]}
            spans = [{"start": 0, "end": wrong}] if wrong else []
            row |= {"answer": answer, "hallucinated": bool(wrong), "spans": spans, **fields}
            print(json.dumps(row), file=file)


def report_on(folder, capsys, measure, fit):
    write_set(folder / "measure/ragtruth.jsonl.gz", measure)
    write_set(folder / "fit/ragtruth.jsonl.gz", fit)
    accuracy.main([str(folder), "--scorer", SCRIPTED, "--sets", "qa"])
    return capsys.readouterr().out


def cell(report, start, column=3):
    """The figure, without its interval, in the first row that starts so."""
    line = next(line for line in report.splitlines() if line.startswith(f"| {start} "))
    return line.split("|")[column + 1].split(" (")[0].strip()


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.fixture
def sample():
    rng = np.random.default_rng(1)
    labels = rng.random(300) < 0.4
    scores = np.round(rng.random(300) * 0.7 + 0.3 * labels, 1)
    return labels, scores, stats.resample([str(i // 3) for i in range(300)])


def test_auc_and_its_interval_agree_with_scikit_learn(sample):
    labels, scores, weights = sample
    each = [metrics.roc_auc_score(labels, scores, sample_weight=row) for row in weights[:40]]
    expected = (metrics.roc_auc_score(labels, scores), *np.percentile(each, [2.5, 97.5]))
    assert stats.auc(weights[:40], labels, scores) == pytest.approx(expected)


def test_f1_and_its_best_threshold_agree_with_scikit_learn(sample):
    labels, scores, weights = sample
    by_threshold = {t: metrics.f1_score(labels, scores >= t) for t in np.unique(scores)}
    best = stats.best_f1_threshold(labels, scores)
    assert best == max(by_threshold, key=by_threshold.get)
    found = scores >= best
    f1 = stats.f1(weights, found & labels, found, labels)
    assert f1.value == pytest.approx(by_threshold[best])


def test_calibration_error_weighs_the_gap_of_each_bin():
    error = stats.calibration_error(np.ones((1, 4)), [0, 1, 1, 0], [0.21, 0.29, 1.0, 0.9])
    assert error.value == pytest.approx((0.25 * 2 + 0.45 * 2) / 4)


def test_a_figure_without_data_is_none():
    assert stats.auc(np.ones((1, 2)), [True, True], [0.1, 0.2]) is None
    assert stats.ratio(np.ones((1, 2)), [0, 0], [0, 0]) is None


def test_copies_within_a_source_do_not_narrow_the_interval():
    hits, sources = np.arange(100) % 2, np.arange(100).astype(str)
    once = stats.ratio(stats.resample(sources), hits, np.ones(100))
    assert once == pytest.approx((0.5, 0.4, 0.6), abs=0.015)
    assert stats.ratio(stats.resample(sources.repeat(6)), hits.repeat(6), np.ones(600)) == once


def test_median_ratio_and_ceiling():
    assert stats.median_ratio([10, 20, 900], [1, 2, 3]).value == 10
    assert stats.ceiling(range(1, 101), 0.05) == 95


def test_a_target_is_judged_before_rounding():
    assert Target(0.85).judge(0.8496, ".2f") == "≥ 0.85, **missed**"
    assert Target(0.05, at_most=True).judge(0.05, ".0%") == "≤ 5%, met"
    assert Target(0.85).judge(None, ".2f") == "≥ 0.85"


def test_the_report_counts_what_the_guard_did(tmp_path, capsys):
    faulty = {"0.95 a": 4, "0.60 b": 2, "0.30 c": 4, "fail d": 4}
    good = {"0.92 e": 0, "0.40 f": 0, "0.10 g": 0, "abstain h": 0, "fail i": 0}
    report = report_on(tmp_path, capsys, faulty | good, fit={"0.25": 4, "0.20": 0, "0.70": 4})
    assert cell(report, "RAGTruth QA | faults flagged or withheld") == "50.0%"
    assert cell(report, "RAGTruth QA | faults withheld") == "25.0%"
    assert cell(report, "RAGTruth QA | faults flagged, and served") == "25.0%"
    assert cell(report, "RAGTruth QA | good answers flagged") == "40.0%"
    assert cell(report, "RAGTruth QA | good answers blocked") == "20.0%"
    assert cell(report, "RAGTruth QA | precision") == "40.0%"
    assert cell(report, "RAGTruth QA | ROC AUC") == f"{9 / 12:.3f}"
    assert cell(report, "RAGTruth QA | span F1") == f"{2 * 6 / (12 + 14):.1%}"
    assert "| RAGTruth QA | 2 of 9 | 1 | the model is down |" in report
    # The best threshold on the measured answers would be 0.3.
    f1_table = report.partition("## Example-level F1")[2]
    assert cell(f1_table, "Threshold", 2) == "0.25"
    assert cell(f1_table, "RAGTruth QA", 2) == f"{2 * 3 / (6 + 4):.1%}"


def test_a_judge_gets_no_figure_that_needs_a_risk(tmp_path, capsys):
    answers = {"contradicted a": 3, "supported b": 3, "supported c": 0, "abstain d": 0}
    report = report_on(tmp_path, capsys, answers, fit=answers)
    assert cell(report, "RAGTruth QA | ROC AUC") == "–"
    assert cell(report, "RAGTruth QA | calibration error") == "–"
    assert cell(report.partition("## Example-level F1")[2], "RAGTruth QA", 2) == "66.7%"


def test_the_judge_is_measured_through_batch_files(data_dir, monkeypatch, capsys):
    def run(*more):
        arguments = [str(data_dir), "--model", "m", "--split", "fit", "--limit", "4", *more]
        monkeypatch.setattr(sys, "argv", ["", *arguments])
        judge.main()
        return capsys.readouterr().out

    assert "requests" in run("--write-batch", "in.jsonl")
    run_batch("in.jsonl", "out.jsonl", faulting_all)
    assert cell(run("--read-batch", "out.jsonl"), "RAGTruth", 5) == "100.0%"


def faulting_all(call):
    return verdicts_of(*(ruling(n + 1, "invented") for n in range(len(call.claims))))(call)


def conversation(source, answer, faulty):
    call = {"id": "c1", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "For anything else, write to help@library.example."},
        {"role": "user", "content": "How long is the return window?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {
            "role": "tool",
            "tool_call_id": "c1",
            "content": f"{WINDOW} Sale items are not refundable.",
        },
    ]
    row = {"source_id": str(source), "language": "en", "messages": messages}
    return row | {"answer": answer, "hallucinated": faulty}


@pytest.mark.parametrize("agent", ["langchain", "llamaindex"])
def test_the_report_counts_what_a_guarded_agent_withheld_and_decided(tmp_path, capsys, agent):
    # Labelled wrongly on purpose: `WINDOW` among the faults, and "45 days" among the good.
    faulty = [
        "The return window is 60 days.",
        "The return window is 90 days.",
        "Sale items are refundable.",
        WINDOW,
        GERMAN,
    ]
    good = [
        f"{WINDOW} For anything else, write to help@library.example.",
        "Sale items are not refundable.",
        "The return window is 45 days.",
        GERMAN.replace("Sie können", "Man kann"),
    ]
    write_set(tmp_path / "fit/ragtruth.jsonl.gz", {"Yes.": 0})
    (tmp_path / "measure").mkdir()
    with gzip.open(tmp_path / "measure/assistants.jsonl.gz", "wt") as file:
        for source, answer in enumerate(faulty + good):
            print(json.dumps(conversation(source, answer, answer in faulty)), file=file)
    accuracy.main([str(tmp_path), "--scorer", "quick", "--sets", agent])
    report, title = capsys.readouterr().out, SETS[agent].title
    expected = {
        accuracy.WITHHELD: 2 / 5,
        accuracy.SERVED: 1 / 5,
        accuracy.RECALL: 3 / 5,
        accuracy.MISTAKEN: 1 / 5,
        accuracy.BLOCKED: 1 / 4,
        accuracy.FLAGGED: 1 / 4,
        accuracy.PRECISION: 3 / 4,
        accuracy.CONFIRMED: 3 / 5,
        accuracy.COVERAGE: 8 / 10,
    }
    shown = {each.title: cell(report, f"{title} | {each.title}") for each in expected}
    assert shown == {each.title: f"{share:.1%}" for each, share in expected.items()}
    # The baseline neither withholds nor decides.
    assert cell(report, f"{title} | faults withheld", 2) == "–"
    assert cell(report, f"{title} | coverage", 2) == "–"


def test_history_is_read_with_the_usual_roles(tmp_path):
    history = [{"speaker": "user", "text": "Hello"}, {"speaker": "agent", "text": "Hi"}]
    write_set(tmp_path / "measure/mtrag.jsonl.gz", {"Yes.": 0}, history=history)
    (case,) = load(SETS["mtrag"], tmp_path)
    assert [turn.role for turn in case.exchange.history] == ["user", "assistant"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sets", "qa"], "cannot read"),
        (["--sets", "everyday", "--scorer", "quack"], "no scorer 'quack'"),
        (["--sets", "everyday", "--scorer", "json:Missing"], "json:Missing cannot be imported"),
        (["--limit", "0"], "at least 1"),
    ],
)
def test_bad_usage_names_its_cause(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        accuracy.main([str(tmp_path), *arguments])
    assert message in capsys.readouterr().err


def test_an_interrupted_run_resumes(tmp_path, monkeypatch):
    exchanges = [case.exchange for case in load(SETS["everyday"], tmp_path)[:4]]
    check, checked = verdicts.check, []

    def interrupt_the_third(guard, exchange):
        checked.append(exchange)
        if len(checked) == 3:
            raise KeyboardInterrupt
        return check(guard, exchange)

    monkeypatch.setattr(verdicts, "check", interrupt_the_third)
    with pytest.raises(KeyboardInterrupt):
        verdicts.collect("quick", exchanges)
    resumed = verdicts.collect("quick", exchanges)
    assert verdicts.collect("quick", exchanges) == resumed
    assert checked == [*exchanges[:3], *exchanges[2:]]


def test_workers_keep_the_order(tmp_path):
    exchanges = [Exchange(answer=f"0.{n}", contexts=[Passage(text="Rooms.")]) for n in range(6)]
    found = verdicts.collect(SCRIPTED, exchanges, workers=2)
    assert [verdict.risk for verdict in found] == [n / 10 for n in range(6)]


def test_new_weights_or_settings_empty_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "_PACKAGE", tmp_path)
    weights = tmp_path / "scorers/weights.json"
    weights.parent.mkdir()
    prints = []
    for content in ("[1]", "[2]", "[1]"):
        weights.write_text(content)
        prints.append(verdicts.fingerprint("quick"))
    monkeypatch.setenv("RAG_GUARD_FLAG_AT", "0.1")
    assert prints[0] == prints[2] not in (prints[1], verdicts.fingerprint("quick"))


def test_cases_across_languages_never_repeat_their_source(data_dir, capsys):
    cases = languages.across_languages(data_dir, 40)
    assert len(cases) == 40
    assert {case.language for case in cases} == {"en", "de", "es", "zh"}
    assert not any(case.exchange.answer in case.exchange.passages[0] for case in cases)
    languages.main([str(data_dir), "--limit", "8", "--scorer", "quick", "--scorer", "quick"])
    assert capsys.readouterr().out.count("| gain in AUC | – | 0.000 |") == 4


def test_the_baseline_counts_distinct_unseen_words():
    exchange = Exchange(
        question="Cost?", answer="It COSTS, it cost 5", contexts=[Passage(text="5")]
    )
    assert figures.unseen_words(exchange) == (2, (Span(0, 2), Span(3, 8), Span(10, 12)))


@pytest.mark.parametrize(
    ("name", "known"),
    [("qa", 0.82), ("summary", 0.66), ("data2text", 0.6), ("mtrag", 0.78), ("summedits", 0.5)],
)
def test_the_baseline_reaches_its_known_auc(data_dir, name, known):
    cases = load(SETS[name], data_dir)
    assert round(figures.auc(figures.baseline(cases, cases[:50])).value, 2) == known


def test_held_out_cases_mirror_the_fitted_ones_and_share_no_scenario():
    held, everyday = (rows_of(SETS[name].path) for name in ("held-out", "everyday"))
    written = [path.read_text("utf-8") for path in ROOT.glob("training/cases/*.txt")]
    names = {name for text in written for name in re.findall(r"(?m)^# (\S+)", text)}
    lines = {line for text in written for line in re.findall(r"(?m)^[A-Z]\S* (.+)", text)}
    assert min(len(names), len(lines)) > 100
    kinds = [Counter((row["kind"], row["expected"]) for row in rows) for rows in (held, everyday)]
    assert kinds[0] == kinds[1]
    for parts, also in (
        (lambda row: [row["id"].rpartition("-")[0]], names),
        (lambda row: row["contexts"], lines | {line.replace("\\n", "\n") for line in lines}),
    ):
        ours, theirs = ({part for row in rows for part in parts(row)} for rows in (held, everyday))
        assert not ours & (theirs | also)
    marked = [row["answer"].count(row["wrong"]) if row["wrong"] else 0 for row in held]
    assert marked == [row["expected"] == "unsupported" for row in held]


def numbered_case(source, passage):
    passages = [Passage(text=f"Passage {passage:03}.")]
    return Case(str(source), Exchange(answer=f"Answer {source:03}.", contexts=passages), False)


def test_timed_sources_share_no_passage():
    cases = [numbered_case(n, n % 5) for n in range(20)]
    sources = speed.distinct_sources(cases, seen=[cases[0].exchange])
    texts = sorted(answers[0].passages[0] for answers in sources)
    assert texts == [f"Passage {n:03}." for n in range(1, 5)]


def test_grown_texts_are_ten_times_as_long_and_never_repeat():
    trials = list(speed.trials(speed.distinct_sources(numbered_case(n, n) for n in range(25))))
    passages = [text for trial in trials for text in trial.context.passages]
    assert len(trials) == 2
    assert len(set(passages)) == len(passages) == 20
    for usual, _, longer in trials:
        lines = longer.answer.splitlines()
        assert len(longer.answer) == 10 * len(usual.answer)
        assert len(set(lines)) == len(lines)
        assert longer.contexts == usual.contexts


def test_a_timed_check_is_stored_but_never_in_the_users_database(tmp_path, monkeypatch):
    monkeypatch.setenv("RAG_GUARD_DATABASE_URL", f"sqlite:///{tmp_path}/real.db")
    exchange = numbered_case(1, 1).exchange
    with speed.runner("quick", [exchange]) as run:
        assert any(run(exchange).complete for _ in range(20))
    assert not list(tmp_path.glob("real.db*"))
