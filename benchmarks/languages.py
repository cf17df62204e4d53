"""Print how well scorers detect faults outside English, and across languages."""

from __future__ import annotations

import gzip
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, permutations
from pathlib import Path
from typing import Any

from benchmarks import accuracy, figures, report, stats, verdicts
from benchmarks.cases import SETS, BenchmarkError, Case, load
from benchmarks.figures import Result
from rag_guard import Guard
from rag_guard.scorers.text import sentences
from rag_guard.types.exchange import Exchange, Passage
from training.datasets import load_fit, masked

MODEL = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli@8adb042d524ecd5c26d3e3ba0e3fbcf7e2d0864c"
_LANGUAGES = ("en", "de", "es", "zh")
_KINDS = ("good", "swapped", "good", "elsewhere")
_MEASURES = (
    *(accuracy.AUC, accuracy.RECALL, accuracy.WITHHELD, accuracy.FLAGGED, accuracy.BLOCKED),
    *(accuracy.CONFIRMED, accuracy.MISTAKEN),
)
_NOTE = (
    "At the shipped thresholds, with 95% intervals from resamples of whole sources. The gain is"
    " over the first scorer, on the same resamples. JHARS is among the sets that `quick` was"
    " fitted on. XQuAD's cases are made by a program: see `across_languages`."
)


def across_languages(data_dir: Path, count: int) -> list[Case]:
    """Answers in one of XQuAD's languages, whose source is the same paragraph in another.

    A good answer is the sentence that answers a question. In a faulty one, its answer is swapped
    for that of another question, or it is a sentence of another paragraph of the same article.
    """
    passages = {each: {r["id"]: r for r in _xquad(data_dir, "corpus", each)} for each in _LANGUAGES}
    questions: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for language in _LANGUAGES:
        for row in _xquad(data_dir, "questions", language):
            questions[language, row["passage_id"]].append(row)
    chance, pairs = random.Random(0), list(permutations(_LANGUAGES, 2))
    ids, cases = chance.sample(sorted(passages["en"]), len(passages["en"])), list[Case]()
    for id, kind in zip(ids, cycle(_KINDS)):
        source, language = chance.choice(pairs)
        own, title = passages[language], passages["en"][id]["title"]
        others = [other for other, row in passages["en"].items() if row["title"] == title]
        taken = chance.choice([o for o in others if o != id]) if kind == "elsewhere" else id
        asked = chance.choice(questions[language, taken])
        text, right = own[taken]["text"], asked["answers"][0]
        answer = next((text[a:b] for a, b in sentences(text) if right in text[a:b]), "")
        if kind == "swapped":
            wrong = [
                other
                for other in (row["answers"][0] for row in questions[language, id])
                if other not in answer and other[0].isdigit() == right[0].isdigit()
            ]
            answer = answer.replace(right, chance.choice(wrong), 1) if wrong else ""
        if answer:
            contexts = (Passage(text=passages[source][id]["text"]),)
            exchange = Exchange(question=asked["question"], answer=answer, contexts=contexts)
            cases.append(Case(title, exchange, kind != "good", language=language))
    return cases[:count]


def _xquad(data_dir: Path, part: str, language: str) -> list[dict[str, Any]]:
    path = data_dir / "corpus" / f"xquad-{part}-{language}.jsonl.gz"
    try:
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]
    except OSError as error:
        raise BenchmarkError(f"cannot read {path}: {error}") from None


def japanese(data_dir: Path, count: int) -> list[Case]:
    """As many faulty answers as good ones, without the parts that nobody checked."""
    cases = [masked(case) for case in load_fit(data_dir, "jhars")]
    random.Random(0).shuffle(cases)
    halves = ([c for c in cases if c.bad == bad][: count // 2] for bad in (True, False))
    return [Case(c.group, c.exchange, c.bad, language="ja") for half in halves for c in half]


def sets(data_dir: Path, limit: int) -> dict[str, list[Case]]:
    def foreign(name: str) -> list[Case]:
        return [case for case in load(SETS[name], data_dir) if case.language != "en"][:limit]

    return {
        "Across languages, XQuAD": across_languages(data_dir, limit),
        "Everyday, held out, not English": foreign("held-out"),
        "Assistants, not English": foreign("langchain"),
        "JHARS, Japanese": japanese(data_dir, limit // 4),
    }


def run(scorer: str, named: dict[str, list[Case]]) -> dict[str, tuple[list[Result], list[float]]]:
    """By set, each answer's result and seconds."""
    found: dict[str, tuple[list[Result], list[float]]] = {name: ([], []) for name in named}
    with Guard(inline=scorer, store=False, deadline=verdicts.DEADLINE) as guard:
        for name, cases in named.items():
            results, seconds = found[name]
            for case in cases:
                started = time.process_time()
                verdict = verdicts.check(guard, case.conversation or case.exchange)
                seconds.append(time.process_time() - started)
                results.append(Result.of(case, verdict))
    return found


def sections(scorers: Sequence[str], named: dict[str, list[Case]]) -> Iterator[str]:
    runs = [run(scorer, named) for scorer in scorers]
    yield _NOTE
    for name, cases in named.items():
        results = [each[name][0] for each in runs]
        rows = [
            [measure.title, *(report.show(measure.figure(r), measure.style) for r in results)]
            for measure in _MEASURES
        ]
        gains = (report.show(_gain(results[0], each), ".3f") for each in results[1:])
        rows.insert(1, ["gain in AUC", report.NOT_MEASURED, *gains])
        times = (f"{statistics.median(each[name][1]):.3f} s" for each in runs)
        rows.append(["processor time, median", *times])
        rows.append(["unchecked", *(str(sum(r.unchecked for r in each)) for each in results)])
        size = f"{len(cases)} answers, of which {sum(case.faulty for case in cases)} are faulty."
        yield report.section(name, size, ["Figure", *scorers], rows)


def _gain(before: figures.Results, after: figures.Results) -> stats.Estimate | None:
    both = [(a, b) for a, b in zip(before, after, strict=True) if None not in (a.rank, b.rank)]
    if not both:
        return None
    weights = stats.resample([a.case.source for a, _ in both])
    ranks = [a.rank for a, _ in both], [b.rank for _, b in both]
    return stats.auc_gain(weights, [a.case.faulty for a, _ in both], *ranks)


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.new_parser("languages", __doc__)
    parser.add_argument(
        "--scorer", action="append", metavar="NAME", help=f"default: quick and hf:{MODEL}"
    )
    parser.add_argument(
        "--limit", type=report.positive, default=120, help="answers per set; a quarter for JHARS"
    )
    args = parser.parse_args(argv)

    def measure() -> Iterator[str]:
        if changed := verdicts.ambient_settings():
            yield f"**Not the shipped settings: {', '.join(changed)} changed.**"
        scorers = args.scorer or ["quick", f"hf:{MODEL}"]
        yield from sections(scorers, sets(args.data_dir, max(args.limit, 8)))

    report.publish(parser, measure)


if __name__ == "__main__":
    main()
