"""From parallel protocols to weights, and from trained weights to algorithms with proofs.

The names in `__all__` are the public interface.
"""

from posjax.theory.algorithms import exact_model, list_ranking
from posjax.theory.compiler import compile_protocol
from posjax.theory.extraction import extract
from posjax.theory.interpreter import interpret
from posjax.theory.meanings import Fold
from posjax.theory.operations import if_positive, maximum, minimum
from posjax.theory.protocol import Protocol
from posjax.theory.proving import prove
from posjax.theory.routing import benes_route, benes_settings, self_route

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
