"""The settings that say how a run is optimised."""

import dataclasses

from posjax.config.fields import Settings, setting

_SCHEDULES = ("linear", "quadratic", "eased", "constant", "plateau")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    steps: int = setting("optimiser steps", 10_000, between=(0, 10**9))
    batch_size: int = setting("examples per step, over all devices", 128, between=(1, 2**20))
    optimizer: str = setting("the update rule", "soap", choices=("soap", "adam", "sgd"))
    learning_rate: float = setting("the peak learning rate", 1.4e-2, between=(0, 10**30))
    schedule: str = setting("how the learning rate falls", "linear", choices=_SCHEDULES)
    warmup_steps: int = setting("steps over which the learning rate rises", 200, between=(0, 10**9))
    clip_norm: float = setting(
        "clip the gradient to this norm; 0 turns it off", 1.0, between=(0, 10**30)
    )
    weight_decay: float = setting("decoupled weight decay of the matrices", 0.0, between=(0, 1))
    bias_decay: float = setting("decoupled weight decay of the biases", 0.0, between=(0, 1))
    attention_lr_factor: float = setting(
        "multiplies the learning rate of queries and keys", 1.0, between=(0, 1000)
    )
    bias_lr_factor: float = setting(
        "multiplies the learning rate of biases", 1.0, between=(0, 1000)
    )
    patience: int = setting(
        "early stopping: steps to wait for a better validation loss; 0 turns it off",
        default=0,
        between=(0, 10**9),
    )
    trials: int = setting(
        "short random restarts, of which the best is trained further", 0, between=(0, 100)
    )
    adam_b2: float = setting("decay of Adam's second moment", 0.999, between=(0, 0.99999))
    plateau_patience: int = setting(
        "epochs without improvement before the plateau schedule lowers the learning rate",
        50,
        between=(0, 10**6),
    )
