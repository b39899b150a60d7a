"""The `checkpoints/<step>/` folders of one run, on a disk or in a bucket.

Orbax only ever reads and writes a local disk. A bucket's checkpoints are copied to and from a
temporary local folder, so that a network error is never mistaken for a corrupt checkpoint. Orbax
therefore cannot see a bucket's old checkpoints, and this module deletes them itself.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable

from posjax.paths import as_path, reading, writing
from posjax.storage.folder import RunFolder
from posjax.storage.state import Checkpoint, TrainState
from posjax.storage.store import Damaged
from posjax.types import Json

QUARANTINE = "damaged_checkpoints"
_KEPT = 3
# A checkpoint in a bucket is complete once it has this file, which is written last. A marker is
# needed because a bucket cannot rename a finished folder into place atomically.
_COMMIT = "commit_success.txt"
_logger = logging.getLogger(__name__)


class Checkpoints:
    """A run's checkpoints. Process 0 saves the whole state, so a run can resume on any devices."""

    def __init__(self, folder: RunFolder) -> None:
        self._path, self._quarantine = folder.checkpoints, folder.path / QUARANTINE

    def steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, newest first."""
        with reading(self._path):
            return [step for step, whole in self._begun().items() if whole]

    def save(self, checkpoint: Checkpoint) -> None:
        """Saves a checkpoint, and then deletes all but the newest few."""
        from posjax.storage import orbax_files  # Orbax is slow to import.

        with writing(self._path):
            if self._path.is_local:
                self._path.mkdir()
                orbax_files.write(self._path, checkpoint)
            else:
                with tempfile.TemporaryDirectory() as staging:
                    orbax_files.write(as_path(staging), checkpoint)
                    source = as_path(staging) / str(checkpoint.step)
                    target = self._path / str(checkpoint.step)
                    (source / _COMMIT).unlink()
                    target.rmtree()
                    source.copy_to(target)
                    (target / _COMMIT).write_bytes(b"committed\n")
            begun = self._begun()
            for old in begun.keys() - [step for step, whole in begun.items() if whole][:_KEPT]:
                self._remove(old)

    def newest(
        self, like: TrainState, config: Json, vet: Callable[[Json], None] = lambda notes: None
    ) -> tuple[Checkpoint | None, list[int]]:
        """Reads the newest checkpoint that is intact.

        It returns that checkpoint, or None if there is none, and the steps of any newer checkpoints
        that were skipped because they are damaged.

        A temporary failure to read a checkpoint does not count as damage. It raises RunError.

        Args:
            like: a state with the shapes of the arrays to read. Any field that is None is not read.
                A search's checkpoint records its own shapes, so for a search `like` only selects
                what to read. The networks that the search was still training are needed only to
                resume, and are read only if `like` has an optimiser state.
            config: the run's config.
            vet: called with `Checkpoint.notes` before the arrays are read. It should raise
                InputError if the checkpoint belongs to another run, since such a checkpoint would
                otherwise look damaged.
        """
        damaged: list[int] = []
        for step in self.steps():
            from posjax.storage.orbax_files import read

            if self._path.is_local:
                with contextlib.suppress(Damaged):
                    return read(self._path, step, like, config, vet), damaged
            # Orbax reports an I/O error in the same way as a corrupt file. So make a local copy,
            # and count the checkpoint as damaged only if that copy fails too.
            with contextlib.ExitStack() as cleanup:
                with reading(source := self._path / str(step)):
                    copy = as_path(cleanup.enter_context(tempfile.TemporaryDirectory()))
                    source.copy_to(copy / str(step))
                try:
                    return read(copy, step, like, config, vet), damaged
                except Damaged as cause:
                    _logger.warning("checkpoint %d is damaged, so it is skipped (%s)", step, cause)
                    damaged.append(step)
        return None, damaged

    def quarantine(self, step: int) -> None:
        """Moves a corrupt checkpoint aside, so that its step can be saved again."""
        with writing(self._quarantine):
            place = self._quarantine / f"{step}.{len(self._quarantine.names())}"
            if self._path.is_local:
                self._quarantine.mkdir()
                os.rename(self._path / str(step), place)
            else:
                (self._path / str(step)).copy_to(place)
                self._remove(step)

    def _remove(self, step: int) -> None:
        # Delete the marker first, or a half-deleted checkpoint would look corrupt.
        (self._path / str(step) / _COMMIT).unlink()
        (self._path / str(step)).rmtree()

    def _begun(self) -> dict[int, bool]:
        """Maps each step that has a folder, newest first, to whether its save is complete.

        On a disk, Orbax gives a folder its final name only once the save is complete.
        """
        if self._path.is_local:
            begun = dict.fromkeys(self._path.names(), True)
        else:
            files = self._path.files()
            names = {name.partition("/")[0] for name in files}
            begun = {name: f"{name}/{_COMMIT}" in files for name in names}
        steps = sorted(filter(str.isdecimal, begun), key=int, reverse=True)
        return {int(step): begun[step] for step in steps}
