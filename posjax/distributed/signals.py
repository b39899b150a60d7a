"""Turning SIGTERM and Ctrl-C into a stop at the same step on every host."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from posjax.distributed.agreement import from_all


@contextlib.contextmanager
def stop_requests(catch: bool) -> Iterator[Callable[[], int]]:
    """With `catch`, catches SIGTERM and SIGINT. A second Ctrl-C stops at once.

    Yields a function that all hosts call at the same step. It returns the number of a
    signal that any of them has received, or 0.
    """
    received = [0]

    def note(number: int, _: object) -> None:
        if number == received[0] == signal.SIGINT:
            raise KeyboardInterrupt
        received[0] = number

    with contextlib.ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGINT):
            # A handler that is None was not set from Python, and could not be put back.
            replaceable = signal.getsignal(number) is not None
            if catch and replaceable and threading.current_thread() is threading.main_thread():
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield lambda: max(from_all(received[0]))
