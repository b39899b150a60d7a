"""The paper's expressivity theorem as a compiler, from parallel protocols to weights.

The names in `__all__` are the public interface.
"""

from posjax.theory.algorithms import exact_model, list_ranking
from posjax.theory.compiler import compile_protocol
from posjax.theory.interpreter import interpret
from posjax.theory.operations import if_positive, maximum, minimum
from posjax.theory.protocol import Protocol
from posjax.theory.routing import benes_route, benes_settings, self_route

__all__ = [
    "Protocol",
    "benes_route",
    "benes_settings",
    "compile_protocol",
    "exact_model",
    "if_positive",
    "interpret",
    "list_ranking",
    "maximum",
    "minimum",
    "self_route",
]
