"""Which line of the user's code made a request, or raised an error."""

import dis
import traceback
from itertools import takewhile

from controllerkit._guard import is_the_users, users_place, users_wait
from controllerkit._text import describe
from controllerkit.controller import Run, current_run
from controllerkit.errors import Error

_SLIPS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, NameError),
    *(RecursionError, TypeError, ValueError),
)


def place_of_caller() -> str:
    # Below the event loop's frames lies the program that runs the check.
    frames = takewhile(lambda at: at[0].f_code.co_name != "_run_once", traceback.walk_stack(None))
    run = current_run.get()
    return users_place(frames) or (place_of_run(run) if run else "")


def place_of_run(run: Run) -> str:
    return users_wait(run.waits_at())


def with_place(error: BaseException) -> str:
    place = users_place(reversed(list(traceback.walk_tb(error.__traceback__))))
    text = str(error) if isinstance(error, Error) else describe(error)
    return f"{text} ({place})" if place else text


def is_a_crash(error: BaseException) -> bool:
    """Whether the code broke. It did not if it, controllerkit or another system refused a value."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_a_crash, error.exceptions))
    if isinstance(error, Error) or not isinstance(error, _SLIPS):
        return False
    if (last := error.__traceback__) is None or isinstance(error, AssertionError):
        return True
    while last.tb_next is not None:
        last = last.tb_next
    frame = last.tb_frame
    if str(frame.f_globals.get("__name__")).startswith("controllerkit."):
        return not isinstance(error, ValueError)
    is_raised = frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return not (is_raised and is_the_users(frame.f_code.co_filename))
