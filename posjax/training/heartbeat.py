"""Noticing a host that has gone silent.

A collective can wait for ever on a dead host, and JAX's own heartbeat then aborts the process
with a C++ stack trace.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator

import jax
import orbax.checkpoint as ocp

_FOLDER = "posjax/heartbeat"
_BEATS_PER_TIMEOUT = 10


@contextlib.contextmanager
def watching(timeout: float, on_silence: Callable[[], None]) -> Iterator[None]:
    """Calls `on_silence`, from another thread, once any host is unheard for `timeout` seconds.

    All hosts enter it. One that is merely busy, as the lead is while it evaluates, still beats.
    """
    done = threading.Event()
    thread = threading.Thread(target=_beat, args=(timeout, on_silence, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _beat(timeout: float, on_silence: Callable[[], None], done: threading.Event) -> None:
    store = ocp.multihost.get_jax_distributed_client()
    heard: set[tuple[str, str]] = set()
    # A timer and not a deadline, because the store itself blocks when the lead is silent.
    alarm = _start_timer(timeout, on_silence)
    for beat in itertools.count():
        # If the store has gone with the lead, nobody is heard and the alarm rings.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            store.key_value_set(f"{_FOLDER}/{jax.process_index()}", str(beat), allow_overwrite=True)
            latest = set(store.key_value_dir_get(_FOLDER))
            if len(latest - heard) == jax.process_count():
                heard = latest
                alarm.cancel()
                alarm = _start_timer(timeout, on_silence)
        if done.wait(timeout / _BEATS_PER_TIMEOUT):
            break
    alarm.cancel()


def _start_timer(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.start()
    return timer
