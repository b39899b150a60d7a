"""What a kind of model declares, and the settings and recipes that several share."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
from etils import epath

from posjax.errors import InputError, named
from posjax.layers.attention import ATTENTION_TYPES
from posjax.layers.transformer import PositionalTransformer
from posjax.models.model import PRECISION, Footprint, Model
from posjax.models.objective import Objective
from posjax.settings import Settings, setting
from posjax.tasks.task import Task
from posjax.types import Values

# The attention of each model that is a stack of the paper's blocks. "normalized" divides its
# input by the largest magnitude, and scales its output back.
ATTENTION_OF = {name: name for name in ATTENTION_TYPES} | {"normalized": "standard"}
PAPER_EPOCHS = 2001
PAPER: Values = {"optimizer": "adam", "learning_rate": 5e-4, "schedule": "plateau"}
PAPER |= {"warmup_steps": 0, "clip_norm": 0.0}

Preset = Callable[[Values, Task], Values]


class Blueprint(NamedTuple):
    """All that a model is built from."""

    name: str
    settings: Any  # An instance of its kind's `settings`.
    form: Any
    folder: epath.Path | None = None  # That of a stored model, which holds its `files`.
    module: nn.Module | None = None  # The user's own.


class ModelKind(NamedTuple):
    """A row of the table of models. `names` pick it, for a task whose form is `reads`.

    Attributes:
        presets: each gives the settings that differ from their defaults, from the caller's
            choices and the task.
        pretrained: whether it is large, and of a size that is known only once it is fetched.
        is_meant: of kinds that share a name, the first is picked whose settings these are.
    """

    names: Collection[str]
    reads: type
    settings: type[Settings]
    build: Callable[[Blueprint], Model]
    presets: Mapping[str, Preset]
    objective: type[Objective] = Objective
    pretrained: bool = False
    is_meant: Callable[[Values], bool] = lambda values: True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes(Settings):
    num_layers: int = setting("blocks; for looped, its one MLP's hidden layers", 3, between=(1, 64))
    width: int = setting("width of the stream", 16, between=(1, 4096))
    mlp_width: int = setting("hidden width of each MLP", 32, between=(1, 16384))
    num_heads: int = setting("attention heads; must divide the width", 2, between=(1, 64))
    use_bias: bool = setting("give every Dense a bias", True)

    def footprint(self, nodes: int, shared_attention: bool) -> Footprint:
        kept = 4 * self.width + 2 * self.mlp_width
        if not shared_attention:
            kept += 3 * self.num_heads * (nodes + self.width)
        return Footprint.of(nodes, max(self.width, self.mlp_width), self.num_layers * kept)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackSettings(Sizes):
    """Of a stack of blocks whose heads share out the width."""

    positions_in_input: bool = setting("also append P to the input")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.num_heads:
            divisors = [heads for heads in range(1, 65) if self.width % heads == 0]
            raise InputError(
                f"{named('num_heads', self.num_heads)}: must divide {named('width', self.width)}, "
                f"so one of {', '.join(map(str, divisors))}"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerSettings(StackSettings):
    residual: bool = setting("add each block's input to its output", True)

    def network(self, name: str) -> PositionalTransformer:
        return PositionalTransformer(
            num_layers=self.num_layers,
            features=self.width,
            num_heads=self.num_heads,
            mlp_features=self.mlp_width,
            attention=ATTENTION_OF[name],
            residual=self.residual,
            use_bias=self.use_bias,
            precision=PRECISION,
        )


def input_for(chosen: Values) -> Values:
    """Standard attention has no way but its input to tell the nodes apart."""
    return {"positions_in_input": ATTENTION_OF[chosen["model"]] == "standard"}


def steps_of(epochs: int, settings: Values) -> int:
    return epochs * -(-settings["train_samples"] // settings["batch_size"])
