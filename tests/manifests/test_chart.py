"""The chart, under the real Helm."""

import json

import pytest
import yaml
from click.testing import CliRunner

import controllerkit as ck
from controllerkit.admission import Validator, Webhooks
from controllerkit.cli import main
from controllerkit.kinds.core.v1 import ConfigMap, Secret
from controllerkit.manifests import generate, generate_chart
from controllerkit.manifests._printing import to_yaml
from controllerkit.testing import eventually

CRD = "apiextensions.k8s.io/v1/CustomResourceDefinition"
TEXTS = [
    '{{ fail "ran" }}',
    "{{{ .Values }}} }} {{- `x` /*",
    "<no value>",
    'a\n---\nkind: Secret\n"\\ # $(HOME) é😀\x85\t',
    "1e3",
    "no",
    "",
]


async def reconcile(key, ctx):
    pass


def hook(old, new, request):
    pass


class Shop(ck.Resource, api_version="chart.example.com/v1"):
    """Has {{ .Release.Name }} and <no value> in its description."""

    greeting: str = "{{ hello }}"


def manager(**options):
    return ck.Manager(
        ck.Controller(Shop, reconcile, owns=[ConfigMap]),
        Webhooks(Validator(Secret, hook), Validator("pods", hook), certificates="self"),
        **{"name": "op", "crds": [Shop], "lease": ck.Lease("op"), "http": ":8080"} | options,
        metrics=":8443",
    )


def comparable(objects):
    """The objects by name, apart from the Roles, which become one set of permissions."""
    found, granted = {}, set()
    for each in json.loads(json.dumps(objects).replace('\\",]', '\\"]')):
        metadata = each["metadata"]
        metadata.get("annotations", {}).pop("helm.sh/resource-policy", None)
        if metadata.get("annotations") == {}:
            del metadata["annotations"]
        if each["kind"] == "Role":
            for rule in each["rules"]:
                rest = metadata["namespace"], *rule["apiGroups"], *rule.get("resourceNames", ())
                granted |= {(*rest, x, verb) for x in rule["resources"] for verb in rule["verbs"]}
        elif each["kind"] == "RoleBinding":
            assert each["roleRef"]["name"] == metadata["name"]
            granted.add((metadata["namespace"], str(each["subjects"])))
        else:
            found[each["kind"], metadata["name"]] = each
    return found, granted


@pytest.fixture
def rendered(helm, tmp_path):
    async def render(chart, values, **options):
        chart.write(tmp_path / "chart")
        (tmp_path / "values.yaml").write_text(to_yaml([values]))
        arguments = tmp_path / "chart", "-n", "123", "-f", tmp_path / "values.yaml"
        text = await helm("template", *arguments, **options)
        return text if options else [each for each in yaml.safe_load_all(text) if each]

    return render


@pytest.mark.parametrize("scope", [None, ["a"], ck.ListOptions(labels="tenant")], ids=str)
async def test_the_chart_installs_what_the_kustomize_base_does(rendered, scope):
    made = manager(namespaces=scope)
    fixed = {"monitoring": True, "command": TEXTS}
    chart = await generate_chart(made, image="example.com:5000/op:1.2.3", **fixed)
    assert 'version: "1.2.3"' in chart.files["Chart.yaml"]
    env = {f"V{n}": text for n, text in enumerate(TEXTS)}

    async def check(values, **options):
        wanted = await generate(made, namespace="123", **fixed, **options)
        assert comparable(await rendered(chart, values)) == comparable(wanted.objects)

    everywhere = ck.ALL_NAMESPACES if scope == ["a"] else None
    await check(
        {"watchNamespaces": [], "envFrom": [{"secretRef": {"name": "s"}}]},
        image="example.com:5000/op:1.2.3",
        watch_namespaces=everywhere,
        env_from=["secret/s"],
    )
    await check(
        {
            "image": {"repository": "other", "tag": 20260101, "digest": "sha256:0"},
            "replicas": 3,
            "watchNamespaces": ["123", "no", "no"],
            "env": env | {"W": 10_000_000},
            "envFrom": [{"secretRef": {"name": "s"}}],
            "resources": {"limits": {"memory": "1Gi"}},
        },
        image="other:20260101@sha256:0",
        replicas=3,
        watch_namespaces=["123", "no"],
        env=env | {"W": "10000000"},
        env_from=["secret/s"],
        limits={"memory": "1Gi"},
    )


async def test_options_become_defaults_and_placement_reaches_the_pod(rendered):
    env = {f"V{n}": text for n, text in enumerate(TEXTS)}
    chart = await generate_chart(manager(namespaces=["a"]), image="x", env=env, monitoring=True)
    placement = {"nodeSelector": {"a": TEXTS[0]}, "tolerations": [{"key": TEXTS[2]}]}
    values = placement | {"crds": {"install": False}, "monitoring": {"labels": {"release": "p"}}}
    objects = {each["kind"]: each for each in await rendered(chart, values)}
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    assert {name: pod[name] for name in placement} == placement
    variables = {x["name"]: x["value"].replace("$$", "$") for x in pod["containers"][0]["env"]}
    assert variables == env | {"CONTROLLERKIT_INSTALLATION": "op", "CONTROLLERKIT_NAMESPACES": "a"}
    assert objects["ServiceMonitor"]["metadata"]["labels"]["release"] == "p"
    assert "CustomResourceDefinition" not in objects


async def test_a_chart_for_all_namespaces_overrides_the_managers_selector(rendered):
    made = manager(namespaces=ck.ListOptions(labels="tenant"))
    chart = await generate_chart(made, image="x", watch_namespaces=ck.ALL_NAMESPACES)
    text = str(await rendered(chart, {"replicas": 1}))
    assert "'CONTROLLERKIT_NAMESPACES', 'value': '*'" in text and "tenant" not in text


async def test_wrong_values_are_refused(rendered):
    chart = await generate_chart(manager(lease=None), image="x")
    for values in (
        {"replicas": 2},
        {"watchNamespace": ["a"]},
        {"watchNamespaces": ['a"\nkind: x']},
        {"env": {"CONTROLLERKIT_NAMESPACES": "*"}},
        {"envFrom": [{"secretRef": {"name": '" || true'}}]},
    ):
        assert "schema" in await rendered(chart, values, fails=True)


async def test_helm_installs_upgrades_and_uninstalls_and_the_data_stays(
    helm, control_plane, kube_client, tmp_path, monkeypatch
):
    home, seen = kube_client.namespace, set()

    class Old(ck.Resource, api_version=f"{home}.example.com/v1", kind="Shop"):
        pass

    class New(ck.Resource, api_version=f"{home}.example.com/v1", kind="Shop"):
        size: int = 0

    async def note(key, ctx):
        seen.add(str(key))

    def operator(kind, *hooks, **options):
        controller = ck.Controller(kind, note, owns=[ConfigMap])
        return ck.Manager(
            controller, *hooks, name="op", crds=[kind], lease=ck.Lease("op"), **options
        )

    async def release(kind, *arguments):
        hooks = Webhooks(Validator(Secret, hook), certificates="self")
        (await generate_chart(operator(kind, hooks), image="x:1")).write(tmp_path)
        await helm("lint", "--strict", tmp_path)
        await helm("upgrade", "--install", "op", tmp_path, "-n", home, *arguments)

    tenant = f"{home}-t"
    await kube_client.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": tenant}}
    )
    await release(Old, "--set", f"watchNamespaces={{{tenant}}}")
    await ck.until(kube_client, CRD, ck.crd(Old)["metadata"]["name"], ck.readiness, 60)
    for namespace in (home, tenant):
        await kube_client.create(Old(metadata=ck.ObjectMeta(name="a", namespace=namespace)))
    # No replica serves the hook on Secrets, which is where Helm keeps its releases.
    await release(New, "--set", f"watchNamespaces={{{tenant},{home}}}")
    await release(New, "--set", f"watchNamespaces={{{tenant}}}", "--set", "replicas=2")
    definition = await kube_client.get(CRD, ck.crd(New)["metadata"]["name"])
    assert "size" in str(definition["spec"])
    assert await kube_client.get("pdb", "op") is not None

    deployment = await kube_client.get("deploy", "op")
    for each in deployment["spec"]["template"]["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(each["name"], each["value"])
    async with control_plane.client(user=f"system:serviceaccount:{home}:op", namespace=home) as own:
        async with operator(New, client=own):
            await eventually(lambda: seen == {f"{tenant}/a"})
        with pytest.raises(ck.Forbidden):
            await own.list(New, ck.ListOptions(home))

    await helm("uninstall", "op", "-n", home)
    assert await kube_client.get("deploy", "op") is None
    assert await kube_client.list("roles", ck.ListOptions(tenant)) == []
    kept = await kube_client.get(CRD, definition["metadata"]["name"])
    assert "deletionTimestamp" not in kept["metadata"]
    assert await kube_client.get(New, ck.Key(tenant, "a")) is not None
    await kube_client.delete(CRD, definition["metadata"]["name"])


def test_the_command_writes_a_chart_only_to_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "charted.py").write_text(
        'import controllerkit as ck\nmanager = ck.Manager(name="op", http=":8080")'
    )

    def run(*arguments):
        return CliRunner().invoke(main, ["manifests", "charted.py", "--image=x", *arguments]).output

    assert "--helm needs a folder" in run("--helm")
    assert "helm upgrade --install op ./chart" in run("--helm", "--monitoring", "-o", "chart")
    assert (tmp_path / "chart/templates/monitoring.yaml").exists()
    run("--helm", "-o", "chart", "--watch-namespace", "a,b")
    assert not (tmp_path / "chart/templates/monitoring.yaml").exists()
    assert "watchNamespaces:\n- a\n- b" in (tmp_path / "chart/values.yaml").read_text()
    assert "holds a Helm chart" in run("-n", "a", "-o", "chart")
    (tmp_path / "chart/values.yaml").write_text("mine: true")
    assert "nothing was changed" in run("--helm", "-o", "chart")
    assert "--watch-namespace" in run("-n", "a", "-e", "CONTROLLERKIT_NAMESPACES=b")


def test_a_wrong_choice_of_namespaces_stops_the_operator(monkeypatch):
    for text in ("", "a,", "A/b"):
        monkeypatch.setenv("CONTROLLERKIT_NAMESPACES", text)
        with pytest.raises(ck.ConfigError, match="CONTROLLERKIT_NAMESPACES is"):
            ck.Manager()
