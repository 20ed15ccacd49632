"""Everything that a cluster needs to run a manager, made without a cluster."""

from controllerkit.manifests._bundle import Manifests, generate
from controllerkit.manifests.chart._chart import Chart, generate_chart

__all__ = ["Chart", "Manifests", "generate", "generate_chart"]
