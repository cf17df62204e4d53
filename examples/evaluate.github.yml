# Fails a pull request whose answers got worse. Copy it to .github/workflows/evaluate.yml.
#
# It expects that your requirements install rag-guard, and that you have:
#   eval/answer.py       your own script: it puts eval/questions.jsonl to your application, and
#                        writes each row again with its answer and contexts
#   eval/baseline.jsonl  from: rag-guard eval answers.jsonl --save eval/baseline.jsonl
#
# It also fails where the scorer leaves so many claims undecided that it cannot tell. The default
# scorer often does on reworded answers: then add a deeper --scorer, here and for the baseline.
name: evaluate

on:
  pull_request:

permissions:
  contents: read

jobs:
  evaluate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - run: python eval/answer.py eval/questions.jsonl > answers.jsonl
      - run: >-
          rag-guard eval answers.jsonl
          --baseline eval/baseline.jsonl
          --fail-over hallucination_rate=0.1
          --junit reports/junit.xml
          --html reports/report.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: evaluation
          path: reports/
