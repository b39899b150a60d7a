"""Atomic Orbax checkpoints that are verified when read."""

import contextlib
import errno
import logging
import threading
from collections.abc import Callable

import jax
import orbax.checkpoint as ocp

from posjax.errors import InputError, describe
from posjax.libraries import orbax_waited_for
from posjax.storage import migrations
from posjax.storage.paths import Path
from posjax.storage.state import Checkpoint, State, parts_of
from posjax.storage.step_folders import StepFolders
from posjax.storage.store import error_number, reading, writing
from posjax.trees import by_path, checksum, from_paths
from posjax.types import Json, Tree

_OF_THE_MACHINE = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# Orbax numbers its saves in a global, so two at once would mix up their signals. Its own background
# save is not used either, as that can report a failure while its threads still write.
_orbax_turn = threading.Lock()
_logger = logging.getLogger(__name__)


class _Corrupt(Exception):
    """Orbax could not restore a checkpoint, or it is not what was saved."""


class Checkpoints:
    """The checkpoints of one run. Process 0 alone saves them, even in a pod.

    It has the whole state, so a run can resume on any number of devices.
    """

    def __init__(self, steps: StepFolders) -> None:
        self._steps = steps

    def save(self, checkpoint: Checkpoint) -> None:
        step, parts = checkpoint.step, parts_of(checkpoint.state)
        record = checkpoint.notes | {"checksums": {k: checksum(part) for k, part in parts.items()}}
        items = {name: ocp.args.StandardSave(by_path(part)) for name, part in parts.items()}
        arguments = ocp.args.Composite(record=ocp.args.JsonSave(record), **items)
        with (
            writing(self._steps.path),
            self._steps.adding(step) as local,
            _orbax_turn,
            orbax_waited_for(),
            _open(local, to_write=True) as manager,
        ):
            manager.save(step, args=arguments, force=True)

    def newest(
        self, like: State, config: Json, vet: Callable[[Json], None] = lambda notes: None
    ) -> tuple[Checkpoint | None, list[int]]:
        """The newest that is whole, if any, and the steps of the damaged ones after it.

        One that cannot be read just now is not damaged, and raises RunError.

        Args:
            like: the shapes of the parts to read.
            config: that of the run.
            vet: sees the notes before the arrays are read, and may raise InputError. Another
                model's arrays would otherwise pass for damage.
        """
        damaged: list[int] = []
        for step in self._steps.committed():
            if self._steps.is_local:
                with contextlib.suppress(_Corrupt):
                    return _read(self._steps.path, step, like, config, vet), damaged
            # Orbax reports a failed read as it does a torn file, so only a copy can condemn it.
            try:
                with self._steps.copy_of(step) as copy:
                    return _read(copy, step, like, config, vet), damaged
            except _Corrupt as cause:
                _logger.warning("checkpoint %d is damaged, so it is skipped (%s)", step, cause)
                damaged.append(step)
        return None, damaged


def _read(
    local: Path, step: int, like: State, config: Json, vet: Callable[[Json], None]
) -> Checkpoint:
    def restore(**items: ocp.args.CheckpointArgs) -> Tree:
        return dict(manager.restore(step, args=ocp.args.Composite(**items)))

    def read(name: str, shapes: Tree) -> Tree:
        part = from_paths(stored[name], shapes)
        if checksum(part) != checksums[name]:
            raise ValueError(f"the checksum of {name} is wrong")
        return part

    try:
        with _orbax_turn, _open(local) as manager:
            notes = restore(record=ocp.args.JsonRestore())["record"]
            checksums = notes.pop("checksums")
            if "config" in notes:
                notes["config"] = migrations.upgraded_config(notes["config"])
            vet(notes)
            parts = parts_of(like)
            wanted = parts if parts.keys() <= {"params"} else checksums
            stored = {name: restore(**{name: ocp.args.StandardRestore()})[name] for name in wanted}
        arrays = [f"{name}/{path}" for name, part in stored.items() for path in part]
        state = migrations.upgraded_state(read, arrays, like, step, config)
        state = state or like._replace(**{name: read(name, part) for name, part in parts.items()})
        return Checkpoint(step, state, notes)
    except InputError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds for a torn file.
        if isinstance(error, MemoryError) or error_number(error) in _OF_THE_MACHINE:
            with reading(local / str(step)):
                raise
        raise _Corrupt(" ".join(describe(error).split())[:180]) from error


def _open(local: Path, to_write: bool = False) -> ocp.CheckpointManager:
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    options = ocp.CheckpointManagerOptions(
        create=False,
        enable_async_checkpointing=False,
        multiprocessing_options=alone,
        cleanup_tmp_directories=to_write,
    )
    return ocp.CheckpointManager(local.text, options=options)
