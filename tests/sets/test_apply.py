import copy
import json

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap
from controllerkit.testing import install
from tests.sets.support import (
    MARK,
    PRUNE,
    deployment,
    edit,
    manifest,
    names,
    new_kind,
    recorded,
    records,
    service,
    settings,
    stored,
)
from tests.support import eventually


async def test_a_set_is_created_changed_pruned_and_deleted(client, proxy):
    typed = ConfigMap(metadata=ck.ObjectMeta(name="typed"), data={"a": "b"})
    objects = [deployment("web"), service("web"), settings("a"), settings("b"), typed]
    given = copy.deepcopy(objects)
    result = await ck.apply_set(client, "app", objects)
    assert objects == given
    assert names(result.created) == ["a", "b", "typed", "web", "web"]
    assert result.created[0].gvk == ck.GVK("apps", "v1", "Deployment")
    assert result.created[0].key == ck.Key(client.namespace, "web")
    assert {gvk.kind for gvk in result.kinds} == {"ConfigMap", "Deployment", "Service"}
    assert result.objects[1]["spec"]["clusterIP"]
    assert result.objects[4].metadata.uid

    with proxy.no_writes():
        assert len((await ck.apply_set(client, "app", objects)).unchanged) == 5

    result = await ck.apply_set(client, "app", iter([settings("a", "2"), typed, settings("c")]))
    lists = (result.created, result.changed, result.unchanged, result.pruned)
    assert list(map(names, lists)) == [["c"], ["a"], ["typed"], ["b", "web", "web"]]
    assert await stored(client, service("web")) is None
    assert await recorded(client) == ["a", "c", "typed"]

    assert names((await ck.delete_set(client, "app")).pruned) == ["a", "c", "typed"]
    assert await client.list(ConfigMap, ck.ListOptions(client.namespace)) == []
    with proxy.no_writes():
        await ck.delete_set(client, "app")


async def test_one_call_orders_what_depends_on_each_other_and_deletes_in_reverse(client, proxy):
    gvk, definition = new_kind()
    home = f"{client.namespace}-new"
    hooks = manifest("admissionregistration.k8s.io/v1/ValidatingWebhookConfiguration", home)
    pod = {"serviceAccountName": "me", "containers": [{"name": "a", "image": "a"}]}
    objects = [
        hooks,
        manifest(gvk, "thing"),
        manifest("Pod", "pod", spec=pod),
        settings("settings"),
        manifest("ServiceAccount", "me"),
        definition,
        manifest("Namespace", home, {"namespace": "ignored"}),
    ]
    with_dry_run = await ck.apply_set(client, "app", objects, home, dry_run=True)
    assert len(with_dry_run.created) == len(with_dry_run.objects) == 7
    assert all("dryRun" in each.query for each in proxy.sent(verb="patch"))

    proxy.requests.clear()
    result = await ck.apply_set(client, "app", objects, home, record_namespace=home)
    assert result.created == with_dry_run.created
    order = ["me", "settings", "pod", "thing", home]
    sent = [each.name for each in proxy.sent(verb="patch") if "controllerkit" not in each.name]
    assert sent[-5:] == order

    result = await ck.delete_set(client, "app", record_namespace=home, timeout=60)
    assert [each.name for each in proxy.sent(verb="delete")][:5] == order[::-1]
    assert {each.gvk.kind for each in result.released} == {"Namespace", definition["kind"]}


async def test_a_dry_run_reports_what_a_real_one_does_and_changes_nothing(client):
    await ck.apply_set(client, "app", [settings("a"), settings("b"), settings("c")])
    before = await client.list("v1/ConfigMap", ck.ListOptions(client.namespace))
    objects = [settings("a"), settings("b", "2"), settings("d")]
    dry = await ck.apply_set(client, "app", objects, dry_run=True)
    assert await client.list("v1/ConfigMap", ck.ListOptions(client.namespace)) == before
    real = await ck.apply_set(client, "app", objects)
    for part in ("created", "changed", "unchanged", "pruned"):
        assert getattr(dry, part) == getattr(real, part) != []


async def test_an_object_may_use_a_field_that_its_crd_gains_in_the_same_call(client):
    gvk, definition = new_kind()
    schema = {"type": "object", "properties": {"old": {"type": "string"}}}
    definition["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": schema}
    await ck.apply_set(client, "app", [definition, manifest(gvk, "a", old="x")])
    schema["properties"]["new"] = {"type": "string"}
    result = await ck.apply_set(client, "app", [definition, manifest(gvk, "a", new="y")])
    assert result.objects[1]["new"] == "y"


async def test_refused_objects_share_one_error_and_nothing_is_pruned(client):
    await ck.apply_set(client, "app", [settings("old")])
    bad = [settings("Not_A_Name"), manifest("nowhere.example.com/v1/Thing", "unknown")]
    bad.append(settings("homeless", namespace=f"{client.namespace}-absent"))
    with pytest.raises(ck.Error, match='the set "app": 3 objects failed') as caught:
        await ck.apply_set(client, "app", [*bad, deployment("good")])
    for text in ("Not_A_Name", "RFC 1123", "unknown", "does not serve", "homeless", "not found"):
        assert text in str(caught.value)
    assert await stored(client, deployment("good"))
    assert await stored(client, settings("old"))
    with pytest.raises(ck.Invalid):
        await ck.apply_set(client, "app", bad[:1])
    assert names((await ck.apply_set(client, "app", [settings("new")])).pruned) == ["good", "old"]
    assert await recorded(client) == ["new"]


async def test_a_crd_whose_names_are_taken_fails_its_objects_at_once(client):
    gvk, first = new_kind()
    second = copy.deepcopy(first)
    first["spec"]["names"] |= {"kind": "Other", "shortNames": ["things"]}
    await install(client, first)
    second["metadata"]["name"], second["spec"]["names"]["plural"] = f"things.{gvk.group}", "things"
    with pytest.raises(ck.Invalid, match=r"1 object failed.*its CRD is refused.*already in use"):
        await ck.apply_set(client, "app", [second, manifest(gvk, "a")])


async def test_an_existing_object_needs_adopt_and_another_sets_is_refused(client):
    theirs = await client.apply(settings("a", "theirs"))
    for _ in range(2):  # Being in the record after the first try makes no difference.
        with pytest.raises(ck.AlreadyExists, match="pass adopt=True"):
            await ck.apply_set(client, "one", [settings("a")])
    await ck.delete_set(client, "one")
    assert await stored(client, theirs) == theirs

    assert names((await ck.apply_set(client, "one", [settings("a")], adopt=True)).changed) == ["a"]
    rivals = [(client, "two", None), (client.view(field_manager="other"), "one", None)]
    for rival, name, home in [*rivals, (client, "one", "default")]:
        with pytest.raises(ck.AlreadyExists, match=r"belongs to another set \(one-"):
            await ck.apply_set(rival, name, [settings("a", "2")], adopt=True, record_namespace=home)
        await ck.delete_set(rival, name, record_namespace=home)
    assert (await stored(client, theirs))["data"] == {"value": "1"}


async def test_a_copied_mark_makes_no_member(client):
    [original] = (await ck.apply_set(client, "one", [settings("a")])).objects
    await client.create(settings("b", labels=original["metadata"]["labels"]))
    with pytest.raises(ck.AlreadyExists, match="pass adopt=True"):
        await ck.apply_set(client, "one", [settings("a"), settings("b")])
    assert (await ck.apply_set(client, "two", [settings("b")], adopt=True)).changed


async def test_a_mark_that_an_edit_removed_is_put_back(client):
    await ck.apply_set(client, "app", [settings("a")])
    await client.update(settings("a"), field_manager="kubectl-replace")
    assert MARK not in (await stored(client, settings("a")))["metadata"].get("labels", {})
    assert (await ck.apply_set(client, "app", [settings("a")])).changed
    assert (await ck.delete_set(client, "app")).pruned


async def test_take_over_drops_the_fields_of_an_earlier_tool(client):
    old = manifest("ConfigMap", "a", data={"value": "0", "dropped": "x"})
    await client.create(old, field_manager="old-tool")
    result = await ck.apply_set(client, "app", [settings("a")], adopt=True, take_over=["old-tool"])
    assert result.objects[0]["data"] == {"value": "1"}


async def test_a_renamed_field_manager_takes_over_its_old_set(client):
    old = client.view(field_manager="old")
    await ck.apply_set(old, "app", [settings("a")])
    await ck.apply_set(client, "app", [settings("a")], adopt=True, take_over=["old"])
    assert (await ck.delete_set(old, "app")).pruned == []
    with pytest.raises(ck.AlreadyExists, match="belongs to another set"):
        await ck.apply_set(
            client, "rival", [settings("a")], adopt=True, take_over=["controllerkit"]
        )
    assert names((await ck.delete_set(client, "app")).pruned) == ["a"]


async def test_annotations_stand_for_initial_and_recreate(client):
    terms = {"controllerkit.dev/initial": "spec.replicas, spec.paused"}
    terms["controllerkit.dev/recreate"] = "Background"
    [old] = (await ck.apply_set(client, "app", [deployment("a", 1, annotations=terms)])).objects
    await edit(client, old, spec={"replicas": 0})
    result = await ck.apply_set(client, "app", [deployment("a", 1, "new", annotations=terms)])
    [new] = result.objects
    assert new["metadata"]["uid"] != old["metadata"]["uid"]
    assert (new["spec"]["replicas"], names(result.changed), result.pruned) == (0, ["a"], [])


async def test_empty_rules_do_not_undo_an_aggregation(client, proxy):
    role, label = "rbac.authorization.k8s.io/v1/ClusterRole", {"into": client.namespace}
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}
    selectors = {"clusterRoleSelectors": [{"matchLabels": label}]}
    whole = manifest(role, client.namespace, rules=[], aggregationRule=selectors)
    objects = [whole, manifest(role, f"{client.namespace}-part", {"labels": label}, rules=[rule])]
    await ck.apply_set(client, "app", objects)

    async def is_aggregated():
        return (await stored(client, whole)).get("rules") == [rule]

    await eventually(is_aggregated)
    with proxy.no_writes():
        await ck.apply_set(client, "app", objects)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([{"metadata": {"name": "a"}}], 'object 2: .* needs "apiVersion" and "kind"'),
        ([manifest("ConfigMap", None)], 'object 2: this ConfigMap has no "metadata.name"'),
        ([settings("a/b")], 'object 2: .* contains "/"'),
        ([settings("b", namespace="A")], "object 2: .* is not a namespace"),
        ([settings("b", labels=["a"])], "metadata.labels must be a mapping"),
        ([settings("b", float("nan"))], "JSON cannot hold"),
        (["text"], "object 2: expected a Resource"),
        ([settings("a")], "object 2: ConfigMap .* is given twice; the first is at object 1"),
        (
            [manifest(f"autoscaling/{v}/HorizontalPodAutoscaler", "b") for v in ("v1", "v2")],
            "twice",
        ),
        ([settings("b", annotations={PRUNE: "false"})], '"enabled" or "disabled"'),
        ([settings("b", annotations={"controllerkit.dev/recreate": "yes"})], "recreate must be"),
        ([settings("b", annotations={"controllerkit.dev/initial": "dta.a"})], "leads nowhere"),
        ([settings(f"n{n}") for n in range(10_000)], "more than 10,000 objects"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
async def test_bad_objects_are_refused_before_any_write(client, proxy, bad, cause):
    with proxy.no_writes(), pytest.raises(ck.DecodeError, match=cause):
        await ck.apply_set(client, "app", [settings("a"), *bad])


async def test_wrong_arguments_are_refused_before_any_write(client, proxy, tmp_path):
    with proxy.no_writes():
        with pytest.raises(ck.Error, match="no objects; to remove a set, call delete_set"):
            await ck.apply_set(client, "app", [])
        for objects in (settings("a"), tmp_path, "text"):
            with pytest.raises(TypeError, match="a list of objects"):
                await ck.apply_set(client, "app", objects)
        for wrong in (
            {"name": ""},
            {"namespace": "A"},
            {"take_over": "a"},
            {"record_namespace": ""},
        ):
            with pytest.raises(ValueError, match=next(iter(wrong))):
                await ck.apply_set(client, **{"name": "a", "objects": [settings("a")]} | wrong)


async def test_an_object_given_twice_is_named_with_both_files(client, proxy, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(settings("same")))
    (tmp_path / "b.json").write_text(
        "\n" + json.dumps(settings("same", namespace=client.namespace))
    )
    joined = ck.load_yaml(tmp_path / "a.json") + ck.load_yaml(tmp_path / "b.json")
    for objects in (ck.load_yaml(tmp_path), joined):
        with proxy.no_writes(), pytest.raises(ck.DecodeError, match=r"b\.json:2: .*a\.json:1$"):
            await ck.apply_set(client, "app", objects)


async def test_the_record_and_the_marks_never_change(control_plane):
    async with control_plane.client(namespace="default") as client:
        [obj] = (await ck.apply_set(client, "My App!", [settings("stored-format")])).objects
        record = await client.get(
            "v1/ConfigMap", "controllerkit-set-my-app-3d5f5ac7be5cadcfb73ada23"
        )
        await ck.delete_set(client, "My App!")
    assert obj["metadata"]["labels"] == {MARK: "my-app-3d5f5ac7be5cadcfb73ada23"}
    assert record["metadata"]["labels"] == {f"{MARK}-record": "my-app-3d5f5ac7be5cadcfb73ada23"}
    assert record["data"] == {
        "format": "1",
        "set": "My App!",
        "owner": "default",
        "fieldManager": "controllerkit",
        "continued": "false",
        "namespace": "default",
        "objects": f'[\n["v1/ConfigMap","default","stored-format","{obj["metadata"]["uid"]}"]\n]\n',
    }


async def test_a_long_record_is_split_and_shrinks_again(client, timings):
    timings(record_part_bytes=300)
    objects = [settings(f"n{n}") for n in range(10)]
    await ck.apply_set(client, "app", objects)
    first, *others = await records(client)
    assert len(others) > 1
    assert await recorded(client) == [f"n{n}" for n in range(10)]

    await client.delete("v1/ConfigMap", first["metadata"]["name"])
    await ck.apply_set(client, "app", objects)
    assert len((await ck.apply_set(client, "app", objects[:1])).pruned) == 9
    assert await recorded(client) == ["n0"]
    await ck.delete_set(client, "app")
    assert await client.list("v1/ConfigMap", ck.ListOptions(client.namespace)) == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"format": "2"}, "newer release"),
        ({"objects": "[1"}, "is damaged"),
        ({"objects": '[["v1/Secret", "..", "a", ""]]'}, "is damaged"),
    ],
)
async def test_a_record_that_cannot_be_read_is_left_alone(client, proxy, data, cause):
    await ck.apply_set(client, "app", [settings("a")])
    await edit(client, (await records(client))[0], data=data)
    with proxy.no_writes():
        with pytest.raises(ck.DecodeError, match=cause):
            await ck.apply_set(client, "app", [settings("b")])
        with pytest.raises(ck.DecodeError, match=cause):
            await ck.delete_set(client, "app")
