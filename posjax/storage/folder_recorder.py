"""A run's folder as it trains, and its repair when the run is taken up again."""

import contextlib
import json
import logging
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax

from posjax.config.schema import differences, settings_of
from posjax.distributed.agreement import from_all
from posjax.errors import InputError, RunError
from posjax.storage import migrations
from posjax.storage.checkpoints import Checkpoints
from posjax.storage.fingerprints import what_changed
from posjax.storage.folder import CONFIG, RunFolder
from posjax.storage.recorder import Recorder
from posjax.storage.state import Checkpoint, State
from posjax.storage.step_folders import QUARANTINE, StepFolders
from posjax.storage.store import Damaged, writing
from posjax.types import Json, Params

_HISTORY_FLUSH_SECONDS = 2
_logger = logging.getLogger(__name__)


class Identity(NamedTuple):
    """What tells this run from any other."""

    config: Json
    fingerprint: Json  # Of the user's own code, which the config only names.
    files: Mapping[str, bytes]
    shapes: State
    validate: Callable[[Params], float]  # Gives the median score of these seeds' weights.


class FolderRecorder(Recorder):
    """Keeps `metrics.jsonl`, the checkpoints and TensorBoard in agreement.

    A checkpoint carries the config and the history, so all else can be made again from it, and
    no line is lost or doubled however the run ended.
    """

    def __init__(self, folder: RunFolder, run: Identity, tensorboard: bool) -> None:
        super().__init__()
        self.workdir = folder.name
        self._folder, self._run = folder, run
        self._steps = StepFolders(folder)
        self._checkpoints = Checkpoints(self._steps)
        self._newest_by_host: list[tuple[str, int]] = []
        self._wants_tensorboard = tensorboard
        self._tensorboard: Any = None
        self._flushed = time.monotonic()

    def __enter__(self) -> Self:
        """Every host says which step it has, as a local folder may be on one of them alone."""
        if jax.process_count() > 1 and self._folder.is_local:
            newest = -1
            with contextlib.suppress(RunError):  # Only the lead must read it, and it will say so.
                newest = max(self._steps.committed(), default=-1)
            self._newest_by_host = from_all((socket.gethostname(), newest))
        return super().__enter__()

    def resume(self) -> Checkpoint | None:
        """Also takes the folder. It sets `results` if the run has finished and is whole."""
        folder, run = self._folder, self._run
        self._check_no_host_is_ahead()
        self._repair_config()
        self.enter_context(folder.claim(run.config))
        self.callback(self._checkpoints.close)
        checkpoint, damaged = self._checkpoints.newest(
            run.shapes, run.config, self._check_fingerprint
        )
        if checkpoint is not None:
            self.saved_step = checkpoint.step
            self._started -= checkpoint.notes["wall_seconds"]
            self.history = folder.history_until(checkpoint)
            has_custom_task = run.fingerprint["data"] is not None
            if has_custom_task and not migrations.scores_as_logged(
                checkpoint, self.history, run.validate
            ):
                raise self._changed("its task now gives other targets than it was trained on")
        for step in damaged:
            self._steps.set_aside(step)

        results, step = folder.sound_results(run.config), self.saved_step or 0
        if self.saved_step == run.config["recipe"]["steps"]:
            self.results = results
        elif results is not None or damaged:
            lost = run.config["recipe"]["steps"] if results else max(damaged)
            _logger.warning(
                "the weights of step %d are lost, so the run is trained again from step %d",
                lost,
                step,
            )
            if results is not None:  # They are of the lost weights, and all that is left of them.
                folder.write(f"{QUARANTINE}/results.json", json.dumps(results, indent=2).encode())
            folder.write_results(None)
        for name, content in run.files.items():
            folder.write(name, content)
        self.flush()
        if self._wants_tensorboard and self.results is None:
            import tensorboardX

            directory = str(folder.path / "tensorboard")
            writer = tensorboardX.SummaryWriter(directory, purge_step=step + 1, flush_secs=10)
            self._tensorboard = self.enter_context(writer)
        return checkpoint

    def record(self, step: int, scalars: Mapping[str, float]) -> None:
        self._checkpoints.check()
        super().record(step, scalars)
        if time.monotonic() - self._flushed > _HISTORY_FLUSH_SECONDS:
            self.flush()
        with writing(self._folder.path / "tensorboard"):
            for name, value in scalars.items() if self._tensorboard else ():
                self._tensorboard.add_scalar(name, value, step)

    def flush(self) -> None:
        self._folder.write_history(self.history)
        self._flushed = time.monotonic()

    def save(self, step: int, state: State, wait: bool = False) -> None:
        if step != self.saved_step:
            self.flush()
            notes = {
                "wall_seconds": self.seconds,
                "config": self._run.config,
                "fingerprint": self._run.fingerprint,
                "history": list(self.history),
            }
            self._checkpoints.save(Checkpoint(step, state, notes))
            self.saved_step = step
        if wait:
            self._checkpoints.close()

    def trace(self) -> contextlib.AbstractContextManager[None]:
        return jax.profiler.trace(str(self._folder.path / "profile"))

    def finish(self, results: Json) -> None:
        super().finish(results)
        self._folder.write_results(self.results)

    def _check_no_host_is_ahead(self) -> None:
        """A TPU slice may number its hosts anew when it restarts, and so may a scheduler."""
        for host, step in self._newest_by_host:
            lead, its_step = self._newest_by_host[0]
            if step > its_step:
                raise self._folder.refusal(
                    f"holds step {step} on {host} but not on {lead}, which is process 0 this "
                    "time; copy the folder there, or to a bucket or a disk that all hosts share"
                )

    def _repair_config(self) -> None:
        """Writes the config again, if a checkpoint shows that the folder is this run's."""
        run = self._run
        try:
            self._folder.read_config()
        except Damaged:
            checkpoint, _ = self._checkpoints.newest(
                run.shapes, run.config, self._check_fingerprint
            )
            if checkpoint and "config" in checkpoint.notes:
                _logger.warning("%s was missing or damaged, so it is written again", CONFIG)
                self._folder.write_config(run.config)

    def _check_fingerprint(self, notes: Json) -> None:
        config = self._run.config
        if differences(settings_of(notes.get("config", config)), settings_of(config)):
            raise self._folder.refusal("holds the checkpoints of another run; pick another")
        here = self._run.fingerprint
        if change := what_changed(notes.get("fingerprint", here), here):
            raise self._changed(change)

    def _changed(self, change: str) -> InputError:
        return self._folder.refusal(f"holds this run, but {change}; undo that, or pick another")
