"""Keeping Orbax and TFDS out of the caller's logging."""

import contextlib
import logging
from collections.abc import Iterator

import absl.logging


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """They narrate through absl, and log a traceback for each error that they also raise."""
    narrator, root = absl.logging.get_absl_logger(), logging.getLogger()
    with contextlib.ExitStack() as restore:
        restore.callback(narrator.setLevel, narrator.level)
        narrator.setLevel(logging.CRITICAL)
        if not root.handlers:
            # Or absl calls `logging.basicConfig`, after which the caller's own call does nothing.
            stand_in = logging.lastResort or logging.NullHandler()
            root.addHandler(stand_in)
            restore.callback(root.removeHandler, stand_in)
        yield
