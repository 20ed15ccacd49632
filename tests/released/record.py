"""Records the public surface of a release, which `test_released.py` then holds later code to.

    python -m tests.released.record COMMIT

It writes `VERSION.json` beside this file, from the package as git has it at that commit.
"""

import asyncio
import io
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from unittest import mock

from aiohttp import web

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

# Classes that 0.1.0 returns but does not export, by the public names that they have since got.
RETURNED = {
    "controllerkit.ApiResource": "controllerkit.client.ApiResource",
    "controllerkit.ChangeStream": "controllerkit.watch.ChangeStream",
    "controllerkit.Explanation": "controllerkit.manager._explain.Explanation",
    "controllerkit.HealthStatus": "controllerkit.controller._host.Status",
    "controllerkit.ManagerView": "controllerkit.controller._host.ManagerView",
    "controllerkit.Page": "controllerkit.client.Page",
    "controllerkit.WatchEvent": "controllerkit.client.WatchEvent",
    "controllerkit.inventory.Changes": "controllerkit.inventory._changes.Changes",
}
# What docs/compatibility.md calls internal: members that the manual does not describe, and the
# constructors of what the library hands out.
INTERNAL = re.compile(
    r"""controllerkit\.(
        Client\.(raw|view|metrics) | ListOptions\.(field|label)_selector | Manager\.runnables
        | (ApiResource|Change|ChangeStream|ChangeType|Context|Health|Page|WatchEvent)\(\)
        | (Explanation|HealthStatus|ManagerView)\(\)
        | inventory\.(Changes|Predicate|Writer)\(\) | testing\.(Fault|Request)\(\)
        | variants\.(Plan|Provisioner|Readiness|Rollout)\(\) | manifests\.Manifests\(\)
    )""",
    re.VERBOSE,
)


async def routes(server, folder):
    with mock.patch.object(web, "AppRunner", wraps=web.AppRunner) as runner:
        async with server(folder):
            found = runner.call_args.args[0].router.routes()
            return sorted(f"{route.method} {route.resource.canonical}" for route in found)


def record(tree):
    """Runs in a process that imports the package from `tree`."""
    import controllerkit
    from tests.released.servers import SERVERS
    from tests.released.surface import surface

    assert Path(controllerkit.__file__).is_relative_to(tree)
    version = tomllib.loads((tree / "pyproject.toml").read_text())["project"]["version"]
    returned = RETURNED if version == "0.1.0" else {}
    found = surface({name: pkgutil.resolve_name(place) for name, place in returned.items()})
    found = {name: facts for name, facts in found.items() if not INTERNAL.fullmatch(name)}
    for name, server in SERVERS.items():
        found[f"routes {name}"] = {"has": asyncio.run(routes(server, tree))}
    lines = (f"{json.dumps(name)}: {json.dumps(found[name])}" for name in sorted(found))
    (HERE / f"{version}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(commit):
    paths = ("controllerkit", "controllerkit_pytest.py", "pyproject.toml")
    archive = subprocess.check_output(["git", "archive", "--format=zip", commit, *paths], cwd=ROOT)
    with tempfile.TemporaryDirectory() as tree:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(tree)
        code = "from tests.released.record import Path, record; record(Path.cwd())"
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        subprocess.run([sys.executable, "-c", code], cwd=tree, env=env, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
