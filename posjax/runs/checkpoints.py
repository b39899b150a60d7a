"""Asynchronous, atomic Orbax checkpoints that are verified when read."""

import concurrent.futures
import contextlib
import logging
from collections.abc import Callable, Iterator

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from posjax.errors import InputError, describe
from posjax.runs.libraries import orbax_waited_for
from posjax.runs.state import Checkpoint, TrainState, verified_state
from posjax.runs.store import write_failure
from posjax.runs.trees import by_path, checksum
from posjax.types import Json, Tree

SHELF = "damaged_checkpoints"
_KEPT = 3
# Orbax's own background save can report a failure while its threads still write. So it saves in
# its plain way on this thread, and one run at a time, as it numbers its saves in a global.
_writer = concurrent.futures.ThreadPoolExecutor(1, "checkpoints")
_logger = logging.getLogger(__name__)


class Checkpoints:
    """The `checkpoints/<step>/` folders of one run. One host uses it, even in a pod.

    Every device holds the same state, so the lead's copy is the whole of it, and a run can
    resume on any number of devices.
    """

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        self._saving: concurrent.futures.Future[None] | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        """Starts writing. A failure surfaces in the next `save`, `check` or `close`."""
        self.close()
        own_copy = checkpoint._replace(state=jax.tree.map(np.array, checkpoint.state))
        self._saving = _writer.submit(self._write, own_copy)

    def check(self) -> None:
        """Raises RunError if a save has failed."""
        if self._saving is not None and self._saving.done():
            self.close()

    def close(self) -> None:
        """Waits for the last save."""
        if self._saving is not None:
            error, self._saving = self._saving.exception(), None
            if error is not None:
                raise write_failure(self._directory, error) from error

    def newest(
        self, like: TrainState, vet: Callable[[Json], None] = lambda notes: None
    ) -> tuple[Checkpoint | None, list[int]]:
        """The newest that is whole, if any, and the steps of the damaged ones after it.

        Args:
            like: the shapes of the parts to read.
            vet: sees the notes before the arrays are read, and may raise InputError. Another
                model's arrays would otherwise pass for damage.
        """
        damaged: list[int] = []
        for step in self._steps():
            try:
                return self._read(step, like, vet), damaged
            except InputError:
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds for a torn file.
                cause = " ".join(describe(error).split())[:180]
                _logger.warning("checkpoint %d is damaged, so it is skipped (%s)", step, cause)
                damaged.append(step)
        return None, damaged

    def set_aside(self, steps: list[int]) -> None:
        """Moves them out of the way, so that those steps can be saved again."""
        shelf = self._directory.parent / SHELF
        for step in steps:
            with self._writing():
                shelf.mkdir(exist_ok=True)
                place = shelf / f"{step}.{len(list(shelf.iterdir()))}"
                (self._directory / str(step)).rename(place)

    def _write(self, checkpoint: Checkpoint) -> None:
        parts = checkpoint.state.parts()
        record = checkpoint.notes | {"checksums": {k: checksum(part) for k, part in parts.items()}}
        items = {name: ocp.args.StandardSave(by_path(part)) for name, part in parts.items()}
        self._directory.mkdir(exist_ok=True)
        with orbax_waited_for(), self._open(writing=True) as manager:
            manager.save(
                checkpoint.step, args=ocp.args.Composite(record=ocp.args.JsonSave(record), **items)
            )

    def _steps(self) -> list[int]:
        """Newest first, without any save that is still in progress."""
        if not self._directory.exists():
            return []
        found = ocp.step.standard_name_format().find_all(self._directory)
        return sorted((metadata.step for metadata in found), reverse=True)

    def _read(self, step: int, like: TrainState, vet: Callable[[Json], None]) -> Checkpoint:
        def restore(**items: ocp.args.CheckpointArgs) -> Tree:
            return dict(manager.restore(step, args=ocp.args.Composite(**items)))

        with self._open() as manager:
            notes = restore(record=ocp.args.JsonRestore())["record"]
            checksums = notes.pop("checksums")
            vet(notes)
            stored = restore(
                **{k: ocp.args.StandardRestore() for k in like.parts() if k in checksums}
            )
        return Checkpoint(step, verified_state(stored, checksums, like), notes)

    def _open(self, writing: bool = False) -> ocp.CheckpointManager:
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        options = ocp.CheckpointManagerOptions(
            create=False,
            enable_async_checkpointing=False,
            multiprocessing_options=alone,
            max_to_keep=_KEPT if writing else None,
            cleanup_tmp_directories=writing,
        )
        return ocp.CheckpointManager(self._directory, options=options)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_failure(self._directory, error) from error
