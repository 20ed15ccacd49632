"""A program written against a release keeps working: its surface may only grow."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import aiohttp
import click
import pytest

from tests.released.servers import SERVERS
from tests.released.surface import commands, describe, losses, surface

RELEASES = sorted(Path(__file__).parent.glob("*.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)


def test_the_first_release_is_recorded():
    assert "0.1.0" in [file.stem for file in RELEASES]


@each_release
def test_no_released_name_argument_or_flag_is_gone_or_narrowed(release):
    released = json.loads(release.read_bytes())
    released = {name: facts for name, facts in released.items() if not name.startswith("routes ")}
    assert len(released) > 1000
    assert "\n".join(losses(released, surface())) == ""


async def unknown_routes(url, routes):
    """Those that are answered as a path or a method that does not exist."""
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(ssl=False)) as http:

        async def ask(method, path):
            async with http.request(method, re.sub(r"\{\w+\}", "x", path)) as reply:
                return reply.status, await reply.read()

        return [
            f"{method} {path}"
            for method, path in map(str.split, routes)
            if (answer := await ask(method, path))[0] == 405
            or answer == await ask(method, "/nowhere")
        ]


@each_release
@pytest.mark.parametrize("server", SERVERS)
async def test_every_released_route_is_served(release, server, tmp_path):
    routes = json.loads(release.read_bytes())[f"routes {server}"]["has"]
    assert routes
    made_up = ["GET /made-up", f"PUT {routes[0].split()[1]}"]
    async with SERVERS[server](tmp_path) as url:
        assert await unknown_routes(url, [*routes, *made_up]) == made_up


def lost(old, new):
    """The losses between two definitions of `x`."""
    versions = [{"Literal": Literal, "Sequence": Sequence, "__name__": "made"} for _ in range(2)]
    for source, names in zip((old, new), versions, strict=True):
        exec(source, names)
    return list(losses(*(describe({"x": names["x"]}) for names in versions)))


@pytest.mark.parametrize(
    ("old", "new", "loss"),
    [
        ("a, b", "a", "b is gone"),
        ("a, b", "a, b, /", "a is gone"),
        ("a, b", "b, a", "the position of a was 0"),
        ("a=1", "new=0, a=1", "the position of a was 0"),
        ("a", "*, a", "the position of a was 0"),
        ("a=1", "a=2", "the default of a was 1"),
        ("a=1", "a", "a is now required"),
        ("a", "a, *, b", "b is now required"),
        ("*a, **b", "*a", "** is gone"),
        ("a: str | None", "a: str", "a no longer takes NoneType"),
        ("a: Sequence[str]", "a: list[str]", "a no longer takes Sequence"),
        ("a: Literal['y', 'n']", "a: Literal['y']", "a no longer takes 'n'"),
        ("a", "a, b=1, *, c=2", None),
        ("a, *, b", "a=1, b=2", None),
        ("a: list[int], b: int", "a: Sequence[int] | None, b: float", None),
    ],
)
def test_the_check_tells_a_break_in_a_signature_from_growth(old, new, loss):
    found = lost(f"def x({old}): ...", f"def x({new}): ...")
    assert f"x: {loss}" in found if loss else found == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("class x: a: int", "class x: b: int", ["x.a is gone"]),
        ("class x: a: int", "class x: a = property(print)", []),
        ("class x: a: int", "class x: a = lambda self: 1", ["x.a was an attribute"]),
        ("class x(ValueError): ...", "class x(Exception): ...", ["x has lost the base ValueError"]),
        ("class x: __aenter__ = lambda self: 1", "class x: ...", ["x.__aenter__ is gone"]),
        ("async def x(): ...", "def x(): ...", ["x was async"]),
    ],
)
def test_the_check_tells_a_break_in_a_member_from_growth(old, new, expected):
    assert lost(old, new) == expected


@pytest.mark.parametrize(
    ("spellings", "settings", "expected"),
    [
        ("--mode", {}, ["-m is gone"]),
        ("-m --mode", {"default": "b"}, [f"the default of {n} was 'a'" for n in ("-m", "--mode")]),
        (
            "-m --mode",
            {"type": click.Choice("a")},
            [f"{n} no longer takes 'b'" for n in ("-m", "--mode")],
        ),
        ("-m --mode --how", {"type": click.Choice("abc")}, []),
    ],
)
def test_the_check_tells_a_break_in_a_flag_from_growth(spellings, settings, expected):
    def command(spellings, **changes):
        settings = {"default": "a", "type": click.Choice("ab"), **changes}
        return commands(
            "x", click.Command("x", params=[click.Option(spellings.split(), **settings)])
        )

    found = losses(command("-m --mode"), command(spellings, **settings))
    assert list(found) == [f"command x: {each}" for each in expected]
