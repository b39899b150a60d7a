"""The settings of each kind of model."""

import dataclasses

from posjax.config.attention import AttentionChoice
from posjax.config.fields import Settings, setting
from posjax.config.symmetry import SymmetrySettings
from posjax.errors import InputError, named

ENCODINGS = ("one_hot", "binary", "sinusoidal", "learned")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes(Settings):
    num_layers: int = setting(
        "Transformer blocks; for the looped model, hidden layers of its MLP", 3, between=(1, 64)
    )
    width: int = setting("features of each node inside the network", 16, between=(1, 4096))
    mlp_width: int = setting("hidden width of each MLP", 32, between=(1, 16384))
    num_heads: int = setting("attention heads; must divide the width", 2, between=(1, 64))
    use_bias: bool = setting("give every Dense a bias", True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackSettings(Sizes):
    """The sizes of a stack of Transformer blocks. `num_heads` must divide `width`."""

    positions_in_input: bool = setting("also append the positional encodings P to the input", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.num_heads:
            divisors = [heads for heads in range(1, 65) if self.width % heads == 0]
            raise InputError(
                f"{named('num_heads', self.num_heads)}: must divide {named('width', self.width)}, "
                f"so one of {', '.join(map(str, divisors))}"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CausalSettings(StackSettings, AttentionChoice):
    """The settings of the GPT-style Transformer of the k-hop task."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerSettings(StackSettings):
    residual: bool = setting("add each block's input to its output", True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListSettings(TransformerSettings, SymmetrySettings, AttentionChoice):
    encoding: str = setting("the positional encoding P", choices=ENCODINGS, default="one_hot")
    patch_size: int = setting("neighbouring values that share a node", 1, between=(1, 4096))
    pooling: str = setting(
        "the nodes from which a per-example output is read",
        "scratch",
        choices=("scratch", "mean", "all"),
    )
    key_width: int | None = setting("width of each head's Q and K", None, between=(1, 4096))
    paired_init: bool = setting(
        "initialise blocks as the identity, with hidden units in pairs w and -w", False
    )
    root_loss: bool = setting("minimise the square root of each example's loss", False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopedSettings(SymmetrySettings):
    block: str = setting(
        "the looped model's block; heads is only for loading old runs",
        "partner",
        choices=("partner", "heads"),
    )
    inner_loop: bool = setting("after each level, run the lower ones again", False)
    relu_penalty: float = setting(
        "L2 penalty on the looped network's ReLU activations", 0.0, between=(0, 1)
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadsSettings(Sizes, LoopedSettings):
    """The settings of a looped model with `block="heads"`, which is kept to load old runs."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartnerSettings(LoopedSettings):
    semirings: bool = setting("try scans over semirings, if the examples allow one", False)
    candidates: int = setting(
        "random initialisations to train of the large partner network", 1, between=(1, 64)
    )
    num_layers: int = setting("hidden layers of the largest network's MLPs", between=(1, 64))
    width: int = setting("width of the largest network's state", between=(1, 4096))
    mlp_width: int = setting("hidden width of each MLP", between=(1, 16384))
    use_bias: bool = setting("give every Dense a bias")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairSettings(Settings):
    restarts: int = setting("looped networks to train at once on a graph task", between=(1, 1024))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptSettings(TransformerSettings):
    layout: str = setting(
        "how a prompt is encoded as nodes", "compact", choices=("compact", "characters")
    )
    gate_layers: int = setting("blocks that read the names and gate the values", 0, between=(0, 64))
    text_gain: float = setting("factor on a prompt's one-hot text features", 1.0, between=(0, 100))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Settings(Settings):
    pretrained: str = setting("a GPT-2's Hugging Face name, or its folder")
    loss_on_prompt: bool = setting("train GPT-2 on the prompt's tokens too")
