"""The benchmark's cases. Each has a task to learn, and reference implementations in JAX."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from posjax.algorithms.symbolic.fold import Fold
from posjax.tasks.custom import Task
from posjax.types import Array, Tree

Draw = Callable[[np.random.Generator, int, int], np.ndarray]

_FEE, _DECAY, _DISCOUNT, _EMPTY, _FULL = 0.5, 0.9, 0.99, -40, 900
_QUOTE = 1  # The symbols 0, 1 and 2 stand for a letter, a quotation mark and a comma.


class Case(NamedTuple):
    """One task of the benchmark, with two reference implementations.

    `draw(rng, count, n)` samples `count` input lists of length n. `sequential` and `parallel` both
    map such a batch [count, n, ...] to its answers: the first with a loop, and the second without.
    """

    task: Task
    draw: Draw
    sequential: Callable[[Array], Array]
    parallel: Callable[[Array], Array]


def _loop(
    start: tuple[float, ...],
    step: Callable[..., tuple[Array, ...]],
    output: Callable[..., Array] = lambda *state: state[0],
    reverse: bool = False,
) -> Callable[[Array], Array]:
    def advance(state: Tree, item: Array) -> tuple[Tree, Array]:
        state = step(*state, item)
        return state, output(*state)

    def run(x: Array) -> Array:
        first = tuple(jnp.full(len(x), value, x.dtype) for value in start)
        return jax.lax.scan(advance, first, x.swapaxes(0, 1), reverse=reverse)[1].swapaxes(0, 1)

    return run


def _prefixes(merge: Callable[..., Tree], *elements: Array, reverse: bool = False) -> Tree:
    """Runs an associative scan along axis 1, and returns a summary of each prefix of the list.

    A summary of a segment is a tuple of arrays, and `elements` gives the summary of each single
    item. `merge` combines two adjacent segments. Its arguments are the arrays that summarise the
    earlier segment, followed by those that summarise the later one.
    """
    arrays = tuple(jnp.broadcast_arrays(*elements))
    return jax.lax.associative_scan(lambda a, b: merge(*a, *b), arrays, reverse, axis=1)


def _affine(slope: Array, shift: Array, later_slope: Array, later_shift: Array) -> Tree:
    return slope * later_slope, later_slope * shift + later_shift


def _queue_in_parallel(x: Array) -> Array:
    def merge(total: Array, floor: Array, later_total: Array, later_floor: Array) -> Tree:
        return total + later_total, jnp.maximum(floor + later_total, later_floor)

    return jnp.maximum(*_prefixes(merge, x, jnp.zeros_like(x)))


def _kadane_step(suffix: Array, best: Array, x: Array) -> Tree:
    suffix = jnp.maximum(suffix, 0) + x
    return suffix, jnp.maximum(best, suffix)


def _kadane_in_parallel(x: Array) -> Array:
    def merge(*entries: Array) -> Tree:
        (total, prefix, suffix, best), later = entries[:4], entries[4:]
        return (
            total + later[0],
            jnp.maximum(prefix, total + later[1]),
            jnp.maximum(later[2], suffix + later[0]),
            jnp.maximum(jnp.maximum(best, later[3]), suffix + later[1]),
        )

    return _prefixes(merge, x, x, x, x)[3]


def _trading_step(larger: Any, cash: Any, held: Any, price: Any) -> Tree:
    return larger(cash, held + price - _FEE), larger(held, cash - price)


def _trading_in_parallel(price: Array) -> Array:
    def merge(*entries: Array) -> Tree:
        # Each segment is a 2 x 2 matrix, given row by row. Merging is their (max, +) product.
        earlier, later = entries[:4], entries[4:]
        return tuple(
            jnp.maximum(later[2 * i] + earlier[j], later[2 * i + 1] + earlier[2 + j])
            for i, j in np.ndindex(2, 2)
        )

    zeros = jnp.zeros_like(price)
    return _prefixes(merge, zeros, price - _FEE, -price, zeros)[0]


def _window_in_parallel(x: Array) -> Array:
    """Returns the maximum of each window of three items, which needs only shifts and no scan."""
    padded = jnp.pad(x, ((0, 0), (2, 0)), constant_values=-jnp.inf)
    return jnp.maximum(jnp.maximum(padded[:, :-2], padded[:, 1:-1]), x)


def _tank_in_parallel(x: Array) -> Array:
    def merge(shift: Array, low: Array, high: Array, later_shift: Array, *limits: Array) -> Tree:
        return shift + later_shift, *(jnp.clip(end + later_shift, *limits) for end in (low, high))

    return jnp.clip(*_prefixes(merge, x, jnp.full_like(x, _EMPTY), jnp.full_like(x, _FULL)))


def _welford_step(count: Any, mean: Any, squares: Any, x: Any) -> Tree:
    new_mean = mean + (x - mean) / (count + 1)
    return count + 1, new_mean, squares + (x - mean) * (x - new_mean)


def _variance_in_parallel(x: Array) -> Array:
    def merge(count: Array, mean: Array, squares: Array, *later: Array) -> Tree:
        share, gap = later[0] / (count + later[0]), later[1] - mean
        return count + later[0], mean + gap * share, squares + later[2] + gap**2 * count * share

    count, _, squares = _prefixes(merge, jnp.ones_like(x), x, jnp.zeros_like(x))
    return squares / count


def _uniform(low: float, high: float) -> Draw:
    return lambda rng, count, n: rng.uniform(low, high, (count, n))


def _numbers_with(second: Callable[[np.ndarray], np.ndarray]) -> Draw:
    """Returns a sampler of lists in which each item is a pair.

    The first number of a pair is standard normal. The second is `second(u)`, where u is drawn
    uniformly between 0 and 1.
    """
    return lambda rng, *shape: np.stack([rng.normal(size=shape), second(rng.random(shape))], -1)


def _queue() -> Case:
    return Case(
        Task.from_function(Fold(lambda wait, x: max(wait + x, 0), start=0)),
        _uniform(-1.1, 1),
        _loop((0,), lambda wait, x: (jnp.maximum(wait + x, 0),)),
        _queue_in_parallel,
    )


def _kadane() -> Case:
    fold = Fold(
        lambda state, x: (suffix := max(state[0], 0) + x, max(state[1], suffix)),
        start=lambda x: (x, x),
        output=lambda state: state[1],
    )
    loop = _loop((-np.inf, -np.inf), _kadane_step, lambda _, best: best)
    return Case(Task.from_function(fold), _uniform(-1, 1), loop, _kadane_in_parallel)


def _trading() -> Case:
    fold = Fold(
        lambda state, price: _trading_step(max, state[0], state[1], price),
        start=lambda price: (0, -price),
        output=lambda state: state[0],
    )
    loop = _loop((0, -np.inf), functools.partial(_trading_step, jnp.maximum))
    return Case(Task.from_function(fold), _uniform(1, 3), loop, _trading_in_parallel)


def _window() -> Case:
    fold = Fold(lambda state, x: (x, *state[:2]), start=lambda x: (x, x, x), output=max)
    loop = _loop(
        (-np.inf,) * 3,
        lambda _, last, second, x: (jnp.maximum(jnp.maximum(last, second), x), x, last),
    )
    return Case(Task.from_function(fold), _uniform(-1, 1), loop, _window_in_parallel)


def _moving_average() -> Case:
    return Case(
        Task.from_function(Fold(lambda mean, x: _DECAY * mean + 0.1 * x, start=0)),
        _uniform(-1, 1),
        _loop((0,), lambda mean, x: (_DECAY * mean + 0.1 * x,)),
        lambda x: _prefixes(_affine, jnp.full_like(x, _DECAY), 0.1 * x)[1],
    )


def _quote_state() -> Case:
    return Case(
        Task.from_automaton([[0, 1, 0], [1, 0, 1]]),
        lambda rng, *shape: rng.integers(3, size=shape),
        _loop((0,), lambda is_inside, x: (is_inside ^ (x == _QUOTE),)),
        lambda x: _prefixes(lambda a, b: (a ^ b,), (x == _QUOTE).astype(x.dtype))[0],
    )


def _returns() -> Case:
    draw = _numbers_with(lambda chance: chance < 0.1)
    fold = Fold(
        lambda later, x: x[0] + _DISCOUNT * (1 - x[1]) * later,
        start=0,
        over="suffix",
        in_features=2,
    )
    return Case(
        Task.from_function(fold, sampler=draw),
        draw,
        _loop((0,), lambda later, x: (x[:, 0] + _DISCOUNT * (1 - x[:, 1]) * later,), reverse=True),
        lambda x: _prefixes(_affine, _DISCOUNT * (1 - x[..., 1]), x[..., 0], reverse=True)[1],
    )


def _gated_average() -> Case:
    draw = _numbers_with(lambda gate: gate)
    fold = Fold(lambda mean, x: (1 - x[1]) * mean + x[1] * x[0], start=0, in_features=2)
    return Case(
        Task.from_function(fold, sampler=draw),
        draw,
        _loop((0,), lambda mean, x: ((1 - x[:, 1]) * mean + x[:, 1] * x[:, 0],)),
        lambda x: _prefixes(_affine, 1 - x[..., 1], x[..., 1] * x[..., 0])[1],
    )


def _mean() -> Case:
    def step(total: Any, count: Any, x: Any) -> Tree:
        return total + x, count + 1

    fold = Fold(
        lambda state, x: step(state[0], state[1], x), start=(0, 0), output=lambda s: s[0] / s[1]
    )
    return Case(
        Task.from_function(fold),
        _uniform(-1, 3),
        _loop((0, 0), step, jnp.divide),
        lambda x: _prefixes(lambda a, b: (a + b,), x)[0] / jnp.arange(1, x.shape[1] + 1)[None],
    )


def _variance() -> Case:
    """Returns the case of the running variance.

    It is measured on values near a million, where a formula based on sums of squares would lose
    every digit.
    """
    fold = Fold(
        lambda s, x: _welford_step(s[0], s[1], s[2], x),
        start=(0, 0, 0),
        output=lambda s: s[2] / s[0],
    )
    return Case(
        Task.from_function(fold),
        _uniform(1e6 - 100, 1e6 + 100),
        _loop((0, 0, 0), _welford_step, lambda count, _, squares: squares / count),
        _variance_in_parallel,
    )


def _tank() -> Case:
    draw = _uniform(-300, 300)
    fold = Fold(lambda level, x: min(max(level + x, _EMPTY), _FULL), start=0)
    return Case(
        Task.from_function(fold, sampler=draw),
        draw,
        _loop((0,), lambda level, x: (jnp.clip(level + x, _EMPTY, _FULL),)),
        _tank_in_parallel,
    )


CASES: dict[str, Callable[[], Case]] = {
    "Lindley's queue": _queue,
    "Kadane's algorithm": _kadane,
    "trading with a fee": _trading,
    "maximum of 3": _window,
    "moving average": _moving_average,
    "quote state in CSV": _quote_state,
    "discounted returns": _returns,
    "gated average": _gated_average,
    "running mean": _mean,
    "running variance": _variance,
    "tank": _tank,
}
