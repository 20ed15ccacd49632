"""import-linter keeps the layers in order; this keeps each one's modules to itself."""

import ast
import importlib
import inspect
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
    assert not [each for each in crossings if is_private(each[1])]


def is_private(name):
    """Whether it is, or lies in, a file inside a layer, and not among a package's exports."""
    _, layer, *rest = name.split(".")
    if layer == "kinds":
        return any(part.startswith("_") for part in rest)
    found = importlib.import_module(f"controllerkit.{layer}")
    for part in rest:
        if any(Path(folder, part).is_dir() for folder in getattr(found, "__path__", ())):
            importlib.import_module(f"{found.__name__}.{part}")
        found = getattr(found, part, ast)
        if inspect.ismodule(found) and not hasattr(found, "__path__"):
            return True
    return False


def test_an_inner_module_is_private_however_it_is_imported():
    assert is_private("controllerkit.apply.engine.apply")
    assert is_private("controllerkit.apply.engine")
    assert not is_private("controllerkit.apply.Desired")
