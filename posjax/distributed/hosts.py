"""Several hosts: starting JAX's distributed runtime, and keeping the hosts in step."""

import collections
import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from posjax.config.process import Cluster
from posjax.distributed import heartbeat
from posjax.distributed.agreement import from_all
from posjax.distributed.launchers import own_gpus
from posjax.errors import InputError, RunError, in_words
from posjax.types import Tree

_Result = TypeVar("_Result")
_LOOPBACK = ("127.", "localhost:", "[::1]:")
_exiting = threading.Lock()
_summed = jax.pmap(lambda row: jax.lax.psum(row, "devices"), "devices")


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
    # When JAX's own time-outs pass it aborts with a C++ stack trace, so ours come first.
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
                # JAX can give up on a host after half of this, which must still outlast ours.
                heartbeat_timeout_seconds=3 * cluster.peer_timeout + 30,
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
    """Ends every host in one line that names the cause, if one fails alone, dies or is silent."""
    if jax.process_count() == 1:
        yield
        return

    def give_up(cause: str) -> None:
        _exit_now(f"{cause}; the same command resumes from the last checkpoint")

    with heartbeat.watching(peer_timeout, give_up) as report:
        try:
            yield
        except Exception as error:
            if not getattr(error, "on_every_host", False):
                report(error)
            raise


def _exit_now(message: str) -> None:
    """An orderly exit would wait for the missing host, and then abort with a C++ stack trace."""
    _exiting.acquire()  # One message, whichever thread is first.
    print("error:", *message.split(), file=sys.stderr, flush=True)
    os._exit(1)


def is_process_zero() -> bool:
    """Whether this is the one host that reads and writes the run's folder."""
    return jax.process_index() == 0


def on_process_zero(action: Callable[..., _Result], *args: object) -> _Result | None:
    """Runs `action` on the lead host alone; the others get None, or the lead's error."""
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
        failure = failure or (InputError if bad_input else RunError)(message)
        vars(failure)["on_every_host"] = True
        raise failure
    return result


def json_from_process_zero(value: _Result) -> _Result:
    """The lead host's plain lists, dicts, text and numbers, on every host."""
    if jax.process_count() == 1:
        return value
    text = json.dumps(value).encode()
    size = int(from_process_zero(np.int32(len(text))))
    return json.loads(from_process_zero(np.frombuffer(text[:size].ljust(size), np.uint8)).tobytes())


def from_process_zero(tree: Tree) -> Tree:
    """The lead host's arrays, on every host. All pass a tree of the same shapes."""
    if jax.process_count() == 1:
        return tree
    received = multihost_utils.broadcast_one_to_all(tree)
    # The broadcast is a sum, which widens small integers.
    return jax.tree.map(lambda new, old: new.astype(np.asarray(old).dtype), received, tree)


def sum_over_devices(values: np.ndarray) -> np.ndarray:
    """An all-reduce as training does it. Each local device gives a row, and gets the sum."""
    return np.asarray(_summed(values))
