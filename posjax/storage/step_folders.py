"""The `checkpoints/<step>/` folders of one run, on a disk or in a bucket.

Orbax only ever sees a disk. A bucket's checkpoints pass through a temporary folder, so that an
error of the bucket is never mistaken for an error in what it holds. So Orbax cannot drop old ones.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from posjax.storage.folder import RunFolder
from posjax.storage.paths import Path, as_path
from posjax.storage.store import reading, writing

QUARANTINE = "damaged_checkpoints"
_KEPT = 3
_COMMIT = "commit_success.txt"  # A bucket cannot rename a folder, so this is written last.


class StepFolders:
    def __init__(self, folder: RunFolder) -> None:
        self.path, self.is_local = folder.checkpoints, folder.is_local

    def committed(self) -> list[int]:
        """The steps, newest first, without any save that was cut short or is in progress."""
        with reading(self.path):
            return [step for step, whole in self._begun().items() if whole]

    @contextlib.contextmanager
    def adding(self, step: int) -> Iterator[Path]:
        """Yields the local folder for Orbax to save that step in. Then it drops the oldest."""
        if self.is_local:
            self.path.mkdir()
            yield self.path
        else:
            with tempfile.TemporaryDirectory() as staging:
                yield as_path(staging)
                source, target = as_path(staging) / str(step), self.path / str(step)
                (source / _COMMIT).unlink()
                target.rmtree()
                source.copy_to(target)
                (target / _COMMIT).write_bytes(b"committed\n")
        begun = self._begun()
        kept = [step for step, whole in begun.items() if whole][:_KEPT]
        for old in begun.keys() - kept:
            self._remove(old)

    @contextlib.contextmanager
    def copy_of(self, step: int) -> Iterator[Path]:
        """Yields a local folder with that step alone. Raises RunError unless every byte came."""
        source = self.path / str(step)
        with contextlib.ExitStack() as cleanup:
            with reading(source):
                staging = as_path(cleanup.enter_context(tempfile.TemporaryDirectory()))
                source.copy_to(staging / str(step))
            yield staging

    def set_aside(self, step: int) -> None:
        """Moves a corrupt checkpoint into quarantine, so that its step can be saved again."""
        source, quarantine = self.path / str(step), self.path.parent / QUARANTINE
        with writing(quarantine):
            place = quarantine / f"{step}.{len(quarantine.names())}"
            if self.is_local:
                quarantine.mkdir()
                os.rename(source, place)
            else:
                source.copy_to(place)
                self._remove(step)

    def _remove(self, step: int) -> None:
        (self.path / str(step) / _COMMIT).unlink()  # First, or what is left would seem corrupt.
        (self.path / str(step)).rmtree()

    def _begun(self) -> dict[int, bool]:
        """Whether each step is committed, newest first. On a disk, Orbax renames one once it is."""
        if self.is_local:
            begun = dict.fromkeys(self.path.names(), True)
        else:
            files = self.path.files()
            names = {name.partition("/")[0] for name in files}
            begun = {name: f"{name}/{_COMMIT}" in files for name in names}
        steps = sorted(filter(str.isdecimal, begun), key=int, reverse=True)
        return {int(step): begun[step] for step in steps}
