import inspect
import subprocess
import sys
from pathlib import Path

from controllerkit.controller.controller import Controller, _Keywords

OPERATOR = """
from typing import Any, assert_type

import controllerkit as ck


class AppStatus(ck.Struct):
    ready: int = 0


class App(ck.Resource, api_version="example.com/v1"):
    status: AppStatus | None = None


async def reconcile(key: ck.Key, ctx: ck.Context) -> None:
    assert_type(await ctx.get("pods", key), dict[str, Any] | None)
    assert_type(await ctx.list(App), list[App])
    app = assert_type(await ctx.get(App, key), App | None)
    assert app is not None
    assert_type(await ctx.apply(app), App)
    async with ctx.status(app) as status:
        assert_type(status, AppStatus)
        status.redy = 1


def in_a_thread(key: ck.Key, ctx: ck.SyncContext) -> None:
    assert_type(ctx.get("pods", key), dict[str, Any] | None)
    assert_type(ctx.list(App, live=True), list[App])
    app = assert_type(ctx.require(App, key), App)
    assert_type(ctx.apply(app, owner=app), App)
    assert_type(ctx.client.patch(App, key, {}), App)
    assert_type(ctx.manager.restart([App]), bool)


ck.Controller(App, reconcile)
ck.Controller(App, in_a_thread)
"""


def test_reads_and_status_infer_their_types(tmp_path):
    (tmp_path / "app.py").write_text(OPERATOR)
    command = [sys.executable, "-m", "mypy", "--strict", str(tmp_path / "app.py")]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    errors = [line for line in result.stdout.splitlines() if ": error:" in line]
    assert len(errors) == 1, result.stdout + result.stderr
    assert '"AppStatus" has no attribute "redy"' in errors[0]


CALLBACKS = """
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret


async def reconcile(key: ck.Key, ctx: ck.Context) -> None: ...
async def takes_object(obj: Secret, ctx: ck.Context) -> None: ...
def in_a_thread(obj: Secret, ctx: ck.SyncContext) -> None: ...
async def takes_dict(obj: dict[str, Any], ctx: ck.Context) -> None: ...
async def takes_any_kind(obj: ck.Resource, ctx: ck.Context) -> None: ...
def changed(old: Secret | None, new: Secret) -> bool: return True
def forgets_adds(old: Secret, new: Secret) -> bool: return True
def name(obj: Secret) -> str: return ""


held = ck.Finalizer("a.b/c", takes_object)
plain: ck.Finalizer = held
ck.Controller(Secret, reconcile, finalizer=held, when=changed, group_by=name)
ck.Controller(Secret, reconcile, finalizer=ck.Finalizer("a.b/c", in_a_thread))
ck.Controller(Secret, reconcile, finalizer=ck.Finalizer("a.b/c", takes_any_kind))
ck.Controller(Secret, reconcile, when=ck.any_of(ck.labels_changed, changed))
ck.Controller(Secret, reconcile, when=ck.any_of(ck.labels_changed, lambda old, new: new.type))
ck.Controller(Secret, reconcile, group_by=lambda secret: secret.type)
ck.Controller(ConfigMap, reconcile, watches=[ck.Watch(Secret, name)])
ck.Controller("pods", reconcile, finalizer=ck.Finalizer("a.b/c", takes_dict))
ck.Controller("pods", reconcile, when=lambda old, new: new["spec"], group_by=lambda o: o["a"])
ck.CacheOptions("pods", indexes={"node": lambda pod: pod["spec"]["nodeName"]})
ck.Watch("pods", lambda pod: pod["spec"]["nodeName"])
ck.Manager(caches=[ck.CacheOptions(Secret, indexes={"a": name}), ck.CacheOptions("pods")])

ck.Controller(Secret, takes_object)  # wrong
ck.Controller(ConfigMap, reconcile, finalizer=held)  # wrong
ck.Controller(ConfigMap, reconcile, finalizer=ck.Finalizer("a.b/c", in_a_thread))  # wrong
ck.Controller(ConfigMap, reconcile, when=changed)  # wrong
ck.Controller(ConfigMap, reconcile, when=ck.any_of(ck.labels_changed, changed))  # wrong
ck.Controller(Secret, reconcile, when=forgets_adds)  # wrong
ck.Controller(ConfigMap, reconcile, group_by=name)  # wrong
ck.Controller(Secret, reconcile, group_by=lambda secret: secret.team)  # wrong
ck.Controller(Secret, reconcile, watches=[ck.Watch(ConfigMap, name)])  # wrong
ck.Manager(caches=[ck.CacheOptions(ConfigMap, indexes={"a": name})])  # wrong
ck.CacheOptions(ConfigMap, transform=name)  # wrong
ck.Controller("secrets", reconcile, finalizer=held)  # wrong
ck.Controller(Secret, reconcile, wokers=2)  # wrong


async def service(manager: ck.Manager) -> None: ...


class Poller:
    async def run(self, manager: ck.Manager) -> None: ...


@asynccontextmanager
async def pool() -> AsyncIterator[int]:
    yield 1


ck.Manager(ck.Controller(Secret, reconcile), service, Poller(), pool())
ck.Manager(reconcile)  # wrong
ck.Manager([ck.Controller(Secret, reconcile)])  # wrong
ck.Manager(pool)  # wrong
"""


def test_a_controllers_overloads_have_every_keyword():
    parameters = inspect.signature(Controller).parameters.values()
    keywords = {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
    for of_the_kind in ("when", "finalizer", "group_by"):
        del keywords[of_the_kind]
    assert keywords == _Keywords.__annotations__


def test_a_callback_for_the_wrong_kind_is_an_error_and_no_other_is(tmp_path):
    (tmp_path / "callbacks.py").write_text(CALLBACKS)
    command = [sys.executable, "-m", "mypy", "--strict", str(tmp_path / "callbacks.py")]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    found = {int(line.split(":")[1]) for line in result.stdout.splitlines() if ": error:" in line}
    lines = enumerate(CALLBACKS.splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, result.stdout
