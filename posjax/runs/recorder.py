"""All that a run writes as it trains. Only the lead host has a recorder at work."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from posjax.runs.checkpoints import Checkpoint, Checkpoints
from posjax.runs.folder import RunFolder
from posjax.runs.state import TrainState
from posjax.runs.store import write_failure
from posjax.types import Json

_HISTORY_FLUSH_SECONDS = 2


class Recorder(contextlib.ExitStack):
    """Keeps `metrics.jsonl`, the checkpoints and TensorBoard in agreement.

    The history is written before each checkpoint and cut back to it on resuming, so no line
    is lost or doubled, however the run ended.
    """

    def __init__(self, folder: RunFolder, tensorboard: bool) -> None:
        super().__init__()
        self.folder = folder
        self.history: list[Json] = []
        self.saved_step: int | None = None
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._wants_tensorboard = tensorboard
        self._tensorboard: Any = None
        self._started = self._flushed = time.monotonic()

    def claim(self, config: Json, files: Mapping[str, bytes]) -> bool:
        """Takes the folder, and says whether its run has already finished."""
        self.enter_context(self.folder.claim(config))
        self.callback(self._checkpoints.close)
        if self.folder.read_results() is not None:
            return True
        for name, content in files.items():
            self.folder.write(name, content)
        return False

    def resume(self, like: TrainState) -> Checkpoint | None:
        checkpoint = self._checkpoints.restore(like, set_aside=True)
        if checkpoint is not None:
            self.saved_step = step = checkpoint.step
            self._started -= checkpoint.wall_seconds
            self.history = [row for row in self.folder.read_history() if row["step"] <= step]
        self.flush()
        if self._wants_tensorboard:
            import tensorboardX

            directory, first = str(self.folder.path / "tensorboard"), (self.saved_step or 0) + 1
            writer = tensorboardX.SummaryWriter(directory, purge_step=first, flush_secs=10)
            self._tensorboard = self.enter_context(writer)
        return checkpoint

    def record(self, step: int, scalars: Mapping[str, float]) -> None:
        self._checkpoints.check()
        self.history.append({"step": step, **scalars})
        if time.monotonic() - self._flushed > _HISTORY_FLUSH_SECONDS:
            self.flush()
        try:
            for name, value in scalars.items() if self._tensorboard else ():
                self._tensorboard.add_scalar(name, value, step)
        except OSError as error:
            raise write_failure(self.folder.path / "tensorboard", error) from error

    def save(self, step: int, state: TrainState, wait: bool = False) -> None:
        if step != self.saved_step:
            self.flush()
            self._checkpoints.save(Checkpoint(step, state, time.monotonic() - self._started))
            self.saved_step = step
        if wait:
            self._checkpoints.close()

    def finish(self, results: Json) -> None:
        seconds = round(time.monotonic() - self._started, 1)
        self.folder.write_results({**results, "wall_seconds": seconds})

    def flush(self) -> None:
        self.folder.write_history(self.history)
        self._flushed = time.monotonic()
