"""Hooks that the test kit registers, as the real API server calls them."""

import asyncio
import contextlib
import json
import threading

import pytest

import controllerkit as ck
from controllerkit.admission import Deny, Mutator, Validator, Webhooks
from controllerkit.kinds.admissionregistration.v1 import ValidatingWebhookConfiguration
from controllerkit.kinds.core.v1 import ConfigMap, Namespace, Secret
from controllerkit.testing import register_webhooks
from tests.support import eventually


def config_map(name="a", labels=None, **data):
    return ConfigMap(metadata=ck.ObjectMeta(name=name, labels=labels), data=data)


async def refuse(old, new, request):
    raise Deny("refused")


@pytest.fixture
def serving(kube_client):
    @contextlib.asynccontextmanager
    async def serve(*hooks):
        webhooks, namespaces = Webhooks(*hooks), [kube_client.namespace]
        async with register_webhooks(kube_client, webhooks, namespaces=namespaces), webhooks:
            yield webhooks

    return serve


async def test_hooks_are_in_force_from_the_start_of_the_block_to_its_end(kube_client):
    webhooks = Webhooks(Validator(Secret, refuse), Mutator(ConfigMap, refuse, labels="try"))
    objects = Secret(metadata=ck.ObjectMeta(name="a")), config_map(labels={"try": ""})
    for _ in range(3):
        manager = ck.Manager(webhooks, client=kube_client, namespaces=[kube_client.namespace])
        async with register_webhooks(kube_client, manager), manager:
            for obj in objects:
                with pytest.raises(ck.Forbidden, match="refused"):
                    await kube_client.create(obj, dry_run=True)
            elsewhere = Secret(metadata=ck.ObjectMeta(name="a", namespace="default"))
            await kube_client.create(elsewhere, dry_run=True)
            folder = webhooks.cert_dir
        for obj in objects:
            await kube_client.create(obj, dry_run=True)
        assert (webhooks.host, webhooks.port, folder.exists()) == (None, 9443, False)
    assert await kube_client.get(ValidatingWebhookConfiguration, "local") is None


async def test_a_successor_keeps_its_hooks_when_its_predecessor_leaves(serving, kube_client):
    async with contextlib.AsyncExitStack() as later:
        async with serving(Validator(Secret, refuse)):
            await later.enter_async_context(serving(Validator(ConfigMap, refuse, labels="try")))
        with pytest.raises(ck.Forbidden, match="refused"):
            await kube_client.create(config_map(labels={"try": ""}))


async def test_the_kit_refuses_what_could_not_work(serving, kube_client):
    config = {
        "current-context": "far",
        "contexts": [{"name": "far", "context": {"cluster": "far"}}],
        "clusters": [{"name": "far", "cluster": {"server": "https://cluster.invalid"}}],
    }
    far = ck.Client.from_kubeconfig(json.dumps(config))
    async with serving(Validator(Secret, refuse)) as webhooks:
        for client, target, error, cause in (
            (far, Webhooks(Validator(Secret, refuse)), ck.ConfigError, "not on this machine"),
            (kube_client, webhooks, RuntimeError, "enter register_webhooks first"),
            (kube_client, [webhooks], TypeError, "a Manager or Webhooks"),
        ):
            with pytest.raises(error, match=cause):
                await register_webhooks(client, target).__aenter__()


async def test_the_key_is_the_objects_own_in_a_collection_and_for_a_namespace(serving, kube_client):
    namespace = kube_client.namespace
    guarded = {ck.Key(namespace, "keep"), ck.Key("", namespace)}

    async def guard(old, new, request):
        if request.key in guarded:
            raise Deny(f"{request.key} is guarded")

    await kube_client.create(config_map("keep", {"try": ""}))
    this = {"kubernetes.io/metadata.name": namespace}
    async with serving(
        Validator(ConfigMap, guard, operations=["DELETE"]),
        Validator(Namespace, guard, operations=["DELETE"], labels=this),
    ):
        with pytest.raises(ck.Forbidden, match="/keep is guarded"):
            await kube_client.raw.request("DELETE", f"/api/v1/namespaces/{namespace}/configmaps")
        with pytest.raises(ck.Forbidden, match=f": {namespace} is guarded"):
            await kube_client.delete(Namespace, namespace)
    assert await kube_client.get(ConfigMap, "keep") is not None


async def test_the_server_calls_a_hook_only_if_its_conditions_match(serving, kube_client):
    conditions = {"has-data": "has(object.data)", "example.com/large": "size(object.data) > 1"}
    async with serving(Validator(ConfigMap, refuse, match_conditions=conditions)):
        await kube_client.create(config_map("small", a=""))
        with pytest.raises(ck.Forbidden, match="refused"):
            await kube_client.create(config_map("large", a="", b=""))
    with pytest.raises(ck.Invalid, match="matchConditions"):
        async with serving(Validator(ConfigMap, refuse, match_conditions=["not CEL"])):
            pass


@pytest.mark.parametrize(("policy", "counted"), [("Never", "1"), ("IfNeeded", "2")])
async def test_a_mutator_may_be_called_again_after_another(serving, kube_client, policy, counted):
    async def count(old, new, request):
        new.metadata.labels["count"] = str(len(new.data))

    async def add(old, new, request):
        new.data["added"] = ""

    async with serving(
        Mutator(ConfigMap, count, name="count", labels="try", reinvocation_policy=policy),
        Mutator(ConfigMap, add, name="add", labels="try"),
    ):
        stored = await kube_client.create(config_map(labels={"try": ""}, a=""))
    assert stored.metadata.labels["count"] == counted


async def test_slow_calls_of_one_hook_hold_up_no_other(serving, kube_client):
    release, entered = threading.Event(), []

    def slow(old, new, request):
        entered.append(request.key)
        release.wait()

    async with serving(
        Validator(ConfigMap, slow, labels="slow", timeout=30),
        Validator(Secret, lambda old, new, request: None),
    ):
        maps = [config_map(f"m{number}", {"slow": ""}) for number in range(45)]
        calls = asyncio.gather(*(kube_client.create(each) for each in maps))
        try:
            await eventually(lambda: len(entered) == 40)
            await kube_client.create(Secret(metadata=ck.ObjectMeta(name="a")))
            assert len(entered) == 40
        finally:
            release.set()
            await calls


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"match_conditions": {"no spaces": "true"}}, "is named like"),
        ({"match_conditions": [{"name": "a"}]}, "needs a CEL expression"),
        ({"match_conditions": ["true"] * 65}, "up to 64"),
        ({"match_conditions": [{"name": "a", "expression": "true"}] * 2}, "different names"),
        ({"reinvocation_policy": "Always"}, "Never or IfNeeded"),
        ({"reinvocation_policy": "IfNeeded"}, "only a Mutator"),
    ],
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        Validator(ConfigMap, refuse, **options)
