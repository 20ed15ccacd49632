"""The marks that a variant bears, and the marks of other tools that it must not bear.

Variants outlive the release that made them, and any later release must find and remove them. So
the keys below, and the way that names and values are derived, never change.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from controllerkit._names import LABEL_VALUE

PREFIX = "controllerkit.dev/"
FIELD_MANAGER = PREFIX + "variants"

EXPERIMENT_LABEL = PREFIX + "experiment"
VARIANT_LABEL = PREFIX + "variant"
ID_LABEL = PREFIX + "variant-id"

SOURCE_ANNOTATION = PREFIX + "variant-source"
TARGET_ANNOTATION = PREFIX + "variant-target"
ATTEMPT_ANNOTATION = PREFIX + "variant-attempt"
LABELS_ANNOTATION = PREFIX + "variant-labels"

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


# Keys by which a tool decides that an object is its own, to update or to prune.
_OWNERSHIP_KEYS = {
    "app.kubernetes.io/instance",
    "app.kubernetes.io/managed-by",
    LAST_APPLIED,
    "kubectl.kubernetes.io/restartedAt",
    "kubernetes.io/change-cause",
    "pod-template-hash",
    "chart",
    "heritage",
    "release",
}
_OWNERSHIP_DOMAINS = (
    "applyset.kubernetes.io",
    "argocd.argoproj.io",
    "cattle.io",
    "config.k8s.io",
    "configmanagement.gke.io",
    "configsync.gke.io",
    "controllerkit.dev",
    "deployment.kubernetes.io",
    "flux.weave.works",
    "fluxcd.io",
    "helm.sh",
    "kapp.k14s.io",
    "tanka.dev",
)


@dataclass(frozen=True)
class Identity:
    """One variant of one experiment. It has one Deployment for each source."""

    experiment: str
    variant: str

    @property
    def labels(self) -> dict[str, str]:
        """The labels of all of its Deployments, ReplicaSets and Pods."""
        return {
            EXPERIMENT_LABEL: _label_value(self.experiment),
            VARIANT_LABEL: _label_value(self.variant),
        }

    def id(self, source: str) -> str:
        """The label value by which its Deployment for this source selects Pods."""
        return _digest(self.experiment, self.variant, source)

    def name(self, source: str) -> str:
        """The name of its Deployment for this source: a DNS label."""
        variant = _slug(self.variant, 30)
        stem = "-".join(filter(None, (_slug(source, 51 - len(variant)), variant)))
        return f"{stem}-{self.id(source)[:10]}"

    def made(self, deployment: Mapping[str, Any]) -> bool:
        """Whether this Deployment is its own. A copy of one under another name is not."""
        return bool(deployment["metadata"]["name"] == self.deployment_of(deployment))

    def deployment_of(self, obj: Mapping[str, Any]) -> str | None:
        """The name of the Deployment whose marks a Deployment or a ReplicaSet bears, if its own."""
        source = annotations_of(obj).get(SOURCE_ANNOTATION)
        if source is None or labels_of(obj).get(ID_LABEL) != self.id(source):
            return None
        return self.name(source)


def is_ownership_mark(key: str) -> bool:
    """Whether this label or annotation ties an object to the tool that deployed it."""
    domain = "." + key.rpartition("/")[0]
    return key in _OWNERSHIP_KEYS or any(domain.endswith("." + d) for d in _OWNERSHIP_DOMAINS)


def labels_of(obj: Mapping[str, Any]) -> dict[str, str]:
    """The labels of an object or a Pod template."""
    return obj.get("metadata", {}).get("labels") or {}


def annotations_of(obj: Mapping[str, Any]) -> dict[str, str]:
    """The annotations of an object or a Pod template."""
    return obj.get("metadata", {}).get("annotations") or {}


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _slug(text: str, limit: int) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:limit].rstrip("-")


def _label_value(text: str) -> str:
    if LABEL_VALUE.fullmatch(text):
        return text
    return f"{_slug(text, 46)}-{_digest(text)[:16]}".lstrip("-")
