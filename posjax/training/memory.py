"""Refusing a run that would not fit, before any of it is built."""

import jax

from posjax.errors import InputError, named
from posjax.tasks.list_splits import LENGTH_GROUPS, lists_at_length
from posjax.tasks.sampling import FAMILIES
from posjax.training.job import Job
from posjax.training.options import Options

_FLOAT_BYTES = 4


def check_memory(job: Job, options: Options) -> None:
    """Raises InputError if a rough estimate passes `options.max_memory_gb`."""
    config, footprint = job.config.stored, job.model.footprint
    micro_batch = job.micro_batch(jax.device_count(), jax.default_backend())
    # The host keeps a copy, and CPU devices all share its memory.
    sharers = jax.local_device_count() if jax.default_backend() == "cpu" else 1
    seeds, train, held_out = (config[k] for k in ("num_seeds", "train_samples", "eval_samples"))

    examples = train + held_out * (1 + len(config["scales"]))
    features = config.get("in_features", 1) + config.get("out_features", 1)
    stored = seeds * examples * features * footprint.nodes * (2 + sharers)
    long_values = sum(lists_at_length(held_out, n) * n for n in config["lengths"])
    sampling = 8 * train * footprint.nodes  # The sampler's float64 temporaries.
    order = 3 * min(options.log_every, config["steps"]) * seeds * config["batch_size"]

    activations = sharers * seeds * micro_batch * footprint.activation_floats
    state = sum(leaf.size for leaf in jax.tree.leaves(job.state_shapes))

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
        causes = " ".join(named(k, config[k]) for k in names if k in job.config.own_values)
        raise InputError(
            f"{causes}: needs about {gigabytes:,.1f} GB, and the limit is "
            f"{named('max_memory_gb', options.max_memory_gb)}; lower one of them or raise the limit"
        )
