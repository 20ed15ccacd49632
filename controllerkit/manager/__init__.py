"""The manager: lifecycle, changing kinds, replicas, and what it tells about itself."""

import importlib
from typing import TYPE_CHECKING

from controllerkit.controller import Health
from controllerkit.manager.awaited import call_to_its_end
from controllerkit.manager.change_streams import changes
from controllerkit.manager.dynamic_kinds import per_kind
from controllerkit.manager.entry_point import run
from controllerkit.manager.fleet.fleet import Fleet
from controllerkit.manager.inside import (
    connect,
    given_client,
    hub_of,
    prepare_for_a_plan,
    run_alone,
    scope_of,
    snapshot_of,
)
from controllerkit.manager.installed_names import (
    NAME_VARIABLE,
    NAMESPACES_VARIABLE,
    InstalledNames,
    installation_name,
    webhook_servers,
)
from controllerkit.manager.manager import Manager
from controllerkit.manager.observability.explanation import Explanation
from controllerkit.manager.observability.snapshot import ManagerPhase, Snapshot
from controllerkit.manager.replicas.lease_settings import GROUP_LABEL, Lease, Shards
from controllerkit.manager.webhook_server import Sample, WebhookServer

if TYPE_CHECKING:
    from controllerkit.manager.crds.classes import CustomKinds
    from controllerkit.manager.crds.crd_check import check_crds
    from controllerkit.manager.observability.address import parse_address
    from controllerkit.manager.rbac.permission_check import user_of, wait_until_granted
    from controllerkit.manager.rbac.roles import Catalogue, Roles, built_for
    from controllerkit.manager.rbac.rules import declared_kinds
else:
    # The layers above use these. An operator's start should not pay for importing them.
    _LAZY = {
        "Catalogue": "rbac.roles",
        "CustomKinds": "crds.classes",
        "Roles": "rbac.roles",
        "built_for": "rbac.roles",
        "check_crds": "crds.crd_check",
        "declared_kinds": "rbac.rules",
        "user_of": "rbac.permission_check",
        "wait_until_granted": "rbac.permission_check",
        "parse_address": "observability.address",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


__all__ = [
    "GROUP_LABEL",
    "NAMESPACES_VARIABLE",
    "NAME_VARIABLE",
    "Catalogue",
    "CustomKinds",
    "Explanation",
    "Fleet",
    "Health",
    "InstalledNames",
    "Lease",
    "Manager",
    "ManagerPhase",
    "Roles",
    "Sample",
    "Shards",
    "Snapshot",
    "WebhookServer",
    "built_for",
    "call_to_its_end",
    "changes",
    "check_crds",
    "connect",
    "declared_kinds",
    "given_client",
    "hub_of",
    "installation_name",
    "parse_address",
    "per_kind",
    "prepare_for_a_plan",
    "run",
    "run_alone",
    "scope_of",
    "snapshot_of",
    "user_of",
    "wait_until_granted",
    "webhook_servers",
]
