"""What a reader of a plan sees."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

import controllerkit as ck
from controllerkit.objects import encode
from controllerkit.plan.fields import ABSENT, field_changes
from tests.plan.support import ROOT
from tests.support.operators import Gadget, gadget

APPS = """
    async def body(owner, ctx):
        name = owner.metadata.name
        async with ctx.status(owner) as status:
            status.note = "{mode}"
            web = deployment(name, replicas=2, MODE="{mode}", HOST=f"{{name}}.{mode}")
            await ctx.apply(web, owner)
            await ctx.apply(config_map(name, {{"text": "one\\ntwo\\n{mode}\\x1b\\n"}}), owner)
            if name == "a":
                await ctx.apply(service("{mode}"), owner)
            await ctx.prune(owner)
"""


async def test_harm_comes_first_and_equal_changes_are_folded(bench):
    for name in "bcde":
        await bench.client.create(gadget(name))
    await bench.run(APPS.format(mode="old"))
    plan = await bench.plan(APPS.format(mode="new"), text=True)
    assert (plan.code, plan.err) == (1, "")
    assert plan.out.replace(bench.namespace, "shop").splitlines()[1:] == [
        "",
        "- Service shop/old",
        "~ Deployment (5) shop/a, shop/b, shop/c and 2 more      restarts 10 Pods",
        '    spec.template.spec.containers[web].env[MODE]: "old" -> "new"',
        '    spec.template.spec.containers[web].env[HOST]: "<name>.old" -> "<name>.new"',
        "~ ConfigMap (5) shop/a, shop/b, shop/c and 2 more",
        "    data.text:",
        "       two",
        "      -old\\x1b",
        "      +new\\x1b",
        "       ",
        "+ Service shop/new",
        "",
        "The status of 5 objects would change; --status shows how.",
        "5 of 5 Gadgets would change: 1 to create, 10 to change, 1 to delete. "
        "10 Pods would restart.",
    ]


async def test_a_status_counts_only_on_request(bench):
    source = """
        async def body(owner, ctx):
            async with ctx.status(owner) as status:
                status.note = "seen"
    """
    assert (await bench.plan(source)).code == 0
    plan = await bench.plan(None, "--status")
    assert (plan.code, plan.actions) == (1, ["status Gadget a"])
    assert {"path": "status.note", "new": "seen"} in plan.data["changes"][0]["fields"]


async def test_no_value_of_a_secret_is_shown_wherever_it_is_copied(bench):
    def secret(name, value):
        named = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
        return named | {"stringData": {"password": value, "pin": value[:3]}}

    source = """
        import base64

        async def body(owner, ctx):
            stored = await ctx.get("v1/Secret", "source")
            password = base64.b64decode(stored["data"]["password"]).decode()
            copy = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "copy"}}
            await ctx.apply(copy | {"data": stored["data"]}, owner)
            await ctx.apply(deployment("web", URL=f"db://app:{password}@db"), owner)
            print(password)
            if password.startswith("new"):
                await ctx.apply(deployment("other", PASSWORD=password), owner)
                raise ValueError(f"cannot use {password}")
    """
    await bench.client.create(secret("source", "old-password-1"))
    await bench.run(source)
    await bench.client.apply(secret("source", "new-password-2"), force=True)
    for flags in (["--json"], ["-v"]):
        plan = await bench.plan(None, *flags, text=True)
        shown = plan.out + plan.err
        assert "data.pin" in shown
        assert "env[URL]" in shown
        for value in ("old-pass", "new-pass", "b2xk", "bmV3"):
            assert value not in shown


async def test_a_value_that_moves_into_a_secret_or_was_read_at_import_is_masked(bench):
    for name in ("moved", "early"):
        named = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
        await bench.client.create(named | {"stringData": {"pw": f"{name}-password"}})
    await bench.run("""
        async def body(owner, ctx):
            await ctx.apply(deployment("web", PW="moved-password"), owner)
    """)
    plan = await bench.plan(
        """
        import base64

        with ck.SyncClient() as client:
            EARLY = base64.b64decode(client.get("v1/Secret", "early")["data"]["pw"]).decode()

        async def body(owner, ctx):
            web = deployment("web", replicas=1, EARLY=EARLY)
            moved = {"name": "PW", "valueFrom": {"secretKeyRef": {"name": "moved", "key": "pw"}}}
            web["spec"]["template"]["spec"]["containers"][0]["env"].append(moved)
            await ctx.apply(web, owner)

        OPTIONS = {"owns": ["apps/v1/Deployment"]}
    """,
        text=True,
    )
    assert "env[PW].value: (hidden) -> (none)" in plan.out
    assert "env[EARLY]: (none) -> (hidden)" in plan.out
    assert "restarts 1 Pod      stops 2 Pods" in plan.out


async def test_a_secret_in_a_text_hides_only_itself(bench):
    source = """
        async def body(owner, ctx):
            await ctx.get("v1/Secret", "source")
            await ctx.apply(config_map("conf", {{"text": "pw: password\\nsize: {}\\n"}}), owner)
    """
    named = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "source"}}
    await bench.client.create(named | {"stringData": {"pw": "password"}})
    await bench.run(source.format(1))
    plan = await bench.plan(source.format(2), text=True)
    assert "       pw: (hidden)\n      -size: 1\n      +size: 2\n" in plan.out


async def test_edited_objects_are_laid_over_the_cluster_first(bench):
    await bench.run("""
        async def body(owner, ctx):
            if owner.spec.size:
                await ctx.apply(deployment(owner.metadata.name, replicas=owner.spec.size), owner)
            await ctx.prune(owner)
    """)
    header = f"apiVersion: {Gadget.api_version}\nkind: Gadget\n"
    edits = f"{header}metadata: {{name: a}}\nspec: {{}}\n---\n"
    edits += f"{header}metadata: {{name: b}}\nspec: {{size: 4}}\n"
    (bench.folder / "edits.yaml").write_text(edits.replace("\n", "\r\n"), "utf-8-sig")
    plan = await bench.plan(None, "-f", "edits.yaml")
    assert (plan.code, plan.actions) == (1, ["delete Deployment a", "create Deployment b"])
    assert [(each["action"], each["name"]) for each in plan.data["given"]] == [
        ("change", "a"),
        ("create", "b"),
    ]
    assert [
        each.spec.size for each in await bench.client.list(Gadget, ck.ListOptions(bench.namespace))
    ] == [1]

    (bench.folder / "edits.yaml").write_text(edits.replace("size", "seize"))
    plan = await bench.plan(None, "-f", "edits.yaml")
    assert plan.code == 2
    assert "edits.yaml:6" in plan.err
    assert "spec.seize" in plan.err


async def test_n_narrows_the_keys_and_not_what_they_read(bench, control_plane):
    other = f"{bench.namespace}-other"
    await bench.client.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": other}}
    )
    await bench.client.create(gadget("theirs", 7, namespace=other))
    source = f"""
        async def body(owner, ctx):
            theirs = await ctx.require(Gadget, ck.Key("{other}", "theirs"))
            await ctx.apply(config_map(f"{{owner.metadata.name}}-{{theirs.spec.size}}"), owner)
    """
    everywhere = {"CONTROLLERKIT_NAMESPACES": ""}
    plan = await bench.plan(source, "-n", bench.namespace, env=everywhere)
    assert plan.actions == ["create ConfigMap a-7"]
    assert plan.data["summary"] == "1 of 1 Gadget would change: 1 to create."
    plan = await bench.plan(None, "-n", "misspelt", env=everywhere)
    assert (plan.code, 'there is no namespace "misspelt"' in plan.err) == (2, True)


async def test_n_follows_what_is_edited_or_enqueued_and_says_that_others_may_react(bench):
    other = f"{bench.namespace}-other"
    await bench.client.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": other}}
    )
    for name in ("edited", "called", "left"):
        await bench.client.create(gadget(name, 1, namespace=other))
    (bench.folder / "edit.json").write_bytes(encode(gadget("edited", 2, namespace=other)))
    source = f"""
        async def body(owner, ctx):
            if owner.metadata.name == "a":
                controller.enqueue(ck.Key("{other}", "called"))
            else:
                await ctx.apply(config_map(owner.metadata.name), owner)

        manager = ck.Manager(controller := for_gadgets(body), name="tested")
    """
    both = {"CONTROLLERKIT_NAMESPACES": f"{bench.namespace},{other}"}
    plan = await bench.plan(source, "-n", bench.namespace, "-f", "edit.json", env=both)
    assert plan.actions == ["create ConfigMap called", "create ConfigMap edited"]
    assert plan.data["notes"] == [
        "Keys outside -n were not run, so what they would do after these changes is not planned."
    ]


async def test_a_later_run_is_not_planned_and_the_plan_says_so(bench):
    plan = await bench.plan("async def body(owner, ctx): return ck.Requeue(after=3600)")
    assert (plan.code, plan.data["notes"]) == (
        0,
        ["1 key would run again by a timer, the first in about 60 min. That is not planned."],
    )


async def test_a_terminal_shows_progress_and_what_the_code_prints_stays_out_of_the_data(bench):
    bench.write("""
        async def body(owner, ctx):
            print("chatter")
            await asyncio.sleep(0.3)
    """)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "controllerkit", "plan", bench.file, "--json"]
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "KUBECONFIG": str(bench.kubeconfig),
        "TERM": "xterm",
    }
    shown = b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        with suppress(OSError):  # The end of a terminal's output is an error.
            while piece := os.read(ours, 65536):
                shown += piece
        os.close(ours)
        assert json.load(process.stdout)["complete"]
    assert b"Planning: 1 reconciled" in shown
    assert b"chatter" in shown


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ({"a": 1}, {"a": True}, [("a", 1, True)]),
        ({}, {"a": {"b.c/d": {}}}, [('a["b.c/d"]', ABSENT, {})]),
        ({"args": ["x"]}, {"args": ["x", "y"]}, [("args", ["x"], ["x", "y"])]),
        (
            {"rules": [{"verbs": ["get"]}, {"verbs": ["list"]}]},
            {"rules": [{"verbs": ["*"]}, {"verbs": ["get"]}, {"verbs": ["watch"]}]},
            [("rules[0]", ABSENT, {"verbs": ["*"]}), ("rules[2].verbs", ["list"], ["watch"])],
        ),
        ({"p": [{"port": 1}]}, {"p": [{"port": 2}]}, [("p[1]", {}, ABSENT), ("p[2]", ABSENT, {})]),
        (
            {"env": [{"name": "A"}, {"name": "B"}]},
            {"env": [{"name": "B"}, {"name": "A"}]},
            [("env (order)", ["A", "B"], ["B", "A"])],
        ),
        (
            {"env": [{"name": "A", "value": "1"}]},
            {"env": [{"name": "A", "valueFrom": {"x": 1}}]},
            [("env[A].value", "1", ABSENT), ("env[A].valueFrom.x", ABSENT, 1)],
        ),
    ],
)
def test_every_difference_has_a_path(old, new, changes):
    assert list(field_changes(old, new)) == changes
