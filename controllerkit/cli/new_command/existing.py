"""What a project takes from an existing CRD: its classes, a sample, and a copy of the CRD.

The copy stays the kind's definition, since a CRD made from the classes would lack other versions.
"""

from pathlib import Path

import click

from controllerkit import codegen
from controllerkit._json import Json
from controllerkit._sample import Sample
from controllerkit._text import printable
from controllerkit.errors import ConfigError, DecodeError
from controllerkit.manifests import Manifests
from controllerkit.objects import read_objects

_CONDITION_FIELDS = {"type", "status", "reason", "message", "lastTransitionTime"}
_KUBECTLS_COPY = "kubectl.kubernetes.io/last-applied-configuration"


class ExistingKind:
    """The one kind in `file`, or that which `kind` names."""

    def __init__(self, file: str, kind: str | None) -> None:
        try:
            data = Path(file).read_bytes()
        except OSError as error:
            raise ConfigError(f"cannot read {file}: {error.strerror}") from None
        try:
            selection = codegen.Selection((kind,) if kind else (), ())
            source = codegen.read_crds({file: data}, selection=selection)
        except ValueError as error:
            raise click.UsageError(printable(str(error))) from None
        if source.kinds[1:]:
            names = ", ".join(each.gvk.kind for each in source.kinds)
            raise click.UsageError(printable(f"{file} defines {names}; choose one with --kind"))
        [found] = source.kinds
        self.gvk, self.plural, self.namespaced = found.gvk, found.plural, found.namespaced
        self.notes = list(source.notes)
        schema = source.definitions[found.definition]
        self.classes = codegen.module_source(source)
        if f"\nclass {self.gvk.kind}(" not in self.classes:
            raise ConfigError(f"{self.gvk.kind} cannot be the name of a Python class")

        objects = [obj for obj, _ in read_objects(data, file)]
        definition = next(each for each in objects if self._is_defined_by(each))
        self.definition = _yaml(_as_written(definition))
        version = next(v for v in definition["spec"]["versions"] if v["name"] == self.gvk.version)
        try:
            self.reports_ready = _can_report_ready(version, schema)
            sample = Sample(schema)
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise DecodeError(f"{file}: the schema of {self.gvk.kind} is malformed") from None
        head = {"apiVersion": f"{self.gvk.group}/{self.gvk.version}", "kind": self.gvk.kind}
        self.sample = _yaml(head | {"metadata": {"name": "sample"}} | sample.value)
        if sample.doubts:
            self.notes.append(
                f"the CRD has rules for {', '.join(dict.fromkeys(sample.doubts))} that "
                "sample.yaml may break; if the server refuses it, correct it by hand"
            )

    def _is_defined_by(self, obj: Json) -> bool:
        return obj["kind"] == "CustomResourceDefinition" and (
            (obj["spec"]["group"], obj["spec"]["names"]["kind"]) == (self.gvk.group, self.gvk.kind)
        )


def _as_written(definition: Json) -> Json:
    """Leave out what a server added, as in the output of `kubectl get`."""
    spec, stored = definition["spec"], definition.get("metadata") or {}
    annotations = {
        k: v for k, v in (stored.get("annotations") or {}).items() if k != _KUBECTLS_COPY
    }
    metadata = {
        "name": f"{spec['names']['plural']}.{spec['group']}",
        "labels": stored.get("labels"),
        "annotations": annotations,
    }
    head = {name: definition[name] for name in ("apiVersion", "kind")}
    return head | {"metadata": {k: v for k, v in metadata.items() if v}, "spec": spec}


def _can_report_ready(version: Json, schema: Json) -> bool:
    """Whether a status that holds only an ordinary `Ready` condition can be stored."""
    status = (schema.get("properties") or {}).get("status") or {}
    conditions = (status.get("properties") or {}).get("conditions") or {}
    fields = (conditions.get("items") or {}).get("properties") or {}
    return (
        "status" in (version.get("subresources") or {})
        and set(status.get("required") or ()) <= {"conditions"}
        and fields.keys() == _CONDITION_FIELDS | {"observedGeneration"}
        and not any("enum" in fields[name] for name in ("type", "reason"))
    )


def _yaml(obj: Json) -> str:
    return Manifests([obj], []).to_yaml().removeprefix("---\n")
