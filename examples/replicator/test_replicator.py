import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import Namespace, Secret
from controllerkit.testing import settle, skip_ahead
from examples.replicator.main import ROLE, TO, consent_to, manager


@pytest.fixture
async def spaces(kube_client, kube_namespace):
    """Three more namespaces, of which `shop` and `blog` accept Secrets from the test's own."""
    spaces = {name: f"{kube_namespace}-{name}" for name in ("shop", "blog", "wary")}
    for name, full_name in spaces.items():
        labels = None if name == "wary" else consent_to(kube_namespace)
        await kube_client.create(Namespace(metadata=ck.ObjectMeta(name=full_name, labels=labels)))
    return spaces


@pytest.fixture
def replicator(running, spaces, kube_namespace):
    return lambda **more: running(manager, namespaces=[kube_namespace, *spaces.values()], **more)


@pytest.fixture
def tokens(kube_client, spaces):
    """What the Secret `registry` holds in each namespace that has one."""

    async def read():
        found = {n: await kube_client.get(Secret, ck.Key(s, "registry")) for n, s in spaces.items()}
        return {name: secret.data["token"] for name, secret in found.items() if secret}

    return read


def source(*to, token=b"one", **fields):
    meta = ck.ObjectMeta(name="registry", labels={ROLE: "source"}, annotations={TO: ", ".join(to)})
    return Secret(metadata=meta, data={"token": token}, **fields)


async def test_a_copy_needs_both_the_offer_and_the_consent(replicator, spaces, tokens, kube_client):
    await kube_client.create(source(spaces["shop"], spaces["wary"], "*", "../nowhere"))
    async with replicator() as operator:
        await ck.until(kube_client, Secret, ck.Key(spaces["shop"], "registry"), bool, timeout=30)
        await settle(operator)
        assert await tokens() == {"shop": b"one"}

        await kube_client.update(source(spaces["blog"]))
        await settle(operator)
        assert await tokens() == {"blog": b"one"}

        await kube_client.patch(Namespace, spaces["blog"], {"metadata": {"labels": None}})
        await settle(operator)
        assert await tokens() == {}


async def test_copies_follow_their_source(replicator, spaces, tokens, kube_client):
    await kube_client.create(source(*spaces.values()))
    async with replicator(lease=None) as operator:
        await kube_client.update(source(*spaces.values(), token=b"two"))
        await settle(operator)
        assert await tokens() == {"shop": b"two", "blog": b"two"}

        copy = ck.Key(spaces["shop"], "registry")
        await kube_client.patch(Secret, copy, {"stringData": {"token": "edited"}})
        await kube_client.delete(Secret, ck.Key(spaces["blog"], "registry"))
        await settle(operator)
        assert await tokens() == {"shop": b"two", "blog": b"two"}

        await kube_client.patch(Secret, copy, {"immutable": True})
        await kube_client.update(source(*spaces.values(), token=b"three"))
        await settle(operator)
        assert await tokens() == {"shop": b"three", "blog": b"three"}

    await kube_client.delete(Secret, "registry")  # While no operator runs.
    async with replicator(lease=None) as operator:
        await settle(operator)
    assert await tokens() == {}
    assert await kube_client.get(Secret, "registry") is None


async def test_copies_go_when_their_source_loses_its_label(replicator, spaces, tokens, kube_client):
    await kube_client.create(source(spaces["shop"]))
    async with replicator(lease=None) as operator:
        await settle(operator)
        assert await tokens() == {"shop": b"one"}
    await kube_client.patch(Secret, "registry", {"metadata": {"labels": None}})
    async with replicator(lease=None) as operator:
        await settle(operator)
    assert await tokens() == {}


async def test_someone_elses_secret_is_left_alone(replicator, spaces, tokens, kube_client):
    meta = ck.ObjectMeta(name="registry", namespace=spaces["blog"])
    theirs = await kube_client.create(Secret(metadata=meta, data={"token": b"theirs"}))
    await kube_client.create(source(*spaces.values()))
    async with replicator(lease=None) as operator:
        await settle(operator)
        assert await tokens() == {"shop": b"one", "blog": b"theirs"}

        # The refusal in one namespace does not keep a copy alive in another.
        await kube_client.patch(Namespace, spaces["shop"], {"metadata": {"labels": None}})
        await settle(operator)
        assert await tokens() == {"blog": b"theirs"}

        await kube_client.delete(Secret, ck.Key.of(theirs))
        await skip_ahead(operator, 60)
        await settle(operator)
        assert await tokens() == {"blog": b"one"}


async def test_a_service_accounts_token_is_never_copied(replicator, spaces, tokens, kube_client):
    token = source(spaces["shop"], type="kubernetes.io/service-account-token")
    token.metadata.annotations["kubernetes.io/service-account.name"] = "default"
    await kube_client.create(token)
    async with replicator(lease=None) as operator:
        await settle(operator)
    assert await tokens() == {}
