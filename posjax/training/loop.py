"""The training loop. Every host runs it; only the lead touches the run's folder."""

import contextlib
import logging
from collections.abc import Generator

import jax
import numpy as np

from posjax.cluster import hosts
from posjax.cluster.signals import stop_requests
from posjax.errors import Interrupted, RunError, named
from posjax.runs.recorder import Recorder
from posjax.runs.state import TrainState
from posjax.tasks.examples import Splits
from posjax.training.job import Job
from posjax.training.options import Options
from posjax.training.progress import Progress
from posjax.training.scores import final_results
from posjax.training.step import Dispatcher
from posjax.training.trials import end_trial

_logger = logging.getLogger(__name__)


def train(job: Job, data: list[Splits], log: Recorder, options: Options) -> TrainState:
    """Starts or resumes the run, and leaves its history and results in the lead's `log`.

    Raises:
        Interrupted: on SIGTERM or Ctrl-C, once the state is saved, if there is a folder for it.
    """
    with stop_requests(catch=log.workdir is not None) as stop_signal, log:
        step, state, finished = _starting_point(job, log)
        if finished:
            _logger.info("this run has already finished")
            return state
        if step:
            _logger.info("resuming from step %d", step)
        with contextlib.closing(_dispatches(job, data, log, options, step, state)) as dispatches:
            for step, state in dispatches:
                if number := stop_signal():
                    hosts.on_lead(log.save, step, state, True)
                    raise Interrupted(number, step)
        hosts.on_lead(log.save, step, state, True)
        hosts.on_lead(lambda: log.finish(final_results(job, state.params, data)))
        if number := stop_signal():
            raise Interrupted(number, step)
    return state


def _starting_point(job: Job, log: Recorder) -> tuple[int, TrainState, bool]:
    def begin() -> tuple[int, TrainState]:
        checkpoint = log.resume()
        return (0, job.initial_state()) if checkpoint is None else checkpoint[:2]

    start = hosts.on_lead(begin)
    if start is None:  # Not the lead: offer arrays of the right shapes to be filled.
        start = 0, jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), job.state_shapes)
    step, finished = hosts.json_from_lead((start[0], log.results is not None))
    return step, hosts.from_lead(start[1]), finished


def _dispatches(
    job: Job, data: list[Splits], log: Recorder, options: Options, step: int, state: TrainState
) -> Generator[tuple[int, TrainState], None, None]:
    """Trains from `step` to the end, and yields before the first dispatch and after each."""
    total, trial_ends = job.config.recipe.steps, job.config.recipe.trial_ends
    intervals, milestones = (options.log_every, options.checkpoint_every), (*trial_ends, total)
    # The first dispatch is mostly compilation, so it is traced only if it is also the last.
    traced_step = min(_next_stop(step, milestones, intervals) + 1, total)
    dispatcher = Dispatcher(job, data, state, max_steps=min(*intervals, total))

    def record(losses: np.ndarray) -> None:
        log.record(step, _scalars(job, data, log, step, state, losses))
        if step % options.checkpoint_every == 0:
            log.save(step, state)
        progress(log.history[-1])

    yield step, state
    shown = options.progress and hosts.is_lead() and step < total
    with contextlib.closing(Progress(total, step, shown)) as progress:
        while step < total:
            if step in trial_ends:
                dispatcher.load(hosts.from_lead(end_trial(job, data, step, state)))
            stop = _next_stop(step, milestones, intervals)
            traced = options.profile and hosts.is_lead() and step < traced_step <= stop
            with log.trace() if traced else contextlib.nullcontext():
                state, losses = dispatcher.advance(step, stop - step)
            step = stop
            hosts.on_lead(record, losses)
            yield step, state


def _scalars(
    job: Job, data: list[Splits], log: Recorder, step: int, state: TrainState, losses: np.ndarray
) -> dict[str, float]:
    """Of the dispatch that ended at `step`, with losses [steps, seeds], if it was sound."""
    name, validation = job.validate(state, data)
    sound = np.isfinite(np.vstack([losses, validation])).all(axis=0)
    for leaf in jax.tree.leaves(state):
        sound &= ~np.isnan(leaf).reshape(len(sound), -1).any(axis=1)
    if not sound.all():
        log.flush()
        kept = f". The last good checkpoint, of step {log.saved_step}, is kept"
        raise RunError(
            f"the loss of seed {job.config.run.seeds[np.argmin(sound)]} became non-finite by step "
            f"{step}; try less than {named('learning_rate', job.config.recipe.learning_rate)}"
            + kept
            * (log.saved_step is not None)
        )
    loss = np.median(losses.mean(axis=0, dtype=np.float64))
    return {"loss": float(loss), name: float(np.median(validation))}


def _next_stop(step: int, milestones: tuple[int, ...], intervals: tuple[int, ...]) -> int:
    """Dispatches end at fixed steps, so a resumed run logs the same lines as an unbroken one."""
    ahead = [milestone for milestone in milestones if milestone > step]
    return min([*ahead, *(step + interval - step % interval for interval in intervals)])
