"""A run in progress, and what the lead host does for it between dispatches."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from posjax.config.process import Options
from posjax.distributed import hosts
from posjax.errors import RunError, named
from posjax.models.configs import Config
from posjax.storage.config import run_name
from posjax.storage.folder import RunFolder
from posjax.storage.recorder import Recorder
from posjax.tasks.examples import Splits
from posjax.training.job import Job, Member
from posjax.training.scores import final_results
from posjax.training.search import between_stages
from posjax.training.trials import end_trial
from posjax.trees import checksum
from posjax.types import Json
from posjax.version import __version__

Folder = str | os.PathLike[str]


class NamedRunIn(NamedTuple):
    """As a `workdir`: the folder under `parent` that has the run's own name."""

    parent: str


def folder_of(workdir: Folder | NamedRunIn | None, config: Config) -> Folder | None:
    if isinstance(workdir, NamedRunIn):
        return f"{workdir.parent}/{run_name(config.stored)}"
    return workdir


class Run:
    """Every host has one, but only the lead's has a history, results or an error.

    Attributes:
        losses: [steps, seeds] of each dispatch since the last line of the history.
    """

    def __init__(
        self, job: Job, data: list[Splits], workdir: Folder | NamedRunIn | None, options: Options
    ) -> None:
        self.job, self.data, self.options = job, data, options
        self.log = self._recorder(folder_of(workdir, job.config))
        self.step, self.failed = 0, False
        self.state = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), job.state_shapes)
        self.losses: list[np.ndarray] = []
        self.error: Exception | None = None

    @functools.cached_property
    def members(self) -> list[Member]:
        return self.job.members(self.data)

    def shared_facts(self) -> Json:
        """A dataset's path may differ between hosts. The two intervals decide when they meet."""
        return self.job.config.stored | {
            "dataset": None,
            "log_every": self.options.log_every,
            "checkpoint_every": self.options.checkpoint_every,
            "the examples' checksum": checksum(self.data),
            "posjax's version": __version__,
            "JAX's version": jax.__version__,
        }

    @property
    def steps_to_next_line(self) -> int:
        """Lines come at fixed steps, so a resumed run logs the same ones as an unbroken one."""
        intervals = self.options.log_every, self.options.checkpoint_every
        ends = (*self.job.config.recipe.trial_ends, *(leg.end for leg in self.job.legs))
        ahead = [end - self.step for end in ends if end > self.step]
        return min([*ahead, *(interval - self.step % interval for interval in intervals)])

    def resume(self) -> None:
        checkpoint = self.log.resume()
        self.step, self.state = checkpoint[:2] if checkpoint else (0, self.job.initial_state())
        if checkpoint is None and self.state.search:
            self.between_stages()

    def between_stages(self) -> None:
        self.state = between_stages(self.job, self.step, self.state)

    def end_trial(self) -> None:
        self.state = end_trial(self.job, self.data, self.step, self.state)

    def record(self) -> None:
        name, validation = self.job.validate(self.state, self.data)
        losses = np.concatenate(self.losses)
        self._check_finite(np.vstack([losses, validation]))
        by_seed = {"loss": losses.mean(axis=0, dtype=np.float64), name: validation}
        scalars = {key: float(np.median(values)) for key, values in by_seed.items()}
        for end in (min, max) if len(self.data) > 1 else ():
            scalars |= {f"{end.__name__}_{key}": float(end(each)) for key, each in by_seed.items()}
        self.log.record(self.step, scalars)
        if self.step % self.options.checkpoint_every == 0:
            self.log.save(self.step, self.state)

    def save(self) -> None:
        self.log.save(self.step, self.state, True)

    def finish(self) -> None:
        self.save()
        # A search may have stopped early.
        steps = self.log.history[-1]["step"] if self.state.search and self.step else self.step
        self.log.finish(final_results(self.job, self.state.params, self.data, steps))

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.error

    def _check_finite(self, scores: np.ndarray) -> None:
        sound = np.isfinite(scores).all(axis=0)
        for leaf in jax.tree.leaves(self.state._replace(search=None)):  # A candidate may diverge.
            sound &= ~np.isnan(leaf).reshape(len(sound), -1).any(axis=1)
        if not sound.all():
            self.log.flush()
            config, saved = self.job.config, self.log.saved_step
            raise RunError(
                f"the loss of seed {config.run.seeds[np.argmin(sound)]} became non-finite by step "
                f"{self.step}; try less than {named('learning_rate', config.recipe.learning_rate)}"
                + f". The last good checkpoint, of step {saved}, is kept"
                * (saved is not None)
            )

    def _recorder(self, workdir: Folder | None) -> Recorder:
        job, data = self.job, self.data
        fingerprint = job.fingerprint(data)  # Always taken, as it tries out the user's own code.
        if workdir is None:
            return Recorder()
        from posjax.storage.folder_recorder import (  # Orbax is slow to import.
            FolderRecorder,
            Identity,
        )

        run = Identity(
            job.config.stored,
            fingerprint,
            job.model.files,
            job.state_shapes,
            lambda state, row: job.scores_as(state, data, row),
        )
        return FolderRecorder(RunFolder(workdir), run, self.options.tensorboard)


def on_process_zero_for_each(runs: Sequence[Run], action: Callable[[Run], None]) -> list[Run]:
    """A run for which it raises has failed, on every host. Returns those that have not."""
    if not runs:
        return []
    for run in runs if hosts.is_process_zero() else ():
        try:
            action(run)
        except Exception as error:  # Whatever one run meets, the others may still finish.
            run.error = error
            with contextlib.suppress(Exception):  # A save in flight may fail from the same cause.
                run.log.close()
    failures = hosts.json_from_process_zero([run.error is not None for run in runs])
    for run, failed in zip(runs, failures, strict=True):
        run.failed = failed
    return [run for run in runs if not run.failed]
