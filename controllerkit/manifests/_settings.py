"""The container's environment and resources, checked as the API server would check them."""

import re
from collections.abc import Iterable, Mapping

from controllerkit._json import Json
from controllerkit._text import suggestion
from controllerkit.manager import NAME_VARIABLE, NAMESPACES_VARIABLE
from controllerkit.objects import CONTAINER_RESOURCES, Quantity, is_container_resource

VARIABLE = re.compile(r"[-._a-zA-Z][-._a-zA-Z0-9]*")
# The generator sets these, and the roles depend on them.
RESERVED_VARIABLES = (NAME_VARIABLE, NAMESPACES_VARIABLE)
_SOURCE = re.compile(r"(secret|configmap)/([a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?)")
_REFERENCES = {"secret": "secretRef", "configmap": "configMapRef"}
# No limits by default: the memory that caches need depends on the cluster.
_REQUESTS = {"cpu": "100m", "memory": "128Mi"}


def literal(text: str) -> str:
    """Escape `$` as `$$`, since the kubelet expands `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")


def container_settings(
    env: Mapping[str, str],
    env_from: Iterable[str],
    requests: Mapping[str, str],
    limits: Mapping[str, str],
) -> Json:
    settings = {
        "env": [_variable(name, value) for name, value in env.items()],
        "envFrom": [_source(source) for source in env_from],
        "resources": _resources(_amounts(requests), _amounts(limits)),
    }
    return {name: value for name, value in settings.items() if value}


def _variable(name: str, value: str) -> Json:
    if not VARIABLE.fullmatch(name):
        raise ValueError(
            f'{name!r} cannot name an environment variable: use letters, digits, "_", "-" and ".", '
            "and no digit first"
        )
    if name in RESERVED_VARIABLES:
        raise ValueError(f"{name} follows from --name or --watch-namespace, and so do the roles")
    if not isinstance(value, str):
        raise TypeError(f"the value of {name} must be text, not {type(value).__name__}")
    return {"name": name, "value": literal(value)}


def _source(source: str) -> Json:
    if (found := _SOURCE.fullmatch(source)) is None:
        raise ValueError(f'variables come from "secret/NAME" or "configmap/NAME", not {source!r}')
    return {_REFERENCES[found[1]]: {"name": found[2]}}


def _amounts(given: Mapping[str, str]) -> dict[str, str]:
    for name, amount in given.items():
        if not is_container_resource(name):
            hint = suggestion(name, CONTAINER_RESOURCES)
            raise ValueError(f"{name!r} is not a container's resource{hint}")
        if Quantity(amount) < Quantity(0):
            raise ValueError(f"{name} cannot be negative, as {amount} is")
    return {name: str(amount) for name, amount in given.items()}


def _resources(requests: dict[str, str], limits: dict[str, str]) -> Json:
    wanted = _REQUESTS | requests
    for name in wanted.keys() & limits.keys():
        if Quantity(wanted[name]) > Quantity(limits[name]):
            if name in requests:
                raise ValueError(f"the request for {name} is above its limit of {limits[name]}")
            wanted[name] = limits[name]
    return {"requests": wanted} | ({"limits": limits} if limits else {})
