"""The async calls that a run has made, so that a forgotten `await` cannot pass for success.

Each marked function notes the coroutine that it returns. The coroutine's own state later tells
whether it has yet to start, is under way, or has ended. A call also notes the task in which it
runs, since a task that nobody awaits would keep the call's error to itself.
"""

from controllerkit._calls.calls import Calls, NeverAwaited, current_calls, is_our_code
from controllerkit._calls.dropped import notice_dropped_coroutines
from controllerkit._calls.marking import must_await, must_await_methods, must_enter

__all__ = [
    "Calls",
    "NeverAwaited",
    "current_calls",
    "is_our_code",
    "must_await",
    "must_await_methods",
    "must_enter",
    "notice_dropped_coroutines",
]
