"""Trains a run that has been prepared and restored. `fit` and sweeps both use these functions."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence

from posjax.config.symmetry import SymmetrySettings
from posjax.distributed import hosts
from posjax.distributed.devices import joined
from posjax.errors import Interrupted, named
from posjax.storage.state import TrainState
from posjax.training.dispatch import Dispatcher
from posjax.training.loop import ForEach, Programs, TrainingLoop, raise_on_failure
from posjax.training.progress import Progress
from posjax.training.restarts import descend
from posjax.training.run import Run


def train(run: Run, stop_signal: Callable[[], int], programs: Programs | None = None) -> None:
    """Trains an unfinished run to its end, and starts to write its last checkpoint."""
    if run.search is None:
        train_together([run], stop_signal, programs)
        return
    with _loop_for([run], stop_signal, programs, raise_on_failure) as loop:
        resumed = run.search_state if run.state else None
        run.state = run.search.run(resumed, run.data_by_seed, functools.partial(descend, run, loop))
    run.finished = True
    hosts.on_process_zero(run.save)


def train_together(
    runs: Sequence[Run],
    stop_signal: Callable[[], int],
    programs: Programs | None = None,
    for_each: ForEach = raise_on_failure,
) -> None:
    """Trains several runs at once in one compiled program. None of them may have a search."""
    trainer = runs[0].trainer
    steps = trainer.objective.recipe.steps

    def finish(run: Run) -> None:
        run.finished = True
        for_each([run], Run.save)

    def keep(run: Run, state: TrainState) -> None:
        run.state = state

    if not steps:
        for run in runs:
            finish(run)
        return
    with _loop_for(runs, stop_signal, programs, for_each) as loop:
        dispatcher = Dispatcher(
            trainer,
            [replica for run in runs for replica in run.replicas()],
            joined([run.state for run in runs]),
            runs[0].longest_dispatch(steps),
            programs=loop.programs[None],
        )
        for run, state in loop.advance(runs, dispatcher, steps, keep):
            keep(run, state._replace(params=trainer.final_params(state)))
            finish(run)


@contextlib.contextmanager
def closing(runs: Sequence[Run]) -> Iterator[None]:
    """On exit, waits for the runs' pending writes and unlocks their folders.

    If a write fails after an interruption, its error is raised instead of `Interrupted`, whose
    message would wrongly say that the run is saved.
    """
    try:
        yield
    except Interrupted:
        raise_on_failure(runs, Run.close)
        raise
    else:
        raise_on_failure(runs, Run.close)
    finally:
        # After any other error the hosts may be out of sync, so each closes its runs without
        # waiting for the others.
        for run in runs:
            with contextlib.suppress(Exception):
                run.close()


@contextlib.contextmanager
def _loop_for(
    runs: Sequence[Run],
    stop_signal: Callable[[], int],
    programs: Programs | None,
    for_each: ForEach,
) -> Iterator[TrainingLoop]:
    config, first_step = runs[0].config, min(run.step for run in runs)
    shown = runs[0].options.progress and hosts.is_process_zero() and config.recipe.steps > 0
    laws = str(SymmetrySettings.of(config.values).built_in)
    if shown and laws and len(runs) == 1:  # Runs that train together may differ in their tasks.
        off = named("symmetries", False)
        print(f"the task has {laws}, so the model has too; {off} turns that off", file=sys.stderr)
    programs = collections.defaultdict(dict) if programs is None else programs
    with contextlib.closing(Progress(config.recipe.steps, first_step, shown)) as progress:
        yield TrainingLoop(stop_signal, progress, programs, for_each)
