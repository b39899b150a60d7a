"""The training loop. Every host runs it, and only process 0 touches the runs' folders."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

from posjax.distributed import hosts
from posjax.distributed.devices import Placement
from posjax.errors import Interrupted
from posjax.storage.state import TrainState
from posjax.training.dispatch import Dispatcher, Program
from posjax.training.progress import Progress
from posjax.training.run import Run
from posjax.trees import unstack

# A cache of compiled training programs, which later runs of the same shape reuse. The outer key
# identifies one descent of a search, and is None for plain training.
Programs = collections.defaultdict[Hashable, dict[Placement, Program]]
# A function `for_each(runs, action)`. It calls `action(run)` for each run on process 0, and returns
# the runs for which the action did not fail.
ForEach = Callable[[Sequence[Run], Callable[[Run], None]], list[Run]]


def raise_on_failure(runs: Sequence[Run], action: Callable[[Run], None]) -> list[Run]:
    """The default `ForEach`: an error on process 0 is raised on every host."""
    for run in runs:
        hosts.on_process_zero(action, run)
    return list(runs)


@dataclasses.dataclass(frozen=True)
class TrainingLoop:
    """Takes training steps, logs them and writes checkpoints.

    It trains either one run, or several runs that can share a compiled program.

    Attributes:
        stop_signal: returns the number of a signal that any host has received, or 0.
        for_each: applies an action, such as logging or saving, to each run. It decides whether a
            failure in one run stops all of them or only that run.
    """

    stop_signal: Callable[[], int]
    progress: Progress
    programs: Programs
    for_each: ForEach

    def advance(
        self,
        runs: Sequence[Run],
        dispatcher: Dispatcher,
        last_step: int,
        keep: Callable[[Run, TrainState], None],
    ) -> Iterator[tuple[Run, TrainState]]:
        """Trains the runs, and yields each run with its final state as soon as that run ends.

        A run ends when it reaches `last_step`, or when early stopping stops it. Its replicas go on
        taking steps on the devices until the other runs end too, but those steps are ignored. The
        caller is responsible for writing each run's final checkpoint.

        Args:
            runs: the runs whose replicas the dispatcher holds, in the same order.
            dispatcher: takes the steps.
            last_step: the step at which to stop.
            keep: called with a run and the state just copied from the devices. It must store that
                state in the run, so that `Run.save` can write it.

        Raises:
            Interrupted: if SIGTERM or SIGINT arrives. A checkpoint of each unfinished run is then
                being written in the background.
        """
        counts = [len(run.training_seeds) for run in runs]
        ends = itertools.accumulate(counts)
        places = {run: slice(end - n, end) for run, n, end in zip(runs, counts, ends, strict=True)}

        def states_of(chosen: Sequence[Run]) -> dict[Run, TrainState]:
            state = dispatcher.collect() if chosen else None
            return {run: unstack(state, places[run]) for run in chosen}

        def save(states: dict[Run, TrainState]) -> list[Run]:
            for run, state in states.items():
                keep(run, state)
            return self.for_each(list(states), Run.save)

        active, index = list(runs), 0
        while active:
            slowest = min(active, key=lambda run: run.step)
            if signal := self.stop_signal():
                save(states_of(active))
                raise Interrupted(signal, slowest.step)

            count = min(run.steps_to_next_line(last_step) for run in active)
            due = [run for run in active if run.steps_to_next_line(last_step) == count]
            # The profiler traces the second dispatch, because the first spends most of its time
            # compiling. If the whole run is a single dispatch, that dispatch is traced instead.
            traced = index == 1 or (index == 0 and slowest.step + count == last_step)
            with slowest.trace() if traced else contextlib.nullcontext():
                first_steps = [run.step for run in runs for _ in run.training_seeds]
                scores = dispatcher.advance(first_steps, count)
            for run in active:
                run.add_scores(unstack(scores, places[run]))

            logged = self.for_each(due, Run.record)
            if slowest in logged and hosts.is_process_zero():
                self.progress(slowest.history[-1])
            ended = [run for run in logged if run.step == last_step or run.stops_early]
            for run in logged:
                run.scores.clear()
            states = states_of([run for run in logged if run in ended or run.checkpoint_is_due])
            for run in ended:
                yield run, states.pop(run)
            saved = save(states)
            healthy = {*saved, *(run for run in logged if run not in states)} - {*ended}
            active, index = [run for run in active if run in healthy or run not in due], index + 1
