"""The settings that say how a run descends."""

import dataclasses

from posjax.config.fields import Settings, setting

_SCHEDULES = ("linear", "quadratic", "eased", "constant", "plateau")
_TRIALS_SHARE = 0.7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """The defaults are what the `fast` recipes start from."""

    steps: int = setting("optimiser steps", 10_000, between=(0, 10**9))
    batch_size: int = setting("examples a step, over all devices", 128, between=(1, 2**20))
    optimizer: str = setting("the update rule", "soap", choices=("soap", "adam", "sgd"))
    learning_rate: float = setting("the peak rate", 1.4e-2, between=(0, 10**30))
    schedule: str = setting("of the rate", "linear", choices=_SCHEDULES)
    warmup_steps: int = setting("steps over which the rate rises", 200, between=(0, 10**9))
    clip_norm: float = setting("largest gradient norm; 0 for none", 1.0, between=(0, 10**30))
    weight_decay: float = setting("decoupled, and of matrices only", 0.0, between=(0, 1))
    trials: int = setting("short starts, of which the best goes on", 0, between=(0, 100))
    adam_b2: float = setting("decay of Adam's second moment", 0.999, between=(0, 0.99999))
    plateau_patience: int = setting("epochs with no gain to wait for", 50, between=(0, 10**6))
    attention_rate: float = setting(None, 1.0)  # Of Q and K, over that of the other weights.
    bias_rate: float = setting(None, 1.0)  # Likewise.
    bias_decay: float = setting(None, 0.0)  # What `weight_decay` is to the matrices.

    @property
    def trial_ends(self) -> range:
        """The step at which each trial ends. Empty if there are none, or too few steps for them."""
        length = int(_TRIALS_SHARE * self.steps / self.trials) if self.trials else 0
        return range(length, (self.trials + 1) * length, length) if length else range(0)
