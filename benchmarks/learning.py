"""Print what `rag-guard learn` gains for a user whose traffic is one of the labelled sets."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, closing

import numpy as np

from benchmarks import report, runners, stats
from benchmarks.cases import SETS, Case, load
from rag_guard.check.pipeline import Checker
from rag_guard.check.request import Request
from rag_guard.review.learning import fit
from rag_guard.review.learning.labels import Labelled, conversations
from rag_guard.review.learning.study import caught, judge_calls
from rag_guard.settings import Settings
from rag_guard.store.ledger import memory_ledger
from rag_guard.types.record import ClaimLabel

LABELS = 300
_SETS = ("mtrag", "qa", "summary", "data2text", "langchain")
_RECALLS = (0.8, 0.9)
_FALSE_FLAGS = 0.05
_HEADER = [
    *("Set", "Answers", "AUC before", "AUC after", "Gain", "Caught before", "Caught after"),
    *("Applied", *(f"Judge calls saved at {recall:.0%} recall" for recall in _RECALLS)),
    "Control: AUC of length",
]
_NOTE = (
    "Each risk comes from a fit on at most {labels} labels of other conversations, in {folds}"
    " folds. The labels include the faulty spans where a set has them. Faults are caught at"
    " {flags:.0%} false flags. The judge reads the riskiest answers, until it has seen that share"
    " of the faults. The control ranks by length alone, in the better direction. Brackets hold 95%"
    " intervals from resamples of whole conversations."
)


def labelled(case: Case) -> Labelled:
    exchange = case.exchange
    options = {"history": exchange.history}
    request = Request.parse(exchange.question, exchange.answer, exchange.contexts, options)
    claims = [ClaimLabel(start=start, end=end, grounded=False) for start, end in case.spans]
    claims += [ClaimLabel(start=0, end=len(exchange.answer), grounded=True)] if claims else []
    return Labelled(request, not case.faulty, "file", 1, case.source, claims)


def row(cases: Sequence[Case], checker: Checker, most: int) -> list[str]:
    pairs = [(each, e) for each in map(labelled, cases) if (e := fit.example(each, checker))]
    examples, groups = [e for _, e in pairs], conversations([each for each, _ in pairs])
    faulty = np.array([not each.grounded for each, _ in pairs])
    before = np.array([each.answer.risk for each in examples])
    block_at = checker.policy.thresholds(checker.inline.last).block_at
    after = fit.held_out(examples, groups, block_at, most)

    weights = stats.resample(list(map(str, groups)))
    gain = stats.auc_gain(weights, faulty, before, after)
    old, new = (caught(risks, faulty, weights[0], _FALSE_FLAGS) for risks in (before, after))
    calls = (
        [np.array([judge_calls(r, faulty, w, recall) for w in weights]) for r in (before, after)]
        for recall in _RECALLS
    )
    length = stats.auc(weights, faulty, [len(each.request.answer) for each, _ in pairs])
    return [
        f"{len(pairs):,}",
        *(report.show(stats.auc(weights, faulty, risks), ".3f") for risks in (before, after)),
        report.show(gain, ".3f"),
        *(f"{share:.1%}" for share in (old, new)),
        "yes" if gain and gain.low > 0 and new >= old else "no",
        *(report.show(stats.estimate(was - now, was), ".0%") for was, now in calls),
        f"{max(length.value, 1 - length.value):.3f}" if length else report.NOT_MEASURED,
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.new_parser("learning", __doc__)
    parser.add_argument("--scorer", default="quick", help="the inline tiers to build on")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=_SETS)
    parser.add_argument("--labels", type=report.positive, default=LABELS, help="for each fit")
    args = parser.parse_args(argv)

    def measure() -> Iterator[str]:
        cases = {name: load(SETS[name], args.data_dir) for name in args.sets}
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            runners.isolate(folder)
            settings = Settings.load().offline(args.scorer)
        with closing(Checker(settings, memory_ledger(settings))) as checker:
            rows = [
                [SETS[name].title.partition(", LangChain")[0], *row(members, checker, args.labels)]
                for name, members in cases.items()
            ]
        note = _NOTE.format(labels=args.labels, folds=fit.FOLDS, flags=_FALSE_FLAGS)
        yield report.section(f"Learning on top of {args.scorer}", note, _HEADER, rows)

    report.publish(parser, measure)


if __name__ == "__main__":
    main()
