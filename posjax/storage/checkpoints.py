"""The `checkpoints/<step>/` folders of one run, on a disk or in a bucket.

Orbax only ever sees a disk. A bucket's checkpoints pass through a temporary folder, so that an
error of the bucket is never mistaken for an error in what it holds. So Orbax cannot drop old ones.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable

from posjax.storage.folder import RunFolder
from posjax.storage.paths import as_path
from posjax.storage.state import Checkpoint, TrainState
from posjax.storage.store import Damaged, reading, writing
from posjax.types import Json

QUARANTINE = "damaged_checkpoints"
_KEPT = 3
_COMMIT = "commit_success.txt"  # A bucket cannot rename a folder, so this is written last.
_logger = logging.getLogger(__name__)


class Checkpoints:
    """Process 0 alone saves them, with the whole state, so a run resumes on any devices."""

    def __init__(self, folder: RunFolder) -> None:
        self._path, self._quarantine = folder.checkpoints, folder.path / QUARANTINE

    def steps(self) -> list[int]:
        """Returns them newest first, without any save that was cut short or is in progress."""
        with reading(self._path):
            return [step for step, whole in self._begun().items() if whole]

    def save(self, checkpoint: Checkpoint) -> None:
        """Adds one, and then drops the oldest."""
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
        """Returns the newest intact checkpoint, if any, and the steps of damaged ones after it.

        A checkpoint that cannot be read just now does not count as damaged, and raises RunError.

        Args:
            like: the shapes of the parts to read. A part that is None is not read. A search
                records its own shapes, and its restarts are read if `like` has an optimiser.
            config: the run's config.
            vet: is given the notes before the arrays are read, and may raise InputError. Without
                it, the arrays of another model would be mistaken for damage.
        """
        damaged: list[int] = []
        for step in self.steps():
            from posjax.storage.orbax_files import read

            if self._path.is_local:
                with contextlib.suppress(Damaged):
                    return read(self._path, step, like, config, vet), damaged
            # Orbax reports a failed read as it does a corrupt file, so only a copy can condemn it.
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
        (self._path / str(step) / _COMMIT).unlink()  # First, or what is left would seem corrupt.
        (self._path / str(step)).rmtree()

    def _begun(self) -> dict[int, bool]:
        """Whether each step is committed, newest first. On a disk, Orbax renames one once it is."""
        if self._path.is_local:
            begun = dict.fromkeys(self._path.names(), True)
        else:
            files = self._path.files()
            names = {name.partition("/")[0] for name in files}
            begun = {name: f"{name}/{_COMMIT}" in files for name in names}
        steps = sorted(filter(str.isdecimal, begun), key=int, reverse=True)
        return {int(step): begun[step] for step in steps}
