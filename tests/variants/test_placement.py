"""Where a variant's Pods run, their annotations, and a variant that is given as a dict."""

import pytest
import yaml

from controllerkit.objects import Key, Quantity
from controllerkit.variants import Provisioner, VariantError
from controllerkit.variants._file import parse, parse_values
from tests.variants.support import DEPLOYMENT, deployment, file

SPOT = {"key": "spot", "value": "true", "effect": "NoExecute", "tolerationSeconds": 60}
CHANGES = {
    "nodeSelector": {"kubernetes.io/arch": "arm64", "zone": None},
    "tolerations": [SPOT],
    "annotations": {"prometheus.io/port": 9090, "example.com/old": None},
}


def described(changes):
    return yaml.safe_load(file()) | {"changes": changes}


async def test_placement_and_annotations_are_changed_and_undone(kube_client):
    pod = {"nodeSelector": {"pool": "web", "zone": "a"}, "tolerations": [{"key": "web"}]}
    source = deployment(pod=pod)
    notes = {"example.com/old": "1", "example.com/kept": "2"}
    source["spec"]["template"]["metadata"]["annotations"] = notes
    await kube_client.create(source)

    async def applied(changes):
        provisioner = Provisioner.from_dict(described(changes | {"replicas": 0}), kube_client)
        [made] = await provisioner.apply()
        assert [plan.action for plan in await provisioner.plan()] == ["unchanged"]
        template = (await kube_client.get(DEPLOYMENT, Key.of(made)))["spec"]["template"]
        spec = template["spec"]
        return spec["nodeSelector"], spec.get("tolerations"), template["metadata"]["annotations"]

    assert await applied(CHANGES) == (
        {"pool": "web", "kubernetes.io/arch": "arm64"},
        [SPOT],
        {"prometheus.io/port": "9090", "example.com/kept": "2"},
    )
    assert await applied({"tolerations": []}) == (pod["nodeSelector"], None, notes)
    assert await applied({}) == (pod["nodeSelector"], pod["tolerations"], notes)


@pytest.mark.parametrize("change", CHANGES)
def test_each_is_under_the_allowlist(change):
    data = described({change: CHANGES[change]})
    assert parse_values(data, [change]) == parse(yaml.safe_dump(data), "f")
    with pytest.raises(VariantError, match=f"changing {change} is not allowed; the caller"):
        parse_values(data, ["image"])
    with pytest.raises(VariantError, match=f"changing {change} is not allowed; the file"):
        parse_values(data | {"allow": ["labels"]})


def test_a_dicts_text_stays_text():
    env = {"A": "null", "B": "", "C": None, "D": True, "E": 1.5}
    web = {"env": env, "args": ("-v", 2), "resources": {"limits": {"cpu": Quantity("500m")}}}
    changes = parse_values(described({"containers": {"web": web}})).containers["web"]
    assert changes.env == {"A": "null", "B": "", "C": None, "D": "true", "E": "1.5"}
    assert (changes.args, changes.resources) == (["-v", "2"], {"limits": {"cpu": "500m"}})


CIRCULAR = {}
CIRCULAR["labels"] = CIRCULAR


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"podAnnotations": {}}, '^<variant>: changes: unknown key.*did you mean "annotations"'),
        ({"annotations": {"controllerkit.dev/prune": "x"}}, "which tool owns"),
        ({"annotations": {"a b": "x"}}, "changes.annotations.a b: "),
        ({"nodeSelector": {"zone": "a b"}}, "changes.nodeSelector.zone: "),
        ({"tolerations": {"key": "a"}}, "expected a list, found a mapping"),
        ({"tolerations": [{}]}, r'tolerations\[0\]: give a "key"'),
        ({"tolerations": [{"key": "a", "effect": "noSchedule"}]}, 'did you mean "NoSchedule"'),
        ({"tolerations": [{"key": "a", "operator": "Exists", "value": "b"}]}, 'takes no "value"'),
        ({"replicas": True}, "changes.replicas: expected a whole number"),
        ({"labels": {1: "a"}}, "changes.labels: a key must be text"),
        ({"labels": {"a": b"b"}}, "changes.labels.a: expected text.*not bytes"),
        (CIRCULAR, "nested too deeply"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_by_its_path(changes, cause):
    with pytest.raises(VariantError, match=cause):
        parse_values(described(changes))
