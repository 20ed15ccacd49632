"""What the user of a check may choose, as the command and the function both take it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from controllerkit._checks import check_positive
from controllerkit._guard import Guard
from controllerkit._text import suggestion
from controllerkit.errors import ConfigError

DISTURBANCES = (
    *("restart", "delete", "direct", "downtime", "unseen", "remove", "edit", "namespace", "name"),
    *("crash", "unsent", "lost", "stale", "recreate", "process", "vary"),
)


@dataclass
class Options:
    only: Sequence[str]
    skip: Sequence[str]
    ignore: Sequence[str]
    allow: Sequence[str]
    seed: int
    timeout: float

    def __post_init__(self) -> None:
        if type(self.seed) is not int:
            raise TypeError(f"the seed is a whole number, not a {type(self.seed).__name__}")
        check_positive("timeout", self.timeout)
        for name in (*self.only, *self.skip):
            if (first := name.partition(":")[0]) not in DISTURBANCES:
                hint = suggestion(first, DISTURBANCES) or f"; choose from {', '.join(DISTURBANCES)}"
                raise ConfigError(f'there is no disturbance "{first}"{hint}')
        for pattern in self.ignore:
            if not re.fullmatch(r"(\w+|\*)(/[^:]+)?(:.+)?", pattern):
                raise ValueError(f"what to ignore is like KIND[/NAME][:FIELD], got {pattern!r}")
        Guard(allow=self.allow)  # It refuses a wrong address.
