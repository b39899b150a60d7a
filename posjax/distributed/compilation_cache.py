"""Keeping JAX's persistent compilation cache safe on several hosts.

JAX lets only process 0 write to the cache. Suppose that the other hosts cannot read what it wrote.
After a restart, process 0 then loads a program from the cache while the other hosts compile it. On
GPUs, compiling includes autotuning, which all hosts divide among themselves. The other hosts would
therefore wait for ever for process 0 to do its part.
"""

import contextlib
import logging
import uuid
from collections.abc import Iterator

import jax

from posjax.distributed.agreement import from_all
from posjax.paths import as_path

_SETTING = "jax_compilation_cache_dir"

_logger = logging.getLogger(__name__)


@contextlib.contextmanager
def cache_only_if_shared() -> Iterator[None]:
    """Turns the cache off while the hosts connect, and back on if they all see the same folder.

    The folder may have come from a flag or from JAX's environment variable.
    """
    folder = jax.config.values[_SETTING]
    jax.config.update(_SETTING, None)
    yield
    if not any(from_all(bool(folder))):
        return
    if jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 11):
        # With these versions, a CPU collective can hang after a host loads its program from the
        # cache.
        return
    sees_it = _hosts_that_see(folder)
    if all(sees_it):
        jax.config.update(_SETTING, str(as_path(folder)))
    else:
        _logger.warning(
            "the compilation cache is not used, since host %d does not see a file that host 0 "
            "tried to write there; put it on a disk or in a bucket that all hosts share",
            sees_it.index(False),
        )


def _hosts_that_see(folder: str | None) -> list[bool]:
    """Returns, for each host, whether its cache folder is the same as process 0's.

    Process 0 writes a file in its cache folder, and every host looks for that file in its own.
    """
    name, is_writer, found = f".probe-{uuid.uuid4().hex}", jax.process_index() == 0, False
    # Ignore errors. A host that raised one here would leave the others waiting, and the run can do
    # without a cache.
    with contextlib.suppress(Exception):
        if folder and is_writer:
            (as_path(folder) / name).write_bytes(b"")
    name = from_all(name)[0]
    with contextlib.suppress(Exception):
        found = bool(folder and (as_path(folder) / name).exists())
    answers = from_all(found)
    with contextlib.suppress(Exception):
        if folder and is_writer:
            (as_path(folder) / name).unlink()
    return answers
