"""The steps of a check: reading them, and preparing a control plane for them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from controllerkit._json import Json
from controllerkit.errors import ConfigError, Invalid, KindNotServed
from controllerkit.manager import CustomKinds, Manager, scope_of
from controllerkit.objects import Resource, kind_of, load_yaml, to_dict
from controllerkit.testing._check.workloads import storage_class
from controllerkit.testing._check.world import Ref, World
from controllerkit.testing._install import install

Object = Resource | dict[str, Any]
Step = str | os.PathLike[str] | Object | Iterable[Object]

_CRD = "CustomResourceDefinition"
# A manifest that was saved from a cluster has these.
_OF_A_SERVER = ("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields")


def read_step(step: Step) -> list[Json]:
    if isinstance(step, str | os.PathLike):
        objects = load_yaml(Path(step), recursive=False)
    else:
        given = [step] if isinstance(step, Resource | dict) else step
        if not (isinstance(given, Iterable) and (given := list(given))) or not all(
            isinstance(each, Resource | dict) for each in given
        ):
            raise TypeError("a step is the path of a manifest, an object, or a list of objects")
        objects = [to_dict(each) for each in given]
    for obj in objects:
        kind_of(obj)
        if not (obj.get("metadata") or {}).get("name"):
            raise ConfigError(f"a {obj['kind']} of the steps has no metadata.name; give it one")
        obj["metadata"] = {k: v for k, v in obj["metadata"].items() if k not in _OF_A_SERVER}
    return objects


def namespace(name: str) -> Json:
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}


async def install_kinds(world: World, manager: Manager, steps: list[list[Json]]) -> None:
    """Install the CRDs of the steps, and one from the class of each other kind that is used."""
    given = {o["metadata"]["name"]: o for step in steps for o in step if o["kind"] == _CRD}
    kinds = CustomKinds(manager.runnables)
    ours = kinds.unconverted(kinds.possibly_ours() if manager.crds is None else manager.crds)
    wanted = {each["metadata"]["name"]: each for each in ours} | given
    await install(world.client, *wanted.values())
    for cls in kinds.classes:
        for each in kinds.unconverted([cls]) if not _is_among(cls, wanted.values()) else ():
            with suppress(Invalid):  # A group under k8s.io needs an approval, and so its own CRD.
                await install(world.client, each)


def _is_among(cls: type[Resource], definitions: Iterable[Json]) -> bool:
    named = (cls.api_version.partition("/")[0], cls.kind)
    return any((d["spec"]["group"], d["spec"]["names"]["kind"]) == named for d in definitions)


class Script:
    """Steps are numbered from 1. Each applies its objects, and leaves all others."""

    def __init__(self, steps: list[list[Json]]) -> None:
        self._steps = steps
        self.last = len(steps)
        self.inputs = {Ref.of(obj) for step in steps for obj in step}

    @classmethod
    async def prepare(cls, world: World, manager: Manager, steps: list[list[Json]]) -> "Script":
        """Give each object its namespace, and make those that no step does."""
        scope = scope_of(manager)
        watched = scope if isinstance(scope, tuple) else ()
        home = watched[0] if watched and "default" not in watched else "default"
        placed = [
            [await _placed(world, obj, home) for obj in step if obj["kind"] != _CRD]
            for step in steps
        ]
        # A file of nothing but CRDs is no step.
        script = cls([_in_order(step) for step in placed if step])
        if not script.last:
            raise ConfigError("the steps hold nothing but CRDs; add an object to reconcile")
        made = {ref.name for ref in script.inputs if ref.kind == "Namespace"}
        for name in sorted({*watched, *(ref.namespace for ref in script.inputs)} - made - {""}):
            await world.add_fixture(namespace(name))
        if not any(ref.kind == "StorageClass" for ref in script.inputs):
            await world.add_fixture(storage_class("stand-in", is_default=True))
        return script

    def step(self, number: int) -> list[Json]:
        return self._steps[number - 1]

    def up_to(self, number: int) -> list[Json]:
        """Every input as it is after this step."""
        return _in_order({Ref.of(o): o for step in self._steps[:number] for o in step}.values())


def _in_order(objects: Iterable[Json]) -> list[Json]:
    return sorted(objects, key=lambda obj: obj["kind"] != "Namespace")


async def _placed(world: World, obj: Json, home: str) -> Json:
    try:
        resource = await world.client.resolve(kind_of(obj))
    except KindNotServed as error:
        raise ConfigError(f"{error}; if it is another project's, add its CRD to a step") from None
    metadata = {k: v for k, v in obj["metadata"].items() if k != "namespace"}
    if resource.namespaced:
        metadata["namespace"] = obj["metadata"].get("namespace") or home
    return obj | {"metadata": metadata}
