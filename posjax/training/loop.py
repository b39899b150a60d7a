"""The training loop. Every host runs it; only the lead touches the run's folder."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from posjax.errors import Interrupted
from posjax.tasks.examples import Splits
from posjax.training import hosts
from posjax.training.config import Options
from posjax.training.experiments.base import Experiment, stack, unstack
from posjax.training.recorder import Recorder
from posjax.training.run_folder import RunFolder
from posjax.training.step import TrainState
from posjax.training.stepper import Stepper

_logger = logging.getLogger(__name__)


def train(
    experiment: Experiment,
    data: list[Splits],
    folder: RunFolder,
    options: Options,
    on_progress: Callable[[Mapping[str, Any]], None] = lambda row: None,
) -> None:
    """Starts or resumes the run in `folder`, and writes its results.

    `on_progress` is called on the lead host with each new line of `metrics.jsonl`.

    Raises:
        Interrupted: on SIGTERM or Ctrl-C, once the state is saved.
    """
    total = experiment.config.steps
    intervals = (options.log_every, options.checkpoint_every)
    milestones = (*experiment.revision_steps, total)
    with hosts.stop_requests() as stop_signal, Recorder(folder, experiment, data, options) as log:
        if hosts.from_lead(np.int32(bool(hosts.on_lead(log.claim)))):
            _logger.info("this run has already finished")
            return
        step, state = _starting_point(experiment, log)
        stepper = Stepper(experiment, data, state, max_steps=min(*intervals, total))
        # The first dispatch is mostly compilation, so it is traced only if it is also the last.
        traced_step = min(_next_stop(step, milestones, intervals) + 1, total)

        while step < total:
            if number := stop_signal():
                hosts.on_lead(log.save_and_wait, step, state)
                raise Interrupted(number, step)
            if step in experiment.revision_steps:
                stepper.load(hosts.from_lead(_revised(experiment, step, state)))
            stop = _next_stop(step, milestones, intervals)
            with _trace(folder, options.profile and step < traced_step <= stop):
                state, losses = stepper.advance(step, stop - step)
            step = stop
            if row := hosts.on_lead(log.record, step, state, losses):
                on_progress(row)
        hosts.on_lead(log.finish, state)


def _starting_point(experiment: Experiment, log: Recorder) -> tuple[int, TrainState]:
    start = hosts.on_lead(log.resume)
    if start is None:  # Not the lead: offer arrays of the right shapes to be filled.
        start = 0, jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), experiment.state_shapes)
    step, state = hosts.from_lead((np.int32(start[0]), start[1]))
    if step:
        _logger.info("resuming from step %d", step)
    return int(step), state


def _revised(experiment: Experiment, step: int, state: TrainState) -> TrainState:
    seeds = enumerate(experiment.config.seeds)
    return stack([experiment.revise(step, seed, unstack(state, index)) for index, seed in seeds])


def _next_stop(step: int, milestones: tuple[int, ...], intervals: tuple[int, ...]) -> int:
    """Dispatches end at fixed steps, so a resumed run logs the same lines as an unbroken one."""
    ahead = [milestone for milestone in milestones if milestone > step]
    return min(*ahead, *(step + interval - step % interval for interval in intervals))


def _trace(folder: RunFolder, wanted: bool) -> contextlib.AbstractContextManager[Any]:
    if wanted and hosts.is_lead():
        return jax.profiler.trace(str(folder.path / "profile"))
    return contextlib.nullcontext()
