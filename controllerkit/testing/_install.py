"""Installs CRDs, and returns only once their kinds can be used."""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from controllerkit._backoff import Backoff
from controllerkit._checks import check_positive
from controllerkit.client import Client
from controllerkit.errors import Conflict, Forbidden, Invalid, KindNotServed, NotFound, WaitTimeout
from controllerkit.manager import CustomKinds, Manager
from controllerkit.objects import GVK, ListOptions, Resource, crd, load_yaml, to_dict

_CRD = GVK("apiextensions.k8s.io", "v1", "CustomResourceDefinition")
_LONG_AGO = "2000-01-01T00:00:00Z"


async def install(
    client: Client,
    *kinds: Manager | type[Resource] | Resource | dict[str, Any] | os.PathLike[str],
    timeout: float = 60,
) -> None:
    """Create or update the CRDs of these `Resource` classes, and wait until they are served.

    Versions of one kind go into one CRD, and the first is stored. If their schemas differ, use
    `register_webhooks`. A CustomResourceDefinition may stand in for a class, and so may the `Path`
    of a file or folder, whose other objects are passed over. Raises `Invalid` if the server refuses
    a definition or its names, and `WaitTimeout` after `timeout` seconds.

    A manager stands for its `crds`, of which the converted ones are left to `register_webhooks`.

    A CRD that is being deleted is waited for, and created again. The API server delays each create
    by two seconds while a CRD is new, so this backdates the CRD's `Established` condition.
    """
    check_positive("timeout", timeout)
    definitions: dict[str, dict[str, Any]] = {}
    for definition in _all_definitions(kinds):
        name = definition["metadata"]["name"]
        if definitions.setdefault(name, definition) != definition:
            raise ValueError(f"two different definitions of {name}; pass one CRD with all versions")
    deadline = asyncio.get_running_loop().time() + timeout
    for name, definition in definitions.items():
        pauses = iter(Backoff(0.01, 0.25))
        while not await _served(client, stored := await client.apply(definition, force=True)):
            if asyncio.get_running_loop().time() > deadline:
                why = "still being deleted" if _deleting(stored) else "not served"
                raise WaitTimeout(f"the CRD {name} is {why} after {timeout:g} s", stored)
            await asyncio.sleep(next(pauses))


def _all_definitions(kinds: Iterable[object]) -> Iterator[dict[str, Any]]:
    """The classes of a kind give one CRD. Two that claim one version differently give two."""
    classes: dict[str, dict[str, type[Resource]]] = {}
    for kind in kinds:
        if isinstance(kind, type) and issubclass(kind, Resource):
            alone = crd(kind)
            versions = classes.setdefault(alone["metadata"]["name"], {})
            if crd(versions.setdefault(kind.api_version, kind)) != alone:
                yield alone
        else:
            yield from _definitions(kind)
    for versions in classes.values():
        yield crd(*versions.values())


def _definitions(kind: object) -> list[dict[str, Any]]:
    if isinstance(kind, Manager):
        if kind.crds is None:
            raise ValueError("the manager does not say which kinds it defines; give it crds=[...]")
        return CustomKinds(kind.runnables).unconverted(kind.crds)
    if not isinstance(kind, os.PathLike):
        return [_definition(kind)]
    objects = load_yaml(kind, recursive=False)
    if not (found := [_definition(obj) for obj in objects if obj["kind"] == _CRD.kind]):
        raise ValueError(f"there is no {_CRD.kind} in {os.fspath(kind)}")
    return found


def _definition(kind: object) -> dict[str, Any]:
    found = to_dict(kind) if isinstance(kind, dict | Resource) else {}
    if found.get("kind") != _CRD.kind or not (found.get("metadata") or {}).get("name"):
        what = kind.__name__ if isinstance(kind, type) else f"this {type(kind).__name__}"
        raise TypeError(f"install takes Resource classes and named {_CRD.kind}s, not {what}")
    return found


def _deleting(stored: dict[str, Any]) -> bool:
    return "deletionTimestamp" in stored["metadata"]


async def _served(client: Client, stored: dict[str, Any]) -> bool:
    if _deleting(stored):
        return False
    name, spec = stored["metadata"]["name"], stored["spec"]
    conditions = {c["type"]: c for c in stored.get("status", {}).get("conditions") or ()}
    if (names := conditions.get("NamesAccepted")) and names["status"] == "False":
        raise Invalid(f"cannot install the CRD {name}: {names['message']}", reason=names["reason"])
    established = conditions.get("Established")
    if not established or established["status"] != "True":
        return False
    try:
        if established.get("lastTransitionTime") != _LONG_AGO:
            # For five seconds after this time the server holds every create for two, so that
            # other API servers can catch up. A test has only one.
            established["lastTransitionTime"] = _LONG_AGO
            version = {"resourceVersion": stored["metadata"]["resourceVersion"]}
            patch = {"metadata": version, "status": {"conditions": list(conditions.values())}}
            with contextlib.suppress(Forbidden):
                await client.patch(_CRD, name, patch, subresource="status")
        for served in (version for version in spec["versions"] if version["served"]):
            gvk = GVK(spec["group"], served["name"], spec["names"]["kind"])
            await client.resolve(gvk, refresh=True)
            # The first request makes the server set up the kind's storage. A list would need the
            # conversion webhook, which may not run yet.
            with contextlib.suppress(Forbidden):
                if spec.get("conversion", {}).get("strategy") == "Webhook":
                    await client.get(gvk, "no-such-object.controllerkit.dev")
                else:
                    await client.list_page(gvk, ListOptions(limit=1))
    except (Conflict, KindNotServed, NotFound):
        return False
    return True
