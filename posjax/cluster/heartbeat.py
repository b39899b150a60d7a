"""Noticing a host that has gone silent.

A collective can wait for ever on a dead host, and JAX's own heartbeat then aborts the process
with a C++ stack trace.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator

import jax

_FOLDER = "posjax/heartbeat"
_BEATS_PER_TIMEOUT, _LONGEST_PAUSE = 10, 2


@contextlib.contextmanager
def watching(timeout: float, on_silence: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """Calls `on_silence`, from another thread, once any host is unheard for `timeout` seconds.

    All hosts enter it. One that is merely busy, as the lead is while it evaluates, still beats.
    Yields a function that listens for a few beats, and says whether every host was heard.
    """
    import orbax.checkpoint as ocp  # It is slow to import, and one host has no use for it.

    pause = min(timeout / _BEATS_PER_TIMEOUT, _LONGEST_PAUSE)
    done, all_heard = threading.Event(), threading.Event()

    def beat() -> None:
        store = ocp.multihost.get_jax_distributed_client()
        heard: set[tuple[str, str]] = set()
        # A timer and not a deadline, because the store itself blocks when the lead is silent.
        alarm = _start_timer(timeout, on_silence)
        for count in map(str, itertools.count()):
            # If the store has gone with the lead, nobody is heard and the alarm rings.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                store.key_value_set(f"{_FOLDER}/{jax.process_index()}", count, allow_overwrite=True)
                latest = set(store.key_value_dir_get(_FOLDER))
                if len(latest - heard) == jax.process_count():
                    heard = latest
                    all_heard.set()
                    alarm.cancel()
                    alarm = _start_timer(timeout, on_silence)
            if done.wait(pause):
                break
        alarm.cancel()

    def heard_again() -> bool:
        all_heard.clear()
        return all_heard.wait(3 * pause)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield lambda: heard_again() and heard_again()  # The first may be a dead host's last beat.
    finally:
        done.set()
        thread.join()


def _start_timer(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.start()
    return timer
