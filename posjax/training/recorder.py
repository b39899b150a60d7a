"""All that a run writes as it trains. Only the lead host has a recorder at work."""

import contextlib
import dataclasses
import time
from typing import Any

import jax
import numpy as np

from posjax.errors import RunError
from posjax.tasks.examples import Splits
from posjax.training.checkpoints import Checkpoint, Checkpoints
from posjax.training.config import Config, Options
from posjax.training.experiments.base import Experiment, unstack
from posjax.training.results import final_results
from posjax.training.run_folder import RunFolder
from posjax.training.step import TrainState
from posjax.training.workdir import write_failure

_HISTORY_FLUSH_SECONDS = 2


class Recorder(contextlib.ExitStack):
    """Keeps `metrics.jsonl`, the checkpoints and TensorBoard in agreement.

    The history is written before each checkpoint and cut back to it on resuming, so no line
    is lost or doubled, however the run ended.
    """

    def __init__(
        self, folder: RunFolder, experiment: Experiment, data: list[Splits], options: Options
    ) -> None:
        super().__init__()
        self._folder = folder
        self._experiment = experiment
        self._data = data
        self._options = options
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._history: list[dict[str, Any]] = []
        self._saved_step: int | None = None
        self._tensorboard: Any = None
        self._started = self._flushed = time.monotonic()

    def claim(self) -> bool:
        """Takes the folder, and says whether its run has already finished."""
        config = self._experiment.config
        self.enter_context(
            self._folder.claim(
                dataclasses.asdict(config),
                lambda stored: config.differences(Config.from_json(stored)),
            )
        )
        self.callback(self._checkpoints.close)
        if self._folder.read_results() is not None:
            return True
        for name, content in self._experiment.files.items():
            self._folder.write(name, content)
        return False

    def resume(self) -> tuple[int, TrainState]:
        """The step and the state to go on from."""
        shapes = self._experiment.state_shapes
        checkpoint = self._checkpoints.restore(shapes._asdict(), set_aside=True)
        if checkpoint is None:
            step, state = 0, self._experiment.initial_state()
        else:
            step, state = checkpoint.step, TrainState(**checkpoint.trees)
            self._saved_step = step
            self._started -= checkpoint.wall_seconds
            self._history = [row for row in self._folder.read_history() if row["step"] <= step]
        self._flush_history()
        if self._options.tensorboard:
            import tensorboardX

            directory = str(self._folder.path / "tensorboard")
            writer = tensorboardX.SummaryWriter(directory, purge_step=step + 1, flush_secs=10)
            self._tensorboard = self.enter_context(writer)
        return step, state

    def record(self, step: int, state: TrainState, losses: np.ndarray) -> dict[str, Any]:
        """Logs the dispatch that ended at `step`, with losses [steps, seeds], if it was sound."""
        self._checkpoints.check()
        validation = [
            self._experiment.validation_loss(unstack(state.params, index), splits.validation)
            for index, splits in enumerate(self._data)
        ]
        self._check_finite(step, state, np.vstack([losses, validation]))
        scalars = {
            "loss": float(np.median(losses.mean(axis=0, dtype=np.float64))),
            f"validation_{self._experiment.criterion}": float(np.median(validation)),
        }
        self._history.append({"step": step, **scalars})
        if time.monotonic() - self._flushed > _HISTORY_FLUSH_SECONDS:
            self._flush_history()
        if self._tensorboard is not None:
            try:
                for name, value in scalars.items():
                    self._tensorboard.add_scalar(name, value, step)
            except OSError as error:
                raise write_failure(self._folder.path / "tensorboard", error) from error
        if step % self._options.checkpoint_every == 0:
            self._save(step, state)
        return self._history[-1]

    def save_and_wait(self, step: int, state: TrainState) -> None:
        self._save(step, state)
        self._checkpoints.close()

    def finish(self, state: TrainState) -> None:
        self.save_and_wait(self._experiment.config.steps, state)
        results = final_results(self._experiment, state.params, self._data)
        self._folder.write_results({**results, "wall_seconds": round(self._wall_seconds(), 1)})

    def _check_finite(self, step: int, state: TrainState, losses: np.ndarray) -> None:
        sound = np.isfinite(losses).all(axis=0)
        for leaf in jax.tree.leaves(state):
            sound &= ~np.isnan(leaf).reshape(len(sound), -1).any(axis=1)
        if sound.all():
            return
        self._flush_history()
        config = self._experiment.config
        kept = f"The last good checkpoint, of step {self._saved_step}, is kept"
        raise RunError(
            f"the loss of seed {config.seeds[np.argmin(sound)]} became non-finite by step {step}; "
            f"try less than --learning_rate={config.learning_rate:g}. "
            + ("No checkpoint had been saved yet" if self._saved_step is None else kept)
        )

    def _save(self, step: int, state: TrainState) -> None:
        if step != self._saved_step:
            self._flush_history()
            self._checkpoints.save(Checkpoint(step, state._asdict(), self._wall_seconds()))
            self._saved_step = step

    def _flush_history(self) -> None:
        self._folder.write_history(self._history)
        self._flushed = time.monotonic()

    def _wall_seconds(self) -> float:
        return time.monotonic() - self._started
