"""Elementwise functions that a learned loop may use. Each accepts a `Term` or a NumPy array."""

from collections.abc import Callable
from typing import Any

from posjax.protocols.domains import FUNCTIONS
from posjax.protocols.terms import Term


def _on_terms_too(name: str) -> Callable[[Any], Any]:
    return lambda x: Term(name, x) if isinstance(x, Term) else FUNCTIONS[name](x)


reciprocal, sqrt, exp, log = map(_on_terms_too, ("reciprocal", "sqrt", "exp", "log"))
