from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.testing import eventually


async def test_a_callback_that_fails_on_a_secret_does_not_log_its_value(kube_client):
    async def reconcile(key, ctx):
        pass

    def port(*states):
        return int(states[-1].data["port"])

    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="a"), data={"port": b"hunter2"}))
    with capture_logs() as lines:
        async with ck.Manager(
            ck.Controller(Secret, reconcile, when=port),
            ck.Controller(ConfigMap, reconcile, watches=[ck.Watch(Secret, port)]),
            caches=[ck.CacheOptions(Secret, transform=port, indexes={"port": port})],
            client=kube_client,
            namespaces=[kube_client.namespace],
        ):
            await kube_client.patch(Secret, "a", {"stringData": {"port": "hunter3"}})
            await eventually(lambda: len({e["event"] for e in lines if "(hidden)" in str(e)}) == 4)
    assert "hunter" not in str(lines)
