import pytest

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.core.v1 import ConfigMap, Namespace, Node, Pod, Secret
from controllerkit.manifests import generate

READ = "get list watch"


class Zone(ck.Resource, api_version="example.com/v1", plural="zonen", scope="Cluster"):
    pass


async def reconcile(key, ctx):
    return None


def named(*runnables, **settings):
    return ck.Manager(*runnables, name="op", crds=[], **settings)


async def granted(manager, **options):
    """The verbs, by the role's namespace (`*` for the cluster) and the resource."""
    made = await generate(manager, image="operator", namespace="home", **options)
    return {
        f"{role['metadata'].get('namespace', '*')} {resource}": " ".join(rule["verbs"])
        for role in made.objects
        for rule in role.get("rules", ())
        for resource in rule.get("resources") or rule["nonResourceURLs"]
    }


async def test_a_callback_without_a_context_only_reads():
    assert await granted(named(ck.Controller("deploy", print))) == {"* deployments": READ}


async def test_namespaces_give_roles_and_cluster_scoped_kinds_a_cluster_role():
    controller = ck.Controller(
        Deployment,
        reconcile,
        owns=[ConfigMap],
        reads=[Node],
        watches=[ck.Watch(Secret, print, options=ck.ListOptions(namespace="vault"))],
        finalizer=ck.Finalizer("example.com/x", reconcile),
    )
    manager = named(controller, namespaces=["a"], lease=ck.Lease("op"))
    assert await granted(manager) == {
        "* nodes": READ,
        "a deployments": f"{READ} patch",
        "a deployments/status": "patch",
        "a deployments/finalizers": "update",
        "a configmaps": f"{READ} create patch delete",
        "a resourcequotas": "list",
        "a events": "create patch",
        "home leases": f"{READ} create update",
        "vault secrets": READ,
    }


async def test_a_controllers_namespace_narrows_its_children_and_not_what_it_reads():
    controller = ck.Controller(
        ConfigMap,
        reconcile,
        options=ck.ListOptions("shop"),
        owns=[Secret, Pod],
        reads=[Pod],
        finalizer=ck.Finalizer("example.com/x", reconcile),
    )
    assert await granted(named(controller)) == {
        "* pods": READ,
        "shop pods": "create patch delete",
        "shop secrets": f"{READ} create patch delete",
        "shop configmaps": f"{READ} patch",
        "shop configmaps/finalizers": "update",
        "shop resourcequotas": "list",
        "shop events": "create patch",
    }


async def test_events_of_a_cluster_scoped_kind_are_allowed_in_default():
    found = await granted(named(ck.Controller(Namespace, reconcile), namespaces=["a"]))
    assert found["default events"] == "create patch"


@pytest.mark.parametrize(("kind", "has_status"), [("pods", True), ("cm", False), (Zone, False)])
async def test_only_a_kind_with_a_status_gets_that_subresource(kind, has_status):
    found = await granted(named(ck.Controller(kind, reconcile)))
    assert any(name.endswith("/status") for name in found) == has_status


async def test_extra_rules_go_where_their_resources_live():
    async def service(manager):
        return None

    service.rbac = [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]
    rules = [
        {"apiGroups": [""], "resources": ["pods/eviction", "nodes/status"], "verbs": ["create"]},
        {"apiGroups": ["example.com"], "resources": ["zonen"], "verbs": ["delete"]},
    ]
    manager = named(ck.Controller(Zone, print, rbac=rules), service, namespaces=["a"])
    assert await granted(manager) == {
        "* zonen": f"{READ} delete",
        "* nodes/status": "create",
        "* /metrics": "get",
        "a pods/eviction": "create",
    }


async def test_configured_caches_and_own_informers_are_read_in_their_own_scope():
    vault = ck.CacheOptions(Secret, options=ck.ListOptions(namespace="vault"))
    pods = ck.Informer(ck.Client(), Pod, ck.ListOptions(namespace="b"))
    manager = named(
        ck.Controller(pods, print, reads=["secrets"]),
        caches=[vault, ck.CacheOptions(ConfigMap)],
        namespaces=["a"],
        shards=ck.Shards("op", namespace="locks"),
    )
    assert await granted(manager) == {
        "a configmaps": READ,
        "b pods": READ,
        "vault secrets": READ,
        "locks leases": f"{READ} create update delete",
    }


async def test_a_builder_is_asked_about_the_kinds_given():
    manager = named(builder=ck.per_kind(lambda gvk: ck.Controller(gvk, print, reads=[Node])))
    assert await granted(manager, kinds=["cm"]) == {"* configmaps": READ, "* nodes": READ}
    assert "--kind" in (await generate(manager, image="x", namespace="home")).notes[-1]


async def test_an_unknown_kind_is_guessed_with_a_note_or_refused():
    reads = ["other.example.com/v1/Policy", "gadgets.v1.other.example.com", "zone"]
    manager = named(ck.Controller(Zone, print, reads=reads), http=":8080")
    assert await granted(manager) == {"* zonen": READ, "* policies": READ, "* gadgets": READ}
    notes = (await generate(manager, image="x", namespace="home")).notes
    assert [note.split()[3] for note in notes] == reads[:2]
    with pytest.raises(ck.ConfigError, match='only a cluster can tell what "widgets" is'):
        await granted(named(ck.Controller("widgets", print)))


async def test_all_namespaces_is_the_whole_cluster():
    manager = named(ck.Controller("deploy", print), namespaces=ck.ALL_NAMESPACES)
    assert await granted(manager) == {"* deployments": READ}
