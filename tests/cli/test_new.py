import asyncio
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

import controllerkit as ck
from controllerkit.cli import main
from controllerkit.cli.new_command import project as project_module


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new(name="shop-operator", group="shop.example.com", kind="Shop"):
    arguments = ["new", f"--group={group}", f"--kind={kind}", "--", name]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def passes(folder, *arguments):
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_project_passes_its_tests_ruff_and_mypy_untouched():
    assert new().exit_code == 0
    assert "3 passed" in passes("shop-operator", "pytest", "-q", "-W", "error")
    passes("shop-operator", "ruff", "check")
    passes("shop-operator", "ruff", "format", "--check")
    passes("shop-operator", "mypy")


@pytest.mark.parametrize(
    ("name", "group", "kind"),
    [
        ("a" * 50, f"{'g' * 60}.example.com", "K" * 59),
        ("b", "1.io", "No"),
        ("c", "c.io", "Deployment"),
    ],
)
async def test_unusual_names_that_are_accepted_work(name, group, kind, kube_client):
    assert new(name, group, kind).exit_code == 0
    await asyncio.to_thread(passes, name, "pytest", "-q", "tests/test_reconcile.py")
    passes(name, "ruff", "check")
    arguments = ["manifests", f"{name}.main", "--image", name, "-n", kube_client.namespace]
    for obj in ck.load_yaml(await asyncio.to_thread(passes, name, "controllerkit", *arguments)):
        await kube_client.apply(obj, dry_run=True)


@pytest.mark.parametrize(
    ("what", "value", "rule", "suggested"),
    [
        ("name", "Shop_Operator", "lower-case letters", "shop-operator"),
        ("name", "MyShop", "lower-case letters", "my-shop"),
        ("name", "../café", "lower-case letters", "cafe"),
        ("name", "3d", "starts with a letter", "my-3d"),
        ("name", "", "starts with a letter", "my-operator"),
        ("name", "x" * 100_000, "up to 50", "x" * 41),
        ("name", "class", "keyword", "class-operator"),
        ("name", "operator", "another module", "operator-operator"),
        ("name", "yaml", "another module", "yaml-operator"),
        ("name", "shop\n", "lower-case letters", "shop"),
        ("group", "shop", "with a dot", "shop.example.com"),
        ("group", "Shop_s.Example.com/v1", "without a version", "shop-s.example.com"),
        ("group", "shop.k8s.io", "reserved", "shop.example.com"),
        ("group", '"\x1b[2J', "domain name", "2j.example.com"),
        ("group", "a." * 200 + "io", "up to 247", "a.example.com"),
        ("kind", "web-app", "capital letter", "WebApp"),
        ("kind", "3D", "capital letter", "My3D"),
        ("kind", "None", "Python", "MyNone"),
        ("kind", "Any", "Python", "MyAny"),
        ("kind", "商店", "letters and digits", "Widget"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_refused_name_gives_the_rule_and_one_that_passes(what, value, rule, suggested):
    result = new(**{what: value})
    assert (result.exit_code, os.listdir()) == (2, [])
    assert rule in result.stderr
    assert "\x1b" not in result.stderr
    assert re.findall(r'try "(.*)"', result.stderr) == [suggested]
    assert new(**{what: suggested}).exit_code == 0


@pytest.mark.parametrize("obstacle", ["README.md", "tests"])
def test_nothing_is_overwritten_and_a_refusal_leaves_nothing(obstacle):
    folder = Path("shop-operator")
    folder.mkdir()
    (folder / obstacle).write_text("mine")
    result = new()
    assert result.exit_code == 1
    assert f"shop-operator/{obstacle}" in result.stderr
    assert (os.listdir(folder), (folder / obstacle).read_text()) == ([obstacle], "mine")

    (folder / obstacle).rename(folder / "notes")
    assert new().exit_code == 0


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (None, "==1.2"),
        ({"url": "file:///a%20b/it's", "dir_info": {}}, " @ file:///a%20b/it's"),
        ({"url": "https://u:secret@example.com/a.whl?t=secret"}, " @ https://example.com/a.whl"),
        (
            {"url": "ssh://git@example.com/a", "vcs_info": {"vcs": "git", "commit_id": "f0"}},
            " @ git+ssh://git@example.com/a@f0",
        ),
        (
            {
                "url": "file:///a",
                "vcs_info": {"vcs": "git", "commit_id": "f0"},
                "subdirectory": "b",
            },
            " @ git+file://localhost/a@f0#subdirectory=b",
        ),
    ],
)
def test_the_dependency_points_at_where_controllerkit_came_from(origin, expected, monkeypatch):
    class Installed:
        version = "1.2"

        def read_text(self, name):
            return origin and json.dumps(origin)

    monkeypatch.setattr(project_module.metadata, "distribution", lambda name: Installed())
    assert new().exit_code == 0
    project = tomllib.loads(Path("shop-operator/pyproject.toml").read_text())["project"]
    assert project["dependencies"] == [f"controllerkit{expected}", "controllerkit[certificates]"]
