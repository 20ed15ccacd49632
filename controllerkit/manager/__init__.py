"""The manager: lifecycle, changing kinds, replicas, and what it tells about itself."""

import importlib
from typing import TYPE_CHECKING

from controllerkit.controller import Health
from controllerkit.manager._kinds import per_kind
from controllerkit.manager._lease_settings import Lease, Shards
from controllerkit.manager._main import run
from controllerkit.manager._manager import Manager

if TYPE_CHECKING:
    from controllerkit.manager._address import parse_address
    from controllerkit.manager._permissions import lacking
    from controllerkit.manager._roles import Catalogue, Rights
else:
    # The layers above use these. An operator's start should not pay for importing them.
    _LAZY = {
        "Catalogue": "_roles",
        "Rights": "_roles",
        "lacking": "_permissions",
        "parse_address": "_address",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


__all__ = [
    "Catalogue",
    "Health",
    "Lease",
    "Manager",
    "Rights",
    "Shards",
    "lacking",
    "parse_address",
    "per_kind",
    "run",
]
