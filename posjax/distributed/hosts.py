"""Several hosts: starting JAX's distributed runtime, and keeping the hosts in step."""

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
from jax.experimental import multihost_utils

from posjax.config.process import Cluster
from posjax.distributed.agreement import bytes_from_all, from_all
from posjax.distributed.launchers import own_gpus
from posjax.errors import InputError, RunError, in_words
from posjax.types import Tree

_Result = TypeVar("_Result")
_LOOPBACK = ("127.", "localhost:", "[::1]:")
_GRACE_SECONDS = 10  # For the other hosts to come to the same error, and leave in good order.
_summed = jax.pmap(lambda row: jax.lax.psum(row, "devices"), "devices")


def start(cluster: Cluster, batch_size: int | None = None, large_model: bool = False) -> None:
    """Configures JAX for this process. Call it before anything touches a device.

    `batch_size` is the user's, if any: the default count of CPU devices will divide it.
    A large model gets one CPU device, whose threads share its products and one copy of it.
    """
    # Or each process would take 75% of every GPU, and a second worker on the node would not fit.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if cluster.cpu_devices is not None:
        jax.config.update("jax_num_cpu_devices", cluster.cpu_devices)
    elif not (cluster.distributed or large_model):
        _use_all_cores(batch_size)
    if cluster.compilation_cache is not None:
        jax.config.update("jax_compilation_cache_dir", cluster.compilation_cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if cluster.distributed:
        _join(cluster)
        _meet(cluster.peer_timeout)
    else:
        _keep_to_this_host(cluster.peer_timeout)


def _join(cluster: Cluster) -> None:
    # That service would swallow SIGTERM, which `stop_requests` handles along with SIGINT.
    jax.config.update("jax_enable_preemption_service", False)
    explicit = cluster.coordinator is not None
    on_loopback = explicit and str(cluster.coordinator).startswith(_LOOPBACK)
    # When JAX's own time-out passes it aborts with a C++ stack trace, so ours comes first.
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


def _meet(timeout: int) -> None:
    """Gloo gives each group of devices 30 s to first meet, so they do it while still in step."""
    complaint = "the hosts have joined, but an all-reduce between their devices"
    with _deadline(timeout, f"{complaint} has not ended after --peer_timeout={timeout} s"):
        counts = collections.Counter(device.process_index for device in jax.devices())
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{count} on host {host}" for host, count in sorted(counts.items()))
            raise InputError(f"all hosts must have as many devices, and there are {found}")
        if jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 11):
            # There a collective can hang once a host has loaded its program from the cache.
            jax.config.update("jax_enable_compilation_cache", False)
        try:
            from_all(None)
            from_process_zero(np.int32(0))
            sum_over_devices(np.zeros(jax.local_device_count(), np.float32))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            _exit_now(f"{complaint} failed ({str(error)[:300]})")


def _keep_to_this_host(timeout: int) -> None:
    """On a TPU slice, libtpu waits for all the hosts unless it is told that there is one."""
    advice = "run the command on all of them with --distributed, or see docs/pods.md"
    os.environ.setdefault("TPU_HOST_BOUNDS", "1,1,1")
    complaint = f"no devices after {timeout} s. If they wait for a TPU slice's hosts, {advice}"
    with _deadline(timeout, complaint):
        count = jax.process_count()
    if count > 1 and not jax.distributed.is_initialized():
        raise InputError(f"this TPU slice has joined {count} hosts; {advice}")


@contextlib.contextmanager
def _deadline(seconds: int, complaint: str) -> Iterator[None]:
    watchdog = threading.Timer(seconds, _exit_now, [complaint])
    watchdog.start()
    try:
        yield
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
    """Makes an error on this host end it, without JAX's wait for the other hosts to end too.

    They then fail in their next collective, or once JAX's heartbeat misses this host.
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
        if "Gloo" in str(error) or "NCCL" in str(error):  # A failed collective has no type.
            raise RunError(
                f"lost contact with another host, whose log may say why ({str(error)[:200]}); "
                "the same command resumes from the last checkpoint"
            ) from error
        raise


def _exit_now(message: str) -> None:
    """An orderly exit would wait for the missing host, and then abort with a C++ stack trace."""
    print("error:", *message.split(), file=sys.stderr, flush=True)
    os._exit(1)


def is_process_zero() -> bool:
    """Whether this is the one host that reads and writes the run's folder."""
    return jax.process_index() == 0


def on_process_zero(action: Callable[..., _Result], *args: object) -> _Result | None:
    """Runs `action` on process 0 alone. The others get None, or its error."""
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
    """Gives every host the plain lists, dicts, text and numbers of process 0."""
    return cast(_Result, from_all(value if is_process_zero() else None)[0])


def from_process_zero(tree: Tree) -> Tree:
    """Gives every host the arrays of process 0. All pass a tree of the same shapes."""
    if jax.process_count() == 1:
        return tree
    received = multihost_utils.broadcast_one_to_all(tree)
    # The broadcast is a sum, which widens small integers.
    return jax.tree.map(lambda new, old: new.astype(np.asarray(old).dtype), received, tree)


def dicts_from_process_zero(arrays: Tree) -> Tree:
    """Gives every host process 0's nested dicts of arrays, whose shapes the others do not know."""
    if jax.process_count() == 1:
        return arrays
    message = serialization.msgpack_serialize(arrays) if is_process_zero() else b""
    return serialization.msgpack_restore(bytes_from_all(message)[0])


def sum_over_devices(values: np.ndarray) -> np.ndarray:
    """An all-reduce as training does it. Each local device gives a row, and gets the sum."""
    return np.asarray(_summed(values))
