import contextlib
import json
import ssl

import aiohttp
import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.admission import Converter, Webhooks
from controllerkit.kinds.apiextensions.v1 import CustomResourceDefinition
from controllerkit.testing import install, register_webhooks
from tests.support import eventually

JSON = "application/json"


async def test_a_stored_object_that_fails_is_named_until_it_is_mended(kube_client, kind, visitor):
    await install(kube_client, kind.Old)
    await kube_client.create(kind.v1("good"))
    await kube_client.create(kind.v1("bad", schedule="hunter2"))
    key, name = f"{kube_client.namespace}/bad", f"Backup.{kube_client.namespace}.example.com"
    manager = ck.Manager(Webhooks(kind.converter), client=kube_client, http="127.0.0.1:0")

    def reason():
        return manager.health().controllers["webhooks"].reason

    async def mend():
        with contextlib.suppress(ck.ApiError):
            return await kube_client.patch(kind.V1, "bad", {"spec": {"schedule": "1 2"}})

    with capture_logs() as logs:
        async with register_webhooks(kube_client, manager), manager:
            for _ in range(2):
                with pytest.raises(ck.ApiError, match=f'"{key}" from .*raised ValueError'):
                    await kube_client.get(kind.New, "bad")
            assert (await kube_client.get(kind.New, "good")).spec.images == ["tar"]
            assert f'cannot convert Backup "{key}"' in reason()
            # An unready Pod would lose its admission endpoint, and nobody could mend the object.
            assert manager.health().ready
            metrics = await visitor.scrape(manager)
            assert metrics["controllerkit_unconvertible_object", name] == 1
            assert metrics["controllerkit_conversion_failures_total", name] >= 2

            # The server converts an object to the storage version before it changes it.
            stored = await kube_client.get(CustomResourceDefinition, kind.name)
            address = ck.to_dict(stored.spec.conversion.webhook.client_config)
            await install(kube_client, ck.crd(kind.Old, kind.New, conversion=address))
            await eventually(mend)
            assert len(await kube_client.list(kind.New)) == 2
            await eventually(lambda: not reason())
    [line] = [line for line in logs if line["event"] == "conversion failed"]
    assert line["key"] == key
    assert "minute, hour = spec.schedule.split()" in line["exception"]
    assert "hunter2" not in str(logs)


async def test_a_converter_that_returns_the_wrong_class_stores_nothing(kube_client, kind):
    webhooks = Webhooks(Converter(kind.Old, kind.New, up=lambda old: old, down=kind.down))
    async with register_webhooks(kube_client, webhooks), webhooks:
        with pytest.raises(ck.ApiError, match=r'/a" from .* returned an instance of Old'):
            await kube_client.create(kind.v1())
        assert await kube_client.list(kind.New) == []


async def test_a_malformed_review_gets_a_400_and_an_unknown_version_a_failure(converting, kind):
    def review(objects, desired=kind.New.api_version):
        request = {"uid": "1", "desiredAPIVersion": desired, "objects": objects}
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview"}
        return json.dumps(head | {"request": request})

    trust = ssl.create_default_context(cafile=converting.cert_dir / "ca.crt")
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trust)) as session:

        async def post(body):
            url = f"https://127.0.0.1:{converting.port}/convert"
            async with session.post(url, data=body, headers={"Content-Type": JSON}) as reply:
                return (await reply.json())["response"] if reply.status == 200 else reply.status

        for body in ("", "[]", review([1]), review([{}]), review([kind.v1() | {"metadata": 1}])):
            assert await post(body) == 400
        for body, cause in (
            (review([kind.v1(), kind.v1() | {"kind": "Other"}]), "no Converter for this kind"),
            (review([kind.v1()], "example.com/v9"), "no Converter for example.com/v9"),
        ):
            response = await post(body)
            assert (response["result"]["status"], "convertedObjects" in response) == (
                "Failure",
                False,
            )
            assert cause in response["result"]["message"]
        assert len((await post(review([kind.v1(), kind.v2()])))["convertedObjects"]) == 2
