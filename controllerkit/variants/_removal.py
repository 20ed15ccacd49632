"""Deletes Deployments by UID, and returns only when their ReplicaSets and Pods are gone too."""

from collections.abc import Sequence
from contextlib import suppress

from controllerkit._json import Json
from controllerkit.apply import entry_of, other_controller, why_it_stays
from controllerkit.client import Client
from controllerkit.errors import Conflict
from controllerkit.objects import GVK, Key, ListOptions, encode, kind_of
from controllerkit.variants._survey import DEPLOYMENTS, PODS, REPLICA_SETS
from controllerkit.variants._variant_errors import VariantError
from controllerkit.variants._variant_marks import FIELD_MANAGER, Identity, labels_of
from controllerkit.watch import until_deleted


def check_still_ours(deployment: Json, *, deleting: bool = False) -> None:
    """Raise if a controller has taken one of the variant's Deployments, or someone protects it."""
    what = f"Deployment {Key.of(deployment)} is left alone"
    if controller := other_controller(entry_of(encode(deployment), FIELD_MANAGER), None):
        raise VariantError(f"{what}: it now belongs to {controller}; remove that owner reference")
    if deleting and (cause := why_it_stays(DEPLOYMENTS, dict(deployment), applied=True)):
        raise VariantError(f"{what}: {cause}; remove that annotation")


async def remove(
    client: Client, identity: Identity, deployments: Sequence[Json], scope: ListOptions
) -> None:
    """Delete these Deployments, then whatever of the variant is left in `scope` with no owner."""
    for each in deployments:
        check_still_ours(each, deleting=True)
    await _delete(client, deployments)
    # What remains are orphans, and objects that a controller created as their owner was deleted.
    abandoned = await _abandoned(client, REPLICA_SETS, DEPLOYMENTS, scope)
    await _delete(client, [each for each in abandoned if _generated(identity, each)])
    for pod in await _abandoned(client, PODS, REPLICA_SETS, scope):
        # The garbage collector takes these. A Pod that names no owner was set aside by someone.
        if pod["metadata"].get("ownerReferences"):
            await until_deleted(client, pod)


async def _delete(client: Client, objects: Sequence[Json]) -> None:
    # Start every deletion before waiting, so that a finalizer on one does not keep the others
    # running.
    for each in objects:
        # A conflict means that the name has passed to a successor, so this one is gone already.
        with suppress(Conflict):
            uid = each["metadata"]["uid"]
            await client.delete(kind_of(each), Key.of(each), uid=uid, propagation="Foreground")
    for each in objects:
        await until_deleted(client, each)


async def _abandoned(client: Client, kind: GVK, owner: GVK, scope: ListOptions) -> list[Json]:
    if not (objects := await client.list(kind, scope)):
        return []
    everything = ListOptions(namespace=scope.namespace)
    alive = {each["metadata"]["uid"] for each in await client.list(owner, everything)}
    return [
        each
        for each in objects
        if all(
            reference["kind"] == owner.kind and reference["uid"] not in alive
            for reference in each["metadata"].get("ownerReferences", ())
        )
    ]


def _generated(identity: Identity, replica_set: Json) -> bool:
    parent = identity.deployment_of(replica_set)
    suffix = labels_of(replica_set).get("pod-template-hash")
    return parent is not None and replica_set["metadata"]["name"] == f"{parent}-{suffix}"
