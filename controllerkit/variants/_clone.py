"""Builds a variant from its source. It does no I/O, and never changes what it is given."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from controllerkit._text import suggestion
from controllerkit.objects import Selector
from controllerkit.variants._file import ContainerChanges, VariantFile
from controllerkit.variants._traffic import Survey, relabelled, route
from controllerkit.variants._variant_marks import (
    ID_LABEL,
    LABELS_ANNOTATION,
    SOURCE_ANNOTATION,
    TARGET_ANNOTATION,
    Identity,
    annotations_of,
    is_ownership_mark,
    labels_of,
)
from controllerkit.variants._volumes import settle_volumes


@dataclass(frozen=True)
class Clone:
    """A variant as it should be, beside the source that it came from."""

    source: dict[str, Any] = field(repr=False)
    body: dict[str, Any] = field(repr=False)
    services: list[str]
    warnings: list[str]


def clone(source: dict[str, Any], file: VariantFile, survey: Survey) -> Clone:
    """Build the variant of one source, or raise `VariantError`."""
    name = source["metadata"]["name"]
    identity = Identity(file.experiment, file.variant)
    marks = {**identity.labels, ID_LABEL: identity.id(name)}
    routing = route(source, marks, file.label_changes, survey, shared=file.shared)

    spec = copy.deepcopy(source["spec"])
    spec.pop("paused", None)
    spec["replicas"] = file.replicas
    # A selector is immutable, so use one that stays valid however the file or the source change.
    spec["selector"] = {"matchLabels": {ID_LABEL: marks[ID_LABEL]}}
    template = spec["template"]
    annotations = relabelled(_without_ownership_marks(annotations_of(template)), file.annotations)
    template["metadata"] = {"labels": routing.labels}
    if annotations:
        template["metadata"]["annotations"] = annotations
    pod = template["spec"]
    _put(pod, "nodeSelector", relabelled(pod.get("nodeSelector") or {}, file.node_selector))
    if file.tolerations is not None:
        _put(pod, "tolerations", copy.deepcopy(file.tolerations))
    containers = {container["name"]: container for container in _containers(pod)}
    for container, changes in file.containers.items():
        if container not in containers:
            hint = suggestion(container[:80], containers) or f"; it has {', '.join(containers)}"
            raise changes.where.error(f"Deployment {name} has no such container{hint}")
        _change(containers[container], changes)
    sharing = settle_volumes(name, pod, list(containers.values()), file.volumes)

    labels = {
        k: v
        for k, v in _without_ownership_marks(labels_of(source)).items()
        if k not in routing.withheld
    }
    notes = {SOURCE_ANNOTATION: name, TARGET_ANNOTATION: file.target}
    if file.label_changes:
        notes[LABELS_ANNOTATION] = ",".join(sorted(file.label_changes))
    body = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {
            "name": identity.name(name),
            "namespace": source["metadata"]["namespace"],
            "labels": relabelled(labels, file.label_changes) | marks,
            "annotations": _without_ownership_marks(annotations_of(source)) | notes,
        },
        "spec": spec,
    }
    side_effects = _side_effects(template, labels_of(source["spec"]["template"]))
    return Clone(
        source, body, routing.services, [*routing.warnings, *sharing, *dict.fromkeys(side_effects)]
    )


def _without_ownership_marks(marks: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in marks.items() if not is_ownership_mark(key)}


def _containers(pod: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [*pod["containers"], *pod.get("initContainers", ())]


def _change(container: dict[str, Any], changes: ContainerChanges) -> None:
    for key in ("image", "command", "args"):
        if (value := getattr(changes, key)) is not None:
            _put(container, key, copy.copy(value))
    if changes.env:
        # In place, because $(NAME) sees only the variables that come before it.
        names = [variable["name"] for variable in container.get("env", ())]
        env = [*container.get("env", ()), *({"name": n} for n in changes.env if n not in names)]
        for index, variable in enumerate(env):
            if (name := variable["name"]) in changes.env:
                env[index] = {"name": name, "value": changes.env[name]}
        _put(container, "env", [each for each in env if each.get("value", "") is not None])
    for group, amounts in changes.resources.items():
        resources = container.setdefault("resources", {})
        merged = resources.get(group, {}) | amounts
        _put(resources, group, {k: v for k, v in merged.items() if v is not None})


def _put(holder: dict[str, Any], key: str, value: object) -> None:
    if value:
        holder[key] = value
    else:
        holder.pop(key, None)


def _side_effects(template: Mapping[str, Any], original: Mapping[str, str]) -> Iterator[str]:
    """What a copied Pod still shares with the source's Pods, or loses with their labels."""
    pod = template["spec"]
    lost = original.keys() - labels_of(template).keys()
    for container in _containers(pod):
        for port in container.get("ports", ()):
            if port.get("hostPort"):
                yield f"the variant competes with the source for host port {port['hostPort']}"
        for variable in container.get("env", ()):
            path = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
            if (label := path.removeprefix("metadata.labels['").removesuffix("']")) in lost:
                yield f"{variable['name']} will be empty, as the variant lacks the label {label}"
    repelling = pod.get("affinity", {}).get("podAntiAffinity", {})
    for term in repelling.get("requiredDuringSchedulingIgnoredDuringExecution", ()):
        if "labelSelector" in term and Selector.parse(term["labelSelector"]).matches(original):
            yield (
                "the variant's required anti-affinity keeps the source's Pods out of "
                f"each {term['topologyKey']} where it runs"
            )
