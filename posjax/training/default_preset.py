"""Which recipe a run gets when it names none."""

from posjax.models.configs import Config, make_config
from posjax.types import Values

# These say which task, seeds and tests a run has, and nothing of how it trains.
_NEUTRAL = {"task", "model", "seed", "num_seeds", "scales", "eval_samples", "strict_ood"}


def quick_config(config: Config, choices: Values) -> Config | None:
    """The same run under `quick`, if it is one that `quick` was tuned for.

    Any choice of a size or a rate was made with `fast` in mind, so it keeps `fast`.
    """
    task = config.task
    tuned_for = (
        "quick" in config.kind.presets
        and choices.keys() <= _NEUTRAL
        and not config.network.use_bias
        and not task.own_loss
        and task.stored is None
    )
    return make_config(task, **choices, preset="quick") if tuned_for else None
