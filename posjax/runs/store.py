"""A folder of versioned files, local or `gs://`. Every write replaces a whole file."""

import json
import math
import os
from collections.abc import Mapping

from etils import epath

from posjax.errors import InputError, RunError, named, same_again
from posjax.types import Json

FORMAT_VERSION = 1


class Store:
    """What the folders of a run and of a sweep share."""

    def __init__(self, workdir: epath.PathLike) -> None:
        self.name = os.fspath(workdir)
        if not self.name:
            raise InputError(f"{named('workdir')} is empty: must be a folder")
        self.is_local = "://" not in self.name
        # Orbax wants absolute paths, and `abspath` would mangle a URL.
        absolute = os.path.abspath(os.path.expanduser(self.name)) if self.is_local else self.name
        self.path = epath.Path(absolute)

    def write(self, name: str, content: bytes) -> None:
        """Readers see the old file or the new one, never part of one."""
        # An object appears whole by itself; a local file needs a rename for that.
        path = self.path / name
        draft = path.with_name(f".{path.name}.draft") if self.is_local else path
        try:
            if self.is_local:
                path.parent.mkdir(exist_ok=True)
            with draft.open("wb") as file:
                file.write(content)
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            if self.is_local:
                draft.replace(path)
        except OSError as error:
            raise write_failure(path, error) from error

    def _read_json(self, name: str) -> Json:
        stored = self._parse(name, (self.path / name).read_bytes(), "format_version")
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
            raise self.refusal(f"its {name} is damaged ({error})") from error
        if not isinstance(stored, dict) or not isinstance(stored.get(integer_key), int):
            raise self.refusal(f"its {name} has no {integer_key}, so posjax did not write it")
        return stored

    def _write_json(self, name: str, content: Json) -> None:
        stored = _without_nan({"format_version": FORMAT_VERSION, **content})
        self.write(name, json.dumps(stored, indent=2).encode() + b"\n")

    def _unwritable(self, error: OSError) -> InputError:
        return self.refusal(f"must be a folder that can be written ({error})")

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{named('workdir', self.name)}: {reason}")


def write_failure(path: epath.Path, error: Exception) -> RunError:
    cause = "the disk is full" if "No space left" in str(error) else str(error)[:300]
    return RunError(
        f"could not write {path}: {cause}. What was saved before is kept; "
        f"{same_again()} resumes from it"
    )


def _without_nan(value: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
