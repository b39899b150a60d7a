"""What a kind of model declares, and the settings and recipes that several share."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
from etils import epath

from posjax.config.fields import Settings
from posjax.config.models import Sizes, TransformerSettings
from posjax.layers.attention import ATTENTION_TYPES
from posjax.layers.transformer import PositionalTransformer
from posjax.models.base import PRECISION, Footprint, Model
from posjax.models.objective import Objective
from posjax.tasks.base import Task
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
    spec: Any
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


def footprint_of(sizes: Sizes, nodes: int, shared_attention: bool) -> Footprint:
    kept = 4 * sizes.width + 2 * sizes.mlp_width
    if not shared_attention:
        kept += 3 * sizes.num_heads * (nodes + sizes.width)
    return Footprint.of(nodes, max(sizes.width, sizes.mlp_width), sizes.num_layers * kept)


def network_of(settings: TransformerSettings, name: str) -> PositionalTransformer:
    return PositionalTransformer(
        num_layers=settings.num_layers,
        features=settings.width,
        num_heads=settings.num_heads,
        mlp_features=settings.mlp_width,
        attention=ATTENTION_OF[name],
        residual=settings.residual,
        use_bias=settings.use_bias,
        precision=PRECISION,
    )


def input_for(chosen: Values) -> Values:
    """Standard attention has no way but its input to tell the nodes apart."""
    return {"positions_in_input": ATTENTION_OF[chosen["model"]] == "standard"}


def steps_of(epochs: int, settings: Values) -> int:
    return epochs * -(-settings["train_samples"] // settings["batch_size"])
