"""From a network on symbols, to finite tables.

The network is run with each new state snapped to the nearest known state of its class. One that
has no such neighbour within a radius becomes a known state itself.
"""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from posjax.layers.partner import HALVES, PartnerNetwork
from posjax.models.model import PRECISION
from posjax.theory.extracted import Tables
from posjax.theory.limits import MOST_TABLE_STATES
from posjax.theory.wiring import SIDES, Wiring, communicate, sides_that_matter
from posjax.types import Params

# Root mean square distances, between states whose own is 1. At the first, a class is a state.
_RADII = (np.inf, 1.2, 1.0, 0.85, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
_AT_ONCE = 1024  # Every call has this many states, so that there is one compile.
_UNSEEN = -1


class _TooManyStates(Exception):
    pass


def tabulations(
    network: PartnerNetwork, params: Params, wiring: Wiring, per_example: bool, x: np.ndarray
) -> Iterator[Tables]:
    """Ever finer tables, of the states that the strings x lead to."""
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
        start = self._snap(*_encode(self._network, self._params), self._radius)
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
        """Each vector's state. Without a radius it is the nearest, if need be of another class."""
        states = []
        for vector, its_class in zip(np.asarray(vectors), np.asarray(classes), strict=True):
            distances = np.sqrt(((self._vectors - vector) ** 2).mean(axis=1))
            of_its_class = np.where(self._classes == its_class, distances, np.inf)
            if (of_its_class < (radius or np.inf)).any():
                states.append(of_its_class.argmin())
            elif radius is None:
                states.append(distances.argmin())
            elif len(self._classes) == MOST_TABLE_STATES:
                raise _TooManyStates
            else:
                states.append(len(self._classes))
                self._vectors = np.vstack([self._vectors, vector])
                self._classes = np.append(self._classes, its_class)
        return np.array(states)


@functools.partial(jax.jit, static_argnums=0)
def _encode(network: PartnerNetwork, params: Params) -> tuple[jax.Array, jax.Array]:
    """Each symbol's state and its class."""
    with jax.default_matmul_precision(PRECISION):
        states = network.encode(params, np.eye(network.in_features, dtype=np.float32))
        return states.T, network.decode(params, states).argmax(axis=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(
    network: PartnerNetwork, half: str, params: Params, operands: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """From operands [count, 2, features], the next states and their classes."""
    with jax.default_matmul_precision(PRECISION):
        states = network.update(params, half, operands[:, 0].T, operands[:, 1].T)
        return states.T, network.decode(params, states).argmax(axis=0)
