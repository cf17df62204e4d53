"""What holds for the project as a whole: its demo, its wheel and its imports."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import rag_guard
from rag_guard import integration

ROOT = Path(__file__).parent.parent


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


def test_integrations_use_only_public_names():
    public = {"rag_guard": rag_guard.__all__, "rag_guard.integration": integration.__all__}
    for path in (ROOT / "integrations").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "rag_guard":
                assert {name.name for name in node.names} <= set(public[node.module]), path


def type_names(path):
    for node in ast.parse(path.read_text()).body:
        match node:
            case ast.Assign(value=ast.Call(func=ast.Name(id="TypeVar" | "ParamSpec"))):
                pass
            case (
                ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ) if name[0].isupper() and not name.isupper():
                yield name


def test_no_two_types_share_a_name():
    places = defaultdict(list)
    for path in [*(ROOT / "rag_guard").rglob("*.py"), *(ROOT / "integrations").rglob("*.py")]:
        for name in set(type_names(path)):
            places[name].append(path.relative_to(ROOT).as_posix())
    # Each framework's users expect this name.
    assert len(places.pop("GuardCallbackHandler")) == 2
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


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
