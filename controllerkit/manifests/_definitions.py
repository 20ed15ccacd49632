"""The CRDs to print: only those that the manager or the caller names."""

from collections.abc import Iterable
from typing import Any

from controllerkit.errors import ConfigError
from controllerkit.manager import CustomKinds, Manager, Roles
from controllerkit.manifests._webhook_objects import Servers
from controllerkit.objects import Resource, crd, crd_name


def definitions(
    manager: Manager, roles: Roles, servers: Servers, asked: Iterable[str] | None, notes: list[str]
) -> list[dict[str, Any]]:
    """The CRDs of `asked` and of the manager's `crds`, or none at all if `asked` is empty."""
    here = CustomKinds(roles.runnables, [*(each.kind for each in manager.caches), *servers.kinds])
    try:
        versions = here.versions(_chosen(manager, here, roles, asked))
        made = [_definition(name, classes, servers) for name, classes in versions.items()]
    except TypeError as error:
        raise ConfigError(str(error)) from None
    for name in sorted(servers.converted.keys() - versions.keys()):
        service = servers.converted[name].address["service"]
        notes.append(
            f"{name} is converted but its CRD is not printed; point its conversion webhook at "
            f"/convert of the Service {service['name']}, port {service['port']}"
        )
    return made


def _chosen(
    manager: Manager, here: CustomKinds, roles: Roles, asked: Iterable[str] | None
) -> list[type[Resource]]:
    if asked is None and manager.crds is None and (possible := here.possibly_ours()):
        names = [classes[0].__name__ for classes in here.versions(possible).values()]
        raise ConfigError(
            f"the manager does not say whether it defines {', '.join(names)}, and a CRD made for "
            "another project's kind would replace theirs; name those that are yours, as in "
            f"ck.Manager(..., crds=[{', '.join(names)}]) or with --crd, or pass --no-crds"
        )
    if asked is not None and not (asked := list(asked)):
        return []
    # A kind that only the hub or only the members use is installed only there.
    used_here = {crd_name(cls) for cls in here.classes}
    used = {crd_name(cls) for cls in CustomKinds(manager.runnables).classes}
    own = [
        cls
        for cls in manager.crds or ()
        if crd_name(cls) in used_here or not (roles.members or crd_name(cls) in used)
    ]
    settled = {(crd_name(cls), cls.api_version): cls for cls in own}
    known = CustomKinds(manager.runnables, [*here.classes, *own])
    named = [
        settled.get((crd_name(cls), cls.api_version), cls)
        for name in asked or ()
        for cls in known.called(name)
    ]
    return named + known.with_other_versions(own)


def _definition(name: str, classes: list[type[Resource]], servers: Servers) -> dict[str, Any]:
    converted = servers.converted.get(name)
    if converted is None or len(classes) == 1:
        return crd(*classes)
    definition = crd(*classes, conversion=converted.address)
    if converted.annotations:
        definition["metadata"].setdefault("annotations", {}).update(converted.annotations)
    return definition
