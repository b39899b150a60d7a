"""Suppresses the logging of noisy libraries, and waits for the threads that they leave behind."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import absl.logging

# Logging settings are global, so the callers of `quiet_libraries` are counted. The first to enter
# silences the loggers, and the last to leave restores them.
_callers = 0
_restore = contextlib.ExitStack()
_lock = threading.Lock()


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silences Orbax and gcsfs, which are verbose and log a traceback for each error they raise."""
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
    for logger in (absl.logging.get_absl_logger(), logging.getLogger("gcsfs")):
        _restore.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
    root = logging.getLogger()
    if not root.handlers:
        # With no root handler, absl would call `logging.basicConfig`, and the user's own later call
        # would then do nothing.
        stand_in = logging.lastResort or logging.NullHandler()
        root.addHandler(stand_in)
        _restore.callback(root.removeHandler, stand_in)


@contextlib.contextmanager
def orbax_waited_for() -> Iterator[None]:
    """Joins the threads that Orbax leaves running when one part of a save fails.

    Otherwise they would keep writing after the folder's lock is released, and print errors when
    Python exits.
    """
    before = set(threading.enumerate())
    try:
        yield
    finally:
        for thread in set(threading.enumerate()) - before:
            if type(thread).__module__.startswith("orbax.") and thread.is_alive():
                # Orbax's override of `join` would re-raise the error.
                threading.Thread.join(thread)
