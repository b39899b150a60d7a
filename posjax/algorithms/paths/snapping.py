"""Snaps (rounds and prunes) the weights of a nearly exact `PairNetwork`, to make it exact.

The network's step is the maximum of two minima, each of two linear functions. The parameter `forms`
holds the coefficients of those four functions.

Rounding alone does not give weights that are exact at every graph size. Gradient descent never
reaches an infinite initial value, and a linear function that is never selected on small graphs may
be selected on large ones. So rounding is followed by a greedy local search, which changes one
weight or drops one part of the step at a time. The search minimises the error plus a tiny penalty
for each term of the step.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from posjax.algorithms.snapping import NOISE_FLOOR
from posjax.layers.looped.pairs import PairNetwork
from posjax.tasks.examples import Examples
from posjax.tasks.graphs.task import without_infinities
from posjax.types import Array, Params

_DENOMINATORS, _MOST_CHANGES = (1, 2, 10, 100), 12
_CONSTANTS, _COST_OF_A_TERM = (0, 1, np.inf, -np.inf), 1e-12


def snapped(params: Params, examples: Examples) -> Params | None:
    """Returns the simplest weights nearby that are exact on these examples, if there are any."""

    def cost(candidate: Params) -> float:
        return error_of(candidate, examples) + _COST_OF_A_TERM * _terms(candidate)

    for denominator in _DENOMINATORS:
        start = jax.tree.map(lambda x, d=denominator: np.round(x * d) / d + 0, params["start"])
        best = params | {"start": start, "forms": np.round(params["forms"]) + 0}
        for _ in range(_MOST_CHANGES):
            best, before = min([best, *_neighbours(best)], key=cost), best
            if best is before:
                break
        if error_of(best, examples) < NOISE_FLOOR**2:
            return best
    return None


def error_of(params: Params, examples: Examples) -> float:
    """Returns the relative MSE, with each entry's relative squared error capped at 1.

    The cap keeps the mean finite when an output or a target is infinite.
    """
    return float(_error(params, examples.inputs, examples.targets))


@jax.jit
def _error(params: Params, graphs: Array, targets: Array) -> jax.Array:
    outputs: Array = PairNetwork().apply({"params": params}, graphs)
    errors = (outputs - targets) ** 2 / jnp.mean(without_infinities(targets) ** 2)
    return jnp.where(outputs == targets, 0, jnp.fmin(errors, 1)).mean()


def _neighbours(params: Params) -> Iterator[Params]:
    forms, start = params["forms"], params["start"]

    def changed(array: np.ndarray, at: Array, value: Array) -> np.ndarray:
        array = np.array(array)
        array[at] = value
        return array

    # Remove a whole minimum, or one of its two linear functions, by overwriting it with a copy of
    # the other one.
    for group in (0, 1):
        yield params | {"forms": changed(forms, group, forms[1 - group])}
        for form in (0, 1):
            yield params | {"forms": changed(forms, (group, form), forms[group, 1 - form])}
    for at, value in itertools.product(np.argwhere(forms), (0.0, 1.0)):
        yield params | {"forms": changed(forms, tuple(at), value)}
    for at, value in itertools.product(np.argwhere(~np.isnan(start["bias"])), _CONSTANTS):
        yield params | {"start": start | {"bias": changed(start["bias"], at, value)}}


def _terms(params: Params) -> float:
    """Measures the algorithm's complexity: roughly its number of terms and constants."""
    groups = {frozenset(map(tuple, group)) for group in params["forms"]}
    constants = np.isfinite(params["start"]["bias"]) & (params["start"]["bias"] != 0)
    return sum(1 + np.abs(form).sum() for group in groups for form in group) + constants.sum()
