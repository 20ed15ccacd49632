"""kubernetes_asyncio's models as kinds. Nothing here imports that package before its user has."""

import functools
import importlib
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from controllerkit.errors import DecodeError
from controllerkit.objects._keys import GVK
from controllerkit.objects._memo import per_class

# A model does not know its group, and its name gives it only where two groups share a kind.
_KINDS_BY_GROUP = {
    "": "Binding ComponentStatus ConfigMap Endpoints Event LimitRange Namespace Node "
    "PersistentVolume PersistentVolumeClaim Pod PodTemplate ReplicationController ResourceQuota "
    "Secret Service ServiceAccount",
    "admissionregistration.k8s.io": "MutatingAdmissionPolicy MutatingAdmissionPolicyBinding "
    "MutatingWebhookConfiguration ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding "
    "ValidatingWebhookConfiguration",
    "apiextensions.k8s.io": "CustomResourceDefinition",
    "apiregistration.k8s.io": "APIService",
    "apps": "ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet",
    "authentication.k8s.io": "SelfSubjectReview TokenRequest TokenReview",
    "authorization.k8s.io": "LocalSubjectAccessReview SelfSubjectAccessReview "
    "SelfSubjectRulesReview SubjectAccessReview",
    "autoscaling": "HorizontalPodAutoscaler Scale",
    "batch": "CronJob Job",
    "certificates.k8s.io": "CertificateSigningRequest ClusterTrustBundle PodCertificateRequest",
    "coordination.k8s.io": "Lease LeaseCandidate",
    "discovery.k8s.io": "EndpointSlice",
    "flowcontrol.apiserver.k8s.io": "FlowSchema PriorityLevelConfiguration",
    "internal.apiserver.k8s.io": "StorageVersion",
    "networking.k8s.io": "IPAddress Ingress IngressClass NetworkPolicy ServiceCIDR",
    "node.k8s.io": "RuntimeClass",
    "policy": "Eviction PodDisruptionBudget",
    "rbac.authorization.k8s.io": "ClusterRole ClusterRoleBinding Role RoleBinding",
    "resource.k8s.io": "DeviceClass DeviceTaintRule ResourceClaim ResourceClaimTemplate "
    "ResourceSlice",
    "scheduling.k8s.io": "PodGroup PriorityClass Workload",
    "storage.k8s.io": "CSIDriver CSINode CSIStorageCapacity StorageClass VolumeAttachment "
    "VolumeAttributesClass",
    "storagemigration.k8s.io": "StorageVersionMigration",
}
_SCALARS: dict[str, Any] = {"str": str, "int": int, "float": (int, float), "bool": bool}

_Reader = Callable[[Any], Any]


class _Misfit(Exception):
    """Gathers the path of a wrong value on its way up."""

    path = ""


def is_model(cls: type[Any]) -> bool:
    """Whether the OpenAPI generator made this class."""
    return hasattr(cls, "openapi_types") and hasattr(cls, "attribute_map")


@per_class
def model_gvk(cls: type[Any]) -> GVK:
    """The GVK of a top-level model class."""
    for base in cls.__mro__:
        if found := re.fullmatch(r"([A-Za-z]*?)(V\d+(?:(?:alpha|beta)\d+)?)(\w+)", base.__name__):
            prefix, version, kind = found.groups()
            if "kind" not in cls.attribute_map:
                break  # StorageV1TokenRequest is a part of a CSIDriver, not a TokenRequest.
            if prefix == "Events" and kind == "Event":
                return GVK("events.k8s.io", version.lower(), kind)
            for group, kinds in _KINDS_BY_GROUP.items():
                if kind in kinds.split():
                    return GVK(group, version.lower(), kind)
    raise TypeError(
        f"the model {cls.__name__} is not a known top-level kind; "
        'name the kind with a string such as "apps/v1/Deployment"'
    )


def read_model(cls: type[Any], data: Any) -> Any:
    """Build a model from decoded JSON."""
    try:
        model = _model_reader(cls)(data)
    except _Misfit as misfit:
        raise DecodeError(
            f"the object does not fit {cls.__name__}: {misfit} - at `${misfit.path}`"
        ) from None
    if "kind" in cls.attribute_map and "metadata" in cls.attribute_map and not model.kind:
        gvk = model_gvk(cls)
        model.api_version, model.kind = gvk.api_version, gvk.kind
    return model


def _expect(value: Any, expected: Any, name: str) -> Any:
    if not isinstance(value, expected):
        raise _Misfit(f"Expected `{name}`, got `{type(value).__name__}`")
    return value


def _read_at(step: str, read: _Reader, value: Any) -> Any:
    try:
        return None if value is None else read(value)
    except _Misfit as misfit:
        misfit.path = step + misfit.path
        raise


def _read_time(value: Any) -> datetime:
    try:
        return datetime.fromisoformat(_expect(value, str, "datetime"))
    except ValueError:
        raise _Misfit("Invalid RFC3339 encoded datetime") from None


@functools.cache
def _reader(spelling: str) -> _Reader:
    """The reader for a type as `openapi_types` spells it."""
    if spelling.startswith("list["):
        item = _reader(spelling[5:-1])
        return lambda value: [
            _read_at(f"[{index}]", item, each)
            for index, each in enumerate(_expect(value, list, "array"))
        ]
    if spelling.startswith("dict"):
        item = _reader(spelling[5:-1].partition(",")[2].strip())
        return lambda value: {
            key: _read_at("[...]", item, each)
            for key, each in _expect(value, dict, "object").items()
        }
    if spelling in _SCALARS:
        return lambda value: _expect(value, _SCALARS[spelling], spelling)
    if spelling == "datetime":
        return _read_time
    cls = getattr(importlib.import_module("kubernetes_asyncio.client.models"), spelling, None)
    if cls is None:
        return lambda value: value
    # Looked up on each call, since models refer to themselves.
    return lambda value: _model_reader(cls)(value)


@functools.cache
def _configuration() -> Any:
    """One for all models: each would otherwise build its own, which costs more than decoding."""
    configuration = importlib.import_module("kubernetes_asyncio.client").Configuration()
    # The models' idea of what is required is stricter than the server's.
    configuration.client_side_validation = False
    return configuration


@per_class
def _model_reader(cls: type[Any]) -> _Reader:
    fields = {
        wire: (name, f".{wire}", _reader(cls.openapi_types[name]))
        for name, wire in cls.attribute_map.items()
    }

    def read(data: Any) -> Any:
        values = {}
        for wire, value in _expect(data, dict, "object").items():
            if wire in fields:
                name, step, reader = fields[wire]
                values[name] = _read_at(step, reader, value)
        return cls(**values, local_vars_configuration=_configuration())

    return read
