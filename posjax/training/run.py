"""A run in progress: its state, its history, and what is written to its folder.

The *history* is the list of logged rows, each with a step number and the losses at that step. It is
stored as `metrics.jsonl`.
"""

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from posjax.config.process import Options
from posjax.config.schema import Config
from posjax.distributed import hosts
from posjax.errors import RunError, named
from posjax.models.base import Model
from posjax.models.objective import Objective
from posjax.models.search import Search, decided_on_process_zero
from posjax.storage.folder import RunFolder
from posjax.storage.state import SearchState, State, TrainState
from posjax.storage.store import as_stored
from posjax.tasks.examples import Splits
from posjax.training.evaluate import final_results, fingerprint, median_validation_score
from posjax.training.step import Replica, Scores, Trainer
from posjax.trees import checksum, from_paths, stacked_shapes
from posjax.types import Json, Params
from posjax.version import __version__

if TYPE_CHECKING:
    from posjax.storage.recorder import Recorder

Folder = str | os.PathLike[str]

_logger = logging.getLogger(__name__)


class Run:
    """A run in progress. Every host has one, but only process 0 keeps the history and the folder.

    `restore`, `record`, `save`, `score` and `close` are therefore called on process 0 alone.

    Attributes:
        search: the search that finds the weights, or None for plain gradient descent.
        data: each seed's training, validation and test examples.
        start: the initial parameters from `init_from`, or None for a random initialisation.
        state: the latest state that was copied from the devices. It is None until training begins.
        finished: whether training is over, either at the last step or because it stopped early.
        training_seeds: the seeds that are being trained now. A search leaves out the seeds for
            which it has finished.
        scores: the losses of the steps since the last row of the history, with an entry for each
            call of the compiled program.
        recorder: writes the run's folder, if it has one.
    """

    def __init__(
        self,
        config: Config,
        objective: Objective,
        search: Search | None,
        data: list[Splits],
        start: Params,
        options: Options,
        workdir: Folder | None,
    ) -> None:
        self.config, self.objective, self.search = config, objective, search
        self.data, self.start, self.options = data, start, options
        self.trainer = Trainer(objective)
        self.seeds = config.run.seeds
        self.training_seeds: Sequence[int] = self.seeds
        self.state: State | None = None
        self.step, self.finished = 0, False
        self.scores: list[Scores] = []
        self.history: list[Json] = []
        self.results: Json | None = None
        self.workdir = None if workdir is None else RunFolder(workdir).name
        self._shapes = stacked_shapes(self.trainer.state_shapes, len(self.seeds))
        self.recorder, self._started = self._open(), time.monotonic()

    @property
    def data_by_seed(self) -> dict[int, Splits]:
        return dict(zip(self.seeds, self.data, strict=True))

    def shared_facts(self) -> Json:
        """Returns the values that must be equal on all hosts.

        The logging and checkpoint intervals are among these values, because they decide at which
        steps the hosts communicate.
        """
        return self.config.values | {
            "dataset": None,  # Its path may differ from host to host.
            "log_every": self.options.log_every,
            "checkpoint_every": self.options.checkpoint_every,
            "the examples' checksum": checksum(self.data),
            "posjax's version": __version__,
            "JAX's version": jax.__version__,
        }

    def compare_folders(self) -> None:
        """Gathers the step of the newest checkpoint on each host's own disk.

        Every host must call this. `restore` then checks that no host is ahead of process 0.
        """
        if self.recorder:
            self.recorder.compare_hosts()

    def restore(self) -> None:
        """Locks the run's folder, and loads its newest checkpoint if it has one."""
        if self.recorder:
            checkpoint, self.results = self.recorder.resume(self.options.tensorboard)
            if checkpoint:
                self.step = checkpoint.notes.get("steps_taken", checkpoint.step)
                self.state, self.finished = checkpoint.state, checkpoint.notes["finished"]
                self._started -= checkpoint.notes["wall_seconds"]
        if self.state is None and self.search is None:
            self.state = self.initial_state()

    def broadcast(self) -> None:
        """Gives every host the step and the state that process 0 has restored."""
        self.step, self.finished, has_state, is_scored = hosts.json_from_process_zero(
            (self.step, self.finished, self.state is not None, self.results is not None)
        )
        if self.search is None:
            self.state = hosts.from_process_zero(self.state, self._shapes)
        elif has_state:
            self.state = decided_on_process_zero(lambda: self.search_state)
        if is_scored:
            _logger.info("this run has already finished")
        elif self.step:
            _logger.info("resuming from step %d", self.step)

    @property
    def search_state(self) -> SearchState:
        if not isinstance(self.state, SearchState):
            raise RunError("the checkpoint holds no search, though the run's settings ask for one")
        return self.state

    def initial_state(self) -> TrainState:
        """Initialises each seed exactly as it would be in a single-seed run."""
        init = self.objective.model.init
        params = (self.start or init(jax.random.key(seed)) for seed in self.seeds)
        return self.trainer.initial_states(params)

    def replicas(self) -> list[Replica]:
        return list(map(self.trainer.replica, self.data, self.seeds))

    def longest_dispatch(self, steps: int) -> int:
        """Returns the most steps that one call of the compiled program will have to take."""
        return min(self.options.log_every, self.options.checkpoint_every, steps)

    def steps_to_next_line(self, last_step: int) -> int:
        """Returns the number of steps until the next row of the history is due.

        Rows are logged at fixed step numbers, so a resumed run logs the same rows as an
        uninterrupted run.
        """
        intervals = self.options.log_every, self.options.checkpoint_every
        return min(last_step - self.step, *(each - self.step % each for each in intervals))

    def add_scores(self, scores: Scores) -> None:
        """Stores the losses from one call of the compiled program, and advances `step` to match."""
        self.step += scores.loss.shape[1]
        self.scores.append(scores)

    @property
    def stops_early(self) -> bool:
        return bool(self.scores[-1].out_of_patience[:, -1].all())

    @property
    def checkpoint_is_due(self) -> bool:
        return self.recorder is not None and self.step % self.options.checkpoint_every == 0

    def trace(self) -> contextlib.AbstractContextManager[None]:
        wanted = self.options.profile and hosts.is_process_zero()
        return self.recorder.trace() if wanted and self.recorder else contextlib.nullcontext()

    def record(self) -> None:
        """Appends a row to the history, with the losses' median and range over the seeds."""
        losses = np.hstack([scores.loss for scores in self.scores])
        validation = self.scores[-1].validation_loss[:, -1]
        self._check_finite(np.isfinite(losses).all(axis=1) & np.isfinite(validation))
        by_seed = {
            "loss": losses.mean(axis=1, dtype=np.float64),
            f"validation_{self.objective.criterion}": validation,
        }
        line = {name: float(np.median(values)) for name, values in by_seed.items()}
        for end in (min, max) if len(self.seeds) > 1 else ():
            line |= {f"{end.__name__}_{name}": float(end(each)) for name, each in by_seed.items()}
        self.history.append({"step": self.step, **line})
        if self.recorder:
            self.recorder.history_grew()

    def save(self) -> None:
        """Starts to write a checkpoint.

        Raises RunError instead if the optimiser's state has a NaN.
        """
        assert self.state is not None
        for leaf in jax.tree.leaves(self.state.parts().get("optimizer")):
            self._check_finite(~np.isnan(leaf).reshape(len(self.seeds), -1).any(axis=1))
        if self.recorder:
            seconds = time.monotonic() - self._started
            self.recorder.save(self.step, self.state, seconds, self.finished)

    def score(self) -> None:
        """Evaluates the trained weights, and starts to write the results in the background.

        It does nothing if the run already has results.
        """
        if self.results is not None:
            return
        assert self.state is not None
        trained = self.trained_models(self.state)
        results = final_results(self.config, self.objective, trained, self.data, self.step)
        if self.search:
            results |= self.search.verdict(self.search_state, self.data_by_seed)
        seconds = round(time.monotonic() - self._started, 1)
        self.results = as_stored(results | {"wall_seconds": seconds})
        if self.recorder:
            self.recorder.finish(self.results)

    def trained_models(self, state: State) -> list[tuple[Model, Params]]:
        """Returns each seed's model and parameters."""
        trained = []
        for index in range(len(self.seeds)):
            weights = state.weights(index)
            if self.search is None:
                model, shapes = self.objective.model, self.trainer.param_shapes
            else:
                model = self.search.model_of(weights)
                shapes = model.param_shapes()
            trained.append((model, from_paths(weights.arrays, shapes)))
        return trained

    def close(self) -> None:
        """Waits for all pending writes, and unlocks the folder."""
        if self.recorder:
            self.recorder.close()

    def _check_finite(self, finite_by_seed: np.ndarray) -> None:
        if finite_by_seed.all():
            return
        seed = self.training_seeds[int(np.argmin(finite_by_seed))]
        learning_rate = named("learning_rate", self.config.recipe.learning_rate)
        message = (
            f"the loss of seed {seed} became non-finite by step {self.step}; "
            f"try less than {learning_rate}"
        )
        if self.recorder and self.recorder.saved_step is not None:
            message += f". The last good checkpoint, of step {self.recorder.saved_step}, is kept"
        raise RunError(message)

    def _open(self) -> "Recorder | None":
        # Computing the fingerprint calls the user's loss and metrics, which exposes their errors
        # before training. So it is computed even if there is no folder to store it in.
        code_fingerprint = fingerprint(self.objective, self.data)
        if self.workdir is None:
            return None
        from posjax.storage.recorder import Identity, Recorder  # Orbax is slow to import.

        def validate(state: State) -> float:
            return median_validation_score(self.objective, self.trained_models(state), self.data)

        files = self.objective.model.all_files
        identity = Identity(self.config.stored, code_fingerprint, files, self._shapes, validate)
        return Recorder(RunFolder(self.workdir), identity, self.history)
