"""Refusing a run that would not fit, before any of it is built."""

import jax

from posjax.errors import InputError
from posjax.tasks.list_splits import LENGTH_GROUPS, lists_at_length
from posjax.tasks.sampling import FAMILIES
from posjax.training.config import UNUSED_SETTINGS, Options
from posjax.training.devices import micro_batches
from posjax.training.experiments.base import Experiment
from posjax.training.settings import show

_FLOAT_BYTES = 4


def check_memory(experiment: Experiment, options: Options) -> None:
    """Raises InputError if a rough estimate passes `options.max_memory_gb`."""
    config = experiment.config
    _, micro_batch = micro_batches(experiment, jax.device_count(), jax.default_backend())
    # The host keeps a copy, and CPU devices all share its memory.
    sharers = jax.local_device_count() if jax.default_backend() == "cpu" else 1
    seeds = config.num_seeds

    examples = config.train_samples + config.eval_samples * (1 + len(config.scales))
    stored = seeds * examples * experiment.example_floats * (2 + sharers)
    long_values = sum(lists_at_length(config.eval_samples, n) * n for n in config.lengths)
    sampling = 8 * config.train_samples * experiment.nodes  # The sampler's float64 temporaries.
    order = 3 * min(options.log_every, config.steps) * seeds * config.batch_size

    activations = sharers * seeds * micro_batch * experiment.activation_floats
    state = sum(leaf.size for leaf in jax.tree.leaves(experiment.state_shapes))

    network = ("width", "mlp_width", "num_heads", "num_layers", "n", "pretrained")
    floats = {
        ("train_samples", "eval_samples", "n"): stored + sampling,
        ("lengths", "eval_samples"): 2 * seeds * long_values * len(FAMILIES) * len(LENGTH_GROUPS),
        ("batch_size", "n", "width", "num_layers"): activations + order,
        network: 4 * sharers * state,
    }
    gigabytes = _FLOAT_BYTES * sum(floats.values()) / 1e9
    if gigabytes > options.max_memory_gb:
        names = [*max(floats, key=floats.__getitem__), "num_seeds"]
        used = (name for name in names if name not in UNUSED_SETTINGS[config.kind])
        flags = " ".join(f"--{name}={show(getattr(config, name))}" for name in used)
        raise InputError(
            f"{flags}: needs about {gigabytes:,.1f} GB, and the limit is "
            f"--max_memory_gb={options.max_memory_gb:g}; lower one of them or raise the limit"
        )
