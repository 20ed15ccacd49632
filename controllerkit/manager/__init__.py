"""The manager: lifecycle, changing kinds, replicas, and what it tells about itself."""

import importlib
from typing import TYPE_CHECKING

from controllerkit.controller import Health
from controllerkit.manager._awaited import call_to_its_end
from controllerkit.manager._changes import changes
from controllerkit.manager._dynamic_kinds import per_kind
from controllerkit.manager._inside import (
    connect,
    given_client,
    hub_of,
    scope_of,
    snapshot_of,
)
from controllerkit.manager._installed_names import (
    NAME_VARIABLE,
    NAMESPACES_VARIABLE,
    InstalledNames,
    installation_name,
    webhook_servers,
)
from controllerkit.manager._manager import Manager
from controllerkit.manager._run import run
from controllerkit.manager._webhook_server import Sample, WebhookServer
from controllerkit.manager.election._settings import GROUP_LABEL, Lease, Shards
from controllerkit.manager.fleet._fleet import Fleet
from controllerkit.manager.observability._explanation import Explanation
from controllerkit.manager.observability._snapshot import ManagerPhase, Snapshot

if TYPE_CHECKING:
    from controllerkit.manager.crds._classes import CustomKinds
    from controllerkit.manager.observability._address import parse_address
    from controllerkit.manager.rbac._check import user_of, wait_until_granted
    from controllerkit.manager.rbac._roles import Catalogue, Roles, built_for
    from controllerkit.manager.rbac._rules import declared_kinds
else:
    # The layers above use these. An operator's start should not pay for importing them.
    _LAZY = {
        "Catalogue": "rbac._roles",
        "CustomKinds": "crds._classes",
        "Roles": "rbac._roles",
        "built_for": "rbac._roles",
        "declared_kinds": "rbac._rules",
        "user_of": "rbac._check",
        "wait_until_granted": "rbac._check",
        "parse_address": "observability._address",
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
    "connect",
    "declared_kinds",
    "given_client",
    "hub_of",
    "installation_name",
    "parse_address",
    "per_kind",
    "run",
    "scope_of",
    "snapshot_of",
    "user_of",
    "wait_until_granted",
    "webhook_servers",
]
