"""Keeps each `Policy` of the hub true as a ResourceQuota in every cluster of a fleet."""

import os
from typing import Any

import controllerkit as ck
from controllerkit.kinds.core.v1 import ResourceQuota, ResourceQuotaSpec


class PolicySpec(ck.Struct):
    hard: dict[str, ck.Quantity]


class PolicyStatus(ck.Struct):
    clusters: dict[str, str] = {}
    observed_generation: int | None = None
    conditions: list[ck.Condition] = []


class Policy(ck.Resource, api_version="fleet.example.com/v1"):
    spec: PolicySpec
    status: PolicyStatus | None = None


async def place(policy: Policy, cluster: ck.Context) -> str:
    metadata = ck.ObjectMeta(name=policy.metadata.name, namespace=policy.metadata.namespace)
    quota = ResourceQuota(metadata=metadata, spec=ResourceQuotaSpec(hard=policy.spec.hard))
    try:
        await cluster.apply_set("quota", [quota])  # Drift in any cluster wakes this key.
    except ck.Error as error:
        return type(error).__name__  # One cluster's trouble must not hold back the others.
    return "Placed"


async def reconcile(key: ck.Key, ctx: ck.Context) -> None:
    if (policy := await ctx.get(Policy, key)) is not None:
        async with ctx.status(policy, condition="Ready") as status:
            status.clusters = {name: await place(policy, ctx.on(name)) for name in ctx.clusters()}
            if behind := [name for name, state in status.clusters.items() if state != "Placed"]:
                raise ck.NotReady("NotPlaced", f"not in force in {', '.join(behind)}", after=60)


async def cleanup(policy: Policy, ctx: ck.Context) -> None:
    for name in ctx.clusters():  # One that is down holds the finalizer, until it returns or leaves.
        await ctx.on(name).delete_set("quota")


def manager(home: str = os.environ.get("FLEET_NAMESPACE", "fleet"), **overrides: Any) -> ck.Manager:
    verbs = ["get", "list", "watch", "create", "update", "patch", "delete"]
    rule = {"apiGroups": [""], "resources": ["resourcequotas", "configmaps"], "verbs": verbs}
    fleet = ck.Fleet(secrets=ck.ListOptions(home, labels="example.com/cluster"), rbac=[rule])
    finalizer = ck.Finalizer("fleet.example.com/quota", cleanup)
    settings: dict[str, Any] = {"name": "policy-operator", "lease": ck.Lease("policy-operator")}
    policies = ck.Controller(Policy, reconcile, finalizer=finalizer, side_effects=False)
    return ck.Manager(policies, crds=[Policy], fleet=fleet, **settings | overrides)
