"""A plan says what it could not find out, and then never exits with 0."""

import secrets
from contextlib import suppress

import pytest

import controllerkit as ck
from controllerkit.admission import Deny, Validator
from controllerkit.objects import encode
from controllerkit.testing import FaultProxy, eventually
from tests.support.operators import Gadget, gadget

TWO_CHILDREN = """
    async def body(owner, ctx):
        await ctx.apply(config_map("first"), owner)
        await ctx.apply(service("second"), owner)
"""


async def test_a_reconcile_that_fails_is_named_with_its_line(bench):
    await bench.client.create(gadget("b", 0))
    plan = await bench.plan("""
        async def body(owner, ctx):
            await ctx.apply(config_map(f"child-{1 / owner.spec.size:g}"), owner)
    """)
    assert (plan.code, plan.actions) == (2, ["create ConfigMap child-1"])
    [gap] = plan.data["gaps"]
    assert gap["message"] == "ZeroDivisionError: division by zero (main.py:16)"
    assert gap["by"]["key"] == f"{bench.namespace}/b"


async def test_a_write_that_the_server_refuses_fails_the_plan(bench):
    plan = await bench.plan("""
        async def body(owner, ctx):
            await ctx.apply(deployment("web", replicas=-1), owner)
    """)
    assert plan.code == 2
    assert "spec.replicas: Invalid value: -1" in plan.gaps[0][1]


async def test_a_field_that_the_installed_crd_would_drop_is_named(bench):
    plan = await bench.plan("""
        from tests.support.operators import GadgetSpec, GadgetStatus

        class NewSpec(GadgetSpec):
            colour: str | None = None

        class Gadget(ck.Resource, api_version=Gadget.api_version):
            spec: NewSpec
            status: GadgetStatus | None = None

        async def body(owner, ctx): ...
    """)
    assert plan.code == 2
    [(cause, message)] = plan.gaps
    assert (cause, "drops spec.colour" in message) == ("dropped", True)


async def test_a_key_that_never_rests_is_stopped(bench):
    plan = await bench.plan("""
        async def body(owner, ctx):
            found = await ctx.get("v1/ConfigMap", "counter")
            count = int(found["data"]["n"]) + 1 if found else 0
            await ctx.apply(config_map("counter", {"n": str(count)}), owner)
    """)
    assert (plan.code, [cause for cause, _ in plan.gaps]) == (2, ["unsettled"])


async def test_a_run_that_hangs_ends_at_the_timeout(bench):
    source = """
        async def body(owner, ctx):
            await asyncio.Future()
    """
    plan = await bench.plan(source, "--timeout", 0.5)
    assert plan.code == 2
    assert "main.py:16" in plan.gaps[0][1]


async def test_a_new_wait_is_a_gap_and_one_that_the_status_shows_is_not(bench):
    source = """
        async def body(owner, ctx):
            async with ctx.status(owner, condition="Ready"):
                await ctx.require("v1/Secret", "licence")
    """
    await bench.run(source.replace('await ctx.require("v1/Secret", "licence")', "pass"))
    plan = await bench.plan(source, text=True)
    assert plan.code == 2
    assert "Would wait: SecretMissing" in plan.out
    assert f"Ready would no longer be true for {bench.namespace}/a." in plan.out
    assert (await bench.plan(None, "--skip", "SecretMissing")).code == 0
    await bench.run()
    plan = await bench.plan(text=True)
    assert plan.code == 0
    assert plan.out.endswith("No changes for 1 Gadget. 1 key would go on waiting.\n")


async def test_the_codes_own_asyncio_tasks_are_awaited_or_named(bench):
    plan = await bench.plan("""
        async def later(client, seconds):
            await asyncio.sleep(seconds)
            await client.create(config_map("late"))

        async def body(owner, ctx):
            TASKS.extend(asyncio.create_task(later(ctx.manager.client, s)) for s in (0.3, 600))

        TASKS = []
    """)
    assert (plan.code, plan.actions) == (2, ["create ConfigMap late"])
    assert plan.gaps == [("not-run", 'the rest of the asyncio task "later"')]


async def test_an_edit_in_a_namespace_that_is_not_watched_is_a_gap(bench):
    (bench.folder / "edit.json").write_bytes(encode(gadget("b", namespace="default")))
    plan = await bench.plan("async def body(owner, ctx): ...", "-f", "edit.json")
    assert (plan.code, plan.gaps) == (
        2,
        [("not-run", "default/b of -f, whose namespace is not watched")],
    )


async def test_a_wait_within_a_run_gets_its_rollout(bench):
    plan = await bench.plan("""
        async def body(owner, ctx):
            web = await ctx.apply(deployment("web"), owner)
            await ck.until(ctx.client, "deployments", ck.Key.of(web), ck.readiness)
            await ctx.apply(config_map("after"), owner)
    """)
    assert (plan.code, plan.actions) == (1, ["create ConfigMap after", "create Deployment web"])


async def test_a_webhook_that_refuses_dry_runs_leaves_only_its_object_unknown(bench, serving):
    def refuse(old, new, request):
        if request.dry_run:
            raise Deny("dry runs are not supported")

    async with serving(Validator("v1/ConfigMap", refuse)):
        plan = await bench.plan(TWO_CHILDREN)
    assert (plan.code, plan.actions) == (2, ["create Service second", "unknown ConfigMap first"])
    [(cause, message)] = plan.gaps
    assert (cause, "dry runs are not supported" in message) == ("unknown", True)


async def user_who_may(bench, *verbs):
    """The kubeconfig of a user with these verbs on everything in the namespace."""
    user, group = f"user-{secrets.token_hex(4)}", "rbac.authorization.k8s.io"
    shared = {"apiVersion": f"{group}/v1", "metadata": {"name": user}}
    rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": list(verbs)}]
    await bench.client.create(shared | {"kind": "Role", "rules": rules})
    binding = {"roleRef": {"apiGroup": group, "kind": "Role", "name": user}}
    binding["subjects"] = [{"kind": "User", "name": user}]
    await bench.client.create(shared | {"kind": "RoleBinding"} | binding)
    async with bench.plane.client(user=user, namespace=bench.namespace) as theirs:

        async def is_granted():
            with suppress(ck.Forbidden):
                return await theirs.get(Gadget, "a")

        await eventually(is_granted)
    return bench.plane.kubeconfig_for(user, namespace=bench.namespace)


async def test_every_missing_permission_is_named_at_once(bench):
    plan = await bench.plan(TWO_CHILDREN, kubeconfig=await user_who_may(bench, "get", "list"))
    assert plan.code == 2
    assert plan.gaps == [
        (
            "forbidden",
            f'this user needs permission to patch {plural} in the namespace "{bench.namespace}", '
            "since a dry run needs the right to write",
        )
        for plural in ("configmaps", "services")
    ]


async def test_a_user_of_one_namespace_plans_with_n_and_is_told_so_without(bench):
    settings = {
        "kubeconfig": await user_who_may(bench, "*"),
        "env": {"CONTROLLERKIT_NAMESPACES": ""},
    }
    source = """
        async def body(owner, ctx):
            async with ctx.status(owner, condition="Ready"):
                await ctx.apply(config_map("child"), owner)
    """
    plan = await bench.plan(source, "-n", bench.namespace, **settings)
    assert (plan.code, plan.gaps, plan.actions) == (1, [], ["create ConfigMap child"])
    plan = await bench.plan(**settings)
    assert plan.code == 2
    assert "cannot list" in plan.err
    assert "-n" in plan.err


async def test_a_failed_request_counts_even_if_the_code_swallows_it(bench):
    async with FaultProxy(bench.plane, namespace=bench.namespace) as proxy:
        proxy.answer(500, verb="patch")
        plan = await bench.plan(
            """
            async def body(owner, ctx):
                try:
                    await ctx.apply(config_map("child"), owner)
                except ck.Error:
                    pass
            """,
            kubeconfig=proxy.kubeconfig,
        )
    assert (plan.code, plan.actions, [cause for cause, _ in plan.gaps]) == (2, [], ["failed"])


async def test_a_forbidden_list_of_metadata_counts_even_if_the_code_swallows_it(bench):
    source = """
        async def body(owner, ctx):
            there = ck.ListOptions("default")
            try:
                async with ck.Informer(ctx.client, "v1/Secret", options=there, metadata_only=True):
                    await ctx.apply(config_map("seen"), owner)
            except ck.Forbidden:
                pass
    """
    plan = await bench.plan(source, kubeconfig=await user_who_may(bench, "*"))
    needed = 'this user needs permission to list secrets in the namespace "default"'
    assert (plan.code, plan.gaps) == (2, [("forbidden", needed)])


async def test_the_managers_optional_search_for_finalizers_needs_no_permission(bench):
    source = """
        async def body(owner, ctx): ...

        OPTIONS = {"finalizer": ck.Finalizer("example.com/tidy", body)}
    """
    plan = await bench.plan(source, kubeconfig=await user_who_may(bench, "*"))
    assert (plan.actions, plan.gaps) == (["change Gadget a"], [])


async def test_a_search_that_could_not_finish_is_a_gap(bench):
    """One is for the members of a set whose record is lost, and one for an object's dependents."""
    source = """
        async def body(owner, ctx):
            await ctx.apply_set("things", [config_map("x"), service("y")][:{}], orphan=True)
    """
    await bench.run(source.format(2))
    records = ck.ListOptions(bench.namespace, labels="controllerkit.dev/set-record")
    [record] = await bench.client.list("v1/ConfigMap", records)
    await bench.client.delete("v1/ConfigMap", ck.Key.of(record))
    async with FaultProxy(bench.plane, namespace=bench.namespace) as proxy:
        proxy.answer(403, verb="list", resource="services")
        bench.write(source.format(1) + '\n        OPTIONS = {"owns": []}')
        plan = await bench.plan(kubeconfig=proxy.kubeconfig)
        assert (plan.code, plan.actions) == (2, [])
        assert "has lost its record" in plan.gaps[0][1]

    async with FaultProxy(bench.plane, namespace=bench.namespace) as proxy:
        bench.write("""
            async def body(owner, ctx):
                await ctx.client.delete("v1/ConfigMap", "x")
        """)
        proxy.answer(403, verb="list", resource="services", where=asks_for_metadata)
        plan = await bench.plan(kubeconfig=proxy.kubeconfig)
    assert (plan.code, plan.actions) == (2, ["delete ConfigMap x"])
    assert plan.gaps[0][1].startswith("which services would go with their owners: ")


def asks_for_metadata(request):
    return "PartialObjectMetadata" in request.headers.get("accept", "")


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("import sys; sys.exit(0)", (), "the code called sys.exit(0)"),
        (
            "open('log', 'w')",
            (),
            "main.py:14: Stopped: [Errno 1] controllerkit stopped a call that writes to log",
        ),
        (TWO_CHILDREN, ("-n", "nowhere"), 'and not "nowhere"'),
        ("ck.run(ck.Manager())", (), "put it under"),
        (TWO_CHILDREN, ("--skip", "gadget"), "leaves no controller"),
        (TWO_CHILDREN, ("-n", ""), "is not the name of a namespace"),
        (TWO_CHILDREN, ("-f", "missing.yaml"), "missing.yaml"),
        (TWO_CHILDREN, ("--allow", "https://host/"), "HOST or HOST:PORT"),
        (TWO_CHILDREN, ("--context", "missing"), "missing"),
    ],
)
async def test_what_cannot_run_exits_with_2_and_the_cause(bench, source, flags, message):
    plan = await bench.plan(source, *flags)
    assert (plan.code, plan.out) == (2, "")
    assert message in plan.err
    assert "Traceback" not in plan.err
