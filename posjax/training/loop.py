"""The training loop. Every host runs it; only the lead touches the runs' folders."""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator, Sequence

import jax
import numpy as np

from posjax.cluster import hosts
from posjax.cluster.devices import Layout, joined
from posjax.cluster.signals import stop_requests
from posjax.errors import Interrupted
from posjax.runs.trees import unstack
from posjax.training.progress import Progress
from posjax.training.run import Run, on_lead_for_each
from posjax.training.step import Dispatch, Dispatcher
from posjax.types import Array

_logger = logging.getLogger(__name__)


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """What runs are opened and trained in, whatever the caller has set."""
    with jax.enable_x64(False), jax.default_matmul_precision("highest"):
        yield


def train(runs: Sequence[Run], programs: dict[Layout, Dispatch] | None = None) -> None:
    """Starts or resumes runs of one shape together. One that fails is marked, and the rest go on.

    Raises:
        Interrupted: on SIGTERM or Ctrl-C, once the states are saved, if there are folders for them.
    """
    catch = runs[0].log.workdir is not None
    with stop_requests(catch) as stop_signal, contextlib.ExitStack() as logs:
        for run in runs:
            logs.enter_context(run.log)
        if not (runs := _unfinished(runs)):
            return
        with contextlib.closing(_dispatches(runs, programs)) as dispatches:
            for _ in dispatches:
                if number := stop_signal():
                    for run in (run for run in runs if not run.failed):
                        hosts.on_lead(run.save)
                    raise Interrupted(number, min(run.step for run in runs))
        on_lead_for_each([run for run in runs if not run.failed], Run.finish)
        if number := stop_signal():
            raise Interrupted(number, max(run.step for run in runs))


def _unfinished(runs: Sequence[Run]) -> list[Run]:
    """Gives each run its step and its state, on every host."""
    runs, unfinished = on_lead_for_each(runs, Run.resume), []
    places = hosts.json_from_lead([(run.step, run.log.results is not None) for run in runs])
    for run, (step, finished) in zip(runs, places, strict=True):
        run.step, run.state = step, hosts.from_lead(run.state)
        if finished:
            _logger.info("this run has already finished")
        else:
            unfinished.append(run)
    for step in sorted({run.step for run in unfinished} - {0}):
        _logger.info("resuming from step %d", step)
    return unfinished


def _dispatches(
    runs: Sequence[Run], programs: dict[Layout, Dispatch] | None
) -> Generator[None, None, None]:
    """Trains each run from its own step to the end. Yields before each dispatch, and at the end.

    A run that has ended or failed keeps its place on the devices, which is no longer read.
    """
    job, options = runs[0].job, runs[0].options
    total, seeds = job.config.recipe.steps, [len(run.data) for run in runs]
    ends = zip(runs, itertools.accumulate(seeds), strict=True)
    places: dict[Run, Array] = {run: slice(end - len(run.data), end) for run, end in ends}
    dispatcher = Dispatcher(
        job,
        [member for run in runs for member in run.members],
        joined([run.state for run in runs]),
        max_steps=min(options.log_every, options.checkpoint_every, total),
        programs=programs,
    )
    yield
    first = min(run.step for run in runs)
    shown = options.progress and hosts.is_lead() and first < total
    # The first dispatch is mostly compilation, so it is traced only if it is also the last.
    traced_step = min(first + min(run.steps_to_next_line for run in runs) + 1, total)
    with contextlib.closing(Progress(total, first, shown)) as progress:
        while going := [run for run in runs if run.step < total and not run.failed]:
            if between_trials := [run for run in going if run.step in job.config.recipe.trial_ends]:
                for run in on_lead_for_each(between_trials, Run.end_trial):
                    run.state = hosts.from_lead(run.state)
                dispatcher.load(joined([run.state for run in runs]))
            last = min(going, key=lambda run: run.step)
            count = min(run.steps_to_next_line for run in going)
            traced = options.profile and hosts.is_lead() and 0 < traced_step - last.step <= count
            with last.log.trace() if traced else contextlib.nullcontext():
                steps = np.repeat([run.step for run in runs], seeds)
                state, losses = dispatcher.advance(steps, count)

            due = [run for run in going if run.steps_to_next_line == count and not run.failed]
            for run in going:
                run.step += count
                run.state = unstack(state, places[run])
                run.losses.append(losses[:, places[run]])
            if last in on_lead_for_each(due, Run.record) and shown:
                progress(last.log.history[-1])
            for run in due:
                run.losses.clear()
            yield
