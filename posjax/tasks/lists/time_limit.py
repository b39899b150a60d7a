"""Calling a user's function on items that it was not written for, where it may never return.

A loop over the digits of a number is an example: `while x: x //= 10` never ends if x is negative.
"""

import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from posjax.errors import InputError

_MOST_SECONDS = 10.0  # Of processor time, for one call.
_LINES_BETWEEN_CHECKS = 10_000


class _TimeIsUp(BaseException):
    """It is no `Exception`, so that the function does not catch it by accident."""


class TimeLimited:
    """Wraps a function of lists, and raises InputError if a call takes too long.

    After one such call it refuses all others at once. It can interrupt only Python code, which it
    does from a trace function, since a signal would reach only the main thread.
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
