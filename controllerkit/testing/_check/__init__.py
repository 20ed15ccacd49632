"""Finds an operator's bugs by disturbing it, and comparing the states that it reaches.

`entry` starts a control plane, and `checker` runs a check on it, here or in a `process`. A `stage`
gives turns to one `life` of the operator and to the stand-ins (`collector`, `workloads`), while a
`tap` breaks its requests. The `baseline` holds the undisturbed runs, which teach the `lens` what is
random. Each of the `trials` then looks for `differences` from those.
"""

from controllerkit.testing._check.entry import check, report_on
from controllerkit.testing._check.options import Options
from controllerkit.testing._check.report import CheckFailed, CheckReport, lines_of

__all__ = ["CheckFailed", "CheckReport", "Options", "check", "lines_of", "report_on"]
