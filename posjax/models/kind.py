"""`ModelKind`, which registers a kind of model, and helpers that the Transformers share."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Generic, NamedTuple, TypeVar

from posjax.config.fields import Settings
from posjax.config.models import Sizes, TransformerSettings
from posjax.config.presets import Presets
from posjax.layers.attention import ATTENTION_TYPES
from posjax.layers.dense import AttentionLike
from posjax.layers.transformer import PositionalTransformer
from posjax.models.base import PRECISION, Footprint, Model
from posjax.models.objective import Objective
from posjax.models.search import Search
from posjax.tasks.base import BaseTask
from posjax.tasks.specs import InputSpec
from posjax.types import Json, Module, Params, StoredPath

# Maps the name of each model that is built from the paper's blocks to its type of attention.
# "normalized" is a standard Transformer that divides its input by the largest magnitude, and scales
# its output back.
ATTENTION_OF = {name: name for name in ATTENTION_TYPES} | {"normalized": "standard"}

SettingsT = TypeVar("SettingsT", bound=Settings)
SpecT = TypeVar("SpecT", bound=InputSpec)


class Blueprint(NamedTuple, Generic[SettingsT, SpecT]):
    """The arguments from which a `ModelKind` builds a model."""

    name: str
    settings: SettingsT
    spec: SpecT
    folder: StoredPath | None = None  # When loading, the folder that holds the model's `files`.
    module: Module | None = None  # The user's own module, if there is one.
    attention: AttentionLike | None = None  # A layer to use in place of the built-in attention.
    architecture: Json | None = None  # The network that a search chose, if there was one.


@dataclasses.dataclass(frozen=True)
class ModelKind(Generic[SettingsT, SpecT]):
    """An entry in the registry of models, which is in `posjax/kinds.py`.

    A run uses this kind if its `model` setting is one of `names`, and its task's input spec has the
    type `reads`. The input spec describes the task's inputs and outputs (see `tasks/specs.py`).

    Attributes:
        search: a function that takes the objective and any initial parameters, and returns the
            `Search` that trains the model by trying several networks (see `search.py`). It is None
            for a model that is trained by plain gradient descent.
        check_task: raises InputError for a task that this model cannot be trained on.
        block: if several kinds have the same name, the value of the `block` setting that selects
            this one.
        pretrained: whether the model starts from large downloaded weights, whose size is unknown
            until they are downloaded.
    """

    names: Collection[str]
    reads: type[SpecT]
    settings: type[SettingsT]
    build: Callable[[Blueprint[SettingsT, SpecT]], Model]
    presets: Presets
    objective: type[Objective] = Objective
    search: Callable[[Objective, Params], Search] | None = None
    check_task: Callable[[BaseTask], None] = lambda task: None
    block: str | None = None
    pretrained: bool = False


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
