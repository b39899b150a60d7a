"""The settings that say how a run is optimised."""

import dataclasses

from posjax.config.fields import Settings, setting

_SCHEDULES = ("linear", "quadratic", "eased", "constant", "plateau")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    steps: int = setting("optimiser steps", 10_000, between=(0, 10**9))
    batch_size: int = setting("examples a step, over all devices", 128, between=(1, 2**20))
    optimizer: str = setting("the update rule", "soap", choices=("soap", "adam", "sgd"))
    learning_rate: float = setting("the peak learning rate", 1.4e-2, between=(0, 10**30))
    schedule: str = setting("how the learning rate falls", "linear", choices=_SCHEDULES)
    warmup_steps: int = setting("steps over which the learning rate rises", 200, between=(0, 10**9))
    clip_norm: float = setting("largest gradient norm, or 0 for none", 1.0, between=(0, 10**30))
    weight_decay: float = setting("decoupled decay of the matrices", 0.0, between=(0, 1))
    bias_decay: float = setting("decoupled decay of the biases", 0.0, between=(0, 1))
    attention_lr_factor: float = setting(
        "multiplies the learning rate of queries and keys", 1.0, between=(0, 1000)
    )
    bias_lr_factor: float = setting(
        "multiplies the learning rate of biases", 1.0, between=(0, 1000)
    )
    patience: int = setting(
        "stop with the best weights after this many steps with no gain on validation, or 0 never",
        default=0,
        between=(0, 10**9),
    )
    trials: int = setting("short restarts, of which the best goes on", 0, between=(0, 100))
    adam_b2: float = setting("decay of Adam's second moment", 0.999, between=(0, 0.99999))
    plateau_patience: int = setting(
        "epochs with no gain before the plateau schedule falls", 50, between=(0, 10**6)
    )
