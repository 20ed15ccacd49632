"""A hook that did not get to judge a request does not allow it."""

import sys

import pytest

import controllerkit as ck
from controllerkit.admission import Deny, Validator, Webhooks
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.testing import register_webhooks


async def refuse():
    raise Deny("refused")


async def hook(old, new, request):
    match new.metadata.name:
        case "helper":
            refuse()
        case "read":
            assert request.get(ConfigMap, "permit") is not None
        case "exit":
            sys.exit(0)


def plain_hook(old, new, request):
    if new.metadata.name == "plain":
        assert request.get(ConfigMap, "permit") is not None


async def test_a_forgotten_await_or_an_exit_denies_only_its_request(kube_client):
    hooks = Webhooks(Validator(ConfigMap, hook), Validator(ConfigMap, plain_hook, name="plain"))
    manager = ck.Manager(hooks, client=kube_client, namespaces=[kube_client.namespace])
    async with register_webhooks(kube_client, manager), manager:
        for name in ("helper", "read", "plain", "exit"):
            with pytest.raises(ck.ApiError, match="the webhook failed"):
                await kube_client.create(ConfigMap(metadata=ck.ObjectMeta(name=name)))
        await kube_client.create(ConfigMap(metadata=ck.ObjectMeta(name="other")))
