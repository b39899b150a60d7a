"""Estimates the memory that a run needs, and refuses a run that would not fit."""

import math
from collections.abc import Mapping

import jax

from posjax.config.process import Options
from posjax.config.schema import Config
from posjax.errors import InputError, named
from posjax.models.objective import Objective
from posjax.models.search import Search
from posjax.tasks.base import BaseTask
from posjax.tasks.lists.shapes import TEST_SHAPES
from posjax.tasks.lists.splits import values_in_length_tests
from posjax.training.dispatch import compile_program
from posjax.training.restarts import trainers_of
from posjax.training.run import Run

_FLOAT_BYTES = 4
# The estimate of a step's memory may be wrong by this factor in either direction.
_GUESS_ERROR = 8
_STEP = ("batch_size", "n", "width", "num_layers")
_SIZES = ("width", "mlp_width", "num_heads", "num_layers", "n", "pretrained")

# The memory that each part of a run needs, in gigabytes. A part's key lists the settings that make
# it larger, so that an error message can say which settings to lower.
_Needs = dict[tuple[str, ...], float]


def check_memory(
    config: Config, objective: Objective, search: Search | None, options: Options
) -> None:
    """Raises InputError if the run's arrays would exceed `options.max_memory_gb`."""
    _check(config, _needs(objective, search, options, config.run.num_seeds), options)


def check_data_memory(config: Config, task: BaseTask, options: Options) -> None:
    """Like `check_memory`, but counts only the examples. Use it when no model will be trained."""
    _check(config, _data(task, config.run.num_seeds, copies=0), options)


def replicas_that_fit(run: Run, most: int) -> int:
    """Returns how many models like this run's can train at once within `max_memory_gb`.

    The count starts at `most`, and is halved until the models fit or only one is left.
    """
    limit = run.options.max_memory_gb
    while most > 1 and sum(_needs(run.objective, run.search, run.options, most).values()) > limit:
        most //= 2
    return most


def _check(config: Config, needs: _Needs, options: Options) -> None:
    if sum(needs.values()) > options.max_memory_gb:
        values, largest = config.values, max(needs, key=needs.__getitem__)
        names = [name for name in largest if name in values]
        if config.run.num_seeds > 1:
            names.append("num_seeds")
        raise InputError(
            f"{' '.join(named(name, values[name]) for name in names)}: needs about "
            f"{sum(needs.values()):,.1f} GB, and the limit is "
            f"{named('max_memory_gb', options.max_memory_gb)}; lower one of them or raise the limit"
        )


def _needs(objective: Objective, search: Search | None, options: Options, replicas: int) -> _Needs:
    """Estimates the memory that training needs, in gigabytes.

    The estimate covers one host and one of its accelerators, or one host and all its CPU devices.

    The memory of a training step is first guessed from the model's activations. The compiler gives
    an exact figure but takes seconds, so it is asked only if the guess is too close to the limit to
    tell whether the run fits.
    """
    recipe, trainers = objective.recipe, trainers_of(objective, search)
    placement = trainers[-1].placement(replicas)
    devices_sharing_memory = jax.local_device_count() if jax.default_backend() == "cpu" else 1
    copies, at_once = (
        devices_sharing_memory * placement.slots,
        devices_sharing_memory * placement.at_once,
    )
    activations = max(
        trainer.micro_batch(placement) * trainer.objective.model.footprint.activation_floats
        for trainer in trainers
    )
    state = sum(leaf.size for leaf in jax.tree.leaves(trainers[-1].state_shapes))
    order = 3 * min(options.log_every, recipe.steps) * replicas * recipe.batch_size
    floats = {
        ("batch_size", "steps"): order,
        _STEP: at_once * activations,
        _SIZES: 4 * max(copies, replicas) * state,
    }
    needs = _data(objective.task, replicas, copies) | _in_gigabytes(floats)
    guess = needs[_STEP]
    room = options.max_memory_gb - (sum(needs.values()) - guess)
    in_doubt = room > 0 and (not guess or guess / _GUESS_ERROR < room < guess * _GUESS_ERROR)
    # With several processes, pmap cannot be lowered from shapes alone.
    if in_doubt and jax.process_count() == 1:
        with jax.enable_x64(False):
            steps = [compile_program(each, each.placement(replicas), 1) for each in trainers]
        largest = max(getattr(step.memory_analysis(), "temp_size_in_bytes", 0) for step in steps)
        needs[_STEP] = devices_sharing_memory * largest / 1e9
    return needs


def _data(task: BaseTask, replicas: int, copies: int) -> _Needs:
    """Estimates the memory that the examples need.

    Each of the `replicas` models in training has its own dataset on the host. `copies` is the
    number of further copies of a dataset that the devices hold in total.
    """
    spec, train, held_out = task.spec, task.settings.train_samples, task.settings.eval_samples
    scales, lengths = (getattr(task.settings, name, ()) for name in ("scales", "lengths"))
    inputs = sum(leaf.size for leaf in jax.tree.leaves(spec.example()))
    outputs = math.prod(spec.output_shape(spec.n))
    example = inputs + outputs // (spec.num_classes or 1)
    shapes = len(TEST_SHAPES) if getattr(task.settings, "shape_tests", False) else 0
    # The host holds each replica's examples twice: the original, and a copy for transfer.
    stored = (train + held_out * (1 + len(scales) + shapes)) * example * (2 * replicas + copies)
    scored = train if task.scores_all_training else held_out
    # Sampling and scoring both make temporary arrays. They happen at different times, so only the
    # larger amount counts.
    temporary = max(8 * train * inputs, 3 * scored * outputs)
    long_values = replicas * values_in_length_tests(
        held_out, [spec.count_nodes(n) for n in lengths]
    )
    return _in_gigabytes(
        {
            ("train_samples", "eval_samples", "n"): stored + temporary,
            ("lengths", "eval_samples"): 2 * long_values,
        }
    )


def _in_gigabytes(floats: Mapping[tuple[str, ...], float]) -> _Needs:
    return {names: _FLOAT_BYTES * count / 1e9 for names, count in floats.items()}
