"""A run's folder: its files, and who may write to it."""

import contextlib
import json
from collections.abc import Iterator, Sequence

import filelock
from etils import epath

from posjax.runs.config import differences
from posjax.runs.store import Store
from posjax.types import Json

_CONFIG, _METRICS, _RESULTS = "config.json", "metrics.jsonl", "results.json"
_CHECKPOINTS, WEIGHTS = "checkpoints", "weights.npz"


class RunFolder(Store):
    @property
    def checkpoints(self) -> epath.Path:
        return self.path / _CHECKPOINTS

    @contextlib.contextmanager
    def claim(self, config: Json) -> Iterator[None]:
        """Holds the folder for writing, unless it has another run or another writer."""
        self._check_vacant_or_same(config)  # Before the lock, which leaves a file.
        with contextlib.ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if self.is_local:
                    held.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise self.refusal("is in use by another run; wait, or pick another") from None
            except OSError as error:
                raise self._unwritable(error) from error
            self._check_vacant_or_same(config)
            if not (self.path / _CONFIG).exists():
                self._write_json(_CONFIG, config)
            yield

    def read_config(self) -> Json:
        if not (self.path / _CONFIG).exists():
            raise self.refusal(f"holds no {_CONFIG}; must be the folder of a run")
        config = self._read_json(_CONFIG)
        del config["format_version"]
        return config

    def read_results(self) -> Json | None:
        """None until the run has finished."""
        return self._read_json(_RESULTS) if (self.path / _RESULTS).exists() else None

    def write_results(self, results: Json) -> None:
        self._write_json(_RESULTS, results)

    def read_history(self) -> list[Json]:
        if not (self.path / _METRICS).exists():
            return []
        lines = (self.path / _METRICS).read_bytes().splitlines()
        return [self._parse(_METRICS, line, "step") for line in lines if line.strip()]

    def write_history(self, rows: Sequence[Json]) -> None:
        # Object stores cannot append, and a killed append would leave half a line.
        self.write(_METRICS, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def _check_vacant_or_same(self, config: Json) -> None:
        if (self.path / _CONFIG).exists():
            if found := differences(self.read_config(), config):
                raise self.refusal(f"holds another run ({'; '.join(found)}); pick another")
            return
        for name in (_METRICS, _RESULTS, _CHECKPOINTS, WEIGHTS):
            if (self.path / name).exists():
                raise self.refusal(f"holds {name} but no {_CONFIG}; pick another")
