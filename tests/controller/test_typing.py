import subprocess
import sys
from pathlib import Path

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
