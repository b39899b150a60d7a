"""Keeping libraries out of the caller's logging, and their threads from outliving a run."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import absl.logging

_callers = 0  # Logging is global, so the first of them silences it and the last restores it.
_restore = contextlib.ExitStack()
_lock = threading.Lock()


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silences Orbax and gcsfs, which narrate and log a traceback for each error they raise."""
    global _callers
    with _lock:
        if not _callers:
            _silence()
        _callers += 1
    try:
        yield
    finally:
        with _lock:
            _callers -= 1
            if not _callers:
                _restore.close()


def _silence() -> None:
    for narrator in (absl.logging.get_absl_logger(), logging.getLogger("gcsfs")):
        _restore.callback(narrator.setLevel, narrator.level)
        narrator.setLevel(logging.CRITICAL)
    root = logging.getLogger()
    if not root.handlers:
        # Or absl calls `logging.basicConfig`, after which the caller's own call does nothing.
        stand_in = logging.lastResort or logging.NullHandler()
        root.addHandler(stand_in)
        _restore.callback(root.removeHandler, stand_in)


@contextlib.contextmanager
def orbax_waited_for() -> Iterator[None]:
    """Joins the threads that Orbax leaves running when it raises for one part of a failed save.

    They would write on after the folder is given up, and fail aloud as Python shuts down.
    """
    before = set(threading.enumerate())
    try:
        yield
    finally:
        for thread in set(threading.enumerate()) - before:
            if type(thread).__module__.startswith("orbax.") and thread.is_alive():
                threading.Thread.join(thread)  # Its own `join` would raise its error.
