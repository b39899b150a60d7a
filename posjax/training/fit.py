"""Training in one call."""

import contextlib

import flax.linen as nn
import jax

from posjax.config.process import options_and_choices
from posjax.distributed import hosts
from posjax.distributed.agreement import check_agreement
from posjax.libraries import quiet_libraries
from posjax.predictor import Predictor
from posjax.storage.config import former_defaults
from posjax.storage.folder import RunFolder
from posjax.storage.saved import Origin
from posjax.storage.store import Damaged
from posjax.training.default_preset import quick_config
from posjax.training.job import Job
from posjax.training.loop import exact_float32, train
from posjax.training.run import Folder, NamedRunIn, Run, folder_of
from posjax.training.setup import TaskLike, prepare
from posjax.trees import unstack
from posjax.types import Values


class _Unless(str):
    """A default that `init_from` may replace."""


_POSITIONAL = _Unless("positional")


def fit(
    task: TaskLike = None,
    *,
    model: str | nn.Module = _POSITIONAL,
    preset: str | None = None,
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
        preset: the recipe, "fast", "quick" or "paper", that gives every setting its default. It is
            "fast", except that the positional model gets "quick" for a function of the default
            lists, of any `n`, if nothing of its network or training is chosen.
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
    choices |= {"task": task} | ({} if preset is None else {"preset": preset})
    choices |= {} if model is _POSITIONAL else {"model": model}
    # The step makes its own mesh, of every device.
    with quiet_libraries(), jax.set_mesh(None):
        stored = None if isinstance(workdir, NamedRunIn) else _config_in(workdir)
        job, data = prepare(
            (former_defaults(stored) if stored else {}) | choices, options, init_from
        )
        if init_from is None and (quick := quick_config(job.config, choices)):
            # A run that was begun with `fast` goes on with it.
            begun = stored or _config_in(folder_of(workdir, job.config))
            job = job if begun and begun.get("preset") != "quick" else Job(quick)
        with exact_float32():
            run = Run(job, data, workdir, options)
            check_agreement(run.shared_facts)
            train([run])
        hosts.on_process_zero(run.raise_error)
        history, results = hosts.json_from_process_zero((run.log.history, run.log.results))
        origin = Origin(job.config.stored, history, job.config.run.seed, results, run.log.workdir)
        return Predictor(job.model, unstack(run.state.params, 0), origin)


def _config_in(workdir: Folder | None) -> Values | None:
    if workdir is None:
        return None

    def read() -> Values | None:
        with contextlib.suppress(Damaged):  # Opening the run will mend it or say so.
            return RunFolder(workdir).read_config()
        return None

    return hosts.json_from_process_zero(hosts.on_process_zero(read))
