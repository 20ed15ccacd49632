"""Changed copies of live Deployments, run beside the originals and removed without a trace."""

from controllerkit.variants._errors import RolloutFailed, VariantError
from controllerkit.variants._plan import Plan
from controllerkit.variants._provisioner import Provisioner
from controllerkit.variants._readiness import Readiness, Rollout

__all__ = ["Plan", "Provisioner", "Readiness", "Rollout", "RolloutFailed", "VariantError"]
