"""The files in a run's folder, and the lock that keeps two runs from sharing it."""

import contextlib
import errno
import json
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence

import filelock

from posjax.config.schema import differences, settings_of
from posjax.errors import describe
from posjax.paths import Path
from posjax.storage import migrations
from posjax.storage.state import Checkpoint
from posjax.storage.store import Damaged, Store, as_stored
from posjax.types import Json

CONFIG, _METRICS, _RESULTS = "config.json", "metrics.jsonl", "results.json"
_CHECKPOINTS, WEIGHTS = "checkpoints", "weights.npz"
_RESULT_KEYS = {"config", "environment", "steps", "parameters", "wall_seconds"}
_DIGEST = "digest"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_logger = logging.getLogger(__name__)


class RunFolder(Store):
    @property
    def checkpoints(self) -> Path:
        return self.path / _CHECKPOINTS

    @contextlib.contextmanager
    def claim(self, config: Json, files: Iterable[str] = ()) -> Iterator[bool]:
        """Locks the folder for this run, and yields whether the run is new.

        Raises InputError if the folder holds a different run, or if another process is using it.

        Args:
            config: the run's config.
            files: the names of any extra files that the run will write. A new run refuses to
                overwrite them.
        """
        # Check the folder before locking it, so that a refused run leaves no lock file behind.
        begun = self._holds(config)
        if not begun and (taken := [name for name in files if self.has(name)]):
            raise self.refusal(
                f"holds a {taken[0]} that posjax would replace; move it, or pick another folder"
            )
        with contextlib.ExitStack() as held:
            if self.is_local:
                self._lock(held)
                begun = self._holds(config)
            if not begun:
                self.write_config(config)
            yield not begun

    def read_config(self) -> Json:
        if not self.has(CONFIG):
            raise self.damage(f"holds no {CONFIG}; must be the folder of a run")
        config = self._read_json(CONFIG)
        del config["format_version"]
        written = config.pop(_DIGEST, None)
        if written not in (None, _digest(config)):
            raise self.damage(f"its {CONFIG} was changed after posjax wrote it")
        try:
            config = migrations.upgraded_config(config)
            settings_of(config)
        except (AttributeError, KeyError, TypeError) as error:
            raise self.damage(f"its {CONFIG} lacks settings ({describe(error)})") from error
        return config

    def write_config(self, config: Json) -> None:
        self._write_json(CONFIG, config | {_DIGEST: _digest(config)})

    def read_results(self) -> Json | None:
        """Returns the contents of `results.json`, or None if the run has not finished."""
        if not self.has(_RESULTS):
            return None
        results = self._read_json(_RESULTS)
        if not isinstance(results.get("metrics"), dict):
            raise self.damage(f"its {_RESULTS} has no metrics")
        try:
            return migrations.upgraded_results(results)
        except (AttributeError, KeyError, TypeError) as error:
            raise self.damage(f"its {_RESULTS} lacks settings ({describe(error)})") from error

    def sound_results(self, config: Json) -> Json | None:
        """Returns the results like `read_results`, but only if they can be trusted.

        If `results.json` is damaged, or belongs to a run with another config, this logs a warning
        and returns None.
        """
        try:
            results = self.read_results()
            if results and (absent := _RESULT_KEYS - results.keys()):
                raise self.damage(f"its {_RESULTS} has no {min(absent)}")
            if results and differences(results["config"], settings_of(config)):
                raise self.damage(f"its {_RESULTS} is of another run")
        except Damaged as damage:
            _logger.warning("%s, so it is not used", damage)
            return None
        return results

    def has_foreign_results(self) -> bool:
        """Returns whether the folder has a `results.json` that is damaged or is not posjax's."""
        try:
            self.read_results()
        except Damaged:
            return True
        return False

    def write_results(self, results: Json | None) -> None:
        if results is None:
            self.remove(_RESULTS)
        else:
            self._write_json(_RESULTS, results)

    def read_history(self) -> list[Json]:
        """Returns the rows of `metrics.jsonl`, up to the first damaged line."""
        lines, rows = self.read(_METRICS).splitlines() if self.has(_METRICS) else [], []
        try:
            for line in filter(bytes.strip, lines):
                rows.append(self._parse(_METRICS, line, "step"))
        except Damaged as damage:
            _logger.warning("%s from line %d on", damage, len(rows) + 1)
        return rows

    def history_until(self, checkpoint: Checkpoint) -> list[Json]:
        """Returns the rows of the history up to a checkpoint.

        They come from the copy in the checkpoint if it has one, and otherwise from `metrics.jsonl`.
        """
        written = [row for row in self.read_history() if row["step"] <= checkpoint.step]
        history = checkpoint.notes.get("history", written)
        last = history[-1]["step"] if history else 0
        if written != history:
            _logger.warning("%s has lost lines, so the checkpoint's copy is used", _METRICS)
        elif "history" not in checkpoint.notes and last < checkpoint.step:
            _logger.warning("%s has lost its lines after step %d", _METRICS, last)
        return history

    def write_history(self, rows: Sequence[Json]) -> None:
        # Rewrite the whole file. Object stores cannot append, and an interrupted append would leave
        # half a line.
        self.write(_METRICS, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def _holds(self, config: Json) -> bool:
        """Returns whether this run has already begun here. Raises InputError if another run has."""
        if CONFIG not in (names := self.names()):
            if stray := names & {_METRICS, _RESULTS, _CHECKPOINTS, WEIGHTS}:
                raise self.damage(f"holds {min(stray)} but no {CONFIG}; pick another")
            return False
        try:
            found = differences(settings_of(self.read_config()), settings_of(config))
        except Damaged as damage:
            raise Damaged(f"{damage}; pick another") from None
        if found:
            raise self.refusal(f"holds another run ({'; '.join(found)}); pick another")
        return True

    def _lock(self, held: contextlib.ExitStack) -> None:
        # Use only an operating-system lock, which ends with its process. filelock's "soft" fallback
        # counts as held for as long as the lock file exists. That file would outlive a killed job,
        # and block a restart on another machine.
        lock = filelock.FileLock(self.path / ".lock", 0, thread_local=False, fallback_to_soft=False)
        try:
            self.path.mkdir()
            held.enter_context(lock)
        except filelock.Timeout:
            raise self.refusal("is in use by another run; wait, or pick another") from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise self._unwritable(error) from error
            _logger.warning("%s cannot be locked, so start no second run in it", self.name)


def _digest(config: Json) -> int:
    """Returns a checksum of the config, by which to detect that `config.json` was edited.

    With edited settings, the stored weights would be loaded into a different model, and would
    silently give different answers.
    """
    content = as_stored(config) | {"format_version": None}
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
