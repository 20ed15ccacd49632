"""Hooks act only inside their manager's namespaces."""

import asyncio
import math

import pytest

import controllerkit as ck
from controllerkit.admission import Deny, Validator, Webhooks
from controllerkit.kinds.core.v1 import Namespace, Secret
from controllerkit.manifests import generate
from controllerkit.testing import eventually, register_webhooks


async def refuse(old, new, request):
    raise Deny("refused")


async def is_refused(client, namespace):
    try:
        secret = Secret(metadata=ck.ObjectMeta(name="a", namespace=namespace))
        await client.create(secret, dry_run=True)
    except ck.Forbidden as error:
        assert "refused" in str(error)
        return True
    return False


async def label(client, value):
    labels = {client.namespace: value}
    await client.patch(Namespace, client.namespace, {"metadata": {"labels": labels}})


async def test_registered_hooks_follow_a_selector(control_plane, kube_client):
    here = kube_client.namespace
    # The server cannot compare numbers, so it also calls the hook for a Namespace with "1".
    scope = ck.ListOptions(labels=f"{here}>5")
    manager = ck.Manager(Webhooks(Validator(Secret, refuse)), namespaces=scope)
    async with control_plane.client_for(manager), register_webhooks(kube_client, manager), manager:
        assert not await is_refused(kube_client, here)
        await label(kube_client, "9")
        await eventually(lambda: is_refused(kube_client, here))
        assert not await is_refused(kube_client, "default")
        await label(kube_client, "1")
        await eventually(lambda: manager.namespaces == ())
        assert not await is_refused(kube_client, here)


async def test_a_request_from_outside_the_scope_passes_unjudged(kube_client):
    here = kube_client.namespace
    manager = ck.Manager(Webhooks(Validator(Secret, refuse)), client=kube_client, namespaces=[here])
    async with register_webhooks(kube_client, manager, namespaces=[here, "default"]), manager:
        assert await is_refused(kube_client, here)
        assert not await is_refused(kube_client, "default")
        await manager.set_namespaces(["default"])
        assert not await is_refused(kube_client, here)
        assert await is_refused(kube_client, "default")


async def test_a_namespace_that_the_manager_has_not_seen_yet_is_not_let_through(proxy, kube_client):
    here, hooks = kube_client.namespace, Webhooks(Validator(Secret, refuse, timeout=30))
    manager = ck.Manager(hooks, client=proxy.client(), namespaces=ck.ListOptions(labels=here))
    async with register_webhooks(kube_client, manager, namespaces=[here]), manager:
        await eventually(lambda: proxy.open_watches(resource="namespaces"))
        with proxy.delay_events(math.inf, resource="namespaces"):
            await label(kube_client, "")
            proxy.requests.clear()
            attempt = asyncio.create_task(is_refused(kube_client, here))
            await eventually(lambda: proxy.sent(verb="list", resource="namespaces"))
            assert manager.namespaces == ()
        assert await attempt


async def test_a_hooks_list_says_where_and_stays_in_the_scope(kube_client):
    here, found = kube_client.namespace, {}

    async def look(old, new, request):
        for name, read in (
            ("unsaid", lambda: request.list(Secret)),
            ("here", lambda: request.list(Secret, ck.ListOptions(request.key.namespace))),
            ("all", lambda: request.list(Secret, ck.ListOptions(ck.ALL_NAMESPACES))),
            ("outside", lambda: request.list(Secret, ck.ListOptions("kube-system"))),
            ("one outside", lambda: request.get(Secret, ck.Key("kube-system", "a"))),
        ):
            try:
                found[name] = [each.metadata.name for each in await read()]
            except ck.PermanentError as error:
                found[name] = str(error)

    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="stored")))
    hooks = Webhooks(Validator(Secret, look, reads=[Secret]))
    manager = ck.Manager(hooks, client=kube_client, namespaces=[here, f"{here}-empty"])
    async with register_webhooks(kube_client, manager), manager:
        assert not await is_refused(kube_client, here)
    assert "must say where" in found["unsaid"]
    assert found["here"] == found["all"] == ["stored"]
    assert "is outside" in found["outside"] and "is outside" in found["one outside"]


@pytest.mark.parametrize(
    ("scope", "expected"),
    [
        (["b", "a"], [("kubernetes.io/metadata.name", "In", ["a", "b"])]),
        (
            ck.ListOptions(labels="team=a,!off", fields="metadata.name!=b"),
            [
                ("kubernetes.io/metadata.name", "NotIn", ["b"]),
                ("off", "DoesNotExist"),
                ("team", "In", ["a"]),
            ],
        ),
    ],
)
async def test_generated_hooks_are_called_only_in_the_scope(kube_client, scope, expected):
    manager = ck.Manager(Webhooks(Validator(Secret, refuse)), name="op", namespaces=scope)
    made = await generate(manager, image="x", namespace="home")
    stored = await kube_client.create(made.objects[-1], dry_run=True)
    terms = stored["webhooks"][0]["namespaceSelector"]["matchExpressions"]
    assert sorted(tuple(each.values()) for each in terms) == expected
