"""A run's folder: its files, their format version, and who may write to it."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import filelock
from etils import epath

from posjax.errors import InputError, RunError

FORMAT_VERSION = 1

_CONFIG, _METRICS, _RESULTS = "config.json", "metrics.jsonl", "results.json"
_CHECKPOINTS = "checkpoints"


class RunFolder:
    """Reads and writes one workdir, local or `gs://`. Every write replaces a whole file."""

    def __init__(self, workdir: epath.PathLike) -> None:
        self.name = os.fspath(workdir)
        if not self.name:
            raise InputError("--workdir is empty: must be a folder")
        self.is_local = "://" not in self.name
        # Orbax wants absolute paths, and `abspath` would mangle a URL.
        absolute = os.path.abspath(os.path.expanduser(self.name)) if self.is_local else self.name
        self.path = epath.Path(absolute)
        self.checkpoints = self.path / _CHECKPOINTS

    @contextlib.contextmanager
    def claim(
        self, config: Mapping[str, Any], differences: Callable[[dict[str, Any]], list[str]]
    ) -> Iterator[None]:
        """Holds the folder for writing, unless it has another run or another writer.

        `differences` is given the config found there, and names how it differs from `config`.
        """
        self._check_vacant_or_same(differences)  # Before the lock, which leaves a file.
        with contextlib.ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if self.is_local:
                    held.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise self._refusal("is in use by another run; wait, or pick another") from None
            except OSError as error:
                raise self._refusal(f"must be a folder that can be written ({error})") from error
            self._check_vacant_or_same(differences)
            if not (self.path / _CONFIG).exists():
                self._write_json(_CONFIG, config)
            yield

    def read_config(self) -> dict[str, Any]:
        if not (self.path / _CONFIG).exists():
            raise self._refusal(f"holds no {_CONFIG}; must be the folder of a run")
        config = self._read_json(_CONFIG)
        del config["format_version"]
        return config

    def read_results(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        return self._read_json(_RESULTS) if (self.path / _RESULTS).exists() else None

    def write_results(self, results: Mapping[str, Any]) -> None:
        self._write_json(_RESULTS, results)

    def read_history(self) -> list[dict[str, Any]]:
        if not (self.path / _METRICS).exists():
            return []
        lines = (self.path / _METRICS).read_bytes().splitlines()
        return [self._parse(_METRICS, line, "step") for line in lines if line.strip()]

    def write_history(self, rows: Sequence[Mapping[str, Any]]) -> None:
        # Object stores cannot append, and a killed append would leave half a line.
        self.write(_METRICS, "".join(json.dumps(row) + "\n" for row in rows).encode())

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

    def _check_vacant_or_same(self, differences: Callable[[dict[str, Any]], list[str]]) -> None:
        if (self.path / _CONFIG).exists():
            if found := differences(self.read_config()):
                raise self._refusal(f"holds another run ({'; '.join(found)}); pick another")
            return
        for name in (_METRICS, _RESULTS, _CHECKPOINTS):
            if (self.path / name).exists():
                raise self._refusal(f"holds {name} but no {_CONFIG}; pick another")

    def _read_json(self, name: str) -> dict[str, Any]:
        stored = self._parse(name, (self.path / name).read_bytes(), "format_version")
        if stored["format_version"] > FORMAT_VERSION:
            raise self._refusal(
                f"has format version {stored['format_version']}, and this posjax reads "
                f"up to {FORMAT_VERSION}; upgrade posjax"
            )
        return stored

    def _parse(self, name: str, text: bytes, integer_key: str) -> dict[str, Any]:
        try:
            stored = json.loads(text)
        except ValueError as error:
            raise self._refusal(f"its {name} is damaged ({error})") from error
        if not isinstance(stored, dict) or not isinstance(stored.get(integer_key), int):
            raise self._refusal(f"its {name} has no {integer_key}, so posjax did not write it")
        return stored

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        stored = _without_nan({"format_version": FORMAT_VERSION, **content})
        self.write(name, json.dumps(stored, indent=2).encode() + b"\n")

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"--workdir={self.name}: {reason}")


def write_failure(path: epath.Path, error: Exception) -> RunError:
    cause = "the disk is full" if "No space left" in str(error) else str(error)[:300]
    return RunError(
        f"could not write {path}: {cause}. What was saved before is kept; "
        "the same command resumes from it"
    )


def _without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
