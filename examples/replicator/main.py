"""Copies a Secret to other namespaces, where both sides have agreed to it.

    kubectl -n platform label secret registry replicator.example.com/role=source
    kubectl -n platform annotate secret registry replicator.example.com/to=shop,blog
    kubectl label namespace shop from.replicator.example.com/platform=accept

An owner reference cannot cross namespaces, so the copies of a source are a set, which a finalizer
deletes. A copy goes as soon as its source, the offer or the consent does. A Secret that is not a
copy of this source is never written to, and the data of Secrets without the role label is never
even cached.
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


def copy_of(source: Secret, namespace: str) -> Secret:
    meta = ck.ObjectMeta(
        name=source.metadata.name,
        namespace=namespace,
        labels=copy_labels(source.metadata.namespace),
        # A copy that cannot be updated, as when the type has changed, is made anew.
        annotations={"controllerkit.dev/recreate": "Background"},
    )
    return Secret(metadata=meta, type=source.type, data=source.data)


async def targets_of(source: Secret, ctx: ck.Context) -> set[str]:
    if source.type == "kubernetes.io/service-account-token":
        ctx.event(source, "Refused", "a service account's token is never copied", warning=True)
        return set()
    home = source.metadata.namespace
    offered = {name.strip() for name in (source.metadata.annotations or {}).get(TO, "").split(",")}
    willing = await ctx.list(Namespace, ck.ListOptions(labels=consent_to(home)))
    alive = {each.metadata.name for each in willing if each.metadata.deletion_timestamp is None}
    return offered & alive - {home}


async def keep_copies(
    source: Secret | None, namespaces: set[str], ctx: ck.Context, dry_run: bool = False
) -> ck.SetResult:
    if not (source and namespaces):
        return await ctx.delete_set("copies")
    copies = [copy_of(source, each) for each in sorted(namespaces)]
    return await ctx.apply_set("copies", copies, dry_run=dry_run)


async def reconcile(key: ck.Key, ctx: ck.Context) -> ck.Requeue | None:
    source = await ctx.get(Secret, key)  # Also `None` once it has lost its label.
    targets = await targets_of(source, ctx) if source else set()
    copies = ck.ListOptions(
        ck.ALL_NAMESPACES, labels=copy_labels(key.namespace), fields={"metadata.name": key.name}
    )
    holders = {copy.metadata.namespace for copy in await ctx.list(Secret, copies)}
    try:
        # A set prunes nothing while one of its objects is refused. So copies are withdrawn first:
        # a namespace that refuses a new copy must not keep an old one alive elsewhere.
        kept = holders & targets
        if holders - targets and (await keep_copies(source, kept, ctx, dry_run=True)).pruned:
            await keep_copies(source, kept, ctx)
            return ck.Requeue()  # A run applies a set only once.
        await keep_copies(source, targets, ctx)
    except (ck.AlreadyExists, ck.Forbidden) as error:  # Such as a full quota.
        if source is None:
            raise
        ctx.event(source, "NotCopied", str(error), warning=True)
        raise ck.NotReady("NotCopied", after=60) from None  # What is in the way is not watched.
    return None


async def remove_copies(source: Secret, ctx: ck.Context) -> None:
    await ctx.delete_set("copies")


def manager(**overrides: Any) -> ck.Manager:
    verbs = ["get", "list", "watch", "create", "patch", "delete"]
    sources = ck.Controller(
        Secret,
        reconcile,
        options=ck.ListOptions(labels={ROLE: "source"}),
        reads=[Namespace],
        side_effects=False,
        # At the start each copy wakes its source, which may have lost its label meanwhile.
        watches=[ck.Watch(Secret, source_of)],
        finalizer=ck.Finalizer("replicator.example.com/copies", remove_copies),
        # A set's record is a ConfigMap.
        rbac=[{"apiGroups": [""], "resources": ["secrets", "configmaps"], "verbs": verbs}],
    )
    settings: dict[str, Any] = {
        "name": "secret-replicator",
        "caches": [ck.CacheOptions(Secret, options=ck.ListOptions(labels=ROLE))],
        "lease": ck.Lease("secret-replicator"),
        "http": os.environ.get("HTTP_ADDRESS", ":8080"),
        "metrics": os.environ.get("METRICS_ADDRESS", ":8443"),
    }
    return ck.Manager(sources, **settings | overrides)
