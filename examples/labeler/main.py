"""Copies each Namespace's `example.com/team` label to the Deployments in it, for cost reports."""

from typing import Any

import controllerkit as ck
from controllerkit.kinds.apps.v1 import Deployment
from controllerkit.kinds.core.v1 import Namespace

TEAM = "example.com/team"


async def reconcile(key: ck.Key, ctx: ck.Context) -> None:
    deployment = await ctx.get(Deployment, key)
    namespace = await ctx.get(Namespace, key.namespace)  # Relabelling it wakes this key.
    if deployment is None or namespace is None:
        return
    team = (namespace.metadata.labels or {}).get(TEAM)
    if team is not None and (deployment.metadata.labels or {}).get(TEAM) != team:
        await ctx.client.patch(Deployment, key, {"metadata": {"labels": {TEAM: team}}})
        ctx.log.info("labelled", team=team)


def manager(**overrides: Any) -> ck.Manager:
    patch = {"apiGroups": ["apps"], "resources": ["deployments"], "verbs": ["patch"]}
    deployments = ck.Controller(
        Deployment,
        reconcile,
        when=ck.labels_changed,
        reads=[Namespace],
        rbac=[patch],
        side_effects=False,
    )
    return ck.Manager(deployments, name="labeler", **overrides)
