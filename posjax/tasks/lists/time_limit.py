"""A time limit for calling a user's function on inputs that it was not written for.

On such inputs, the function may never return. For example, `while x: x //= 10`, which loops over
the digits of a number, never ends if x is negative.
"""

import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from posjax.errors import InputError

_MOST_SECONDS = 10.0  # The processor time allowed for one call.
_LINES_BETWEEN_CHECKS = 10_000


class _TimeIsUp(BaseException):
    """Interrupts the user's function when its time is up.

    It derives from `BaseException`, so that an `except Exception` in that function cannot catch it.
    """


class TimeLimited:
    """Wraps a function of lists, and raises InputError if a call takes too long.

    Once a call has timed out, every later call raises immediately.

    The time is checked in a `sys.settrace` hook, so only Python code can be interrupted. A signal
    is not used, because Python handles signals only in the main thread.
    """

    def __init__(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        self._function, self._has_timed_out = function, False

    def __call__(self, lists: np.ndarray) -> np.ndarray:
        deadline, lines = time.process_time() + _MOST_SECONDS, 0

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal lines
            lines += 1
            if lines % _LINES_BETWEEN_CHECKS == 0 and time.process_time() > deadline:
                raise _TimeIsUp
            return trace

        earlier_trace = sys.gettrace()
        try:
            if not self._has_timed_out:
                sys.settrace(trace)
                return self._function(lists)
        except _TimeIsUp:
            self._has_timed_out = True
        finally:
            sys.settrace(earlier_trace)
        raise InputError("the task's function did not return in time")
