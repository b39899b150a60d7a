"""The training loop. Every host runs it; only the lead touches the run's folder."""

import contextlib
import logging

import jax
import numpy as np

from posjax.cluster import hosts
from posjax.cluster.signals import stop_requests
from posjax.errors import Interrupted, RunError, named
from posjax.runs.recorder import Recorder
from posjax.runs.state import TrainState
from posjax.runs.trees import unstack
from posjax.tasks.examples import Splits
from posjax.training.job import Job
from posjax.training.options import Options
from posjax.training.progress import Progress
from posjax.training.scores import final_results
from posjax.training.step import Dispatcher
from posjax.training.trials import end_trial

_logger = logging.getLogger(__name__)


def train(job: Job, data: list[Splits], log: Recorder, options: Options) -> None:
    """Starts or resumes the run, and writes its results.

    Raises:
        Interrupted: on SIGTERM or Ctrl-C, once the state is saved.
    """
    total, trial_ends = job.config.recipe.steps, job.config.recipe.trial_ends
    intervals, milestones = (options.log_every, options.checkpoint_every), (*trial_ends, total)

    def record(step: int, state: TrainState, losses: np.ndarray) -> None:
        log.record(step, _scalars(job, data, log, step, state, losses))
        if step % options.checkpoint_every == 0:
            log.save(step, state)
        progress(log.history[-1])

    def finish(state: TrainState) -> None:
        log.save(total, state, wait=True)
        log.finish(final_results(job, state.params, data))

    with stop_requests() as stop_signal, log, contextlib.closing(Progress(total)) as progress:
        finished = hosts.on_lead(log.claim, job.config.stored, job.model.files)
        if hosts.from_lead(np.int32(bool(finished))):
            _logger.info("this run has already finished")
            return
        step, state = _starting_point(job, log)
        dispatcher = Dispatcher(job, data, state, max_steps=min(*intervals, total))
        # The first dispatch is mostly compilation, so it is traced only if it is also the last.
        traced_step = min(_next_stop(step, milestones, intervals) + 1, total)

        while step < total:
            if number := stop_signal():
                hosts.on_lead(log.save, step, state, True)
                raise Interrupted(number, step)
            if step in trial_ends:
                dispatcher.load(hosts.from_lead(end_trial(job, data, step, state)))
            stop = _next_stop(step, milestones, intervals)
            with _trace(log, options.profile and step < traced_step <= stop):
                state, losses = dispatcher.advance(step, stop - step)
            step = stop
            hosts.on_lead(record, step, state, losses)
        hosts.on_lead(finish, state)


def _starting_point(job: Job, log: Recorder) -> tuple[int, TrainState]:
    def begin() -> tuple[int, TrainState]:
        checkpoint = log.resume(job.state_shapes)
        return (0, job.initial_state()) if checkpoint is None else checkpoint[:2]

    start = hosts.on_lead(begin)
    if start is None:  # Not the lead: offer arrays of the right shapes to be filled.
        start = 0, jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), job.state_shapes)
    step, state = hosts.from_lead((np.int32(start[0]), start[1]))
    if step:
        _logger.info("resuming from step %d", step)
    return int(step), state


def _scalars(
    job: Job, data: list[Splits], log: Recorder, step: int, state: TrainState, losses: np.ndarray
) -> dict[str, float]:
    """Of the dispatch that ended at `step`, with losses [steps, seeds], if it was sound."""
    validated = (
        job.objective.validate(unstack(state.params, index), splits.validation)
        for index, splits in enumerate(data)
    )
    (criterion, *_), validation = zip(*validated, strict=True)
    sound = np.isfinite(np.vstack([losses, validation])).all(axis=0)
    for leaf in jax.tree.leaves(state):
        sound &= ~np.isnan(leaf).reshape(len(sound), -1).any(axis=1)
    if not sound.all():
        log.flush()
        kept = f"The last good checkpoint, of step {log.saved_step}, is kept"
        raise RunError(
            f"the loss of seed {job.config.run.seeds[np.argmin(sound)]} became non-finite by step "
            f"{step}; try less than {named('learning_rate', job.config.recipe.learning_rate)}. "
            + ("No checkpoint had been saved yet" if log.saved_step is None else kept)
        )
    return {
        "loss": float(np.median(losses.mean(axis=0, dtype=np.float64))),
        f"validation_{criterion}": float(np.median(validation)),
    }


def _next_stop(step: int, milestones: tuple[int, ...], intervals: tuple[int, ...]) -> int:
    """Dispatches end at fixed steps, so a resumed run logs the same lines as an unbroken one."""
    ahead = [milestone for milestone in milestones if milestone > step]
    return min([*ahead, *(step + interval - step % interval for interval in intervals)])


def _trace(log: Recorder, wanted: bool) -> contextlib.AbstractContextManager[None]:
    if wanted and hosts.is_lead():
        return jax.profiler.trace(str(log.folder.path / "profile"))
    return contextlib.nullcontext()
