"""Asynchronous, atomic Orbax checkpoints that are verified when read."""

import contextlib
import logging
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from posjax.errors import InputError
from posjax.training.workdir import write_failure

_KEPT = 3
_COMMIT_MARKER = "commit_success.txt"
_logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    trees: dict[str, Any]  # Of NumPy arrays.
    wall_seconds: float


class Checkpoints:
    """The `checkpoints/<step>/` folders of one run. One host uses it, even in a pod.

    Every device holds the same state, so the lead's copy is the whole of it, and a run can
    resume on any number of devices.
    """

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        self._manager: ocp.CheckpointManager | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        """Starts writing. A failure surfaces in the next `save`, `check` or `close`."""
        record = {
            "wall_seconds": checkpoint.wall_seconds,
            "checksums": {name: checksum(tree) for name, tree in checkpoint.trees.items()},
        }
        items = {name: ocp.args.StandardSave(_by_path(t)) for name, t in checkpoint.trees.items()}
        with self._writing():
            if self._manager is None:
                self._directory.mkdir(exist_ok=True)
                self._manager = self._open(max_to_keep=_KEPT, cleanup_tmp_directories=True)
            self._manager.save(
                checkpoint.step, args=ocp.args.Composite(record=ocp.args.JsonSave(record), **items)
            )

    def check(self) -> None:
        """Raises RunError if a save has failed."""
        if self._manager is not None:
            with self._writing():
                self._manager.check_for_errors()

    def close(self) -> None:
        """Waits for the last save."""
        manager, self._manager = self._manager, None
        if manager is not None:
            with self._writing():
                manager.close()

    def restore(self, like: Mapping[str, Any], set_aside: bool = False) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if there is none at all.

        Args:
            like: the trees to read, by name, with leaves that have a shape and a dtype.
            set_aside: rename damaged newer ones, so that their steps can be saved again.
        """
        damaged: list[int] = []
        for step in self._steps():
            try:
                checkpoint = self._read(step, like)
            except Exception as error:  # Orbax and TensorStore raise many kinds for a torn file.
                cause = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
                _logger.warning("checkpoint %d is damaged, so it is skipped (%s)", step, cause)
                damaged.append(step)
                continue
            for newer in damaged if set_aside else ():
                self._set_aside(newer)
            return checkpoint
        if damaged:
            raise InputError(
                f"every checkpoint in {self._directory} is damaged; "
                "move that folder away to train from the start"
            )
        return None

    def _steps(self) -> list[int]:
        """Newest first. A save in progress has another name, or on GCS no commit marker."""
        paths = self._directory.iterdir() if self._directory.exists() else ()
        named = [path for path in paths if path.name.isdecimal()]
        if "://" in str(self._directory):
            named = [path for path in named if (path / _COMMIT_MARKER).exists()]
        return sorted((int(path.name) for path in named), reverse=True)

    def _read(self, step: int, like: Mapping[str, Any]) -> Checkpoint:
        targets = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), dict(like))
        items = {name: ocp.args.StandardRestore(_by_path(t)) for name, t in targets.items()}
        with self._open() as manager:
            stored = manager.restore(
                step, args=ocp.args.Composite(record=ocp.args.JsonRestore(), **items)
            )
        trees = {
            name: jax.tree.unflatten(
                jax.tree.structure(target), map(stored[name].get, _by_path(target))
            )
            for name, target in targets.items()
        }
        for name, tree in trees.items():
            if checksum(tree) != stored["record"]["checksums"][name]:
                raise ValueError(f"the checksum of {name} is wrong")
        return Checkpoint(step, trees, stored["record"]["wall_seconds"])

    def _set_aside(self, step: int) -> None:
        shelf = self._directory.parent / "damaged_checkpoints"
        with self._writing():
            shelf.mkdir(exist_ok=True)
            (self._directory / str(step)).rename(shelf / f"{step}.{len(list(shelf.iterdir()))}")

    def _open(self, **options: Any) -> ocp.CheckpointManager:
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        return ocp.CheckpointManager(
            self._directory,
            options=ocp.CheckpointManagerOptions(
                create=False, multiprocessing_options=alone, **options
            ),
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports I/O errors as ValueError.
            raise write_failure(self._directory, error) from error


def checksum(tree: Any) -> int:
    """CRC-32 of every array's bytes."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.ascontiguousarray(leaf).data, total)
    return total


def _by_path(tree: Any) -> dict[str, Any]:
    """A flat dict, so that what is stored does not depend on Optax's container types."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
