from . import nnx, theory
from . import sklearn as sklearn
from .layers.attention import PositionalAttention
from .layers.encodings import (
    LearnedPositions,
    binary_positions,
    one_hot_positions,
    sinusoidal_positions,
)
from .layers.functional import positional_attention, positional_attention_weights
from .layers.looped.bitwise import BitwiseAttention, bitwise_attention
from .layers.looped.pairs import PairNetwork
from .layers.looped.partner import PartnerTransformer
from .layers.looped.scans import AutomatonScan, SemiringScan
from .layers.looped.transformer import LoopedTransformer
from .layers.torch_weights import from_torch
from .layers.transformer import PositionalTransformer, TransformerBlock
from .loading import load
from .optim.soap import soap
from .predictor import Predictor
from .sweeps.calls import report, report_figures, sweep
from .tasks.custom import Task
from .tasks.functions import scale_equivariant
from .training.fit import fit
from .version import __version__

__all__ = [
    "AutomatonScan",
    "BitwiseAttention",
    "LearnedPositions",
    "LoopedTransformer",
    "PairNetwork",
    "PartnerTransformer",
    "PositionalAttention",
    "PositionalTransformer",
    "Predictor",
    "SemiringScan",
    "Task",
    "TransformerBlock",
    "__version__",
    "binary_positions",
    "bitwise_attention",
    "fit",
    "from_torch",
    "load",
    "nnx",
    "one_hot_positions",
    "positional_attention",
    "positional_attention_weights",
    "report",
    "report_figures",
    "scale_equivariant",
    "sinusoidal_positions",
    "soap",
    "sweep",
    "theory",
]
