"""Refusing a run that would not fit, before any of it is built."""

import math

import jax

from posjax.errors import InputError, named
from posjax.tasks.list_splits import LENGTH_GROUPS, lists_at_length
from posjax.tasks.sampling import FAMILIES
from posjax.training.job import Job
from posjax.training.options import Options
from posjax.training.step import compile_dispatch

_FLOAT_BYTES = 4
# A guess at the step's memory may be out by this factor, either way.
_GUESS_ERROR = 8
_STEP = ("batch_size", "n", "width", "num_layers")

_Needs = dict[tuple[str, ...], float]  # Gigabytes, by the settings that they grow with.


def check_memory(job: Job, options: Options) -> None:
    """Raises InputError if the run's arrays would pass `options.max_memory_gb`.

    Compiling takes seconds, so the compiler is asked only where a guess leaves that open.
    """
    # CPU devices all share the host's memory.
    sharers = jax.local_device_count() if jax.default_backend() == "cpu" else 1
    needs, limit = _estimate(job, options, sharers), options.max_memory_gb
    guess = needs[_STEP]
    room = limit - (sum(needs.values()) - guess)
    in_doubt = room > 0 and (not guess or guess / _GUESS_ERROR < room < guess * _GUESS_ERROR)
    if in_doubt and jax.process_count() == 1:  # On several, pmap cannot be lowered from shapes.
        with jax.enable_x64(False):
            compiled = compile_dispatch(job, jax.devices(), num_steps=1)
        needs[_STEP] = sharers * compiled.memory_analysis().temp_size_in_bytes / 1e9
    if sum(needs.values()) > limit:
        values = job.config.own_values
        names = [
            name for name in (*max(needs, key=needs.__getitem__), "num_seeds") if name in values
        ]
        raise InputError(
            f"{' '.join(named(name, values[name]) for name in names)}: needs about "
            f"{sum(needs.values()):,.1f} GB, and the limit is {named('max_memory_gb', limit)}; "
            "lower one of them or raise the limit"
        )


def _estimate(job: Job, options: Options, sharers: int) -> _Needs:
    config, form, footprint = job.config.stored, job.model.form, job.model.footprint
    seeds, train, held_out = (config[k] for k in ("num_seeds", "train_samples", "eval_samples"))

    inputs = sum(leaf.size for leaf in jax.tree.leaves(form.example()))
    outputs = math.prod(form.output_shape(form.n))
    example = inputs + outputs // (form.num_classes or 1)
    # The host keeps the examples, and a copy on its way to the devices.
    stored = seeds * (train + held_out * (1 + len(config["scales"]))) * example * (2 + sharers)
    scored = train if job.config.task.scores_all_training else held_out
    passing = max(8 * train * inputs, 3 * scored * outputs)  # In sampling, and in scoring.
    long_values = sum(lists_at_length(held_out, n) * n for n in config["lengths"])
    order = 3 * min(options.log_every, config["steps"]) * seeds * config["batch_size"]

    micro_batch = job.micro_batch(jax.device_count(), jax.default_backend())
    state = sum(leaf.size for leaf in jax.tree.leaves(job.state_shapes))
    floats = {
        ("train_samples", "eval_samples", "n"): stored + passing,
        ("lengths", "eval_samples"): 2 * seeds * long_values * len(FAMILIES) * len(LENGTH_GROUPS),
        ("batch_size", "steps"): order,
        _STEP: sharers * seeds * micro_batch * footprint.activation_floats,
        ("width", "mlp_width", "num_heads", "num_layers", "n", "pretrained"): 4 * sharers * state,
    }
    return {names: _FLOAT_BYTES * count / 1e9 for names, count in floats.items()}
