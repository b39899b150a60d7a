"""Handles SIGTERM and Ctrl-C, so that all hosts stop at the same training step."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from posjax.distributed.agreement import from_all


@contextlib.contextmanager
def stop_requests(catch: bool) -> Iterator[Callable[[], int]]:
    """Records SIGTERM and SIGINT instead of exiting, if `catch` is true.

    It yields a function that returns the number of a signal that any host has received, or 0. That
    function is a collective, so all hosts must call it at the same step. A second Ctrl-C stops the
    program at once.
    """
    received = [0]

    def note(number: int, _: object) -> None:
        if number == received[0] == signal.SIGINT:
            raise KeyboardInterrupt
        received[0] = number

    with contextlib.ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGINT):
            # `getsignal` returns None for a handler that was not installed from Python, which we
            # could not restore afterwards.
            replaceable = signal.getsignal(number) is not None
            if catch and replaceable and threading.current_thread() is threading.main_thread():
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield lambda: max(from_all(received[0]))
