"""Compiles parallel protocols to weights, and extracts provable algorithms from trained weights.

The names in `__all__` are the public interface.
"""

from posjax.algorithms.extract import extract
from posjax.algorithms.prove import prove
from posjax.algorithms.symbolic.fold import Fold
from posjax.protocols.interpreter import interpret
from posjax.protocols.protocol import Protocol
from posjax.protocols.routing import benes_route, benes_settings, self_route
from posjax.protocols.words import if_positive, maximum, minimum
from posjax.theory.compiler.exact_models import exact_model, list_ranking
from posjax.theory.compiler.weights import compile_protocol

__all__ = [
    "Fold",
    "Protocol",
    "benes_route",
    "benes_settings",
    "compile_protocol",
    "exact_model",
    "extract",
    "if_positive",
    "interpret",
    "list_ranking",
    "maximum",
    "minimum",
    "prove",
    "self_route",
]
