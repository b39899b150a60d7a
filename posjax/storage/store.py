"""Reads and writes the files of a folder, on a disk or in a bucket.

All writes are atomic, and JSON files are stamped with the version of the storage format.
"""

import json
import math
import os
from collections.abc import Mapping

from posjax.errors import InputError, named
from posjax.paths import PathLike, as_path, reading, writing
from posjax.types import Json

FORMAT_VERSION = 3


class Damaged(InputError):
    """Raised when a stored file is missing or corrupt.

    A file that is intact but belongs to another run raises a plain InputError instead.
    """


class Store:
    """The files of a run's or a sweep's folder. A failed read or write raises RunError."""

    def __init__(self, workdir: PathLike) -> None:
        if not isinstance(workdir, str | os.PathLike):
            raise InputError(f"{named('workdir', workdir)}: must be a folder")
        self.name = os.fspath(workdir)
        if not self.name:
            raise InputError(f"{named('workdir')} is empty: must be a folder")
        self.path = as_path(self.name)
        self.is_local = self.path.is_local

    def has(self, name: str) -> bool:
        with reading(self.path / name):
            return (self.path / name).exists()

    def read(self, name: str) -> bytes:
        with reading(self.path / name):
            return (self.path / name).read_bytes()

    def names(self) -> set[str]:
        with reading(self.path):
            return self.path.names()

    def glob(self, pattern: str) -> list[str]:
        """Returns the sorted names of the files that match. A `*` does not match a slash."""
        with reading(self.path):
            return self.path.glob(pattern)

    def write(self, name: str, content: bytes) -> None:
        """Writes a file atomically.

        A local file that already has this content is left untouched.
        """
        path = self.path / name
        with writing(path):
            # In a bucket, comparing would take more requests than writing.
            if not (self.is_local and path.exists() and path.read_bytes() == content):
                path.write_bytes(content)

    def remove(self, name: str) -> None:
        with writing(self.path / name):
            (self.path / name).unlink()

    def _read_json(self, name: str) -> Json:
        stored = self._parse(name, self.read(name), "format_version")
        if stored["format_version"] > FORMAT_VERSION:
            raise self.refusal(
                f"has format version {stored['format_version']}, and this posjax reads "
                f"up to {FORMAT_VERSION}; upgrade posjax"
            )
        return stored

    def _parse(self, name: str, text: bytes, integer_key: str) -> Json:
        try:
            stored = json.loads(text)
        except ValueError as error:
            raise self.damage(f"its {name} is damaged ({error})") from error
        if not isinstance(stored, dict) or not isinstance(stored.get(integer_key), int):
            raise self.damage(f"its {name} has no {integer_key}, so posjax did not write it")
        return stored

    def _write_json(self, name: str, content: Json) -> None:
        self.write(name, json.dumps(as_stored(content), indent=2).encode() + b"\n")

    def _unwritable(self, error: OSError) -> InputError:
        return self.refusal(f"must be a folder that can be written ({error})")

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{named('workdir', self.name)}: {reason}")

    def damage(self, reason: str) -> Damaged:
        return Damaged(*self.refusal(reason).args)


def as_stored(content: Json) -> Json:
    """Returns the content as it would be after writing it to JSON and reading it back."""
    return json.loads(json.dumps(_without_nan({"format_version": FORMAT_VERSION, **content})))


def _without_nan(value: object) -> object:
    """Replaces NaN and infinite values with None, since JSON cannot represent them."""
    if isinstance(value, Mapping):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
