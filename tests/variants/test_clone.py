import copy
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controllerkit.objects import Selector
from controllerkit.variants import VariantError
from controllerkit.variants._clone import clone
from controllerkit.variants._file import parse
from controllerkit.variants._traffic import PodSelector, Survey
from controllerkit.variants._variant_marks import Identity
from tests.variants.support import deployment, file

CLAIMS = dict.fromkeys(
    [
        "kubectl.kubernetes.io/last-applied-configuration",
        "applyset.kubernetes.io/part-of",
        "deployment.kubernetes.io/revision",
        "app.kubernetes.io/managed-by",
        "app.kubernetes.io/instance",
        "meta.helm.sh/release-name",
        "helm.sh/chart",
        "argocd.argoproj.io/tracking-id",
        "kustomize.toolkit.fluxcd.io/name",
        "helm.toolkit.fluxcd.io/name",
        "configmanagement.gke.io/managed",
        "configsync.gke.io/resource-id",
        "config.k8s.io/owning-inventory",
        "objectset.rio.cattle.io/hash",
        "workload.user.cattle.io/workloadselector",
        "field.cattle.io/publicEndpoints",
        "cattle.io/creator",
        "tanka.dev/environment",
    ],
    "x",
)


def cloned(source=None, text=None, selectors=()):
    source = source or deployment()
    source["metadata"]["namespace"] = "shop"
    untouched = copy.deepcopy(source)
    survey = Survey([PodSelector(kind, "c", Selector.parse(s)) for kind, s in selectors])
    result = clone(source, parse(text or file(), "v.yaml"), survey)
    assert source == untouched
    return result


def pod_labels(result):
    labels = result.body["spec"]["template"]["metadata"]["labels"]
    return {key for key in labels if not key.startswith("controllerkit.dev/")}


def test_a_clone_has_nothing_that_the_server_an_owner_or_a_tool_put_on_the_source():
    metadata = {
        "uid": "1",
        "resourceVersion": "2",
        "generation": 3,
        "managedFields": [{}],
        "ownerReferences": [{}],
        "finalizers": ["example.com/hold"],
        "labels": CLAIMS | {"team": "payments"},
        "annotations": CLAIMS | {"nothelm.sh/note": "kept"},
    }
    labels = CLAIMS | {"app": "checkout", "team": "payments"}
    source = deployment(metadata=metadata, labels=labels, paused=True, replicas=7, novel="kept")
    result = cloned(source | {"status": {"replicas": 7}})
    body = result.body
    assert body.keys() == {"apiVersion", "kind", "metadata", "spec"}
    assert body["metadata"].keys() == {"name", "namespace", "labels", "annotations"}
    assert not CLAIMS.keys() & {*body["metadata"]["labels"], *body["metadata"]["annotations"]}
    assert body["metadata"]["annotations"]["nothelm.sh/note"] == "kept"
    assert pod_labels(result) == {"team"}
    assert "paused" not in body["spec"]
    assert (body["spec"]["replicas"], body["spec"]["novel"]) == (1, "kept")


def test_changes_merge_into_a_container_and_keep_the_order_of_its_variables():
    source = deployment()
    container = source["spec"]["template"]["spec"]["containers"][0]
    container["args"] = ["old"]
    container["env"] += [{"name": "KEY", "valueFrom": {}}, {"name": "GONE"}, {"name": "GONE"}]
    changes = {
        "image": "shop/checkout:2",
        "env": {"NEW": "1", "KEY": "plain", "CACHE": "on", "GONE": None, "NEVER": None},
        "resources": {"limits": {"cpu": 2, "memory": None}, "requests": {"cpu": 0.5}},
        "command": ["run"],
        "args": [],
    }
    pod = cloned(source, file(changes)).body["spec"]["template"]["spec"]
    env = {"CACHE": "on", "URL": "$(CACHE)", "KEY": "plain", "NEW": "1"}
    assert pod["containers"][0] == {
        "name": "web",
        "image": "shop/checkout:2",
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "resources": {"limits": {"cpu": "2"}, "requests": {"cpu": "0.5"}},
        "command": ["run"],
    }


def test_an_init_container_can_be_changed():
    source = deployment(pod={"initContainers": [{"name": "setup", "image": "a"}]})
    result = cloned(source, file(changes={"containers": {"setup": {"image": "b"}}}))
    assert result.body["spec"]["template"]["spec"]["initContainers"][0]["image"] == "b"


def test_an_unknown_container_gives_the_line_and_the_nearest_name():
    with pytest.raises(VariantError, match=r'v.yaml:7: .*no such container; did you mean "web"'):
        cloned(text=file(changes={"containers": {"webb": {"image": "b"}}}))


@settings(max_examples=100, deadline=None, database=None)
@given(st.sampled_from(["", "a" * 240]), st.sets(st.text(min_size=1), min_size=2, max_size=2))
def test_names_and_labels_are_valid_and_distinct_however_long_the_input(stem, ends):
    words = [stem + end for end in ends]
    identities = [Identity(experiment, variant) for experiment in words for variant in words]
    sources = [stem + "a.b", stem + "a-b"]
    names = {identity.name(source) for identity in identities for source in sources}
    assert len(names) == 8
    assert all(re.fullmatch(r"[a-z0-9][-a-z0-9]{0,61}[a-z0-9]", name) for name in names)
    assert len({Selector.parse(identity.labels) for identity in identities}) == 4


def test_the_derivation_of_names_and_labels_never_changes():
    identity = Identity("Größe: " + "e" * 70, "More CPU " * 9)
    assert (identity.name("s" * 99), *identity.labels.values()) == (
        "sssssssssssssssssssss-more-cpu-more-cpu-more-cpu-mor-ed69c079f3",
        "gr-e-eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee-67e45b0bb1610c39",
        "more-cpu-more-cpu-more-cpu-more-cpu-more-cpu-m-290c9320c616d207",
    )


def test_isolation_withholds_only_the_labels_that_something_selects_by():
    assert pod_labels(cloned()) == {"tier", "team"}
    assert pod_labels(cloned(selectors=[("Service", "app=checkout,tier=web")])) == {"tier", "team"}
    assert pod_labels(cloned(selectors=[("Service", "tier=web")])) == {"team"}


def test_isolation_escapes_a_selector_that_matches_only_once_a_label_is_withheld():
    assert pod_labels(cloned(selectors=[("Deployment", "team=payments,!app")])) == {"tier"}


def test_a_variant_that_cannot_be_isolated_is_refused():
    with pytest.raises(VariantError, match="cannot isolate the variant: Deployment c"):
        cloned(selectors=[("Deployment", "app notin (checkout)")])


def test_isolation_keeps_a_label_that_the_file_sets_and_withholds_others():
    source = deployment(selector={"app": "checkout", "version": "v1"})
    text = file(changes={"labels": {"version": "canary", "team": None}})
    result = cloned(source, text, [("Service", "tier=web,version")])
    assert pod_labels(result) == {"version"}
    for holder in (result.body, result.body["spec"]["template"]):
        assert holder["metadata"]["labels"]["version"] == "canary"
        assert "team" not in holder["metadata"]["labels"]


def test_a_label_cannot_bring_traffic_to_an_isolated_variant():
    changes, selectors = {"labels": {"app": "cart"}}, [("Service", "app=cart")]
    with pytest.raises(VariantError, match="Service c selects the labels that the file sets"):
        cloned(text=file(changes=changes), selectors=selectors)
    assert cloned(None, file(changes=changes, traffic="shared"), selectors).services == ["c"]


def test_a_budget_for_the_whole_namespace_earns_a_warning():
    [warning] = cloned(selectors=[("PodDisruptionBudget", "")]).warnings
    assert "PodDisruptionBudget c also selects" in warning


def test_a_service_aimed_at_the_variants_marks_may_select_it():
    assert cloned(selectors=[("Service", "controllerkit.dev/variant=more")]).services == ["c"]


def test_sharing_keeps_a_tools_label_on_pods_when_a_service_needs_it():
    source = deployment(labels=CLAIMS | {"app": "checkout"})
    result = cloned(source, file(traffic="shared"), [("Service", "app.kubernetes.io/instance=x")])
    assert pod_labels(result) == {"app", "app.kubernetes.io/instance"}
    assert "app.kubernetes.io/instance" not in result.body["metadata"]["labels"]
    assert result.services == ["c"]


def test_what_a_variant_still_shares_with_its_source_earns_a_warning():
    term = {"labelSelector": {"matchLabels": {"app": "checkout"}}, "topologyKey": "zone"}
    label = {"fieldRef": {"fieldPath": "metadata.labels['app']"}}
    web = {"name": "web", "ports": [{"hostPort": 80}], "env": [{"name": "APP", "valueFrom": label}]}
    pod = {
        "containers": [web],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "orders"}}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
    }
    expected = ["PersistentVolumeClaim orders", "host port 80", "APP will be empty", "each zone"]
    warnings = cloned(deployment(pod=pod), file(volumes="shared")).warnings
    for text, warning in zip(expected, warnings, strict=True):
        assert text in warning
