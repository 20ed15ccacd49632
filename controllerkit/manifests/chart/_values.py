"""The chart's values, and the schema with which Helm refuses wrong ones."""

import re
from collections.abc import Mapping, Sequence

from controllerkit._json import Json
from controllerkit._names import DNS_LABEL
from controllerkit.manifests._printing import to_yaml
from controllerkit.manifests._settings import RESERVED_VARIABLES, VARIABLE

_IMAGE = re.compile(r"(.+?)(?::([^:/@]+))?(?:@(.+))?")
_TEXT, _MAP, _LIST = {"type": "string"}, {"type": "object"}, {"type": "array"}
_LABELS = _MAP | {"additionalProperties": _TEXT}
_SWITCH = {"type": "boolean"}
# These go into the Pod's spec as they are.
POD_FIELDS: dict[str, Json] = {
    "imagePullSecrets": _LIST,
    "nodeSelector": _LABELS,
    "tolerations": _LIST,
    "affinity": _MAP,
    "priorityClassName": _TEXT,
}


def _only(**fields: Json) -> Json:
    return _MAP | {"properties": fields, "additionalProperties": False}


class Values:
    """Each value's default, schema and comment."""

    def __init__(
        self,
        container: Json,
        env: Mapping[str, str],
        replicas: int,
        watched: Sequence[str],
        *,
        alone: bool,
        selects: bool,
    ) -> None:
        self._defaults: list[str] = []
        self._schemas: Json = {"global": _MAP}  # Helm adds this to a chart inside another.
        found = _IMAGE.fullmatch(container["image"])
        assert found is not None
        image = dict(zip(("repository", "tag", "digest"), found.groups(""), strict=True))
        self.tag = image["tag"]
        parts = dict.fromkeys([*image, "pullPolicy"], _TEXT) | {
            "tag": {"type": ["string", "integer"]}
        }
        self.add("image", image | {"pullPolicy": ""}, _only(**parts), "A digest overrides the tag.")
        number = {"type": "integer", "minimum": 0} | ({"maximum": 1} if alone else {})
        limit = "At most 1, since the manager has no lease or shards." if alone else ""
        self.add("replicas", replicas, number, limit)
        name = _TEXT | {"pattern": f"^{DNS_LABEL.pattern}$"}
        otherwise = "those that the operator's selector matches" if selects else "all of them"
        comment = f"The operator gets Roles in these. Empty means {otherwise}, and a ClusterRole."
        self.add("watchNamespaces", list(watched), _LIST | {"items": name}, comment)
        self.add("resources", container["resources"], _MAP)
        variables = _MAP | {
            "propertyNames": {
                "pattern": f"^{VARIABLE.pattern}$",
                "not": {"enum": list(RESERVED_VARIABLES)},
            },
            "additionalProperties": {"type": ["string", "number", "boolean"]},
        }
        self.add("env", dict(env), variables, "Names and values. Keep credentials in envFrom.")
        source: Json = _MAP | {"properties": {"name": _TEXT | {"pattern": "^[-.a-z0-9]+$"}}}
        source["required"] = ["name"]
        sources = _LIST | {"items": _only(secretRef=source, configMapRef=source, prefix=_TEXT)}
        self.add("envFrom", container.get("envFrom", []), sources, "As in a container.")
        self.add("podAnnotations", {}, _LABELS)
        for field, schema in POD_FIELDS.items():
            self.add(field, {"array": [], "object": {}, "string": ""}[schema["type"]], schema)

    def add_crds(self) -> None:
        comment = "Upgrades update the CRDs, and uninstalling keeps them. Only one release can."
        self.add("crds", {"install": True}, _only(install=_SWITCH), comment)

    def add_monitoring(self) -> None:
        schema = _only(enabled=_SWITCH, labels=_LABELS)
        comment = "Needs the Prometheus Operator. Give the labels that your Prometheus selects."
        self.add("monitoring", {"enabled": True, "labels": {}}, schema, comment)

    def add(self, name: str, default: object, schema: Json, comment: str = "") -> None:
        text = to_yaml([{name: default}]).removeprefix("---\n")
        self._defaults.append(f"\n# {comment}\n{text}" if comment else f"\n{text}")
        self._schemas[name] = schema

    def defaults(self) -> str:
        return "".join(self._defaults)

    def schema(self) -> Json:
        # A misspelt `watchNamespaces` must not install the operator for the whole cluster.
        required = ["image", "replicas", "watchNamespaces"]
        return _only(**self._schemas, enabled=_SWITCH) | {"required": required}
