"""Stands in for the garbage collector and the controller of Namespaces.

The real ones would act at any moment, and take 30 s or more to notice a new kind.
"""

from contextlib import suppress

from controllerkit._json import Json
from controllerkit.errors import ApiError, KindNotServed
from controllerkit.testing._check.world import Ref, World, is_terminating, owners_of, uid_of

_FOREGROUND, _ORPHAN = "foregroundDeletion", "orphan"


async def collect(world: World) -> None:
    """Take one step for each object that needs one. A webhook may refuse it, as in a cluster."""
    for obj in list(world.objects.values()):
        for owner in owners_of(obj):
            with suppress(KindNotServed):
                kind = f"{owner['apiVersion']}/{owner['kind']}"
                await world.follow(await world.client.resolve(kind))
    for ref, obj in sorted(world.objects.items()):
        with suppress(ApiError):
            if is_terminating(obj):
                await _release(world, ref, obj)
            elif _is_garbage(world, ref, obj):
                await world.delete(obj)


def _is_garbage(world: World, ref: Ref, obj: Json) -> bool:
    namespace = world.objects.get(Ref("", "Namespace", "", ref.namespace))
    if namespace is not None and is_terminating(namespace):
        return True
    return bool(owners_of(obj)) and not any(_holds(world, ref, each) for each in owners_of(obj))


def _holds(world: World, child: Ref, reference: Json) -> bool:
    """Whether this owner keeps the child alive."""
    if (ref := world.by_uid.get(reference["uid"])) is None:
        return False
    if ref.namespace and ref.namespace != child.namespace:
        # The collector looks for an owner in the child's namespace, and gives up if it has none.
        return not child.namespace
    owner = world.objects.get(ref)
    if owner is None or uid_of(owner) != reference["uid"]:
        return False
    return not (is_terminating(owner) and _FOREGROUND in owner["metadata"].get("finalizers", ()))


async def _release(world: World, ref: Ref, obj: Json) -> None:
    finalizers, uid = obj["metadata"].get("finalizers", ()), uid_of(obj)
    children = [
        (child, reference)
        for child in world.objects.values()
        for reference in owners_of(child)
        if reference["uid"] == uid
    ]
    if _ORPHAN in finalizers:
        for child, reference in children:
            others = [each for each in owners_of(child) if each is not reference]
            await world.update(with_metadata(child, ownerReferences=others))
        if not children:
            await world.update(without_finalizer(obj, _ORPHAN))
    elif _FOREGROUND in finalizers:
        blocking = [child for child, reference in children if reference.get("blockOwnerDeletion")]
        if not blocking:
            await world.update(without_finalizer(obj, _FOREGROUND))
    elif ref[:2] == ("", "Namespace") and obj["spec"].get("finalizers"):
        is_empty = not any(each.namespace == ref.name for each in world.objects)
        if is_empty:
            await world.finalize(obj)


def with_metadata(obj: Json, **fields: object) -> Json:
    return obj | {"metadata": obj["metadata"] | fields}


def without_finalizer(obj: Json, name: str) -> Json:
    return with_metadata(obj, finalizers=[f for f in obj["metadata"]["finalizers"] if f != name])
