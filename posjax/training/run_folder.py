"""A run's folder: its files, and who may write to it."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import filelock
from etils import epath

from posjax.training.workdir import Workdir

_CONFIG, _METRICS, _RESULTS = "config.json", "metrics.jsonl", "results.json"
_CHECKPOINTS = "checkpoints"


class RunFolder(Workdir):
    @property
    def checkpoints(self) -> epath.Path:
        return self.path / _CHECKPOINTS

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
                raise self._unwritable(error) from error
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

    def _check_vacant_or_same(self, differences: Callable[[dict[str, Any]], list[str]]) -> None:
        if (self.path / _CONFIG).exists():
            if found := differences(self.read_config()):
                raise self._refusal(f"holds another run ({'; '.join(found)}); pick another")
            return
        for name in (_METRICS, _RESULTS, _CHECKPOINTS):
            if (self.path / name).exists():
                raise self._refusal(f"holds {name} but no {_CONFIG}; pick another")
