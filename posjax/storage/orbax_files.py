"""One checkpoint on a disk, as Orbax writes it. It is verified when it is read."""

import errno
import threading
from collections.abc import Callable

import jax
import orbax.checkpoint as ocp

from posjax.errors import InputError, describe
from posjax.libraries import orbax_waited_for
from posjax.storage import migrations
from posjax.storage.paths import Path
from posjax.storage.state import Checkpoint, State, parts_of
from posjax.storage.store import Damaged, error_number, reading
from posjax.trees import by_path, checksum, from_paths
from posjax.types import Json, Tree

_OF_THE_MACHINE = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# Orbax numbers its saves in a global, so two at once would mix up their signals. Its own background
# save is not used either, as that can report a failure while its threads still write.
_turn = threading.Lock()


def write(local: Path, checkpoint: Checkpoint) -> None:
    parts = parts_of(checkpoint.state)
    record = checkpoint.notes | {"checksums": {k: checksum(part) for k, part in parts.items()}}
    items = {name: ocp.args.StandardSave(by_path(part)) for name, part in parts.items()}
    arguments = ocp.args.Composite(record=ocp.args.JsonSave(record), **items)
    with _turn, orbax_waited_for(), _open(local, to_write=True) as manager:
        manager.save(checkpoint.step, args=arguments, force=True)


def read(
    local: Path, step: int, like: State, config: Json, vet: Callable[[Json], None]
) -> Checkpoint:
    """Raises Damaged if Orbax cannot restore it, or it is not what was saved."""

    def restore(**items: ocp.args.CheckpointArgs) -> Tree:
        return dict(manager.restore(step, args=ocp.args.Composite(**items)))

    def checked(name: str, shapes: Tree) -> Tree:
        part = from_paths(stored[name], shapes)
        if checksum(part) != checksums[name]:
            raise ValueError(f"the checksum of {name} is wrong")
        return part

    try:
        with _turn, _open(local) as manager:
            notes = restore(record=ocp.args.JsonRestore())["record"]
            checksums = notes.pop("checksums")
            if "config" in notes:
                notes["config"] = migrations.upgraded_config(notes["config"])
            vet(notes)
            parts = parts_of(like)
            wanted = parts if parts.keys() <= {"params"} else checksums
            stored = {name: restore(**{name: ocp.args.StandardRestore()})[name] for name in wanted}
        arrays = [f"{name}/{path}" for name, part in stored.items() for path in part]
        state = migrations.upgraded_state(checked, arrays, like, step, config)
        state = state or like._replace(**{name: checked(name, of) for name, of in parts.items()})
        return Checkpoint(step, state, notes)
    except InputError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds for a corrupt file.
        if isinstance(error, MemoryError) or error_number(error) in _OF_THE_MACHINE:
            with reading(local / str(step)):
                raise
        raise Damaged(" ".join(describe(error).split())[:180]) from error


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
