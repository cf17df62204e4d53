"""Does stemming help a keyword retriever? Compares two settings of SQLite's BM25 on XQuAD.

    python examples/compare_retrievers.py FOLDER [--report report.html]

FOLDER holds xquad-corpus-en.jsonl.gz (id, title, text) and xquad-questions-en.jsonl.gz (id,
passage_id, question, answers), made from google-deepmind/xquad. No key is needed.
"""

import argparse
import gzip
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import rag_guard
from rag_guard.evaluation import compare

K = 3
RETRIEVED = 10
METRICS = ["hit_rate", "mrr", "ndcg"]
TOKENIZERS = {"whole-words": "unicode61", "stemmed": "porter unicode61"}
KINDS = re.compile(r"\b(?:what|who|when|where|which|why|how)\b")


def load(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def retrieve(passages, questions, tokenizer):
    """One row per question, with what the retriever found and what it should have found."""
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute(
            f"CREATE VIRTUAL TABLE p USING fts5(id UNINDEXED, text, tokenize='{tokenizer}')"
        )
        index.executemany("INSERT INTO p VALUES (:id, :text)", passages)
        for asked in questions:
            words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", asked["question"]))
            hits = index.execute(
                "SELECT id, text FROM p WHERE p MATCH ? ORDER BY rank LIMIT ?", (words, RETRIEVED)
            )
            kind = KINDS.search(asked["question"].lower())
            yield {
                "id": asked["id"],
                "question": asked["question"],
                "contexts": [{"id": id, "text": text} for id, text in hits],
                "relevant_ids": [asked["passage_id"]],
                "question word": kind[0] if kind else "other",
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--report", type=Path, default="report.html")
    parser.add_argument("--questions", type=int, help="use only the first ones")
    arguments = parser.parse_args()
    passages = load(arguments.folder / "xquad-corpus-en.jsonl.gz")
    questions = load(arguments.folder / "xquad-questions-en.jsonl.gz")[: arguments.questions]

    before, after = (
        rag_guard.evaluate(retrieve(passages, questions, tokenizer), METRICS, k=K, save=name)
        for name, tokenizer in TOKENIZERS.items()
    )
    comparison = compare(before, after)
    for name, change in comparison.differences.items():
        print(
            f"{name:<8} {change.a:.3f} -> {change.b:.3f}  "
            f"({change.low:+.3f} to {change.high:+.3f})  {change.outcome}"
        )
    after.to_html(arguments.report, by=["question word"], comparison=comparison)
    print(f"{comparison.worse_rows} rows got worse. See {arguments.report}")


if __name__ == "__main__":
    main()
