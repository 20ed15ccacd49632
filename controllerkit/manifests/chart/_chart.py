"""Turns the generated objects into a chart.

They are generated twice, for all namespaces and for a list of them, with marks in place of what the
installer chooses. Where the two differ, the template has both.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from controllerkit._json import Json
from controllerkit.manager import NAMESPACES_VARIABLE, Manager, scope_of
from controllerkit.manifests._bundle import generate
from controllerkit.manifests._folder import CHART, MARK, SCHEMA, VALUES, by_file, write_chart
from controllerkit.manifests._monitoring import MONITORING_API
from controllerkit.manifests._printing import to_yaml
from controllerkit.manifests._workload import must_run_alone
from controllerkit.manifests.chart._template import (
    CONFIG_MAPS,
    HOME,
    QUOTED,
    SECRETS,
    WATCHED,
    Action,
    When,
    documents,
)
from controllerkit.manifests.chart._values import POD_FIELDS, Values
from controllerkit.objects import ALL_NAMESPACES, ListOptions

_VERSION = re.compile(r"v?((0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2})")
_SEVERAL = "if gt (int $.Values.replicas) 1"
_IMAGE = (
    'print $.Values.image.repository (empty $.Values.image.tag | ternary "" '
    '(print ":" (toJson $.Values.image.tag | trimAll "\\""))) '
    '(empty $.Values.image.digest | ternary "" (print "@" $.Values.image.digest))'
)
# A large number would otherwise be printed as 1e+06. The kubelet would expand "$(NAME)".
_VARIABLE = 'kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$"'


@dataclass(frozen=True)
class Chart:
    """`files` has the text of each file, by its path in the chart. `notes` are `generate`'s."""

    name: str
    files: dict[str, str]
    notes: list[str]

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write the chart, over nothing but earlier output."""
        write_chart(self.files, Path(folder))


async def generate_chart(manager: Manager, **options: Any) -> Chart:
    """Make a Helm chart. It takes the options of `generate`, which become the default values.

    The release says where the operator runs, so there is no `namespace`.
    """
    if options.get("fleet"):
        raise ValueError("a chart is for the hub; print what the fleet needs without --helm")
    # The first `generate` would use up an iterator.
    options = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
    plain = await generate(manager, namespace=HOME, **options)
    [deployment] = [each for each in plain.objects if each["kind"] == "Deployment"]
    name, spec = deployment["metadata"]["name"], deployment["spec"]
    scope, alone = scope_of(manager), must_run_alone(manager)
    selects = (
        isinstance(scope, ListOptions) and options.get("watch_namespaces") is not ALL_NAMESPACES
    )
    watched = options.get("watch_namespaces") or (scope if isinstance(scope, tuple) else ())
    values = Values(
        spec["template"]["spec"]["containers"][0],
        options.get("env") or {},
        spec["replicas"],
        [] if watched is ALL_NAMESPACES else list(watched),
        alone=alone,
        selects=selects,
    )
    marked: dict[str, Any] = options | {"replicas": 1 if alone else 2, "env": None}
    marked["env_from"] = [f"secret/{SECRETS}", f"configmap/{CONFIG_MAPS}"]

    async def templates(watched: Any) -> dict[str, str]:
        made = await generate(manager, namespace=HOME, **marked | {"watch_namespaces": watched})
        files = by_file(made.objects).items()
        return {file: documents([_templated(x, file) for x in found]) for file, found in files}

    wide = await templates(None if selects or scope is None else ALL_NAMESPACES)
    narrow = await templates([WATCHED])
    files = {}
    for file in wide | narrow:
        text, listed = wide.get(file, ""), narrow.get(file, "")
        if text != listed:
            text = f"{{{{- if .Values.watchNamespaces }}}}\n{listed}{{{{- else }}}}\n{text}"
            text += "{{- end }}\n"
        files[f"templates/{Path(file).name}"] = text
    if "templates/crds.yaml" in files:
        values.add_crds()
    if "templates/monitoring.yaml" in files:
        values.add_monitoring()
    version = _VERSION.fullmatch(values.tag)
    about = {"apiVersion": "v2", "name": name, "description": f"The operator {name}"}
    about |= {"version": version[1] if version else "0.1.0", "appVersion": values.tag or "latest"}
    files |= {CHART: to_yaml([about]).removeprefix("---\n"), VALUES: values.defaults()}
    files = {path: f"{MARK} Do not edit; pass values.\n{text}" for path, text in files.items()}
    schema = json.dumps(values.schema(), indent=2)
    files[SCHEMA] = f'{{"$comment": "{MARK}",{schema[1:]}\n'
    return Chart(name, files, plain.notes)


def _templated(obj: Json, file: str) -> Any:
    kind, metadata = obj["kind"], obj["metadata"]
    if kind == "CustomResourceDefinition":
        # Helm never upgrades what is in a chart's `crds` folder, and cannot put a namespace there.
        metadata.setdefault("annotations", {})["helm.sh/resource-policy"] = "keep"
        return When("if $.Values.crds.install", obj)
    if file == "monitoring.yaml":
        if obj["apiVersion"] == MONITORING_API:
            own = f"fromJson {json.dumps(json.dumps(metadata['labels']))}"
            metadata["labels"] = Action(f"merge ({own}) $.Values.monitoring.labels | toJson")
        return When("if $.Values.monitoring.enabled", obj)
    if metadata.get("namespace") == WATCHED:
        # The operator may have another Role in one of these, such as that for its Lease.
        metadata["name"] += ":watched"
        if "roleRef" in obj:
            obj["roleRef"]["name"] = metadata["name"]
        return When("range $namespace := uniq $.Values.watchNamespaces", obj)
    if kind == "Deployment":
        _fill_deployment(obj["spec"])
    return When(_SEVERAL, obj) if kind == "PodDisruptionBudget" else obj


def _fill_deployment(spec: Json) -> None:
    def given(name: str) -> When:
        return When(f"with $.Values.{name}", Action("toJson ."))

    spec["replicas"] = Action("int $.Values.replicas")
    spec["template"]["metadata"]["annotations"] = given("podAnnotations")
    pod = spec["template"]["spec"]
    if "topologySpreadConstraints" in pod:
        pod["topologySpreadConstraints"] = When(_SEVERAL, pod["topologySpreadConstraints"])
    pod |= {field: given(field) for field in POD_FIELDS}
    container = pod["containers"][0]
    container |= {field: given(field) for field in ("resources", "envFrom")}
    container["image"] = Action(f"{_IMAGE} | quote")
    container["imagePullPolicy"] = given("image.pullPolicy")
    own = container.get("env", [])
    for each in own:
        if each == {"name": NAMESPACES_VARIABLE, "value": WATCHED}:
            each["value"] = Action('uniq $.Values.watchNamespaces | join "," | quote')
    variable = {"name": Action("quote $name"), "value": Action(f"{_VARIABLE} | {QUOTED}")}
    variables = [When("range $name, $value := $.Values.env", variable), *own]
    container["env"] = variables if own else When("if $.Values.env", variables)
