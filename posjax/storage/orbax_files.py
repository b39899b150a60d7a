"""Writes one checkpoint to a local disk with Orbax, and reads it back with verification."""

import dataclasses
import errno
import threading
from collections.abc import Callable

import jax
import numpy as np
import orbax.checkpoint as ocp

from posjax.errors import InputError, describe
from posjax.libraries import orbax_waited_for
from posjax.paths import Path, error_number, reading
from posjax.storage import migrations
from posjax.storage.state import Arrays, Checkpoint, SearchState, State, TrainState
from posjax.storage.store import Damaged
from posjax.trees import by_path, checksum, from_paths
from posjax.types import Json, Tree

# These errors are faults of the machine, so they do not mean that the checkpoint is damaged.
_SYSTEM_ERRORS = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# Only one thread may use Orbax at a time. Orbax identifies a save by a global counter, so two
# concurrent saves would receive each other's progress signals. Orbax's asynchronous saving is
# turned off too, because it can report a failure while its threads are still writing.
_orbax_lock = threading.Lock()


def write(local: Path, checkpoint: Checkpoint) -> None:
    parts = checkpoint.state.parts()
    record = checkpoint.notes | {"checksums": {k: checksum(part) for k, part in parts.items()}}
    if isinstance(checkpoint.state, SearchState):
        record["search"] = checkpoint.state.record()
    items = {name: ocp.args.StandardSave(by_path(part)) for name, part in parts.items()}
    arguments = ocp.args.Composite(record=ocp.args.JsonSave(record), **items)
    with _orbax_lock, orbax_waited_for(), _open(local, to_write=True) as manager:
        manager.save(checkpoint.step, args=arguments, force=True)


def read(
    local: Path, step: int, like: TrainState, config: Json, vet: Callable[[Json], None]
) -> Checkpoint:
    """Reads a checkpoint. Raises Damaged if Orbax cannot restore it, or if a checksum is wrong.

    The arguments are those of `Checkpoints.newest`.
    """
    try:
        with _orbax_lock, _open(local) as manager:
            arguments = ocp.args.Composite(record=ocp.args.JsonRestore())
            record = manager.restore(step, args=arguments)["record"]
            reader = _Reader(manager, step, record.pop("checksums"))
            search_record = record.pop("search", None)
            notes = migrations.upgraded_notes(record, step, config)
            vet(notes)
            return Checkpoint(step, _read_state(reader, search_record, like, config), notes)
    except InputError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types for a corrupt file.
        if isinstance(error, MemoryError) or error_number(error) in _SYSTEM_ERRORS:
            with reading(local / str(step)):
                raise
        raise Damaged(" ".join(describe(error).split())[:180]) from error


@dataclasses.dataclass(frozen=True, eq=False)
class _Reader:
    """Reads the parts of one checkpoint, such as "params" and "optimizer", each at most once."""

    manager: ocp.CheckpointManager
    step: int
    checksums: dict[str, int]
    _read: dict[str, Arrays] = dataclasses.field(default_factory=dict)

    def unverified(self, name: str) -> Arrays:
        if name not in self._read:
            arguments = ocp.args.Composite(**{name: ocp.args.StandardRestore()})
            arrays = self.manager.restore(self.step, args=arguments)[name]
            self._read[name] = {path: np.asarray(array) for path, array in arrays.items()}
        return self._read[name]

    def verified(self, name: str, shapes: Tree = None) -> Tree:
        """Reads a part of the checkpoint, and raises ValueError if its checksum is wrong.

        The result is a tree like `shapes` if that is given, and otherwise a flat dict of arrays.
        """
        arrays = self.unverified(name)
        part = arrays if shapes is None else from_paths(arrays, shapes)
        if checksum(part) != self.checksums[name]:
            raise ValueError(f"the checksum of {name} is wrong")
        return part


def _read_state(reader: _Reader, search: Json | None, like: TrainState, config: Json) -> State:
    if like.params is None:
        return like
    if search is not None:
        names = reader.checksums if like.optimizer is not None else ["params"]
        return SearchState.from_stored({name: reader.verified(name) for name in names}, search)
    return migrations.upgraded_search(reader, like, config) or like._replace(
        **{name: reader.verified(name, shapes) for name, shapes in like.parts().items()}
    )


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
