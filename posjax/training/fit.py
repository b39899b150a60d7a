"""Training in one call."""

import os
from typing import NamedTuple

import flax.linen as nn
import jax

from posjax.cluster import hosts
from posjax.cluster.agreement import check_agreement
from posjax.errors import InputError, named
from posjax.models.predictor import Predictor
from posjax.runs.config import run_name
from posjax.runs.folder import RunFolder
from posjax.runs.libraries import quiet_libraries
from posjax.runs.recorder import Recorder
from posjax.runs.saved import Origin
from posjax.runs.trees import checksum, unstack
from posjax.tasks.examples import Splits
from posjax.training.job import Job
from posjax.training.loop import train
from posjax.training.options import Options
from posjax.training.setup import TaskLike, prepare
from posjax.types import Json
from posjax.version import __version__

Folder = str | os.PathLike[str]


class NamedRunIn(NamedTuple):
    """As a `workdir`: the folder under `parent` that has the run's own name."""

    parent: str


class _Unless(str):
    """A default that `init_from` may replace."""


_POSITIONAL = _Unless("positional")


def fit(
    task: TaskLike = None,
    *,
    model: str | nn.Module = _POSITIONAL,
    preset: str = "fast",
    workdir: Folder | NamedRunIn | None = None,
    init_from: Predictor | Folder | None = None,
    **settings: object,
) -> Predictor:
    """Trains a model, scores it, and returns it as a function.

    It uses all of JAX's devices, and leaves your logging, signal handlers and JAX settings as they
    were. Bad input raises ValueError before any training, and a run that fails RuntimeError.

    Args:
        task: a built-in task's name, a function of one list, a pair of arrays `(x, y)`, or a
            `Task`. It may be left out with `dataset`, or with an `init_from` of a built-in task.
        model: "positional", a rival such as "standard", "looped" for lists of any length, or your
            own Linen module. That is called as `module(x)` on a float32 batch of the task's
            inputs. If its `__call__` has `lengths`, `deterministic` or `train`, it is given them.
        preset: the recipe, "fast" or "paper", that gives every setting its default.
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
    options = Options.of(settings)
    _check_options(settings, options, workdir)
    choices = {name: value for name, value in settings.items() if name not in vars(options)}
    choices |= {"task": task, "preset": preset} | ({} if model is _POSITIONAL else {"model": model})
    # The step makes its own mesh, of every device.
    with quiet_libraries(), jax.set_mesh(None):
        job, data = prepare(choices, options, init_from)
        check_agreement(lambda: _shared_facts(job, data, options))
        with jax.enable_x64(False), jax.default_matmul_precision("highest"):
            log = _recorder(job, data, workdir, options)
            state = train(job, data, log, options)
        history, results = hosts.json_from_lead((log.history, log.results))
        origin = Origin(job.config.stored, history, job.config.run.seed, results, log.workdir)
        return Predictor(job.model, unstack(state.params, 0), origin)


def _check_options(settings: dict[str, object], options: Options, workdir: object) -> None:
    if of_process := settings.keys() & vars(hosts.Cluster()):
        raise InputError(
            f"{min(of_process)}: sets up the whole process, which fit leaves to you. Before JAX "
            "is first used, call jax.config.update or jax.distributed.initialize"
        )
    for name in ("tensorboard", "profile"):
        if getattr(options, name) and workdir is None:
            raise InputError(f"{named(name, True)}: needs a {named('workdir')} to write to")


def _shared_facts(job: Job, data: list[Splits], options: Options) -> Json:
    """A dataset's path may differ between hosts. The two intervals decide when they meet."""
    return job.config.stored | {
        "dataset": None,
        "log_every": options.log_every,
        "checkpoint_every": options.checkpoint_every,
        "the examples' checksum": checksum(data),
        "posjax's version": __version__,
        "JAX's version": jax.__version__,
    }


def _recorder(
    job: Job, data: list[Splits], workdir: Folder | NamedRunIn | None, options: Options
) -> Recorder:
    fingerprint = job.fingerprint(data)  # It tries out the user's own code, so it is always taken.
    if workdir is None:
        return Recorder()
    from posjax.runs.folder_recorder import FolderRecorder, Identity  # Orbax is slow to import.

    config = job.config.stored
    if isinstance(workdir, NamedRunIn):
        workdir = f"{workdir.parent}/{run_name(config)}"
    run = Identity(
        config,
        fingerprint,
        job.model.files,
        job.state_shapes,
        lambda state, row: job.scores_as(state, data, row),
    )
    return FolderRecorder(RunFolder(workdir), run, options.tensorboard)
