"""The docstrings below a class's fields. Python keeps none, so they are read from its source."""

import ast
import functools
import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any


def field_docstrings(cls: type[Any]) -> dict[str, str]:
    """By field name, inherited ones too. A class without source has none."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        if base.__module__.partition(".")[0] in (
            "builtins",
            "controllerkit",
            "msgspec",
            "pydantic",
        ):
            continue
        try:
            candidates = _classes(inspect.getsource(sys.modules[base.__module__]))
        except (KeyError, OSError, TypeError, SyntaxError):
            continue
        names = inspect.get_annotations(base).keys()
        for fields in candidates.get(base.__qualname__, ()):
            if fields.keys() == names:  # A name may be defined twice.
                found |= {name: text for name, text in fields.items() if text}
    return found


@functools.lru_cache(maxsize=16)
def _classes(source: str) -> dict[str, list[dict[str, str]]]:
    """The fields of a module's classes. `getsource` of each would parse the module each time."""
    found = defaultdict(list)
    for name, node in _definitions(ast.parse(source), ""):
        fields = {}
        for statement, following in itertools.pairwise([*node.body, None]):
            if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
                fields[statement.target.id] = _text(following)
        found[name].append(fields)
    return found


def _definitions(node: ast.AST, prefix: str) -> Iterator[tuple[str, ast.ClassDef]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield prefix + child.name, child
            yield from _definitions(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _definitions(child, f"{prefix}{child.name}.<locals>.")
        elif not isinstance(child, ast.expr):
            yield from _definitions(child, prefix)


def _text(statement: ast.stmt | None) -> str:
    match statement:
        case ast.Expr(ast.Constant(str(text))):
            return inspect.cleandoc(text).rstrip()
    return ""
