"""Scores the code in an answer by reading it. Only the user's own test runner ever runs it.

The score is the mean of its parts, or 0 if the code does not parse. `apis` is the share of
third-party imports, calls and keywords that the passages or the question mention. `lint` and
`security` are 1 if ruff's F and B rules, or its S rules, find nothing. `tests` is the runner's
result.
"""

from __future__ import annotations

import ast
import builtins
import json
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from numbers import Real

from rag_guard.errors import needs_extra
from rag_guard.evaluation.metrics.case import Case, Scores, TestRunner, Unscored, share
from rag_guard.files.cells import plain

_FENCE = re.compile(
    r"^[ \t]*(`{3,}+|~{3,}+)[ \t]*+([\w+#-]*+)[^\n]*\n(.*?)(?:^[ \t]*\1|\Z)",
    re.DOTALL | re.MULTILINE,
)
_PYTHON = ("python", "python3", "py", "pycon")
_LOOKS_LIKE_PYTHON = re.compile(
    r"\s*(?:import \w|from [\w.]+ import |(?:async )?def \w+\(|class \w+[(:]"
    r"|@\w|[\w.]+\(|[\w.]+ = )"
)
_PROMPT = re.compile(r"^(?:>>>|\.\.\.) ?(.*)", re.MULTILINE)
_STANDARD = {*dir(builtins), *sys.stdlib_module_names}
_METHODS = {name for kind in (str, bytes, list, dict, set, int, float) for name in dir(kind)}
_METHODS |= {"read", "readline", "readlines", "write", "writelines", "close"}
# A snippet uses names that the text around it introduces, and `assert` is how it shows results.
_RULES = ("--select", "E9,F,B,S", "--ignore", "F821,F704,S101,B018")
_RUFF_SECONDS = 30


@cache
def ruff() -> str:
    with needs_extra("data"):
        from ruff.__main__ import find_ruff_bin
    return str(find_ruff_bin())


def code(case: Case) -> Scores:
    case.need("answer")
    exchange = case.exchange()
    python, other = _code_of(exchange.answer)
    runner = case.tools.test_runner
    if not python and not (other and runner):
        case.quickly()  # An abstention is named as one.
        raise Unscored("the answer has no Python code")
    parts: Scores = {}
    if python:
        parts = _read(case, python, [*exchange.passages, exchange.question])
    if runner and (passed := _tested(runner, python or other, case)) is not None:
        if not isinstance(passed, Real) or not 0 <= float(passed) <= 1:
            raise Unscored("the test runner returned no share between 0 and 1")
        parts["tests"] = float(passed)
    if not parts:
        raise Unscored("the answer has no Python code")
    return {"": share(list(parts.values())) if parts.get("parses", 1) else 0.0, **parts}


def _tested(runner: TestRunner, source: str, case: Case) -> object:
    try:
        return plain(runner(source, case.row))
    except (Exception, SystemExit) as error:
        raise Unscored(f"the test runner raised {type(error).__name__}", retryable=True) from None


def _code_of(answer: str) -> tuple[str, str]:
    """The Python blocks, and those in other languages."""
    blocks = [(name.lower(), textwrap.dedent(body)) for _, name, body in _FENCE.findall(answer)]
    python, other = [], []
    for name, body in blocks or [("", textwrap.dedent(answer))]:
        if body.startswith(">>>"):
            body = "\n".join(_PROMPT.findall(body)) + "\n"
        start = re.sub(r"\A(?:\s*#.*\n)+", "", body)
        if name in _PYTHON or (not name and _LOOKS_LIKE_PYTHON.match(start)):
            python.append(body)
        elif blocks:
            other.append(body)
    return "\n".join(python), "\n".join(other)


def _read(case: Case, source: str, texts: list[str]) -> Scores:
    try:
        tree = ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        said = f"line {error.lineno}: {error.msg}" if isinstance(error, SyntaxError) else "too deep"
        case.reasons.append(f"the code does not parse ({said})")
        return {"parses": 0.0}
    parts = {"parses": 1.0}
    if case.row.contexts is not None and (used := sorted(set(_apis(tree)))):
        documented = set(re.findall(r"\w+", "\n".join(texts)))
        parts["apis"] = share([name in documented for name in used])
        case.reasons += [f"{name} is in no passage" for name in used if name not in documented]
    findings = _findings(source)
    case.reasons += [f"{rule}: {message}" for rule, message in findings]
    security = [rule for rule, _ in findings if rule.startswith("S")]
    return parts | {"lint": float(len(findings) == len(security)), "security": float(not security)}


def _apis(tree: ast.Module) -> Iterator[str]:
    """The imports, calls and keywords that are neither Python's nor the code's own."""
    nodes = list(ast.walk(tree))
    own, standard, imported = set[str](), set(_STANDARD), set[str]()
    for node in nodes:
        match node:
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                for alias in names:
                    path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".*")
                    bound = alias.asname or alias.name.partition(".")[0]
                    if path.partition(".")[0] in sys.stdlib_module_names:
                        standard.add(bound)
                    else:
                        imported.add(bound)
                        yield from filter(None, path.split("."))
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                own.add(node.name)
            case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
                own.add(name)
    standard -= imported | own
    for node in nodes:  # What the standard library made has the standard library's methods.
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Call() as made)
                | ast.withitem(optional_vars=ast.Name(id=name), context_expr=made)
            ) if _root(made) in standard:
                standard.add(name)
    for call in nodes:
        if not isinstance(call, ast.Call) or _root(call) in standard:
            continue
        match call.func:
            case ast.Name(id=name) if name in imported:
                pass
            case ast.Name(id=name) if name not in own:
                yield name
            case ast.Attribute(attr=name) if name not in own | _METHODS or _root(call) in imported:
                yield name
            case _:
                continue
        yield from (keyword.arg for keyword in call.keywords if keyword.arg)


def _root(node: ast.expr) -> str | None:
    """The name at the start of `a.b(c).d`."""
    while isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _findings(source: str) -> list[tuple[str, str]]:
    # Isolated, so that neither the project's settings nor the answer's own comments hide a finding.
    command = [ruff(), "check", "--isolated", "--no-cache", "--ignore-noqa", "--exit-zero", *_RULES]
    command += ["--output-format=json", "--stdin-filename=answer.py", "-"]
    version = f"--target-version=py3{min(sys.version_info.minor, 12)}"
    done = subprocess.run(
        [*command, version], input=source.encode(), capture_output=True, timeout=_RUFF_SECONDS
    )
    if done.returncode:
        raise Unscored("ruff failed")
    return [(found["code"] or "E999", found["message"]) for found in json.loads(done.stdout)]
