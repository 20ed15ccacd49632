"""The manual names only what exists. `make docs` checks its links and its code samples."""

import ast
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

import controllerkit as ck
from controllerkit.client import (
    MAX_DEPTH,
    MAX_EVENT_BYTES,
    MAX_LINE_BYTES,
    MAX_OUTPUT_BYTES,
    MAX_PAGE_BYTES,
)

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")}
PACKAGES = ("queue", "kinds", "testing", "inventory", "variants", "admission", "manifests")


def found(pattern):
    return {match for text in PAGES.values() for match in re.findall(pattern, text)}


def public_names():
    for package in ("controllerkit", *(f"controllerkit.{name}" for name in PACKAGES)):
        module = importlib.import_module(package)
        yield from ((f"{package}.{name}", getattr(module, name)) for name in module.__all__)


def test_every_test_that_the_manual_names_exists():
    defined = {
        name
        for file in ROOT.glob("tests/**/test_*.py")
        for name in re.findall(r"(?m)^(?:async )?def (test_\w+)", file.read_text(encoding="utf-8"))
    }
    assert found(r"(?:`|-k )(test_\w+)[`\"]") - defined == set()


def test_every_guarantee_names_a_test():
    promises, _ = PAGES["guarantees.md"].split("## What does not hold")
    guarantees = promises.split("\n\n**")[1:]
    assert guarantees
    assert [text for text in guarantees if "\n\nTests: `test_" not in text] == []


def test_every_top_level_name_that_the_manual_uses_is_public():
    assert found(r"\bck\.(\w+)") - set(ck.__all__) == set()


def test_every_path_that_the_manual_names_exists():
    paths = found(r"`((?:examples|tests|benchmarks)/[\w./-]*)`")
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_source_file_that_the_architecture_names_exists():
    paths = re.findall(r"`(\w+/[\w./]*)`", PAGES["architecture.md"])
    assert paths
    roots = (ROOT, ROOT / "controllerkit")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_reference_has_exactly_the_public_names():
    listed = re.findall(r"(?m)^::: (\S+)$", PAGES["reference.md"])
    assert sorted(listed) == sorted(name for name, _ in public_names())


def written_docstring(value):
    """Not `__doc__`, which a dataclass or a NamedTuple makes up from its fields."""
    defined = value if callable(value) else type(value)
    return ast.get_docstring(ast.parse(inspect.getsource(defined)).body[0])


@dataclasses.dataclass
class Undocumented:
    size: int


def test_every_public_name_has_a_docstring():
    names = [*public_names(), ("Undocumented", Undocumented)]
    assert [name for name, value in names if not written_docstring(value)] == ["Undocumented"]


@pytest.mark.parametrize(
    "row",
    [
        f"| One watch event | {MAX_EVENT_BYTES // 2**20} MiB",
        f"| One page of a list | {MAX_PAGE_BYTES // 2**20} MiB",
        f"| The output of `client.exec` | {MAX_OUTPUT_BYTES // 2**20} MiB",
        f"| A line of `client.logs` | {MAX_LINE_BYTES // 2**20} MiB",
        f"| Nesting of an object | {MAX_DEPTH} levels",
    ],
)
def test_the_stated_limits_are_those_in_force(row):
    assert row in PAGES["limits.md"]


def test_the_overview_links_to_every_page():
    linked = re.findall(r"\]\(([\w-]+\.md)", PAGES["index.md"])
    assert set(PAGES) - {"index.md", *linked} == set()
