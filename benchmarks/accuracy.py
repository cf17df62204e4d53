"""Print how well each scorer detects unsupported answers, beside a baseline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks import figures, report, stats, verdicts
from benchmarks.cases import EVERYDAY, FIT, RAGTRUTH, SETS, load
from benchmarks.figures import Figure, Result

BASELINE = "word count"
_FIT = "fit"
_KEYLESS = ("quick", "local")

Run = dict[str, dict[str, list[Result]]]
"""Results by detector, then by set."""


class Measure(NamedTuple):
    title: str
    figure: Figure
    style: str


WITHHELD = Measure("faults withheld", figures.withheld, ".1%")
SERVED = Measure("faults flagged, and served", figures.flagged_and_served, ".1%")
RECALL = Measure("faults flagged or withheld", figures.recall, ".1%")
MISTAKEN = Measure("faulty answers called supported", figures.called_supported, ".1%")
CONFIRMED = Measure("good answers' claims called supported", figures.good_claims_supported, ".1%")
COVERAGE = Measure("coverage", figures.coverage, ".1%")
PRECISION = Measure("precision", figures.precision, ".1%")
FLAGGED = Measure("good answers flagged or blocked", figures.good_flagged, ".1%")
BLOCKED = Measure("good answers blocked", figures.good_blocked, ".1%")
ABSTENTIONS = Measure("abstentions recognised", figures.abstentions, ".1%")
AUC = Measure("ROC AUC", figures.auc, ".3f")
SPAN_F1 = Measure("span F1", figures.span_f1, ".1%")
CALIBRATION = Measure("calibration error", figures.calibration_error, ".3f")

# Prompted GPT-4-turbo on RAGTruth's test split, as listed in arXiv 2502.17125.
_GPT_4 = {"qa": "45.6%", "summary": "47.6%", "data2text": "78.3%", "overall": "63.4%"}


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
    exchanges = [
        case.conversation or case.exchange for members in cases.values() for case in members
    ]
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
    yield _sizes(results, sets)
    note = (
        "At the shipped thresholds. The baseline flags above the count that 95% of good answers"
        f" stay under: those of the fitted-on everyday set for such sets, else {FIT.title}."
    )
    actions = (WITHHELD, SERVED, RECALL, BLOCKED, FLAGGED, PRECISION)
    yield _table("What is served", note, results, sets, actions)
    note = "Coverage is the share of all the set's claims that were decided."
    yield _table("What is decided", note, results, sets, (COVERAGE, CONFIRMED, MISTAKEN))
    note = "Abstentions and answers without claims have no risk, and rank lowest."
    yield _table("Ranking", note, results, sets, [AUC])
    if everyday:
        note = "Of the answers that are labelled as declining to answer."
        yield _table("Abstentions", note, results, everyday, [ABSTENTIONS])
        yield _languages(results, everyday)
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
    rows = [
        [
            SETS[name].title,
            measure.title,
            *(report.show(measure.figure(each[name]), measure.style) for each in results.values()),
        ]
        for name in sets
        for measure in measures
    ]
    return report.section(title, note, ["Set", "Figure", *results], rows)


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
    rows = [["Threshold", *chosen, ""]]
    for group, names in groups.items():
        scores = {
            detector: figures.example_f1(
                [r for n in names for r in by_set[n]], thresholds[detector]
            )
            for detector, by_set in results.items()
        }
        title = SETS[group].title if group in SETS else "RAGTruth overall"
        cells = [report.show(score, ".1%") for score in scores.values()]
        rows.append([title, *cells, _GPT_4[group]])
    note = (
        f"At one threshold per detector, chosen for F1 on {len(results[BASELINE][_FIT]):,} of"
        f" {FIT.title}. Overall F1 also rewards telling the tasks apart, so judge by the tasks."
    )
    header = ["Set", *results, "Prompted GPT-4, published"]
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
    scorers = _KEYLESS if args.scorer is None else args.scorer

    def measure() -> Iterator[str]:
        if args.limit:
            yield f"**A sample of at most {args.limit:,} answers per set.**"
        if changed := verdicts.ambient_settings():
            yield f"**Not the shipped settings: {', '.join(changed)} changed.**"
        yield from sections(run(args.data_dir, scorers, args.sets, args.limit, args.workers))

    report.publish(parser, measure)


if __name__ == "__main__":
    main()
