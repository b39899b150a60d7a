"""What a kind of model declares, and the parts that the Transformers share."""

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

# The attention of each model that is a stack of the paper's blocks. "normalized" divides its
# input by the largest magnitude, and scales its output back.
ATTENTION_OF = {name: name for name in ATTENTION_TYPES} | {"normalized": "standard"}

SettingsT = TypeVar("SettingsT", bound=Settings)
SpecT = TypeVar("SpecT", bound=InputSpec)


class Blueprint(NamedTuple, Generic[SettingsT, SpecT]):
    """All that a model is built from."""

    name: str
    settings: SettingsT
    spec: SpecT
    folder: StoredPath | None = None  # That of a stored model, which holds its `files`.
    module: Module | None = None  # The user's, if the model is a custom one.
    attention: AttentionLike | None = None  # A layer to use in place of the model's own.
    architecture: Json | None = None  # The network that a search found, if the kind has a search.


@dataclasses.dataclass(frozen=True)
class ModelKind(Generic[SettingsT, SpecT]):
    """A row of the registry. `names` pick it, for a task whose input spec is `reads`.

    Attributes:
        search: given the objective and any initial parameters, returns the search that finds the
            model. It is None for a model that is simply trained.
        check_task: raises InputError for a task that it cannot be trained on.
        block: the value of that setting which picks it, among kinds that share a name.
        pretrained: whether it is large, and of a size that is known only once it is fetched.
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
