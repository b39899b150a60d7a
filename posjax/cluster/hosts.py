"""Several hosts: starting JAX's distributed runtime, and keeping the hosts in step."""

import contextlib
import dataclasses
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from posjax.cluster import heartbeat
from posjax.errors import InputError, RunError
from posjax.settings import Settings, setting
from posjax.types import Tree

_Result = TypeVar("_Result")
_LOOPBACK = ("127.", "localhost:", "[::1]:")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster(Settings):
    """Which devices and hosts take part."""

    distributed: bool = setting("start jax.distributed, to train on many hosts", default=False)
    coordinator: str | None = setting("HOST:PORT of process 0, if not detected", default=None)
    num_processes: int | None = setting("with --coordinator", between=(1, 10**5), default=None)
    process_id: int | None = setting("with --coordinator", between=(0, 10**5), default=None)
    peer_timeout: int = setting("seconds to wait for a host", between=(1, 86_400), default=300)
    cpu_devices: int | None = setting("devices to make of the CPU", between=(1, 256), default=None)
    compilation_cache: str | None = setting("folder to keep compiled programs in", default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        explicit = (self.coordinator, self.num_processes, self.process_id)
        if explicit == (None, None, None):
            return
        if not self.distributed or None in explicit:
            raise InputError(
                "--coordinator, --num_processes and --process_id: "
                "must be given all together, and with --distributed"
            )
        host, _, port = str(self.coordinator).rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"--coordinator={self.coordinator}: must be HOST:PORT")
        if (self.process_id or 0) >= (self.num_processes or 0):
            raise InputError(
                f"--process_id={self.process_id}: must be below "
                f"--num_processes={self.num_processes}"
            )


def start(cluster: Cluster, batch_size: int | None = None, large_model: bool = False) -> None:
    """Configures JAX for this process. Call it before anything touches a device.

    `batch_size` is the user's, if any: the default count of CPU devices will divide it.
    A large model gets one CPU device, whose threads share its products and one copy of it.
    """
    if cluster.cpu_devices is not None:
        jax.config.update("jax_num_cpu_devices", cluster.cpu_devices)
    elif not (cluster.distributed or large_model):
        _use_all_cores(batch_size)
    if cluster.compilation_cache is not None:
        jax.config.update("jax_compilation_cache_dir", cluster.compilation_cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if not cluster.distributed:
        return
    # That service would swallow SIGTERM, which `stop_requests` handles along with SIGINT.
    jax.config.update("jax_enable_preemption_service", False)
    explicit = cluster.coordinator is not None
    on_loopback = explicit and str(cluster.coordinator).startswith(_LOOPBACK)
    # When JAX's own time-outs pass it aborts with a C++ stack trace, so ours come first.
    complaint = (
        f"timed out after --peer_timeout={cluster.peer_timeout} s waiting for all hosts "
        f"to join at {cluster.coordinator or 'the detected coordinator'}"
    )
    watchdog = threading.Timer(cluster.peer_timeout, _exit_now, [complaint])
    watchdog.start()
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.num_processes,
            cluster.process_id,
            cluster_detection_method="deactivate" if explicit else None,
            coordinator_bind_address=cluster.coordinator if on_loopback else None,
            initialization_timeout=cluster.peer_timeout + 30,
            # JAX can give up on a host after half of this, which must still outlast ours.
            heartbeat_timeout_seconds=3 * cluster.peer_timeout + 30,
        )
    except ValueError as error:
        raise InputError(
            f"--distributed: no cluster was detected ({error}); "
            "pass --coordinator, --num_processes and --process_id"
        ) from error
    finally:
        watchdog.cancel()


def _use_all_cores(batch_size: int | None) -> None:
    """Makes a device of each core, up to 8: these products are too small to share among threads."""
    chosen = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in chosen:
        return
    import joblib  # Only a command needs it.

    cores = joblib.cpu_count()  # Within the process's affinity and its container's quota.
    count = max(size for size in (1, 2, 4, 8) if size <= cores and (batch_size or 8) % size == 0)
    with contextlib.suppress(RuntimeError):  # A host program has already started JAX.
        jax.config.update("jax_num_cpu_devices", count)


@contextlib.contextmanager
def exit_if_a_host_is_lost(peer_timeout: int) -> Iterator[None]:
    """Turns a failed collective, or a silent host, into one line and an exit."""
    if jax.process_count() == 1:
        yield
        return

    def give_up(cause: str) -> None:
        _exit_now(
            f"lost contact with another host ({cause}); "
            "the same command resumes from the last checkpoint"
        )

    silence = f"silent for --peer_timeout={peer_timeout} s"
    with heartbeat.watching(peer_timeout, lambda: give_up(silence)) as all_still_beat:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # A failed collective has no type of its own, so the heartbeat tells.
            if isinstance(error, InputError) or all_still_beat():
                raise
            give_up(" ".join(str(error).split())[:200])


def _exit_now(message: str) -> None:
    """An orderly exit would wait for the missing host, and then abort with a C++ stack trace."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(1)


def is_lead() -> bool:
    """Whether this is the one host that reads and writes the run's folder."""
    return jax.process_index() == 0


def on_lead(action: Callable[..., _Result], *args: object) -> _Result | None:
    """Runs `action` on the lead host alone; the others get None, or the lead's error."""
    if jax.process_count() == 1:
        return action(*args)
    result, failure = None, None
    if is_lead():
        try:
            result = action(*args)
        except (InputError, RunError) as error:
            failure = error
    bad_input, message = json_from_lead([isinstance(failure, InputError), str(failure or "")])
    if message:
        raise failure or (InputError if bad_input else RunError)(message)
    return result


def json_from_lead(value: _Result) -> _Result:
    """The lead host's plain lists, dicts, text and numbers, on every host."""
    if jax.process_count() == 1:
        return value
    text = json.dumps(value).encode()
    size = int(from_lead(np.int32(len(text))))
    return json.loads(from_lead(np.frombuffer(text[:size].ljust(size), np.uint8)).tobytes())


def from_lead(tree: Tree) -> Tree:
    """The lead host's arrays, on every host. All pass a tree of the same shapes."""
    if jax.process_count() == 1:
        return tree
    received = multihost_utils.broadcast_one_to_all(tree)
    # The broadcast is a sum, which widens small integers.
    return jax.tree.map(lambda new, old: new.astype(np.asarray(old).dtype), received, tree)
