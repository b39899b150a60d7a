"""Noticing a host that has gone silent, or has failed alone.

A collective can wait for ever on such a host, and JAX's own heartbeat then aborts the process
with a C++ stack trace. The hosts talk through the key-value store of JAX's coordinator.
"""

import contextlib
import itertools
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax

from posjax.errors import InputError, RunError, in_words

_BEATS, _FAILURES, _VERDICTS = "posjax/beats", "posjax/failures", "posjax/verdicts"
_BEATS_PER_TIMEOUT, _LONGEST_PAUSE = 10, 2
_GRACE = 4  # Beats in which the other hosts may yet come to the same error.


def key_value_store() -> tuple[Any, bool]:
    """The store, and whether this host serves it. On a TPU that need not be the lead.

    JAX has no public channel that works during a hung collective, so this private name stands here.
    """
    from jax._src.distributed import global_state

    return global_state.client, global_state.service is not None


@contextlib.contextmanager
def watching(
    timeout: float, give_up: Callable[[str], None]
) -> Iterator[Callable[[Exception], None]]:
    """Calls `give_up` with the cause, from another thread, once the hosts cannot go on together.

    All hosts enter it. One that is merely busy, as the lead is while it evaluates, still beats.
    Yields a function that tells the others of an error here. It returns if they all leave too.
    """
    watch = _Watch(timeout, give_up)
    watch.start()
    try:
        yield watch.report
    finally:
        watch.done.set()
        watch.join()


class _Watch(threading.Thread):
    def __init__(self, timeout: float, give_up: Callable[[str], None]) -> None:
        super().__init__(daemon=True)
        self.done = threading.Event()
        self._store, self._serves_store = key_value_store()
        self._me = jax.process_index()
        self._timeout, self._give_up = timeout, give_up
        self._pause = min(timeout / _BEATS_PER_TIMEOUT, _LONGEST_PAUSE)
        self._error: Exception | None = None
        self._since_failure: list[tuple[dict[int, str], dict[int, str]]] = []

    def report(self, error: Exception) -> None:
        self._error = error
        self.join()

    def run(self) -> None:
        heard: dict[int, str] = {}
        alarm = self._start_alarm()
        for count in itertools.count():
            # If the store has gone with its host, nobody is heard and the alarm rings.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                beats = self._exchange(_BEATS, str(count))
                own = None if self._error is None else in_words(self._error)[:500]
                failures = self._exchange(_FAILURES, own)
                # Last, and first to count: a host that has ended makes the others fail too.
                if verdicts := self._exchange(_VERDICTS, self._verdict(beats, failures)):
                    self._end(verdicts[min(verdicts)])
                if verdicts or len(failures) == jax.process_count():
                    break
                if len(beats.items() - heard.items()) == jax.process_count():
                    alarm.cancel()
                    heard, alarm = beats, self._start_alarm()
            if self.done.wait(self._pause):
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    self._exchange(_FAILURES, "")  # This host has left, and is not lost.
                break
        alarm.cancel()

    def _exchange(self, folder: str, own: str | None) -> dict[int, str]:
        """What each host has put in that folder."""
        if own is not None:
            self._store.key_value_set(f"{folder}/{self._me}", own, allow_overwrite=True)
        entries = self._store.key_value_dir_get(folder)
        return {int(key.rpartition("/")[2]): value for key, value in entries}

    def _verdict(self, beats: dict[int, str], failures: dict[int, str]) -> str | None:
        """Why all must end, once some hosts have failed and the others have had their time."""
        if any(failures.values()) and len(failures) < jax.process_count():
            self._since_failure.append((beats, failures))
        if len(self._since_failure) <= _GRACE:
            return None
        earlier, first_failures = self._since_failure[0]
        host, cause = min(entry for entry in first_failures.items() if entry[1])
        # A failed collective has no type of its own, so the beats tell.
        working = set(range(jax.process_count())) - failures.keys()
        if any(beats.get(other) == earlier.get(other) for other in working):
            return f"lost contact with another host ({cause[:200]})"
        return f"host {host} failed ({cause})"

    def _end(self, verdict: str) -> None:
        unforeseen = not isinstance(self._error, InputError | RunError)
        if unforeseen and verdict.startswith(f"host {self._me} "):
            traceback.print_exception(self._error)
        if self._serves_store:  # The others must read it before the store goes.
            time.sleep(2 * self._pause)
        self._give_up(verdict)

    def _start_alarm(self) -> threading.Timer:
        """A timer and not a deadline, because the store itself blocks when its host is silent."""
        cause = f"lost contact with another host (silent for --peer_timeout={self._timeout} s)"
        timer = threading.Timer(self._timeout, self._give_up, [cause])
        timer.start()
        return timer
