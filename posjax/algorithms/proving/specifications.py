"""Specifications of the built-in tasks on numbers, in a form that the solver can reason about."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from posjax.algorithms.symbolic.fold import Fold
from posjax.protocols.domains import Domain
from posjax.tasks.functions import scale_equivariant
from posjax.tasks.lists import targets

# A function from lists [..., n] to their targets, which computes with the operations of the given
# `Domain`.
Outputs: TypeAlias = Callable[[np.ndarray, Domain], np.ndarray]
Specification: TypeAlias = "Fold | Outputs"


def specification_of(function: Any) -> "Specification | None":
    """Returns the symbolic specification of a task's function, or None if it has none.

    Only a `Fold` or a built-in target function has a specification. A wrapper around one of those
    has none, as the wrapper may compute anything.
    """
    # The only wrapper that is safe to remove is `scale_equivariant`. It is recognised by its code
    # object. A marker attribute would be unreliable, because `functools.wraps` would copy the
    # marker to any other wrapper around it.
    while getattr(function, "__code__", None) is scale_equivariant(abs).__code__:
        function = function.__closure__[0].cell_contents
    if type(function).__call__ is Fold.__call__:
        return function
    return next((known for key, known in BUILT_IN.items() if key is function), None)


def _sorted_prefixes(x: np.ndarray, domain: Domain) -> list[list[np.ndarray]]:
    """Sorts each prefix by insertion."""
    prefixes: list[list[np.ndarray]] = [[]]
    for new in np.split(x, x.shape[-1], axis=-1):
        smaller = []
        for old in prefixes[-1]:
            smaller.append(domain.min(old, new))
            new = domain.max(old, new)
        prefixes.append([*smaller, new])
    return prefixes[1:]


def in_order(x: np.ndarray, domain: Domain) -> np.ndarray:
    return np.concatenate(_sorted_prefixes(x, domain)[-1], axis=-1)


def _medians(x: np.ndarray, domain: Domain) -> np.ndarray:
    middles = [s[len(s) // 2] + s[~(len(s) // 2)] for s in _sorted_prefixes(x, domain)]
    return np.concatenate(middles, axis=-1) * domain.number(Fraction(1, 2))


def _kadane(state: tuple[float, float], x: float) -> tuple[float, float]:
    best_ending_here = max(state[0], 0) + x
    return best_ending_here, max(state[1], best_ending_here)


# Keyed by the function that computes the task's targets.
BUILT_IN: dict[Callable[..., Any], Specification] = {
    targets.cumsum: Fold(lambda total, x: total + x),
    targets.cummin: Fold(min),
    targets.cummedian: _medians,
    targets.sort: in_order,
    targets.maxsubarray: Fold(_kadane, start=lambda x: (x, x), output=lambda state: state[1]),
}
