"""Refusing a run that would not fit, before any of it is built."""

import jax

from posjax.errors import InputError
from posjax.training.config import Options
from posjax.training.devices import micro_batches
from posjax.training.experiment import Experiment

_FLOAT_BYTES = 4


def check_memory(experiment: Experiment, options: Options) -> None:
    """Raises InputError if a rough estimate passes `options.max_memory_gb`."""
    config = experiment.config
    _, micro_batch = micro_batches(config, jax.device_count(), jax.default_backend())
    # The host keeps a copy, and CPU devices all share its memory.
    sharers = jax.local_device_count() if jax.default_backend() == "cpu" else 1
    nodes, seeds = config.n + 1, config.num_seeds

    lists = config.train_samples + config.eval_samples * (1 + len(config.scales))
    stored = seeds * lists * (2 * config.n + 1) * (2 + sharers)
    sampling = 8 * config.train_samples * config.n  # The sampler's float64 temporaries.
    order = 3 * min(options.log_every, config.steps) * seeds * config.batch_size

    per_node = 4 * config.width + 2 * config.mlp_width
    if config.model != "positional" or config.variable_length:
        per_node += 3 * config.num_heads * (nodes + config.width)
    activations = sharers * seeds * micro_batch * nodes * config.num_layers * per_node
    state = sum(leaf.size for leaf in jax.tree.leaves(experiment.state_shapes))

    floats = {
        ("train_samples", "eval_samples", "n", "num_seeds"): stored + sampling,
        ("batch_size", "n", "width", "num_layers", "num_seeds"): activations + order,
        ("width", "mlp_width", "num_heads", "num_layers", "n", "num_seeds"): 4 * sharers * state,
    }
    gigabytes = _FLOAT_BYTES * sum(floats.values()) / 1e9
    if gigabytes > options.max_memory_gb:
        names = max(floats, key=floats.__getitem__)
        flags = " ".join(f"--{name}={getattr(config, name)}" for name in names)
        raise InputError(
            f"{flags}: needs about {gigabytes:,.1f} GB, and the limit is "
            f"--max_memory_gb={options.max_memory_gb:g}; lower one of them or raise the limit"
        )
