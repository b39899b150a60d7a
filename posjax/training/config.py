"""What a run is: every setting that its result depends on, and the values each may take."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

from posjax.errors import InputError
from posjax.models.list_model import ENCODINGS, MODELS
from posjax.tasks.examples import SplitSpec, scale_label
from posjax.tasks.sampling import check_scale

_MAX_SCALES = 100


def setting(
    meaning: str,
    *,
    between: tuple[float, float] | None = None,
    choices: Collection[str] | None = None,
    default: Any = dataclasses.MISSING,
) -> Any:
    """A dataclass field that carries its own help and limits. Each becomes a flag."""
    metadata = {"help": meaning, "between": between, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


def allowed_values(field: dataclasses.Field[Any]) -> str | None:
    """A setting's limits in words."""
    if field.metadata["choices"]:
        return f"one of {', '.join(field.metadata['choices'])}"
    if field.metadata["between"]:
        return "from {:,.10g} to {:,.10g}".format(*field.metadata["between"])
    return None


def check_settings(owner: Any, values: Mapping[str, Any]) -> None:
    """Raises InputError for the first value outside the limits that its field declares."""
    for field in dataclasses.fields(owner):
        value = values.get(field.name)
        if value is None:
            continue
        choices, between = field.metadata["choices"], field.metadata["between"]
        if (choices and value not in choices) or (
            between and not between[0] <= value <= between[1]
        ):
            raise InputError(f"--{field.name}={value}: must be {allowed_values(field)}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Two runs with equal configs are the same run.

    A field added after a release needs a default that keeps older runs' meaning.
    """

    task: str | None = setting("a built-in task, or module:function for your own")
    model: str = setting("what the attention reads", choices=MODELS)
    preset: str = setting("the recipe that other flags override", choices=("fast", "paper"))
    seed: int = setting("seeds the data, its order and the weights", between=(0, 2**31 - 1))
    num_seeds: int = setting("consecutive seeds to train in one program", between=(1, 1024))

    n: int = setting("values in a list", between=(1, 256))
    variable_length: bool = setting("train and test on lengths 1 to n in equal shares")
    train_samples: int = setting("lists to train on", between=(1, 10**8))
    eval_samples: int = setting("lists for validation and for each scale", between=(1, 10**6))
    scales: tuple[float, ...] = setting("scales c to test at, with commas between")
    strict_ood: bool = setting("also reject test lists that lie wholly in the training range")
    dataset: str | None = setting("folder of a prepared TFDS dataset, in place of the sampler")
    input_feature: str = setting("the dataset's feature that holds the lists")
    target_feature: str = setting("the dataset's feature that holds the targets")

    num_layers: int = setting("blocks", between=(1, 64))
    width: int = setting("width of the stream", between=(1, 4096))
    mlp_width: int = setting("hidden width of each MLP", between=(1, 16384))
    num_heads: int = setting("attention heads; must divide --width", between=(1, 64))
    encoding: str = setting("the kind of P", choices=ENCODINGS)
    positions_in_input: bool = setting("also append P to the input")
    residual: bool = setting("add each block's input to its output")
    use_bias: bool = setting("give every Dense a bias")

    steps: int = setting("optimiser steps", between=(0, 10**9))
    batch_size: int = setting("lists a step, over all devices", between=(1, 2**20))
    optimizer: str = setting("the update rule", choices=("soap", "adam", "sgd"))
    learning_rate: float = setting("the peak rate", between=(0, 10**30))
    schedule: str = setting("how the rate falls", choices=("linear", "plateau", "constant"))
    warmup_steps: int = setting("steps over which the rate rises", between=(0, 10**9))
    clip_norm: float = setting("largest gradient norm; 0 for no clipping", between=(0, 10**30))
    weight_decay: float = setting("decoupled weight decay", between=(0, 1))

    dataset_checksum: int | None = setting("set from the dataset's contents", default=None)

    def __post_init__(self) -> None:
        check_settings(self, vars(self))
        if self.width % self.num_heads:
            divisors = [heads for heads in range(1, 65) if self.width % heads == 0]
            raise InputError(
                f"--num_heads={self.num_heads}: must divide --width={self.width}, "
                f"so one of {', '.join(map(str, divisors))}"
            )
        if self.dataset is None:
            if not 1 <= len(self.scales) <= _MAX_SCALES:
                raise InputError(f"--scales: got {len(self.scales)}, must be 1 to {_MAX_SCALES}")
            for scale in self.scales:
                check_scale(scale)

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.num_seeds)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.train_samples / self.batch_size)

    def split_spec(self, seed: int) -> SplitSpec:
        names = [field.name for field in dataclasses.fields(SplitSpec)]
        spec = SplitSpec(**{name: getattr(self, name) for name in names})
        return dataclasses.replace(spec, seed=seed)

    def differences(self, saved: "Config") -> list[str]:
        """How a saved run differs from this one. A dataset may move, if its contents stay."""
        return [
            f"{name} is {_show(getattr(saved, name))} there and {_show(value)} here"
            for name, value in vars(self).items()
            if value != getattr(saved, name) and name != "dataset"
        ]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Config":
        if "kind" in stored:
            raise InputError(f"--workdir holds a {stored['kind']} model, not a training run")
        try:
            return cls(**{**stored, "scales": tuple(stored["scales"])})
        except (KeyError, TypeError, InputError) as error:
            raise InputError(
                f"config.json is not that of a training run that this posjax knows ({error})"
            ) from error


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How a run is carried out. These may change when it resumes."""

    checkpoint_every: int = setting("steps between checkpoints", between=(1, 10**9), default=5000)
    log_every: int = setting(
        "steps per dispatch and per line of metrics.jsonl", between=(1, 10_000), default=250
    )
    max_memory_gb: float = setting(
        "refuse a run estimated to need more memory than this", between=(0, 10**6), default=8.0
    )
    tensorboard: bool = setting("write scalars to WORKDIR/tensorboard", default=False)
    profile: bool = setting("trace one dispatch to WORKDIR/profile", default=False)

    def __post_init__(self) -> None:
        check_settings(self, vars(self))


def _show(value: Any) -> str:
    return ",".join(map(scale_label, value)) if isinstance(value, tuple) else str(value)
