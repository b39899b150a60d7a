"""Files on a disk or in a bucket. All that posjax stores is read and written through these paths.

They are not those of etils, which hands `gs://` to TensorFlow wherever that is installed, and
whose folders and uploads cost a bucket several requests each.
"""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import os
import pathlib
import posixpath
import shutil
import uuid
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self, TypeVar

from posjax.errors import InputError

if TYPE_CHECKING:
    import fsspec

PathLike = str | os.PathLike[str]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_BUCKET = "gs://"
_SIDE_BY_SIDE = 32


def as_path(place: PathLike) -> "Path":
    text = os.fspath(place)
    if "://" not in text:
        return Path(os.path.abspath(os.path.expanduser(text)))  # Orbax wants absolute paths.
    parts = [part for part in text.removeprefix(_BUCKET).split("/") if part]
    if not text.startswith(_BUCKET) or not parts:
        raise InputError(f"{text}: must be a local path, or start with {_BUCKET}BUCKET")
    return _BucketPath(_BUCKET + "/".join(parts))


def side_by_side(action: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Maps in threads, as a request mostly waits. All have ended before any error is raised."""
    caller = contextvars.copy_context()  # It decides how messages name a setting.
    with concurrent.futures.ThreadPoolExecutor(_SIDE_BY_SIDE) as pool:
        return list(pool.map(lambda item: caller.copy().run(action, item), items))


@dataclasses.dataclass(frozen=True)
class Path:
    """A file or a folder on a disk. Its methods are named as those of `pathlib`."""

    text: str
    is_local = True

    def __truediv__(self, name: str) -> Self:
        return type(self)(posixpath.join(self.text, name))

    def __fspath__(self) -> str:
        return self.text

    def __str__(self) -> str:
        return self.text

    def exists(self) -> bool:
        return pathlib.Path(self).exists()

    def read_bytes(self) -> bytes:
        return pathlib.Path(self).read_bytes()

    def write_bytes(self, content: bytes) -> None:
        """Makes its folders. Readers see the old file or the new one, never a part of one."""
        target = pathlib.Path(self)
        if target.exists() and not target.is_file():  # A device or a pipe must not be replaced.
            target.write_bytes(content)
            return
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.draft")
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def mkdir(self) -> None:
        pathlib.Path(self).mkdir(parents=True, exist_ok=True)

    def unlink(self) -> None:
        pathlib.Path(self).unlink(missing_ok=True)

    def rmtree(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self)

    def glob(self, pattern: str) -> list[str]:
        found = (path for path in pathlib.Path(self).glob(pattern) if path.is_file())
        return sorted(path.relative_to(self).as_posix() for path in found)

    def names(self) -> set[str]:
        """Those of the files and folders in it, or none if there is no such folder."""
        return set(os.listdir(self)) if os.path.isdir(self) else set()

    def files(self) -> list[str]:
        """The relative names of all the files below it, or none if there is no such folder."""

        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise error

        return sorted(
            pathlib.Path(folder, name).relative_to(self).as_posix()
            for folder, _, names in os.walk(self, onerror=fail)
            for name in names
        )

    def copy_to(self, target: "Path") -> None:
        """Copies the files below it to the same names below `target`."""
        side_by_side(lambda n: (target / n).write_bytes((self / n).read_bytes()), self.files())


class _BucketPath(Path):
    """An object appears whole by itself, and a folder is only the start of some objects' names."""

    is_local = False

    def exists(self) -> bool:
        return _gcsfs().exists(self.text)

    def read_bytes(self) -> bytes:
        return _gcsfs().cat_file(self.text)

    def write_bytes(self, content: bytes) -> None:
        _gcsfs().pipe_file(self.text, content)

    def mkdir(self) -> None:
        """There is nothing to make, and gcsfs would ask for a permission on the bucket itself."""

    def unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            _gcsfs().rm_file(self.text)

    def rmtree(self) -> None:
        # gcsfs's own `rm` would read a `[` or a `*` in the name as a pattern.
        side_by_side(lambda name: (self / name).unlink(), self._objects())

    def glob(self, pattern: str) -> list[str]:
        return [n for n in self.files() if pathlib.PurePosixPath("/", n).match(f"/{pattern}")]

    def names(self) -> set[str]:
        return {name.partition("/")[0] for name in self.files()}

    def files(self) -> list[str]:
        # Other programs mark a folder with an empty object, whose name ends in a slash.
        return [name for name in self._objects() if not {"", ".."} & {*name.split("/")}]

    def _objects(self) -> list[str]:
        prefix = self.text.removeprefix(_BUCKET) + "/"
        found = _gcsfs().find(self.text)
        return sorted(name.removeprefix(prefix) for name in found if name.startswith(prefix))


def _gcsfs() -> "fsspec.AbstractFileSystem":
    import fsspec  # With gcsfs it is slow to import.

    # Another machine may write what was listed. A zonal bucket shows an object once it is final.
    return fsspec.filesystem("gs", use_listings_cache=False, finalize_on_close=True)
