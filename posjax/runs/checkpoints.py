"""Asynchronous, atomic Orbax checkpoints that are verified when read."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

import jax
import orbax.checkpoint as ocp
from etils import epath

from posjax.errors import InputError, describe
from posjax.runs.state import TrainState, verified_state
from posjax.runs.store import write_failure
from posjax.runs.trees import by_path, checksum

_KEPT = 3
_logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    state: TrainState  # Of NumPy arrays, with a leading axis of seeds.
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
        parts = checkpoint.state.parts()
        record = {
            "wall_seconds": checkpoint.wall_seconds,
            "checksums": {name: checksum(part) for name, part in parts.items()},
        }
        items = {name: ocp.args.StandardSave(by_path(part)) for name, part in parts.items()}
        with self._writing():
            if self._manager is None:
                self._directory.mkdir(exist_ok=True)
                self._manager = self._open(writing=True)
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

    def restore(self, like: TrainState, set_aside: bool = False) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if there is none at all.

        Args:
            like: the shapes of the parts to read.
            set_aside: rename damaged newer ones, so that their steps can be saved again.
        """
        damaged: list[int] = []
        for step in self._steps():
            try:
                checkpoint = self._read(step, like)
            except Exception as error:  # Orbax and TensorStore raise many kinds for a torn file.
                cause = " ".join(describe(error).split())[:180]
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
        """Newest first, without any save that is still in progress."""
        if not self._directory.exists():
            return []
        found = ocp.step.standard_name_format().find_all(self._directory)
        return sorted((metadata.step for metadata in found), reverse=True)

    def _read(self, step: int, like: TrainState) -> Checkpoint:
        with self._open() as manager:
            record = manager.restore(step, args=ocp.args.Composite(record=ocp.args.JsonRestore()))
            checksums = record["record"]["checksums"]
            items = {name: ocp.args.StandardRestore() for name in like.parts() if name in checksums}
            stored = manager.restore(step, args=ocp.args.Composite(**items))
        state = verified_state(dict(stored), checksums, like)
        return Checkpoint(step, state, record["record"]["wall_seconds"])

    def _set_aside(self, step: int) -> None:
        shelf = self._directory.parent / "damaged_checkpoints"
        with self._writing():
            shelf.mkdir(exist_ok=True)
            (self._directory / str(step)).rename(shelf / f"{step}.{len(list(shelf.iterdir()))}")

    def _open(self, writing: bool = False) -> ocp.CheckpointManager:
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        options = ocp.CheckpointManagerOptions(
            create=False,
            multiprocessing_options=alone,
            max_to_keep=_KEPT if writing else None,
            cleanup_tmp_directories=writing,
        )
        return ocp.CheckpointManager(self._directory, options=options)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports I/O errors as ValueError.
            raise write_failure(self._directory, error) from error
