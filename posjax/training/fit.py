"""Training in one call."""

import collections
import concurrent.futures
import contextlib
import contextvars
import logging
import sys
from collections.abc import Callable, Iterable, Sequence

import jax

from posjax.config.process import options_and_choices
from posjax.config.schema import Config
from posjax.config.symmetry import SymmetrySettings
from posjax.distributed import hosts
from posjax.distributed.agreement import check_agreement
from posjax.distributed.signals import stop_requests
from posjax.errors import Interrupted, named
from posjax.layers.dense import AttentionLike
from posjax.libraries import quiet_libraries
from posjax.models.base import exact_float32
from posjax.predictor import Predictor
from posjax.storage.paths import side_by_side
from posjax.storage.saved import Origin
from posjax.training.loop import Loop, Programs
from posjax.training.progress import Progress
from posjax.training.resolve import InitFrom, Request, TaskLike
from posjax.training.run import Folder, Run, for_each
from posjax.training.setup import NamedRunIn, prepare
from posjax.trees import unstack
from posjax.types import Module

_logger = logging.getLogger(__name__)


class _Unless(str):
    """A default that `init_from` may replace."""


_POSITIONAL = _Unless("positional")


def fit(
    task: TaskLike = None,
    *,
    model: str | Module = _POSITIONAL,
    attention: AttentionLike | None = None,
    preset: str | None = None,
    workdir: Folder | NamedRunIn | None = None,
    init_from: InitFrom = None,
    **settings: object,
) -> Predictor:
    """Trains a model, scores it, and returns it as a function.

    It uses all of JAX's devices, and leaves your logging, signal handlers and JAX settings as they
    were. Bad input raises ValueError before any training, and a run that fails RuntimeError.

    Args:
        task: a built-in task's name, a function of one list, a pair of arrays `(x, y)`, or a
            `Task`. It may be left out with `dataset`, or with an `init_from` of a built-in task.
        model: "positional", a baseline such as "standard", "looped" for lists of any length, or
            your own Linen or NNX module. That is called as `module(x)` on a float32 batch of the
            inputs. If its `__call__` has `lengths`, `deterministic` or `train`, it is given them.
        attention: your own attention layer, to use in each block of the model, which otherwise
            stays the same, as does the recipe. Give a Linen class that is built and called as
            `PositionalAttention` is, or a `functools.partial` of one that sets its fields.
        preset: the recipe, "quick", "fast" or "paper", that gives every setting its default. It
            is "quick" for the positional model on lists and arrays, and otherwise "fast". A keyword
            changes only its own setting.
        workdir: a folder, local or `gs://`, for checkpoints and results. The same call then
            resumes the run, and Ctrl-C or SIGTERM saves it before raising KeyboardInterrupt.
        init_from: a predictor, or a run's folder, whose weights to start from. Its model, sizes
            and length become the defaults.
        **settings: any of `posjax run`'s flags, such as `n=16`, `steps=2000` or `progress=False`,
            except those that set up devices and hosts.

    Example:
        >>> predictor = fit(lambda x: x[::-1], n=3, num_layers=2, steps=500, progress=False)
        >>> predictor([0.3, -0.2, 0.9]).round(1).astype(str).tolist()
        ['0.9', '-0.2', '0.3']
    """
    options, choices = options_and_choices(settings, workdir)
    choices |= {"task": task, "preset": preset} | ({} if model is _POSITIONAL else {"model": model})
    choices |= {} if attention is None else {"attention": attention}
    with quiet_libraries(), jax.set_mesh(None):  # The step makes its own mesh, of every device.
        run = prepare(Request.of(choices, options, init_from), options, workdir)
        check_agreement(run.shared_facts)
        complete([([run], collections.defaultdict(dict))], _raise_error, workdir is not None)
        history, results = hosts.json_from_process_zero((run.history, run.results))
        origin = Origin(run.config.stored, history, run.config.run.seed, results, run.workdir)
        return Predictor(run.objective.model, unstack(run.state.params, 0), origin)


def complete(
    groups: Iterable[tuple[Sequence[Run], Programs]],
    ended: Callable[[Run], None],
    has_folders: bool = True,
) -> None:
    """Starts or resumes each group's runs together, and scores them while the next group trains.

    A run may fail alone. Each goes to `ended`, on every host, once all of it is written.

    Raises:
        Interrupted: on SIGTERM or Ctrl-C, once the states are saved, if there are folders for them.
    """
    held: list[Run] = []

    def release(runs: Sequence[Run]) -> None:
        for_each(runs, Run.close)
        for run in runs:
            held.remove(run)
            ended(run)

    def abandon() -> None:
        for run in held:
            run.attempt(Run.close)

    with stop_requests(has_folders) as stop_signal, contextlib.ExitStack() as cleanup:
        cleanup.callback(abandon)
        trained: Sequence[Run] = ()
        for runs, programs in groups:
            if trained and stop_signal():
                break
            held += runs
            with concurrent.futures.ThreadPoolExecutor(1) as scorer:
                scoring = scorer.submit(contextvars.copy_context().run, _score, trained)
                _train(runs, programs, stop_signal)
                scoring.result()
            release(trained)
            trained = runs
        _score(trained)
        release(trained)
        if signal := stop_signal():
            raise Interrupted(signal, max((run.step for run in trained), default=0))


def _train(runs: Sequence[Run], programs: Programs, stop_signal: Callable[[], int]) -> None:
    """Returns with each run's last checkpoint on its way."""
    try:
        with exact_float32():
            if not (runs := _resumed(runs)):
                return
            first, steps = min(run.step for run in runs), runs[0].config.recipe.steps
            shown = runs[0].options.progress and hosts.is_process_zero() and first < steps
            if shown and len(runs) == 1:  # The tasks of a group may differ.
                _tell_symmetries(runs[0].config)
            with contextlib.closing(Progress(steps, first, shown)) as progress:
                runs[0].method.train(runs, Loop(stop_signal, progress, programs))
    except Interrupted:
        going = [run for run in runs if not run.failed]
        for_each(going, Run.save)
        for_each(going, Run.close)
        for run in going:
            _raise_error(run)
        raise
    except Exception as error:
        if jax.process_count() > 1:  # The hosts may no longer be in step.
            raise
        for run in runs:
            run.failed, run.error = True, run.error or error
    for_each([run for run in runs if not run.failed], Run.save)


def _tell_symmetries(config: Config) -> None:
    if laws := str(SymmetrySettings.of(config.values).built_in):
        off = named("symmetries", False)
        print(f"the task has {laws}, so the model has too; {off} turns that off", file=sys.stderr)


def _score(runs: Sequence[Run]) -> None:
    with exact_float32():
        for run in runs:
            if not run.failed and run.results is None:
                run.attempt(Run.finish)


def _raise_error(run: Run) -> None:
    if run.failed:
        hosts.on_process_zero(run.raise_error)


def _resumed(runs: Sequence[Run]) -> list[Run]:
    """Gives each run its step and its state on every host, and returns the unfinished ones."""
    for run in runs:
        if run.recorder:
            run.recorder.compare_hosts()
    side_by_side(lambda run: run.attempt(Run.resume), runs)
    runs, unfinished = for_each(runs, Run.begin), []
    places = [(run.step, run.results is not None) for run in runs]
    for run, (step, finished) in zip(runs, hosts.json_from_process_zero(places), strict=True):
        run.step, run.state = step, hosts.from_process_zero(run.state)
        if finished:
            _logger.info("this run has already finished")
        else:
            unfinished.append(run)
    for step in sorted({run.step for run in unfinished} - {0}):
        _logger.info("resuming from step %d", step)
    return unfinished
