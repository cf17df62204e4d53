"""`make docs`: writes reference.md from the docstrings, the settings and the commands' help.

Everything is found and named by its public path, so moving a private module changes nothing.
"""

from __future__ import annotations

import ast
import inspect
import sys
import types
import typing
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import typer.main
from pydantic import BaseModel, InstanceOf
from pydantic.fields import FieldInfo

import rag_guard
from rag_guard import AsyncGuardedStream, Guard, GuardedStream
from rag_guard.cli.app import app
from rag_guard.settings import Settings

PAGE = Path(__file__).with_name("reference.md")
MODULES = (
    "rag_guard",
    "rag_guard.evaluation",
    "rag_guard.integration",
    "rag_guard.testing",
    "rag_guard.web",
    "rag_guard_langchain",
    "rag_guard_llamaindex",
    "rag_guard_langfuse",
    "rag_guard_langsmith",
    "rag_guard_otel",
)
_HEAD = """\
# Reference

`make docs` generates this page from the code, so make changes in the docstrings.

It lists the [settings](#settings), the [commands](#commands) and the public names of {modules}.

## Settings

Give a setting as a keyword argument of `Guard`, as a variable such as `RAG_GUARD_ON_BLOCK`, or in
[`rag_guard.toml`](production.md#settings).
"""
_WIDTH = 100


def reference() -> str:
    links = ", ".join(f"[`{name}`](#{name.replace('.', '')})" for name in MODULES)
    parts = [_HEAD.format(modules=links), _fields(Settings, "Setting"), "## Commands"]
    parts += _commands(typer.main.get_command(app), "rag-guard")
    for module in map(import_module, MODULES):
        parts += [f"## {module.__name__}", inspect.getdoc(module) or ""]
        for name in module.__all__:
            parts += _entry(module, name)
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def doc_of(module: types.ModuleType, name: str) -> str:
    """The description of an exported name. An inherited docstring does not count."""
    value = getattr(module, name)
    if inspect.isclass(value) or inspect.isroutine(value):
        return inspect.cleandoc(value.__doc__ or "")
    ours = (each for key, each in list(sys.modules.items()) if key.startswith("rag_guard"))
    found = (attribute_docs(each).get(name) for each in ours if vars(each).get(name) is value)
    return next(filter(None, found), "")


@cache
def attribute_docs(owner: Any) -> dict[str, str]:
    """The strings under the assignments of a module, or of a class and its bases."""
    docs = {}
    for each in reversed(_our_bases(owner)) if inspect.isclass(owner) else [owner]:
        tree: Any = ast.parse(inspect.getsource(each))
        for node, below in pairwise(tree.body[0].body if inspect.isclass(each) else tree.body):
            match node, below:
                case (
                    ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign([ast.Name(id=name)]),
                    ast.Expr(ast.Constant(str(text))),
                ):
                    docs[name] = inspect.cleandoc(text)
    return docs


def _our_bases(cls: type) -> list[type]:
    return [each for each in cls.__mro__ if each.__module__.startswith("rag_guard")]


def _entry(module: types.ModuleType, name: str) -> Iterator[str]:
    value = getattr(module, name)
    yield f"### `{module.__name__}.{name}`"
    if module is not rag_guard and name in rag_guard.__all__ and getattr(rag_guard, name) is value:
        yield f"The same as [`rag_guard.{name}`](#rag_guard{name.lower()})."
        return
    if inspect.isroutine(value):
        yield _signature(name, value)
    elif inspect.isclass(value) and _has_own_constructor(value):
        yield _signature(name, value.__init__)
    yield doc_of(module, name)
    if inspect.isclass(value):
        yield _fields(value, "Field")
        yield from _members(name, value)
    if value is Guard:
        with Guard(store=False) as guard:
            yield from _members("Guard.queue", type(guard.queue))


def _has_own_constructor(cls: Any) -> bool:
    if cls in (GuardedStream, AsyncGuardedStream):  # Only the guard makes these.
        return False
    return getattr(cls.__init__, "__module__", "").startswith("rag_guard")


def _members(path: str, cls: type) -> Iterator[str]:
    """Methods and properties with a docstring. The others are a framework's, or internal."""
    members = {k: v for base in reversed(_our_bases(cls)) for k, v in vars(base).items()}
    for name, member in members.items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        function = getattr(function, "func", function)  # That of a cached_property.
        ours = inspect.isfunction(function) and function.__module__.startswith("rag_guard")
        if name.startswith("_") or not ours or not function.__doc__:
            continue
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield _signature(f"{path}.{name}", function)
        else:
            yield f"```python\n{path}.{name}: {_hint(function, 'return')}\n```"
        yield inspect.cleandoc(function.__doc__)


def _fields(cls: Any, title: str) -> str:
    docs = attribute_docs(cls)
    if issubclass(cls, Enum):
        rows = [(f'`"{each.value}"`', docs.get(each.name, "")) for each in cls]
        return _table(("Value", "Meaning"), rows)
    if issubclass(cls, BaseModel):
        return _table(
            (title, "Type", "Default", "Meaning"),
            [
                (f"`{name}`", f"`{_type(field.annotation)}`", _default(field), docs.get(name, ""))
                for name, field in cls.model_fields.items()
                if any(name in inspect.get_annotations(base) for base in _our_bases(cls))
            ],
        )
    is_record = typing.is_typeddict(cls) or issubclass(cls, tuple)
    hints = typing.get_type_hints(cls) if is_record else {}
    rows = [(f"`{name}`", f"`{_type(hint)}`", docs.get(name, "")) for name, hint in hints.items()]
    return _table((title, "Type", "Meaning"), rows)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, dict) and value:
        return ", ".join(f"`{key}`" for key in value)
    return f"`{type(value).__name__}()`" if isinstance(value, BaseModel) else f"`{_value(value)}`"


def _value(value: Any) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    if value is ...:
        return "..."
    return f"{value:.4g}" if isinstance(value, float) else repr(value)


def _signature(name: str, function: Any) -> str:
    function = inspect.unwrap(function)
    shown: list[str] = []
    for each in inspect.signature(function).parameters.values():
        if each.name in ("self", "cls"):
            continue
        if each.kind == each.KEYWORD_ONLY and not any(text[0] == "*" for text in shown):
            shown.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f" = {_value(each.default)}"
        shown.append(f"{stars}{each.name}: {_hint(function, each.name)}{default}")
    start = "async " * inspect.iscoroutinefunction(function) + name
    end = "" if function.__name__ == "__init__" else f" -> {_hint(function, 'return')}"
    text = f"{start}({', '.join(shown)}){end}"
    if len(text) > _WIDTH:
        text = f"{start}(\n" + "".join(f"    {each},\n" for each in shown) + f"){end}"
    return f"```python\n{text}\n```"


def _hint(function: Any, name: str) -> str:
    """An annotation with its aliases spelled out, since those are private."""
    written = function.__annotations__.get(name, Any)
    alone = types.SimpleNamespace(__annotations__={name: written})
    try:
        return _type(typing.get_type_hints(alone, function.__globals__)[name])
    except NameError:  # It is imported only for the type checker.
        return str(written)


def _type(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Annotated, InstanceOf):
        return _type(arguments[0])
    if origin is Literal:
        return " | ".join(map(_value, arguments))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(dict.fromkeys(map(_type, arguments)))
    if origin:
        return f"{_type(origin)}[{', '.join(map(_type, arguments))}]"
    if isinstance(hint, list):
        return f"[{', '.join(map(_type, hint))}]"
    special = {types.NoneType: "None", ...: "..."}
    return special.get(hint) or getattr(hint, "__name__", None) or str(hint)


def _commands(command: Any, path: str) -> Iterator[str]:
    yield f"### `{path}`"
    yield inspect.cleandoc(command.help or "")
    rows = []
    for each in command.params:
        if not getattr(each, "hidden", False):
            is_option = each.param_type_name == "option"
            names = [*each.opts, *each.secondary_opts] if is_option else [each.name.upper()]
            unset = each.default is None or each.default is False
            default = "required" if each.required else "" if unset else f"`{each.default}`"
            rows.append((", ".join(f"`{name}`" for name in names), default, each.help or ""))
    yield _table(("Argument", "Default", "Meaning"), rows)
    for name, below in getattr(command, "commands", {}).items():
        yield from _commands(below, f"{path} {name}")


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |"

    body = list(map(line, rows))
    return "\n".join([line(head), "|---" * len(head) + "|", *body]) if body else ""


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
