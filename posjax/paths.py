"""Paths on a local disk or in a `gs://` bucket. posjax reads and writes its files through them.

`etils.epath` is not used, because it hands `gs://` paths to TensorFlow whenever TensorFlow is
installed, and because it needs several requests for each upload or folder operation.
"""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import errno
import os
import pathlib
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Self, TypeVar

from posjax.errors import InputError, RunError, describe, same_again

if TYPE_CHECKING:
    import fsspec

PathLike = str | os.PathLike[str]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_BUCKET = "gs://"
_MAX_THREADS = 32


def as_path(place: PathLike) -> "Path":
    text = os.fspath(place)
    if "://" not in text:
        return Path(os.path.abspath(os.path.expanduser(text)))  # Orbax wants absolute paths.
    parts = [part for part in text.removeprefix(_BUCKET).split("/") if part]
    if not text.startswith(_BUCKET) or not parts:
        raise InputError(f"{text}: must be a local path, or start with {_BUCKET}BUCKET")
    return _BucketPath(_BUCKET + "/".join(parts))


def side_by_side(action: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Maps `action` over the items in a thread pool, to overlap the waiting for requests.

    If one call fails, the others still finish before its error is raised.
    """
    # Each thread runs in a copy of the caller's context, because a context variable decides whether
    # error messages write a setting as a flag or as an argument.
    caller = contextvars.copy_context()
    with concurrent.futures.ThreadPoolExecutor(_MAX_THREADS) as pool:
        return list(pool.map(lambda item: caller.copy().run(action, item), items))


@dataclasses.dataclass(frozen=True)
class Path:
    """A file or folder on a local disk. Its methods are named like those of `pathlib.Path`."""

    text: str
    is_local = True

    def __truediv__(self, name: str) -> Self:
        return type(self)(posixpath.join(self.text, name))

    def __fspath__(self) -> str:
        return self.text

    def __str__(self) -> str:
        return self.text

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    def exists(self) -> bool:
        return pathlib.Path(self).exists()

    def file_size(self) -> int | None:
        """Returns the number of bytes, or None if there is no such file."""
        return os.path.getsize(self) if os.path.isfile(self) else None

    def read_bytes(self) -> bytes:
        return pathlib.Path(self).read_bytes()

    def write_bytes(self, content: bytes) -> None:
        """Writes the file atomically, and creates its parent folders."""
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
        """Returns the names of this folder's entries, or an empty set if it does not exist."""
        return set(os.listdir(self)) if os.path.isdir(self) else set()

    def files(self) -> list[str]:
        """Returns the relative paths of all files below this folder, if the folder exists."""

        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise error

        return sorted(
            pathlib.Path(folder, name).relative_to(self).as_posix()
            for folder, _, names in os.walk(self, onerror=fail)
            for name in names
        )

    def copy_to(self, target: "Path", names: Iterable[str] | None = None) -> None:
        """Copies files from this folder to the same relative paths below `target`.

        `names` lists those relative paths. By default every file is copied.
        """
        names = self.files() if names is None else names
        side_by_side(lambda name: (target / name).write_bytes((self / name).read_bytes()), names)


class _BucketPath(Path):
    """A path in a bucket. Uploads are already atomic, and a folder is just a prefix of names."""

    is_local = False

    def exists(self) -> bool:
        return _gcsfs().exists(self.text)

    def file_size(self) -> int | None:
        # gcsfs's own `isfile` would answer False to a refused or failed request.
        with contextlib.suppress(FileNotFoundError):
            if (found := _gcsfs().info(self.text))["type"] == "file":
                return int(found["size"])
        return None

    def read_bytes(self) -> bytes:
        return _gcsfs().cat_file(self.text)

    def write_bytes(self, content: bytes) -> None:
        _gcsfs().pipe_file(self.text, content)

    def mkdir(self) -> None:
        """Does nothing, as buckets have no folders.

        gcsfs's own `mkdir` is not called, because it would need bucket-level permission.
        """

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
        # Skip the empty objects that other tools use as folder markers, whose names end in a slash.
        # Also skip names that contain "..", since copying such a file would write outside the
        # target folder.
        return [name for name in self._objects() if not {"", ".."} & {*name.split("/")}]

    def _objects(self) -> list[str]:
        prefix = self.text.removeprefix(_BUCKET) + "/"
        found = _gcsfs().find(self.text)
        return sorted(name.removeprefix(prefix) for name in found if name.startswith(prefix))


@contextlib.contextmanager
def on_a_disk(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yields a local folder that holds the files `names`, for a library that needs local files.

    If `folder` is in a bucket, the files are first downloaded to a temporary folder. A failed
    download then raises RunError, and is never mistaken for a corrupt file.
    """
    if folder.is_local:
        yield folder
        return
    with contextlib.ExitStack() as cleanup:
        with reading(folder):
            copy = as_path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            folder.copy_to(copy, names)
        yield copy


def reading(path: Path) -> contextlib.AbstractContextManager[None]:
    """Turns any error into a RunError that says which path could not be read.

    A failed read may be temporary, so it is never reported as `Damaged`, the error for a missing or
    corrupt file.
    """
    return _failing(f"could not read {path}. Nothing is lost; {same_again()} tries again")


def writing(path: Path) -> contextlib.AbstractContextManager[None]:
    """Turns any error into a RunError that says which path could not be written."""
    return _failing(
        f"could not write {path}. What was saved before is kept; {same_again()} tries again"
    )


def error_number(error: Exception) -> int | None:
    # TensorStore does not raise OSError. It puts the errno at the end of a long message.
    payload = re.search(r"os_error_code='(\d+)'", str(error))
    return int(payload[1]) if payload else getattr(error, "errno", None)


@contextlib.contextmanager
def _failing(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # gcsfs and Orbax seldom raise OSError.
        number = error_number(error)
        cause = os.strerror(number) if number else describe(error)[:300]
        raise RunError(
            f"{'the disk is full' if number == errno.ENOSPC else cause}: {consequence}"
        ) from error


def _gcsfs() -> "fsspec.AbstractFileSystem":
    import fsspec  # Imported here because, with gcsfs, it is slow to import.

    # Listings are not cached, because another machine may write to the bucket. Each object is
    # finalised when its file is closed, because a zonal bucket does not show an object until it is
    # finalised.
    return fsspec.filesystem("gs", use_listings_cache=False, finalize_on_close=True)
