"""The examples, with the default guard."""

import runpy
from pathlib import Path

from fastapi.testclient import TestClient

ROOT = Path(__file__).parents[2]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_the_server():
    names = example("fastapi_stream")
    with TestClient(names["app"]) as client:
        response = client.get("/ask", params={"question": "What about refunds and shipping"})
        record = names["guard"].get(response.headers["X-Answer-Id"])
    assert response.text.startswith("The refund window is 30 days.") and "12" not in response.text
    assert (record.served, record.text) == ("partial", response.text)


def test_the_overhead_benchmark(capsys):
    runpy.run_path(str(ROOT / "benchmarks" / "overhead.py"))["main"](["--rounds", "2"])
    rows = [line for line in capsys.readouterr().out.splitlines() if "invoke" in line]
    assert len(rows) == 4 and all("≤ 1.00" in row for row in rows)
