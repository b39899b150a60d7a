"""The training loop. Every host runs it; only the lead touches the runs' folders."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Generator, Iterator, Sequence

import jax
import numpy as np

from posjax.distributed import hosts
from posjax.distributed.devices import joined
from posjax.distributed.signals import stop_requests
from posjax.errors import Interrupted
from posjax.training.job import Leg
from posjax.training.progress import Progress
from posjax.training.run import Run, on_process_zero_for_each
from posjax.training.search import is_exact
from posjax.training.step import Dispatcher, Programs
from posjax.trees import unstack
from posjax.types import Array

_logger = logging.getLogger(__name__)


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """What runs are opened and trained in, whatever the caller has set."""
    with jax.enable_x64(False), jax.default_matmul_precision("highest"):
        yield


def train(runs: Sequence[Run], programs: Programs | None = None) -> None:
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
        with contextlib.closing(
            _dispatches(runs, {} if programs is None else programs)
        ) as dispatches:
            for _ in dispatches:
                if number := stop_signal():
                    for run in (run for run in runs if not run.failed):
                        hosts.on_process_zero(run.save)
                    raise Interrupted(number, min(run.step for run in runs))
        on_process_zero_for_each([run for run in runs if not run.failed], Run.finish)
        if number := stop_signal():
            raise Interrupted(number, max(run.step for run in runs))


def _unfinished(runs: Sequence[Run]) -> list[Run]:
    """Gives each run its step and its state, on every host."""
    runs, unfinished = on_process_zero_for_each(runs, Run.resume), []
    places = hosts.json_from_process_zero([(run.step, run.log.results is not None) for run in runs])
    for run, (step, finished) in zip(runs, places, strict=True):
        run.step, run.state = step, hosts.from_process_zero(run.state)
        if finished:
            _logger.info("this run has already finished")
        else:
            unfinished.append(run)
    for step in sorted({run.step for run in unfinished} - {0}):
        _logger.info("resuming from step %d", step)
    return unfinished


def _dispatches(runs: Sequence[Run], programs: Programs) -> Generator[None, None, None]:
    """Trains each run from its own step to the end. Yields before each dispatch, and at the end."""
    job, first = runs[0].job, min(run.step for run in runs)
    total = job.config.recipe.steps
    shown = runs[0].options.progress and hosts.is_process_zero() and first < total
    with contextlib.closing(Progress(total, first, shown)) as progress:
        for leg in job.legs:
            unfinished = [run for run in runs if not (run.failed or is_exact(run.state))]
            if on_it := [run for run in unfinished if run.step < leg.end]:
                yield from _along(leg, on_it, programs, progress)
    for run in (run for run in runs if is_exact(run.state)):
        run.step = total
    yield


def _along(leg: Leg, runs: Sequence[Run], programs: Programs, progress: Progress) -> Iterator[None]:
    """A run that has reached its end or failed keeps its place on the devices, but is not read."""
    options, trial_ends = runs[0].options, leg.job.config.recipe.trial_ends
    seeds = [len(run.data) for run in runs]
    ends = zip(runs, itertools.accumulate(seeds), strict=True)
    places: dict[Run, Array] = {run: slice(end - len(run.data), end) for run, end in ends}
    dispatcher = Dispatcher(
        leg.job,
        [member for run in runs for member in run.members],
        joined([leg.part_of(run.state) for run in runs]),
        max_steps=min(options.log_every, options.checkpoint_every, leg.end - leg.first),
        programs=programs.setdefault(leg.first, {}),
    )
    # The first dispatch is mostly compilation, so it is traced only if it is also the last.
    first = min(run.step for run in runs)
    traced_step = min(first + min(run.steps_to_next_line for run in runs) + 1, leg.end)
    while going := [run for run in runs if run.step < leg.end and not run.failed]:
        yield
        if _change_states([run for run in going if run.step in trial_ends], Run.end_trial):
            dispatcher.load(joined([run.state for run in runs]))
        last = min(going, key=lambda run: run.step)
        count = min(run.steps_to_next_line for run in going)
        traced = (
            options.profile and hosts.is_process_zero() and 0 < traced_step - last.step <= count
        )
        with last.log.trace() if traced else contextlib.nullcontext():
            steps = np.repeat([run.step - leg.first for run in runs], seeds)
            state, losses = dispatcher.advance(steps, count)

        due = [run for run in going if run.steps_to_next_line == count]
        for run in going:
            run.step += count
            run.state = leg.put_into(run.state, unstack(state, places[run]))
            run.losses.append(losses[:, places[run]])
        _change_states([r for r in due if leg.stage and r.step == leg.end], Run.between_stages)
        if last in on_process_zero_for_each([run for run in due if not run.failed], Run.record):
            for row in last.log.history[-1:]:  # Only the lead has any.
                progress(row)
        for run in due:
            run.losses.clear()


def _change_states(runs: Sequence[Run], change: Callable[[Run], None]) -> bool:
    """On the lead, and from there on every host. Returns whether there were any to change."""
    for run in on_process_zero_for_each(runs, change):
        run.state = hosts.from_process_zero(run.state)
    return bool(runs)
