import pytest
from structlog.testing import capture_logs

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.coordination.v1 import Lease
from controllerkit.kinds.core.v1 import ConfigMap, Node, Secret
from tests.support import eventually

REVIEWS = "authorization.k8s.io"


async def reconcile(key, ctx):
    return None


@pytest.fixture
def allow(control_plane, kube_namespace):
    """`await allow(rule)` gives a user who has only that rule, and only in the namespace."""

    async def allow(*rules):
        manager = ck.Manager(ck.Reconciler("a", print), namespaces=[kube_namespace])
        manager.runnables[0].rbac = rules
        return await control_plane.grant(manager)

    return allow


async def test_one_error_lists_every_missing_permission(proxy, allow, kube_namespace):
    user = await allow({"apiGroups": ["apps"], "resources": ["*"], "verbs": ["list", "watch"]})
    controller = ck.Controller(
        Deployment,
        reconcile,
        owns=[ConfigMap],
        reads=[Node],
        finalizer=ck.Finalizer("example.com/x", reconcile),
        rbac=[
            {"resources": ["pods/log"], "resourceNames": ["db"], "verbs": ["get"]},
            {"nonResourceURLs": ["/metrics", "/version"], "verbs": ["get"]},
        ],
    )
    client = proxy.client(user=user)
    manager = ck.Manager(
        controller, client=client, namespaces=[kube_namespace], lease=ck.Lease("a")
    )
    with pytest.raises(ck.Forbidden) as caught:
        await manager.__aenter__()
    assert str(caught.value).replace(f'in namespace "{kube_namespace}"', "here").splitlines() == [
        f'forbidden for {user}, who runs the manager "controllerkit":',
        "  cannot get deployments.apps here, nor patch them",
        "  cannot list configmaps here, nor watch or create or patch or delete them",
        "  cannot list nodes in the whole cluster, nor watch them",
        '  cannot get pods/log "db" here',
        "  cannot get /metrics",
        "  cannot list leases.coordination.k8s.io here, nor watch or get or create or update them",
        "it may also need these:",
        "  cannot patch deployments.apps/status here",
        "  cannot get configmaps here",
        "  cannot get nodes in the whole cluster",
        "  cannot create events.events.k8s.io here, nor patch them",
        "grant these; `controllerkit manifests` prints the roles",
    ]
    assert len(proxy.sent(group=REVIEWS)) == 3
    assert not proxy.sent(verb=["list", "watch"])


async def test_a_role_in_one_namespace_does_not_pass_for_the_cluster(proxy, allow):
    user = await allow({"resources": ["secrets"], "verbs": ["*"]})
    manager = ck.Manager(ck.Controller(Secret, print), client=proxy.client(user=user))
    with pytest.raises(ck.Forbidden, match="cannot list secrets in the whole cluster"):
        await manager.__aenter__()


async def test_what_may_not_be_needed_is_one_warning(proxy, allow, kube_namespace):
    user = await allow({"resources": ["secrets"], "verbs": ["get", "list", "watch"]})
    secrets = ck.Controller(Secret, reconcile)
    with capture_logs() as logs:
        async with ck.Manager(secrets, client=proxy.client(user=user), namespaces=[kube_namespace]):
            pass
    assert [line["missing"] for line in logs if line["log_level"] == "warning"] == [
        [f'cannot create events.events.k8s.io in namespace "{kube_namespace}", nor patch them']
    ]


async def test_three_hundred_controllers_take_one_review(proxy, kube_namespace):
    many = [ck.Controller(Secret, reconcile, name=f"c{n}", owns=[ConfigMap]) for n in range(300)]
    async with ck.Manager(*many, client=proxy.client(), namespaces=[kube_namespace]):
        assert len(proxy.sent(group=REVIEWS)) == 1


@pytest.mark.parametrize("incomplete", [True, False])
async def test_what_another_authorizer_allows_is_not_called_missing(
    proxy, allow, kube_namespace, incomplete
):
    user = await allow({"resources": ["secrets"], "verbs": ["get", "list", "watch"]})
    proxy.answer(201, {"status": {"incomplete": incomplete}}, resource="selfsubjectrulesreviews")
    secrets = ck.Controller(Secret, print, reads=[ConfigMap])
    manager = ck.Manager(secrets, client=proxy.client(user=user), namespaces=[kube_namespace])
    with pytest.raises(ck.Forbidden, match="cannot list configmaps") as caught:
        await manager.__aenter__()
    assert "secrets" not in str(caught.value)


@pytest.mark.parametrize("fault", ["refused", "malformed", "silent"])
async def test_a_check_that_fails_does_not_stop_the_start(proxy, kube_namespace, fault):
    if fault == "silent":
        proxy.go_silent(group=REVIEWS)
    else:
        proxy.answer(403 if fault == "refused" else 201, "<html>", group=REVIEWS)
    secrets = ck.Controller(Secret, print)
    manager = ck.Manager(
        secrets, client=proxy.client(), namespaces=[kube_namespace], sync_timeout=4
    )
    async with manager:
        assert manager.health().ready


async def test_a_missing_kind_or_server_is_reported_as_such(proxy):
    missing = ck.Controller("nowhere.example.com/v1/Gap", print, reads=[Secret])
    with pytest.raises(ck.KindNotServed):
        await ck.Manager(missing, client=proxy.client()).__aenter__()
    with proxy.refuse_connections(), pytest.raises(ck.Unreachable):
        await ck.Manager(ck.Controller(Secret, print), client=proxy.client()).__aenter__()


async def test_a_manager_that_needs_no_cluster_sends_nothing(proxy):
    caches = [ck.CacheOptions(Secret)]
    async with ck.Manager(ck.Reconciler("a", reconcile), client=proxy.client(), caches=caches):
        assert proxy.requests == []


async def test_roles_that_are_limited_to_the_needed_names_are_enough(
    allow, kube_client, control_plane, kube_namespace
):
    runs, verbs = [], ["get", "list", "watch"]
    rules = [
        {"resources": ["secrets"], "resourceNames": ["only"], "verbs": verbs},
        {
            "apiGroups": ["coordination.k8s.io"],
            "resources": ["leases"],
            "resourceNames": ["op"],
            "verbs": [*verbs, "update"],
        },
    ]
    user = await allow(*rules)
    await kube_client.create(Lease(metadata=ck.ObjectMeta(name="op")))
    await kube_client.create(Secret(metadata=ck.ObjectMeta(name="only")))

    def manager(name):
        one = ck.ListOptions(kube_namespace, fields={"metadata.name": name})
        controller = ck.Controller(Secret, lambda key: runs.append(key.name), options=one)
        client = control_plane.client(user=user, namespace=kube_namespace)
        return ck.Manager(controller, client=client, lease=ck.Lease("op"))

    async with manager("only"):
        await eventually(lambda: runs == ["only"])
    with pytest.raises(ck.Forbidden, match="cannot list secrets"):
        await manager("another").__aenter__()
