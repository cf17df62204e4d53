"""What holds for the project as a whole: its demo, its manual, its wheel and its imports."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import rag_guard
from rag_guard import integration
from rag_guard.cli.app import app
from rag_guard.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"(<!-- not run: .*-->\n)?```python\n((?:.*\n)*?)```")


def program_of(page):
    return "\n".join(code for skipped, code in _BLOCK.findall(page.read_text()) if not skipped)


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.model
def test_the_demo():
    shown = run(sys.executable, ROOT / "examples" / "demo.py")
    assert re.findall(r"guard: (\w+ \(\w+\))", shown) == [
        "PASS (supported)",
        "BLOCK (unsupported)",
        "PASS (abstained)",
        "PASS (supported)",
        "BLOCK (unsupported)",
    ]
    assert "says 60 days; passage 1 says 30 days" in shown
    assert (shown.count(", risk "), shown.count(" blocked ")) == (4, 2)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.model] * ('"local"' in program))
        for page in PAGES
        if (program := program_of(page))
    ],
)
def test_the_code_in_the_manual_runs(page):
    Path("page.py").write_text(program_of(page))
    run(sys.executable, "page.py")


def test_links_in_the_manual_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


def test_the_reference_lists_every_setting_and_command():
    listed = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(listed))) >= set(Settings.model_fields)
    reference = (ROOT / "docs/commands.md").read_text()
    assert [
        name for name in typer.main.get_command(app).commands if f"`{name}" not in reference
    ] == []


def test_integrations_use_only_public_names():
    public = {"rag_guard": rag_guard.__all__, "rag_guard.integration": integration.__all__}
    for path in (ROOT / "integrations").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "rag_guard":
                assert {name.name for name in node.names} <= set(public[node.module]), path


def test_a_wheel_checks_an_answer_away_from_the_checkout():
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()],
        cwd=ROOT,
        check=True,
    )
    run(sys.executable, "-m", "zipfile", "-e", next(Path().glob("*.whl")), ".")
    program = """
import rag_guard
verdict = rag_guard.Guard().check(answer="It takes 60 days.", contexts="It takes 30 days.")
print(verdict.action, verdict.stored, rag_guard.__file__)
"""
    assert run(sys.executable, "-c", program).startswith(f"block True {Path.cwd()}")
