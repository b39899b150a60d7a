"""The `checkpoints/<step>/` folders of one run, on a disk or in a bucket.

Orbax only ever sees a disk. A bucket's checkpoints pass through a temporary folder, so that an
error of the bucket is never mistaken for an error in what it holds.
"""

import concurrent.futures
import contextlib
import tempfile
from collections.abc import Iterator

from etils import epath

from posjax.storage.folder import RunFolder
from posjax.storage.store import reading, writing

QUARANTINE = "damaged_checkpoints"
_KEPT, _PARALLEL_COPIES = 3, 8
_COMMIT = "commit_success.txt"  # A bucket cannot rename a folder, so Orbax writes this last.


class StepFolders:
    def __init__(self, folder: RunFolder) -> None:
        self.path, self.is_local = folder.checkpoints, folder.is_local

    def committed(self) -> list[int]:
        """Newest first, without any save that was cut short or is still in progress."""
        with reading(self.path):
            return list(filter(self._is_committed, self._begun()))

    @contextlib.contextmanager
    def adding(self, step: int) -> Iterator[epath.Path]:
        """Yields the local folder for Orbax to save that step in. Then it drops the oldest."""
        if self.is_local:
            self.path.mkdir(exist_ok=True)
            yield self.path
        else:
            with tempfile.TemporaryDirectory() as staging:
                yield epath.Path(staging)
                source, target = epath.Path(staging) / str(step), self.path / str(step)
                (source / _COMMIT).unlink(missing_ok=True)
                target.rmtree(missing_ok=True)
                _copy_files(source, target)
                (target / _COMMIT).write_bytes(b"committed\n")
        begun = self._begun()
        for old in set(begun) - set(list(filter(self._is_committed, begun))[:_KEPT]):
            (self.path / str(old)).rmtree(missing_ok=True)

    @contextlib.contextmanager
    def copy_of(self, step: int) -> Iterator[epath.Path]:
        """Yields a local folder with that step alone. Raises RunError unless every byte came."""
        with contextlib.ExitStack() as cleanup:
            with reading(self.path / str(step)):
                staging = epath.Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
                _copy_files(self.path / str(step), staging / str(step))
            yield staging

    def set_aside(self, step: int) -> None:
        """Moves it out of the way, so that the step can be saved again."""
        source, shelf = self.path / str(step), self.path.parent / QUARANTINE
        with writing(shelf):
            shelf.mkdir(exist_ok=True)
            place = shelf / f"{step}.{len(_children(shelf))}"
            if self.is_local:
                source.rename(place)
            else:
                _copy_files(source, place)
                source.rmtree()

    def _is_committed(self, step: int) -> bool:
        return self.is_local or (self.path / str(step) / _COMMIT).exists()

    def _begun(self) -> list[int]:
        names = (child.name for child in _children(self.path))
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def _children(folder: epath.Path) -> list[epath.Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):  # In a bucket, an empty folder is none.
        return []


def _copy_files(source: epath.Path, target: epath.Path) -> None:
    """Not by `walk`, which passes over a folder that it fails to list."""

    def pairs(old: epath.Path, new: epath.Path) -> Iterator[tuple[epath.Path, epath.Path]]:
        new.mkdir(exist_ok=True)
        for child in _children(old):
            try:  # In a bucket, `is_dir` takes some failed requests for a no.
                is_folder = child.stat().is_directory if "://" in str(old) else child.is_dir()
            except FileNotFoundError:  # It lists a folder's own placeholder too.
                continue
            yield from pairs(child, new / child.name) if is_folder else [(child, new / child.name)]

    with concurrent.futures.ThreadPoolExecutor(_PARALLEL_COPIES) as pool:
        list(
            pool.map(lambda pair: pair[1].write_bytes(pair[0].read_bytes()), pairs(source, target))
        )
