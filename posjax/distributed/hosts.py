"""Starting JAX's distributed runtime, and sharing results and errors between the hosts."""

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

import jax
import numpy as np
from flax import serialization

from posjax.config.process import Cluster
from posjax.distributed.agreement import bytes_from_process_zero, from_all
from posjax.distributed.compilation_cache import cache_only_if_shared
from posjax.distributed.launchers import own_gpus
from posjax.errors import InputError, RunError, in_words
from posjax.trees import by_path, from_paths
from posjax.types import Tree

_Result = TypeVar("_Result")
_LOOPBACK = ("127.", "localhost:", "[::1]:")
# After an error, a host waits this long for the others to reach the same error and exit cleanly.
_GRACE_SECONDS = 10
_summed = jax.pmap(lambda row: jax.lax.psum(row, "devices"), "devices")


def start(cluster: Cluster, batch_size: int | None = None, large_model: bool = False) -> None:
    """Configures JAX for this process. Call it before anything uses a device.

    Args:
        cluster: the flags that say which devices and hosts take part.
        batch_size: the user's batch size, if they gave one. The default number of CPU devices is
            chosen to divide it.
        large_model: if true, the CPU stays a single JAX device, instead of becoming one device per
            core. Memory then holds only one copy of the model, and XLA divides each of its matrix
            products among threads.
    """
    # By default each process reserves 75% of every GPU's memory, so a second worker on the same
    # machine would not fit.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if cluster.cpu_devices is not None:
        jax.config.update("jax_num_cpu_devices", cluster.cpu_devices)
    elif not (cluster.distributed or large_model):
        _use_all_cores(batch_size)
    if cluster.compilation_cache is not None:
        jax.config.update("jax_compilation_cache_dir", cluster.compilation_cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if cluster.distributed:
        with cache_only_if_shared():
            _join(cluster)
            _connect_devices(cluster.peer_timeout)
    else:
        _keep_to_this_host(cluster.peer_timeout)


def _join(cluster: Cluster) -> None:
    """Calls `jax.distributed.initialize`, and turns its failures into clear errors."""
    # JAX's preemption service would swallow SIGTERM, which `stop_requests` must receive.
    jax.config.update("jax_enable_preemption_service", False)
    explicit = cluster.coordinator is not None
    on_loopback = explicit and str(cluster.coordinator).startswith(_LOOPBACK)
    # JAX's own time-out aborts with a C++ stack trace, so ours is set to expire first.
    with _deadline(
        cluster.peer_timeout,
        f"timed out after --peer_timeout={cluster.peer_timeout} s waiting for all hosts "
        f"to join at {cluster.coordinator or 'the detected coordinator'}",
    ):
        try:
            jax.distributed.initialize(
                cluster.coordinator,
                cluster.num_processes,
                cluster.process_id,
                cluster.local_device_ids or own_gpus(os.environ),
                cluster_detection_method="deactivate" if explicit else None,
                coordinator_bind_address=cluster.coordinator if on_loopback else None,
                initialization_timeout=cluster.peer_timeout + 30,
                heartbeat_timeout_seconds=cluster.peer_timeout,
            )
        except jax.errors.JaxRuntimeError as error:
            raise RunError(f"the hosts could not join ({error})") from error
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"--distributed: no cluster was detected ({error}); "
                "pass --coordinator, --num_processes and --process_id"
            ) from error


def _connect_devices(timeout: int) -> None:
    """Checks the hosts' devices, and runs each kind of collective once.

    Gloo, the CPU collectives library, waits only 30 s for all devices to join their first
    collective. The hosts have just synchronised, so this is a safe time to connect. Later, one host
    might still be compiling while the others wait.
    """
    complaint = "the hosts have joined, but an all-reduce between their devices"
    with _deadline(timeout, f"{complaint} has not ended after --peer_timeout={timeout} s"):
        counts = collections.Counter(device.process_index for device in jax.devices())
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{count} on host {host}" for host, count in sorted(counts.items()))
            raise InputError(f"all hosts must have as many devices, and there are {found}")
        try:
            from_all(None)
            bytes_from_process_zero(b"hello")
            sum_over_devices(np.zeros(jax.local_device_count(), np.float32))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            _exit_now(f"{complaint} failed ({str(error)[:300]})")


def _keep_to_this_host(timeout: int) -> None:
    """Uses only this host's chips. On a TPU slice, libtpu would wait for all the hosts."""
    advice = "run the command on all of them with --distributed, or see docs/pods.md"
    os.environ.setdefault("TPU_HOST_BOUNDS", "1,1,1")
    complaint = f"no devices after {timeout} s. If they wait for a TPU slice's hosts, {advice}"
    with _deadline(timeout, complaint):
        count = jax.process_count()
    if count > 1 and not jax.distributed.is_initialized():
        raise InputError(f"this TPU slice has joined {count} hosts; {advice}")


@contextlib.contextmanager
def _deadline(seconds: int, complaint: str) -> Iterator[None]:
    """Ends the process with this `complaint` if the block takes longer than `seconds`."""
    watchdog = threading.Timer(seconds, _exit_now, [complaint])
    watchdog.start()
    try:
        yield
    finally:
        watchdog.cancel()


def _use_all_cores(batch_size: int | None) -> None:
    """Makes each CPU core a JAX device, up to 8.

    Our matrix products are too small for XLA to share among threads, so one device would use only
    one core.
    """
    chosen = os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in chosen:
        return
    import joblib  # It is imported here because only the commands need it.

    cores = joblib.cpu_count()  # This respects CPU affinity and a container's quota.
    count = max(size for size in (1, 2, 4, 8) if size <= cores and (batch_size or 8) % size == 0)
    with contextlib.suppress(RuntimeError):  # The calling program may have started JAX.
        jax.config.update("jax_num_cpu_devices", count)


@contextlib.contextmanager
def exit_if_a_host_is_lost(peer_timeout: int) -> Iterator[None]:
    """Makes sure that an error on this host ends its process within a few seconds.

    Without this, JAX's exit handler would keep the process waiting for all the other hosts. Once
    this process has exited, the other hosts fail too: either in their next collective, or when they
    stop receiving its heartbeat.
    """
    try:
        yield
    except Exception as error:
        if jax.process_count() == 1:
            raise
        status = 2 if isinstance(error, InputError) else 1
        deadline = threading.Timer(min(peer_timeout, _GRACE_SECONDS), os._exit, [status])
        deadline.daemon = True
        deadline.start()
        # A failed collective has no exception class of its own, so recognise it by the name of the
        # collectives library in the message.
        if "Gloo" in str(error) or "NCCL" in str(error):
            raise RunError(
                f"lost contact with another host, whose log may say why ({str(error)[:200]}); "
                "the same command resumes from the last checkpoint"
            ) from error
        raise


def _exit_now(message: str) -> None:
    """Prints an error, and ends the process without running its exit handlers.

    JAX's exit handler would wait for the missing host, and then abort with a C++ stack trace.
    """
    print("error:", *message.split(), file=sys.stderr, flush=True)
    os._exit(1)


def is_process_zero() -> bool:
    """Says whether this is the one host that prints, and that reads and writes the workdir."""
    return jax.process_index() == 0


def on_process_zero(action: Callable[..., _Result], *args: object) -> _Result | None:
    """Runs `action(*args)` on process 0 only. Every host must call this.

    Process 0 returns the result, and the other hosts return None. If the action raises an error,
    every host raises one.
    """
    if jax.process_count() == 1:
        return action(*args)
    result, failure = None, None
    if is_process_zero():
        try:
            result = action(*args)
        except Exception as error:
            failure = error
    verdict = json_from_process_zero(
        failure and [isinstance(failure, InputError), in_words(failure)]
    )
    if verdict:
        bad_input, message = verdict
        raise failure or (InputError if bad_input else RunError)(message)
    return result


def json_from_process_zero(value: _Result) -> _Result:
    """Broadcasts a JSON-serialisable value from process 0 to every host."""
    return cast(_Result, from_all(value if is_process_zero() else None)[0])


def from_process_zero(tree: Tree, like: Tree) -> Tree:
    """Broadcasts process 0's tree of NumPy arrays to every host.

    `like` gives the tree's structure and shapes. The `tree` that the other hosts pass is ignored.
    """
    return from_paths(dicts_from_process_zero(by_path(tree)), like)


def dicts_from_process_zero(arrays: Tree) -> Tree:
    """Broadcasts process 0's nested dicts of arrays to every host.

    Unlike with `from_process_zero`, the other hosts need not know the shapes in advance.
    """
    if jax.process_count() == 1:
        return arrays
    message = serialization.msgpack_serialize(arrays) if is_process_zero() else b""
    return serialization.msgpack_restore(bytes_from_process_zero(message))


def sum_over_devices(values: np.ndarray) -> np.ndarray:
    """Runs an all-reduce under pmap. `values` and the result have a row for each local device."""
    return np.asarray(_summed(values))
