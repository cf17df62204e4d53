"""How well the keyless relevance metrics agree with XQuAD's own pairs of question and passage."""

from __future__ import annotations

import gzip
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import report, stats
from benchmarks.cases import BenchmarkError
from rag_guard import RELEVANT, evaluate

LANGUAGES = ("en", "de", "es", "zh")

Data = dict[str, Any]


def load(folder: Path, language: str) -> tuple[dict[str, Data], list[Data]]:
    """Passages by id, and questions, of every second title. `RELEVANT` is chosen on the others."""

    def rows(kind: str) -> list[Data]:
        path = folder / "corpus" / f"xquad-{kind}-{language}.jsonl.gz"
        if not path.exists():
            raise BenchmarkError(f"{path} is missing")
        with gzip.open(path, "rt", encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    every = rows("corpus")
    titles = sorted({passage["title"] for passage in every})[1::2]
    passages = {passage["id"]: passage for passage in every if passage["title"] in titles}
    return passages, [asked for asked in rows("questions") if asked["passage_id"] in passages]


def scores(rows: Sequence[Data], metric: str) -> list[float | None]:
    return [result.scores.get(metric) for result in evaluate(rows, [metric], scorer="quick")]


def measure(folder: Path, language: str, limit: int | None) -> tuple[list[str], list[str]]:
    """One row of each table."""
    passages, questions = load(folder, language)
    draw = random.Random(0)
    titled = [(asked, passages[asked["passage_id"]]["title"]) for asked in questions]
    # Each question, one about another passage of its article, and one about another article.
    triples = [
        (
            asked,
            draw.choice(
                [q for q, t in titled if t == title and q["passage_id"] != asked["passage_id"]]
            ),
            draw.choice([q for q, t in titled if t != title]),
        )
        for asked, title in titled[:limit]
    ]
    titles = [title for _, title in titled[:limit]]

    def text(asked: Data) -> str:
        return str(passages[asked["passage_id"]]["text"])

    found = [language, str(len(triples))]
    answered = list(found)
    relevancy = []
    for kind in range(3):
        pairs = [(triple[0], triple[kind]) for triple in triples]
        rows = [{"question": q["question"], "contexts": [text(other)]} for q, other in pairs]
        found.append(_share(titles, scores(rows, "context_precision"), 1))
        # A wrong answer is supported too: it answers another question, from a passage at hand.
        rows = [
            {
                "question": q["question"],
                "answer": other["answers"][0],
                "contexts": list(dict.fromkeys([text(q), text(other)])),
            }
            for q, other in pairs
        ]
        relevancy.append(scores(rows, "answer_relevancy"))
    for each in relevancy:
        measured = [score for score in each if score is not None]
        answered.append(f"{sum(measured) / len(measured):.2f}")
    answered += [_auc(titles, relevancy[0], wrong) for wrong in relevancy[1:]]
    unscored = sum(score is None for each in relevancy for score in each) / (3 * len(triples))
    return found, [*answered, f"{unscored:.1%}"]


def _share(titles: list[str], values: list[float | None], least: float) -> str:
    above = [value is not None and value >= least for value in values]
    measured = [value is not None for value in values]
    return report.show(stats.ratio(stats.resample(titles), above, measured), ".0%")


def _auc(titles: list[str], right: list[float | None], wrong: list[float | None]) -> str:
    labelled = [
        (title, label, score)
        for label, values in ((1, right), (0, wrong))
        for title, score in zip(titles, values, strict=True)
        if score is not None
    ]
    sources, labels, values = zip(*labelled, strict=True)
    return report.show(stats.auc(stats.resample(sources), labels, values), ".2f")


def sections(folder: Path, languages: Sequence[str], limit: int | None) -> Iterator[str]:
    found, answered = zip(*(measure(folder, each, limit) for each in languages), strict=True)
    start = ("Language", "Questions")
    yield report.section(
        "context_precision",
        f"Passages that count as relevant (from {RELEVANT}). Intervals resample whole articles.",
        (*start, "Its own passage", "Another of its article", "One of another article"),
        found,
    )
    yield report.section(
        "answer_relevancy",
        "The mean for the right answer, and for answers to questions about other passages.",
        (*start, "Right", "Same article", "Other article", "AUC, same", "AUC, other", "Unscored"),
        answered,
    )


def main() -> None:
    parser = report.new_parser("retrieval", __doc__)
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES, default=LANGUAGES)
    parser.add_argument("--limit", type=report.positive, help="questions per language")
    arguments = parser.parse_args()
    report.publish(
        parser, lambda: sections(arguments.data_dir, arguments.languages, arguments.limit)
    )


if __name__ == "__main__":
    main()
