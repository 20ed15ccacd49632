"""import-linter keeps the layers in order; this keeps each one's modules to itself."""

import ast
from pathlib import Path

import controllerkit

PACKAGE = Path(controllerkit.__file__).parent


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_layer_imports_what_is_private_to_another():
    crossings = [
        (str(file.relative_to(PACKAGE)), name)
        for file in PACKAGE.rglob("*.py")
        for name in imported_modules(file)
        if name.startswith("controllerkit.")
        and name.split(".")[1] != file.relative_to(PACKAGE).parts[0]
    ]
    assert len(crossings) > 100
    private = [each for each in crossings if any(p[0] == "_" for p in each[1].split(".")[2:])]
    assert not private
