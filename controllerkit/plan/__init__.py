"""What an operator would do to a live cluster, found by running it on dry runs.

This package is internal. `planner.py` stands between every client and its server, `overlay.py`
holds what the writes would have made, and `planning.py` runs the manager on that.
"""

from controllerkit.plan.planning import Settings, make_plan
from controllerkit.plan.report import as_data, as_lines, exit_code

__all__ = ["Settings", "as_data", "as_lines", "exit_code", "make_plan"]
