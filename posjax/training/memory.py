"""Refusing a run that would not fit, before any of it is built."""

import math
from collections.abc import Mapping

import jax

from posjax.config.process import Options
from posjax.errors import InputError, named
from posjax.tasks.lists.sampling import FAMILIES
from posjax.tasks.lists.splits import LENGTH_GROUPS, lists_at_length
from posjax.training.job import Job
from posjax.training.step import compile_dispatch

_FLOAT_BYTES = 4
# A guess at the step's memory may be out by this factor, either way.
_GUESS_ERROR = 8
_STEP = ("batch_size", "n", "width", "num_layers")
_SIZES = ("width", "mlp_width", "num_heads", "num_layers", "n", "pretrained")

_Needs = dict[tuple[str, ...], float]  # Gigabytes, by the settings that they grow with.


def check_memory(job: Job, options: Options, only_data: bool = False) -> None:
    """Raises InputError if the run's arrays would pass `options.max_memory_gb`."""
    seeds, limit = job.config.run.num_seeds, options.max_memory_gb
    needs = _data(job, seeds, copies=0) if only_data else _needs(job, options, seeds)
    if sum(needs.values()) > limit:
        values, largest = job.config.own_values, max(needs, key=needs.__getitem__)
        names = [name for name in largest if name in values] + ["num_seeds"] * (seeds > 1)
        raise InputError(
            f"{' '.join(named(name, values[name]) for name in names)}: needs about "
            f"{sum(needs.values()):,.1f} GB, and the limit is {named('max_memory_gb', limit)}; "
            "lower one of them or raise the limit"
        )


def members_that_fit(job: Job, options: Options, most: int) -> int:
    """How many of this shape to train at once."""
    while most > 1 and sum(_needs(job, options, most).values()) > options.max_memory_gb:
        most //= 2
    return most


def _needs(job: Job, options: Options, members: int) -> _Needs:
    """Of one host and one of its accelerators together, or of a host and all its CPU devices.

    Compiling takes seconds, so the compiler is asked only where a guess leaves the answer open.
    """
    config, layout = job.config.stored, job.layout(members)
    sharers = jax.local_device_count() if jax.default_backend() == "cpu" else 1
    copies, at_once = sharers * layout.slots, sharers * layout.at_once
    order = 3 * min(options.log_every, config["steps"]) * members * config["batch_size"]
    state = sum(leaf.size for leaf in jax.tree.leaves(job.state_shapes)) // config["num_seeds"]
    floats = {
        ("batch_size", "steps"): order,
        _STEP: at_once * job.micro_batch(layout) * job.model.footprint.activation_floats,
        _SIZES: 4 * max(copies, members) * state,
    }
    needs = _data(job, members, copies) | _in_gigabytes(floats)
    guess = needs[_STEP]
    room = options.max_memory_gb - (sum(needs.values()) - guess)
    in_doubt = room > 0 and (not guess or guess / _GUESS_ERROR < room < guess * _GUESS_ERROR)
    if in_doubt and jax.process_count() == 1:  # On several, pmap cannot be lowered from shapes.
        with jax.enable_x64(False):
            steps = [compile_dispatch(leg.job, leg.job.layout(members), 1) for leg in job.legs]
        largest = max(step.memory_analysis().temp_size_in_bytes for step in steps)
        needs[_STEP] = sharers * largest / 1e9
    return needs


def _data(job: Job, members: int, copies: int) -> _Needs:
    """`copies` is how many members' examples lie on the devices."""
    config, spec = job.config.stored, job.model.spec
    train, held_out = config["train_samples"], config["eval_samples"]
    inputs = sum(leaf.size for leaf in jax.tree.leaves(spec.example()))
    outputs = math.prod(spec.output_shape(spec.n))
    example = inputs + outputs // (spec.num_classes or 1)
    # The host keeps every member's examples, and a copy on its way to the devices.
    stored = (train + held_out * (1 + len(config["scales"]))) * example * (2 * members + copies)
    scored = train if job.config.task.scores_all_training else held_out
    passing = max(8 * train * inputs, 3 * scored * outputs)  # In sampling, and in scoring.
    long_values = members * sum(lists_at_length(held_out, n) * n for n in config["lengths"])
    return _in_gigabytes(
        {
            ("train_samples", "eval_samples", "n"): stored + passing,
            ("lengths", "eval_samples"): 2 * long_values * len(FAMILIES) * len(LENGTH_GROUPS),
        }
    )


def _in_gigabytes(floats: Mapping[tuple[str, ...], float]) -> _Needs:
    return {names: _FLOAT_BYTES * count / 1e9 for names, count in floats.items()}
