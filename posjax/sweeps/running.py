"""Trains groups of runs one after another. A run that fails does not stop the others."""

import concurrent.futures
import contextvars
from collections.abc import Callable, Iterable, Sequence

import jax

from posjax.distributed import hosts
from posjax.distributed.signals import stop_requests
from posjax.errors import InputError, Interrupted, RunError
from posjax.models.base import exact_float32
from posjax.paths import side_by_side
from posjax.training.loop import Programs
from posjax.training.run import Run
from posjax.training.train import closing, train, train_together


class Failures:
    """The runs that have failed. Every host knows which they are, and process 0 knows why."""

    def __init__(self) -> None:
        self.errors: dict[Run, Exception | None] = {}

    def attempt(self, action: Callable[[Run], None], run: Run) -> None:
        """Calls `action(run)` on process 0, and records any error instead of raising it.

        This method does not communicate with the other hosts, so any thread may call it. The other
        hosts learn of the failure when they next call `survivors`.
        """
        try:
            if hosts.is_process_zero():
                action(run)
        except Exception as error:
            self.errors.setdefault(run, error)

    def survivors(self, runs: Sequence[Run]) -> list[Run]:
        """Returns the runs that have not failed. Every host must call it."""
        failed = hosts.json_from_process_zero([run in self.errors for run in runs]) if runs else []
        for run, has_failed in zip(runs, failed, strict=True):
            if has_failed:
                self.errors.setdefault(run, None)
        return [run for run in runs if run not in self.errors]

    def for_each(self, runs: Sequence[Run], action: Callable[[Run], None]) -> list[Run]:
        for run in runs:
            self.attempt(action, run)
        return self.survivors(runs)


def train_groups(
    groups: Iterable[tuple[Sequence[Run], Programs]],
    ended: Callable[[Run, Failures], None],
) -> None:
    """Starts or resumes each group's runs, and scores them while the next group trains.

    On every host, the callback `ended` is called for each run, once the run has finished or failed
    and its files are written.

    Raises:
        Interrupted: on SIGTERM or Ctrl-C, once the runs' states are saved.
    """
    failures, open_runs = Failures(), list[Run]()

    def score(runs: Sequence[Run]) -> None:
        with exact_float32():
            for run in runs:
                if run not in failures.errors:
                    failures.attempt(Run.score, run)

    def release(runs: Sequence[Run]) -> None:
        failures.for_each(runs, Run.close)
        for run in runs:
            open_runs.remove(run)
            ended(run, failures)
            failures.errors.pop(run, None)  # Lets a failed run's data be freed.

    with stop_requests(catch=True) as stop_signal, closing(open_runs):
        previous: Sequence[Run] = ()
        for runs, programs in groups:
            if previous and stop_signal():
                break
            open_runs += runs
            with concurrent.futures.ThreadPoolExecutor(1) as scorer:
                scoring = scorer.submit(contextvars.copy_context().run, score, previous)
                with exact_float32():
                    _train_group(_restored(runs, failures), stop_signal, programs, failures)
                scoring.result()
            release(previous)
            previous = runs
        score(previous)
        release(previous)
        if signal := stop_signal():
            raise Interrupted(signal, max((run.step for run in previous), default=0))


def _restored(runs: Sequence[Run], failures: Failures) -> list[Run]:
    """Returns the runs that are still to be trained. Their folders are read in parallel."""
    for run in runs:
        run.compare_folders()
    side_by_side(lambda run: failures.attempt(Run.restore, run), runs)
    restored = failures.survivors(runs)
    for run in restored:
        run.broadcast()
    return [run for run in restored if not run.finished]


def _train_group(
    runs: list[Run], stop_signal: Callable[[], int], programs: Programs, failures: Failures
) -> None:
    if not runs:
        return
    # A search decides for itself what to train next, so runs with a search cannot train together.
    # They take turns, and each uses all the devices.
    for batch in [runs] if runs[0].search is None else [[run] for run in runs]:
        try:
            if batch[0].search is None:
                train_together(batch, stop_signal, programs, failures.for_each)
            else:
                train(batch[0], stop_signal, programs)
        except Exception as error:
            # posjax raises its own errors on every host at once. After any other error the hosts
            # may be out of step, so the sweep cannot continue.
            if jax.process_count() > 1 and not isinstance(error, InputError | RunError):
                raise
            for run in batch:
                failures.errors.setdefault(run, error)
