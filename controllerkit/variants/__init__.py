"""Changed copies of live Deployments, run beside the originals and removed without a trace."""

from controllerkit.variants._plan import Plan
from controllerkit.variants._provisioner import Provisioner
from controllerkit.variants._rollout import Readiness, Rollout
from controllerkit.variants._variant_errors import RolloutFailed, VariantError

__all__ = ["Plan", "Provisioner", "Readiness", "Rollout", "RolloutFailed", "VariantError"]
