"""From a network on symbols, to finite tables.

The network is run with each new state snapped to the nearest known state of its class. One that
has no such neighbour within a radius becomes a known state itself.
"""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from posjax.layers.looped.partner import HALVES, PartnerNetwork
from posjax.models.base import PRECISION
from posjax.theory.extraction.algorithms import Tables
from posjax.theory.extraction.wiring import SIDES, Wiring, communicate, sides_that_matter
from posjax.types import Params

MOST_TABLE_STATES = 512
# Root mean square distances, between states of size 1. At the first, a class is a state.
_RADII = (np.inf, 1.2, 1.0, 0.85, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
_AT_ONCE = 1024  # Every call has this many states, so that there is one compile.
_UNSEEN = -1


class _TooManyStates(Exception):
    pass


def tabulations(
    network: PartnerNetwork, params: Params, wiring: Wiring, per_example: bool, x: np.ndarray
) -> Iterator[Tables]:
    """Yields ever finer tables, of the states that the strings x lead to."""
    for radius in _RADII:
        try:
            yield _States(network, params, radius).tables(wiring, per_example, x)
        except _TooManyStates:
            return


class _States:
    def __init__(self, network: PartnerNetwork, params: Params, radius: float) -> None:
        self._network, self._params, self._radius = network, params, radius
        self._vectors, self._classes = np.empty((0, network.features)), np.empty(0, int)
        self._steps = np.full((2, MOST_TABLE_STATES, MOST_TABLE_STATES), _UNSEEN)

    def tables(self, wiring: Wiring, per_example: bool, x: np.ndarray) -> Tables:
        vectors, classes = jax.device_get(_encode(self._network, self._params))
        start = self._snap(vectors, classes, self._radius)
        sides = sides_that_matter(wiring, per_example)

        def update(side: int, own: np.ndarray, partner: np.ndarray) -> np.ndarray:
            return self._next(side, own, partner, self._radius) if side in sides else own

        communicate(wiring, start[x], update)
        own, partner = np.indices((len(self._classes),) * 2)
        steps = []
        for side in SIDES:
            # Training need not have reached the other entries, so they may add no state.
            seen = self._steps[side, own, partner]
            keeps = ((seen == own) | (seen == _UNSEEN)).all()
            steps.append(own if keeps else self._next(side, own, partner, None))
        order = np.argsort(self._classes, kind="stable")
        number = np.argsort(order)
        renumbered = number[np.array(steps)[:, order][:, :, order]]
        return Tables(wiring, per_example, number[start], renumbered, self._classes[order])

    def _next(
        self, side: int, own: np.ndarray, partner: np.ndarray, radius: float | None
    ) -> np.ndarray:
        wanted = np.zeros_like(self._steps[side], bool)
        wanted[own, partner] = True
        entries = np.argwhere(wanted & (self._steps[side] == _UNSEEN))
        for at in range(0, len(entries), _AT_ONCE):
            some = entries[at : at + _AT_ONCE]
            operands = np.float32(self._vectors[np.resize(some, (_AT_ONCE, 2))])
            results = _update(self._network, HALVES[side], self._params, operands)
            vectors, classes = (np.asarray(result)[: len(some)] for result in results)
            self._steps[side, *some.T] = self._snap(vectors, classes, radius)
        return self._steps[side, own, partner]

    def _snap(self, vectors: np.ndarray, classes: np.ndarray, radius: float | None) -> np.ndarray:
        """Finds each vector's state. With no radius that is the nearest, even of another class."""
        distances = _distances(vectors, self._vectors)
        is_alike = classes[:, None] == self._classes
        lonely = ~(is_alike & (distances < (radius or np.inf))).any(axis=1)
        states = np.zeros(len(vectors), int)
        if distances.size:
            states = np.where(is_alike | lonely[:, None], distances, np.inf).argmin(axis=1)
        while radius and lonely.any():
            new = lonely.argmax()
            if len(self._classes) == MOST_TABLE_STATES or not np.isfinite(vectors[new]).all():
                raise _TooManyStates
            near = (_distances(vectors, vectors[[new]])[:, 0] < radius) & (classes == classes[new])
            states[lonely & near] = len(self._classes)
            self._vectors = np.vstack([self._vectors, vectors[new]])
            self._classes, lonely = np.append(self._classes, classes[new]), lonely & ~near
        return states


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squares = (first**2).sum(axis=1)[:, None] - 2 * first @ second.T + (second**2).sum(axis=1)
    return np.sqrt(np.maximum(squares, 0) / first.shape[1])


@functools.partial(jax.jit, static_argnums=0)
def _encode(network: PartnerNetwork, params: Params) -> tuple[jax.Array, jax.Array]:
    """Computes each symbol's state and its class."""
    with jax.default_matmul_precision(PRECISION):
        states = network.encode(params, np.eye(network.in_features, dtype=np.float32))
        return states.T, network.decode(params, states).argmax(axis=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(
    network: PartnerNetwork, half: str, params: Params, operands: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Computes the next states and their classes from operands [count, 2, features]."""
    with jax.default_matmul_precision(PRECISION):
        states = network.update(params, half, operands[:, 0].T, operands[:, 1].T)
        return states.T, network.decode(params, states).argmax(axis=0)
