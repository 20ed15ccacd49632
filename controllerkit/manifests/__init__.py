"""Everything that a cluster needs to run a manager, made without a cluster."""

from controllerkit.manifests._bundle import Manifests, generate

__all__ = ["Manifests", "generate"]
