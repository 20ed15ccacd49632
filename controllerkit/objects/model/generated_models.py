"""kubernetes_asyncio's models as kinds. Nothing here imports that package before its user has."""

import contextlib
import functools
import importlib
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from controllerkit.errors import DecodeError
from controllerkit.objects.model.keys import GVK
from controllerkit.objects.model.memo import per_class
from controllerkit.objects.model.shape import Shape, layout_of
from controllerkit.objects.model.shape import is_model as is_model
from controllerkit.objects.model.stored_values import stored_time

_VERSIONED = re.compile(r"([A-Za-z]*?)(V\d+(?:(?:alpha|beta)\d+)?)(\w+)")
_OPERATION = re.compile(r"(?:create|read)_(?:namespaced_)?(\w+)")
# These kinds are sent only to a subresource in another group, so no generated API reveals their own
# group.
_SUBRESOURCE_KINDS = (
    GVK("autoscaling", "v1", "Scale"),
    GVK("policy", "v1", "Eviction"),
    GVK("authentication.k8s.io", "v1", "TokenRequest"),
)

_Reader = Callable[[Any], Any]


class _Misfit(Exception):
    """Gathers the path of a wrong value on its way up."""

    path = ""


class _PathRecorder:
    """Stands in for an `ApiClient`, so that a generated method returns its path."""

    def select_header_accept(self, accepts: list[str]) -> str:
        return ""

    def call_api(self, path: str, *arguments: Any, **keywords: Any) -> str:
        return path


@functools.cache
def _groups() -> dict[tuple[str, str, str], str]:
    """The group of each model, by its name's prefix, version and kind in lower case.

    A model does not know its group, but the generated API that creates or reads it does:
    `AppsV1Api.read_namespaced_deployment`. A model's name has that API's prefix only where two
    groups share a kind, as in `EventsV1Event`.
    """
    groups = {}
    for name, api in vars(importlib.import_module("kubernetes_asyncio.client")).items():
        if (found := _VERSIONED.fullmatch(name)) and found[3] == "Api":
            path = api(_PathRecorder()).get_api_resources()  # "/apis/apps/v1/", or "/api/v1/"
            *group, version = path.strip("/").split("/")[1:]
            kinds = [each[1] for each in map(_OPERATION.fullmatch, vars(api)) if each]
            kinds += (
                k.kind for k in _SUBRESOURCE_KINDS if [k.group, k.version] == [*group, version]
            )
            for prefix in (found[1], ""):
                for kind in kinds:
                    groups[prefix, version, kind.replace("_", "").lower()] = "".join(group)
    return groups


@per_class
def model_gvk(cls: type[Any]) -> GVK:
    """The GVK of a top-level model class."""
    # StorageV1TokenRequest has no `kind`: it is a part of a CSIDriver, not a TokenRequest.
    for base in cls.__mro__ if "kind" in cls.attribute_map else ():
        if found := _VERSIONED.fullmatch(base.__name__):
            prefix, version, kind = found[1], found[2].lower(), found[3]
            if (group := _groups().get((prefix, version, kind.lower()))) is not None:
                return GVK(group, version, kind)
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
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(_expect(value, str, "datetime"))
    try:
        return stored_time(value)
    except ValueError:
        raise _Misfit("Invalid RFC3339 encoded datetime") from None


def _reader(shape: Shape) -> _Reader:
    if shape.form == "list":
        item = _reader(shape.parts[0])
        return lambda value: [
            _read_at(f"[{index}]", item, each)
            for index, each in enumerate(_expect(value, list, "array"))
        ]
    if shape.form == "map":
        item = _reader(shape.parts[1])
        return lambda value: {
            key: _read_at("[...]", item, each)
            for key, each in _expect(value, dict, "object").items()
        }
    cls = shape.type
    if shape.form == "object":
        # Looked up on each call, since models refer to themselves.
        return lambda value: _model_reader(cls)(value)
    if cls is datetime:
        return _read_time
    if shape.form == "any":
        return lambda value: value
    expected, name = (int, float) if cls is float else cls, cls.__name__
    return lambda value: _expect(value, expected, name)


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
        wire: (member.name, f".{wire}", _reader(member.shape))
        for wire, member in layout_of(cls).members.items()
    }

    def read(data: Any) -> Any:
        values = {}
        for wire, value in _expect(data, dict, "object").items():
            if wire in fields:
                name, step, reader = fields[wire]
                values[name] = _read_at(step, reader, value)
        return cls(**values, local_vars_configuration=_configuration())

    return read
