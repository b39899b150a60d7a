"""Training in one call."""

import jax

from posjax.config.process import options_and_choices
from posjax.distributed import hosts
from posjax.distributed.agreement import check_agreement
from posjax.distributed.signals import stop_requests
from posjax.errors import Interrupted
from posjax.layers.dense import AttentionLike
from posjax.libraries import quiet_libraries
from posjax.models.base import exact_float32
from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from posjax.training.preparation.resolve import InitFrom, Request, TaskLike
from posjax.training.preparation.setup import NamedRunIn, prepare
from posjax.training.run import Folder, Run
from posjax.training.train import closing, train
from posjax.types import Module


class _Default(str):
    """A default argument that is distinguishable from the same string passed by the user."""


# The default value of `fit`'s `model`. If the user leaves `model` out and passes `init_from`, the
# run uses the model type of `init_from`. Passing "positional" explicitly overrides that type.
_POSITIONAL = _Default("positional")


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

    Training uses all of JAX's devices. Your logging configuration, signal handlers and JAX settings
    are the same after the call as before it. Bad input raises ValueError before any training. A run
    that fails later raises RuntimeError.

    Args:
        task: a built-in task's name, a function that maps one input list to its target, a pair of
            arrays `(x, y)`, or a `Task`. You may leave it out if you pass `dataset`, or if the
            `init_from` model was trained on a built-in task.
        model: "positional", a baseline such as "standard", "looped" for lists of any length, or
            your own Linen or NNX module. Your module is called as `module(x)` on a float32 batch of
            inputs. It is also given `lengths`, `deterministic` or `train` if its `__call__` has
            those parameters.
        attention: your own attention layer, to use in each block. The rest of the model and its
            training stay the same. Give a Linen class that is built and called like
            `PositionalAttention`, or a `functools.partial` of one that sets its fields.
        preset: which set of default settings to use: "quick", "fast" or "paper". The default is
            "quick" for the positional model on lists and arrays, and otherwise "fast". A keyword in
            `settings` overrides that one setting, and the rest of the preset still applies.
        workdir: a folder, local or `gs://`, for checkpoints and results. With a workdir, repeating
            the call resumes the run, and Ctrl-C or SIGTERM saves a checkpoint before raising
            KeyboardInterrupt.
        init_from: a predictor, or a run's folder, whose weights to start from. Its model type,
            layer sizes and list length become the new run's defaults.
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
    # Clear any mesh that the caller has set, as training places its own arrays on all devices.
    with quiet_libraries(), jax.set_mesh(None):
        run = prepare(Request.of(choices, options, init_from), options, workdir)
        check_agreement(run.shared_facts)
        with stop_requests(catch=workdir is not None) as stop_signal:
            with exact_float32(), closing([run]):
                run.compare_folders()
                hosts.on_process_zero(run.restore)
                run.broadcast()
                if not run.finished:
                    train(run, stop_signal)
                hosts.on_process_zero(run.score)
            if signal := stop_signal():
                raise Interrupted(signal, run.step)
        return _predictor_of(run)


def _predictor_of(run: Run) -> Predictor:
    """Returns the first seed's trained model as a predictor. Every host must call this."""
    assert run.state is not None
    history, results = hosts.json_from_process_zero((run.history, run.results))
    origin = Origin(run.config.stored, history, run.config.run.seed, results, run.workdir)
    model, params = run.trained_models(run.state)[0]
    return Predictor(model, params, origin)
