"""No package uses another's private attributes.

import-linter keeps the layers in order, and `test_layers.py` keeps their modules private.
"""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

import controllerkit

ROOT = Path(controllerkit.__file__).parents[1]
# The standard library documents these, despite their underscores.
DOCUMENTED = {
    "_asdict",
    "_exit",
    "_current_frames",
    "_field_defaults",
    "_fields",
    "_getframe",
    "_make",
    "_replace",
}


def parse(sources):
    """Each file's tree, by its path without `.py` and with dots for slashes."""
    return {path[:-3].replace("/", "."): ast.parse(text) for path, text in sources.items()}


@pytest.fixture(scope="module")
def package():
    files = sorted(ROOT.glob("controllerkit/**/*.py"))
    sources = {file.relative_to(ROOT).as_posix(): file.read_bytes() for file in files}
    # The plugin is part of the test kit. It lies outside only so that pytest loads it quickly.
    sources["controllerkit/testing/plugin.py"] = (ROOT / "controllerkit_pytest.py").read_bytes()
    assert len(sources) > 200
    return parse(sources)


def imports(module, tree):
    """`(local name, full name)` of each import, also inside functions and for type hints."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name, each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = module.split(".")[: -node.level] if node.level else []
            origin = ".".join(filter(None, [*above, node.module]))
            yield from ((each.asname or each.name, f"{origin}.{each.name}") for each in node.names)


def package_of(name):
    return ".".join(name.split(".")[:2])


def defined_names(tree):
    """What a file's classes and the file itself define, and what methods set on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) in ("self", "cls")
        ):
            yield node.attr


def attribute_uses(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                yield node.lineno, ast.unparse(owner), name
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr" | "hasattr"),
                args=[owner, ast.Constant(value=str(name)), *_],
            ):
                yield node.lineno, ast.unparse(owner), name


def foreign_values(module, tree):
    """Expressions that a file's annotations show to be of another package's class."""
    foreign = {
        local
        for local, name in imports(module, tree)
        if package_of(name) != package_of(module) and name.startswith("controllerkit.")
    }
    values = set(foreign)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
            written = ast.unparse(node.annotation).strip("'").removesuffix(" | None")
            if written.partition("[")[0] in foreign:
                values.add(node.arg if isinstance(node, ast.arg) else ast.unparse(node.target))
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            source = node.value.func if isinstance(node.value, ast.Call) else node.value
            if ast.unparse(source) in values:
                values.update(map(ast.unparse, node.targets))
    return values


def private_uses(trees):
    """Uses of a private name that the package does not define, or on a value that is not its."""
    defined = defaultdict(set)
    for module, tree in trees.items():
        defined[package_of(module)].update(defined_names(tree))
    for module, tree in trees.items():
        foreign = foreign_values(module, tree)
        for line, owner, name in attribute_uses(tree):
            is_private = name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED
            if is_private and (name not in defined[package_of(module)] or owner in foreign):
                yield f"{module}:{line} {owner}.{name}"


def test_no_package_uses_the_private_attributes_of_another(package):
    assert "\n".join(private_uses(package)) == ""


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("thing._theirs", 1),
        ("thing._theirs = 1", 1),
        ("getattr(thing, '_theirs')", 1),
        ("class Child(Theirs):\n    def read(self): return self._theirs", 1),
        ("def read(thing: 'Theirs | None'): return thing._both", 1),
        ("def keep(self, thing: Theirs):\n    self.kept = thing\n    self.kept._both", 1),
        ("def read(thing: Ours): return thing._both", 0),
    ],
)
def test_a_private_attribute_is_found_however_it_is_reached(source, count):
    files = {
        "controllerkit/low/a.py": "class Theirs:\n    _theirs = _both = 1",
        "controllerkit/high/a.py": "class Ours:\n    _both = 1",
        "controllerkit/high/b.py": f"from controllerkit.low import Theirs\n{source}",
    }
    assert len(list(private_uses(parse(files)))) == count
