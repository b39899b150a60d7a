"""Keeping libraries out of the caller's logging, and their threads from outliving a run."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import absl.logging


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """They narrate, and log a traceback for each error that they also raise."""
    root = logging.getLogger()
    with contextlib.ExitStack() as restore:
        for narrator in (absl.logging.get_absl_logger(), logging.getLogger("gcsfs")):
            restore.callback(narrator.setLevel, narrator.level)
            narrator.setLevel(logging.CRITICAL)
        if not root.handlers:
            # Or absl calls `logging.basicConfig`, after which the caller's own call does nothing.
            stand_in = logging.lastResort or logging.NullHandler()
            root.addHandler(stand_in)
            restore.callback(root.removeHandler, stand_in)
        yield


@contextlib.contextmanager
def orbax_waited_for() -> Iterator[None]:
    """It raises for the first part of a save that fails, and leaves the others' threads running.

    They would write on after the folder is given up, and fail aloud as Python shuts down.
    """
    before = set(threading.enumerate())
    try:
        yield
    finally:
        for thread in set(threading.enumerate()) - before:
            if type(thread).__module__.startswith("orbax.") and thread.is_alive():
                threading.Thread.join(thread)  # Its own `join` would raise its error.
