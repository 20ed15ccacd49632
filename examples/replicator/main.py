"""Copies a Secret to other namespaces, where both sides have agreed to it.

    kubectl -n platform label secret registry replicator.example.com/role=source
    kubectl -n platform annotate secret registry replicator.example.com/to=shop,blog
    kubectl label namespace shop from.replicator.example.com/platform=accept

A copy goes as soon as its source, the offer or the consent does. A Secret that is not a copy of
this source is never written to, and Secrets without the role label are never even cached.
"""

import os
from typing import Any

import controllerkit as ck
from controllerkit.kinds.core.v1 import Namespace, Secret

ROLE = "replicator.example.com/role"
TO = "replicator.example.com/to"
ORIGIN = "replicator.example.com/origin"


def consent_to(origin: str) -> dict[str, str]:
    return {f"from.replicator.example.com/{origin}": "accept"}


def copy_labels(origin: str) -> dict[str, str]:
    return {ROLE: "copy", ORIGIN: origin}


def source_of(secret: Secret) -> ck.Key | None:
    origin = (secret.metadata.labels or {}).get(ORIGIN)
    return ck.Key(origin, secret.metadata.name) if origin else None


async def targets_of(source: Secret, ctx: ck.Context) -> set[str]:
    if source.type == "kubernetes.io/service-account-token":
        ctx.event(source, "Refused", "a service account's token is never copied", warning=True)
        return set()
    home = source.metadata.namespace
    offered = {name.strip() for name in (source.metadata.annotations or {}).get(TO, "").split(",")}
    willing = await ctx.list(Namespace, ck.ListOptions(labels=consent_to(home)))
    alive = {each.metadata.name for each in willing if each.metadata.deletion_timestamp is None}
    return offered & alive - {home}


async def reconcile(key: ck.Key, ctx: ck.Context) -> ck.Requeue | None:
    source = await ctx.get(Secret, key)
    missing = await targets_of(source, ctx) if source else set()
    copies = ck.ListOptions(labels=copy_labels(key.namespace), fields={"metadata.name": key.name})
    for copy in await ctx.list(Secret, copies):
        meta = copy.metadata
        # Both writes carry the version that was read, so they fail if it is no longer our copy.
        # A copy that cannot be updated is deleted, and made anew below.
        if source and meta.namespace in missing and copy.type == source.type and not copy.immutable:
            missing.remove(meta.namespace)
            if copy.data != source.data:
                copy.data = source.data
                await ctx.client.update(copy)
        else:
            version = meta.resource_version
            await ctx.client.delete(Secret, ck.Key.of(copy), resource_version=version)
    if source is None:
        return None
    refused = False
    for namespace in sorted(missing):
        meta = ck.ObjectMeta(name=key.name, namespace=namespace, labels=copy_labels(key.namespace))
        try:
            await ctx.client.create(Secret(metadata=meta, type=source.type, data=source.data))
        except (ck.AlreadyExists, ck.Forbidden) as error:  # Such as a full quota.
            ctx.event(source, "NotCopied", f"to {namespace}: {error}", warning=True)
            refused = True
    return ck.Requeue(after=60) if refused else None  # What is in the way is not watched.


def manager(**overrides: Any) -> ck.Manager:
    writes = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["create", "update", "delete"]}
    sources = ck.Controller(
        Secret,
        reconcile,
        options=ck.ListOptions(labels={ROLE: "source"}),
        reads=[Namespace],
        # An owner reference cannot cross namespaces. This needs no finalizer either: at the start,
        # each copy wakes its source's key, even if the source went while no operator ran.
        watches=[ck.Watch(Secret, source_of)],
        rbac=[writes],
    )
    settings: dict[str, Any] = {
        "name": "secret-replicator",
        "caches": [ck.CacheOptions(Secret, options=ck.ListOptions(labels=ROLE))],
        "lease": ck.Lease("secret-replicator"),
        "http": os.environ.get("HTTP_ADDRESS", ":8080"),
    }
    return ck.Manager(sources, **settings | overrides)
