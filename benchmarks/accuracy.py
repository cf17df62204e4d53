"""Print how well each scorer detects unsupported answers, beside a baseline and the targets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks import figures, report, stats, verdicts
from benchmarks.cases import EVERYDAY, FIT, RAGTRUTH, SETS, load
from benchmarks.figures import Figure, Result
from benchmarks.report import Target

BASELINE = "word count"
_FIT = "fit"
_TARGETED = ("quick", "local")

Run = dict[str, dict[str, list[Result]]]
"""Results by detector, then by set."""


class Measure(NamedTuple):
    title: str
    figure: Figure
    style: str


RECALL = Measure("faults flagged or blocked (recall)", figures.recall, ".1%")
PRECISION = Measure("precision", figures.precision, ".1%")
FLAGGED = Measure("good answers flagged or blocked", figures.good_flagged, ".1%")
BLOCKED = Measure("good answers blocked", figures.good_blocked, ".1%")
ABSTENTIONS = Measure("abstentions recognised", figures.abstentions, ".1%")
AUC = Measure("ROC AUC", figures.auc, ".3f")
SPAN_F1 = Measure("span F1", figures.span_f1, ".1%")
CALIBRATION = Measure("calibration error", figures.calibration_error, ".3f")

# For `quick` and for `local`.
TARGETS: dict[tuple[Measure, str], tuple[float, float]] = {
    **{(RECALL, name): (0.70, 0.85) for name in EVERYDAY},
    **{(FLAGGED, name): (0.05, 0.05) for name in EVERYDAY},
    **{(ABSTENTIONS, name): (0.90, 0.90) for name in EVERYDAY},
    **{(BLOCKED, name): (0.01, 0.01) for name in (*EVERYDAY, "qa", "mtrag")},
    **{(FLAGGED, name): (0.10, 0.10) for name in ("qa", "mtrag")},
    (AUC, "qa"): (0.85, 0.88),
    (AUC, "summary"): (0.70, 0.76),
    (AUC, "data2text"): (0.68, 0.75),
    (AUC, "mtrag"): (0.84, 0.88),
    (AUC, "summedits"): (0.62, 0.78),
}
# Prompted GPT-4-turbo on RAGTruth's test split, as listed in arXiv 2502.17125.
_GPT_4 = {"qa": "45.6%", "summary": "47.6%", "data2text": "78.3%", "overall": "63.4%"}
_F1_TARGET = Target(0.68)


def run(
    data_dir: Path,
    scorers: Sequence[str],
    sets: Sequence[str],
    limit: int | None = None,
    workers: int = 1,
) -> Run:
    """Put the sets through the baseline and through a guard with each scorer."""
    cases = {name: load(SETS[name], data_dir, limit) for name in sets}
    if cases.keys() & RAGTRUTH:
        cases[_FIT] = load(FIT, data_dir, limit)
    results: Run = {BASELINE: {}}
    for name, members in cases.items():
        fit = load(SETS["everyday"] if name in EVERYDAY else FIT, data_dir)
        results[BASELINE][name] = figures.baseline(members, fit)
    exchanges = [case.exchange for members in cases.values() for case in members]
    for scorer in scorers:
        found = iter(verdicts.collect(scorer, exchanges, workers))
        results[scorer] = {
            name: list(map(Result.of, members, islice(found, len(members))))
            for name, members in cases.items()
        }
    return results


def sections(results: Run) -> Iterator[str]:
    """The report, as markdown."""
    sets = [name for name in SETS if name in results[BASELINE]]
    everyday = [name for name in sets if name in EVERYDAY]
    public = [name for name in sets if name not in EVERYDAY]
    yield _sizes(results, sets)
    if everyday:
        note = (
            "Model-written, model-labelled support answers, at the shipped thresholds. The scorers"
            " were fitted on one set, which flatters them; the held-out set is the fair figure."
            " The baseline flags above the count that spares 95% of the fitted-on good answers."
        )
        measures = (RECALL, FLAGGED, BLOCKED, ABSTENTIONS, PRECISION, AUC)
        yield _table("Everyday cases", note, results, everyday, measures)
        yield _languages(results, everyday)
    if public:
        note = "Abstentions and answers without claims have no risk, and rank lowest."
        yield _table("Ranking", note, results, public, [AUC])
        note = f"The baseline flags above the count that spares 95% of the good in {FIT.title}."
        measures_at = (FLAGGED, BLOCKED, PRECISION, RECALL)
        yield _table("At the shipped thresholds", note, results, public, measures_at)
    if tasks := [name for name in sets if name in RAGTRUTH]:
        yield _example_f1(results, tasks)
    if marked := [*everyday, *tasks]:
        note = (
            "Over characters: the marked words of each faulty claim, or else the whole claim,"
            " against the labelled spans. The baseline marks the unseen words of what it flags."
        )
        yield _table("Spans", note, results, marked, [SPAN_F1])
    note = (
        f"The mean gap between risk and the share of faults in {stats.BINS} bins of equal width,"
        " over the answers that have a risk."
    )
    yield _table("Calibration", note, results, sets, [CALIBRATION])
    yield _unchecked(results)


def _sizes(results: Run, sets: Sequence[str]) -> str:
    note = (
        f"Brackets hold 95% intervals from {stats.RESAMPLES:,} resamples of whole sources; there"
        f" are none where all sources agree. {report.NOT_MEASURED} means not measured. The"
        " word-count baseline counts an answer's distinct lower-case words that are in neither"
        " passages nor question."
    )
    rows = []
    for name in sets:
        cases = [result.case for result in results[BASELINE][name]]
        sizes = (
            len(cases),
            sum(case.faulty for case in cases),
            sum(case.abstains for case in cases),
            len({case.source for case in cases}),
        )
        rows.append([SETS[name].title, *(f"{size:,}" for size in sizes)])
    header = ["Set", "Answers", "Faulty", "Labelled abstentions", "Sources"]
    return report.section("Sets", note, header, rows)


def _table(
    title: str, note: str, results: Run, sets: Sequence[str], measures: Sequence[Measure]
) -> str:
    has_targets = any((measure, name) in TARGETS for measure in measures for name in sets)
    targeted = _TARGETED if has_targets else ()
    header = ["Set", "Figure"]
    for detector in results:
        header += [detector, "Target"] if detector in targeted else [detector]
    rows = []
    for name in sets:
        for measure in measures:
            row = [SETS[name].title, measure.title]
            for detector, by_set in results.items():
                estimate = measure.figure(by_set[name])
                row.append(report.show(estimate, measure.style))
                if detector in targeted:
                    row.append(_judge(measure, name, detector, estimate))
            rows.append(row)
    return report.section(title, note, header, rows)


def _judge(measure: Measure, name: str, scorer: str, estimate: stats.Estimate | None) -> str:
    if (bounds := TARGETS.get((measure, name))) is None:
        return ""
    target = Target(bounds[_TARGETED.index(scorer)], at_most=measure in (FLAGGED, BLOCKED))
    return target.judge(estimate.value if estimate else None, ".2f" if measure is AUC else ".0%")


def _languages(results: Run, sets: Sequence[str]) -> str:
    rows = []
    for name in sets:
        for label, english in (("English", True), ("others", False)):
            parts = [
                [r for r in by_set[name] if (r.case.language == "en") == english]
                for by_set in results.values()
            ]
            for measure in (RECALL, FLAGGED):
                cells = [report.show(measure.figure(part), measure.style) for part in parts]
                rows.append([SETS[name].title, label, measure.title, *cells])
    note = "The held-out set has the larger share of other languages."
    header = ["Set", "Language", "Figure", *results]
    return report.section("Everyday cases by language", note, header, rows)


def _example_f1(results: Run, tasks: Sequence[str]) -> str:
    thresholds = {name: figures.f1_threshold(by_set[_FIT]) for name, by_set in results.items()}
    groups = {task: [task] for task in tasks}
    if len(tasks) == len(RAGTRUTH):
        groups["overall"] = list(tasks)
    chosen = ["its actions" if t is None else f"{t:.3g}" for t in thresholds.values()]
    rows = [["Threshold", *chosen, "", ""]]
    for group, names in groups.items():
        scores = {
            detector: figures.example_f1(
                [r for n in names for r in by_set[n]], thresholds[detector]
            )
            for detector, by_set in results.items()
        }
        judged = [
            f"{detector} {_F1_TARGET.judge(score.value, '.0%')}"
            for detector, score in scores.items()
            if group == "overall" and detector in _TARGETED and score
        ]
        title = SETS[group].title if group in SETS else "RAGTruth overall"
        cells = [report.show(score, ".1%") for score in scores.values()]
        rows.append([title, *cells, _GPT_4[group], "; ".join(judged)])
    note = (
        f"At one threshold per detector, chosen for F1 on {len(results[BASELINE][_FIT]):,} of"
        f" {FIT.title}. Overall F1 also rewards telling the tasks apart, so judge by the tasks."
    )
    header = ["Set", *results, "Prompted GPT-4, published", "Aim"]
    return report.section("Example-level F1", note, header, rows)


def _unchecked(results: Run) -> str:
    rows = []
    for detector, by_set in results.items():
        for name, members in by_set.items():
            unchecked = [(r.verdict.cause, r.case) for r in members if r.verdict and r.unchecked]
            faulty = Counter(cause for cause, case in unchecked if case.faulty)
            for cause, count in Counter(cause for cause, _ in unchecked).items():
                counts = [f"{count:,} of {len(members):,}", f"{faulty[cause]:,}"]
                rows.append([detector, SETS.get(name, FIT).title, *counts, cause or "not given"])
    if not rows:
        return "No answer went unchecked."
    note = (
        "These never count as caught faults. Where the guard flagged a good one, it counts as a"
        " false alarm, as it would for a user. Those without a risk are left out of AUC and"
        " calibration."
    )
    header = ["Scorer", "Set", "Unchecked", "Faulty among them", "Cause"]
    return report.section("Unchecked answers", note, header, rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.new_parser("accuracy", __doc__)
    parser.add_argument(
        "--scorer",
        nargs="*",
        action="extend",
        metavar="NAME",
        help="what Guard(inline=...) takes, or module:object, whose verdicts are not cached"
        " (default: quick and local; with no name, only the baseline)",
    )
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--limit", type=report.positive, help="answers per set, a seeded sample")
    parser.add_argument("--workers", type=report.positive, default=1, help="processes that check")
    args = parser.parse_args(argv)
    scorers = _TARGETED if args.scorer is None else args.scorer

    def measure() -> Iterator[str]:
        if args.limit:
            yield f"**A sample of at most {args.limit:,} answers per set.**"
        if changed := verdicts.ambient_settings():
            yield f"**Not the shipped settings: {', '.join(changed)} changed.**"
        yield from sections(run(args.data_dir, scorers, args.sets, args.limit, args.workers))

    report.publish(parser, measure)


if __name__ == "__main__":
    main()
