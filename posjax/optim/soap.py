"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of Shampoo's two factors."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

# Rounding in a rotation leaks a large direction into the small ones that SOAP amplifies.
_PRECISION = jax.lax.Precision.HIGHEST


class _Side(NamedTuple):
    """What is known of a matrix's rows, or of its columns."""

    covariance: jax.Array
    basis: jax.Array


class _Moments(NamedTuple):
    """One parameter's state. A side that is not rotated is None."""

    mean: jax.Array  # In the parameter's own coordinates, so a new basis leaves it valid.
    square: jax.Array  # In the rotated coordinates.
    rows: _Side | None
    columns: _Side | None


class SoapState(NamedTuple):
    """Updates made so far, and the moments of all parameters of each shape, stacked.

    Stacking makes a few large operations of many tiny ones, to compile and to run.
    """

    step: jax.Array
    moments: dict[str, _Moments]


def soap(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.95,
    b2: float = 0.95,
    eps: float = 1e-12,
    weight_decay: float = 0.0,
    refresh_every: int = 20,
    max_features: int = 1024,
) -> optax.GradientTransformation:
    """The SOAP optimiser.

    A parameter with two or more axes counts as a matrix whose columns are its last axis.
    Vectors and scalars get plain Adam. The bases start as the identity, so use a warm-up.

    >>> optimizer = soap(0.1)
    >>> params = {"kernel": jnp.ones((3, 2))}
    >>> updates, state = optimizer.update(params, optimizer.init(params), params)
    >>> updates["kernel"].shape
    (3, 2)

    Args:
        learning_rate: a number or an Optax schedule.
        b1: decay of the gradient's mean.
        b2: decay of its square and of the two covariances.
        eps: added to the denominator.
        weight_decay: decoupled, as in AdamW. Unless it is 0, `update` needs the parameters.
        refresh_every: steps between refreshes of the bases, each one QR iteration.
        max_features: a side longer than this is not rotated, since that costs its square.
    """
    if refresh_every < 1:
        raise ValueError(f"refresh_every={refresh_every} must be at least 1")
    if not (0 <= b1 < 1 and 0 <= b2 < 1):
        raise ValueError(f"b1={b1} and b2={b2} must lie in [0, 1)")

    def init(params: optax.Params) -> SoapState:
        stacks = _stack_by_shape(params)
        start = jax.vmap(lambda param: _initial_moments(param, max_features))
        return SoapState(jnp.zeros((), jnp.int32), {k: start(v) for k, v in stacks.items()})

    def update(
        updates: optax.Updates, state: SoapState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, SoapState]:
        step = jnp.asarray(optax.safe_increment(state.step))

        def update_one(gradient: jax.Array, old: _Moments) -> tuple[jax.Array, _Moments]:
            new = _observe(old, gradient.reshape(old.mean.shape).astype(old.mean.dtype), b1, b2)
            mean = _rotate(new.mean, new) / (1 - b1**step)
            spread = jnp.sqrt(new.square / (1 - b2**step)) + eps
            return _rotate_back(mean / spread, new).reshape(gradient.shape), new

        def refresh_all(_: int, moments: dict[str, _Moments]) -> dict[str, _Moments]:
            return {shape: jax.vmap(_refresh)(stack) for shape, stack in moments.items()}

        directions, moments = {}, {}
        for shape, gradients in _stack_by_shape(updates).items():
            directions[shape], moments[shape] = jax.vmap(update_one)(
                gradients, state.moments[shape]
            )
        # A loop of zero or one turns: under vmap a `cond` would run the QR at every step.
        turns = (step % refresh_every == 0).astype(jnp.int32)
        moments = jax.lax.fori_loop(0, turns, refresh_all, moments)
        return _unstack(directions, like=updates), SoapState(step, moments)

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay) if weight_decay else optax.identity(),
        optax.scale_by_learning_rate(learning_rate),
    )


def _shape_name(array: jax.Array) -> str:
    return "x".join(map(str, jnp.shape(array))) or "scalar"


def _stack_by_shape(tree: Any) -> dict[str, jax.Array]:
    groups = collections.defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        groups[_shape_name(leaf)].append(leaf)
    return {shape: jnp.stack(leaves) for shape, leaves in groups.items()}


def _unstack(stacks: dict[str, jax.Array], like: Any) -> Any:
    rows = {shape: iter(jnp.unstack(stack)) for shape, stack in stacks.items()}
    return jax.tree.map(lambda leaf: next(rows[_shape_name(leaf)]).astype(leaf.dtype), like)


def _initial_moments(param: jax.Array, max_features: int) -> _Moments:
    dtype = jnp.promote_types(param.dtype, jnp.float32)
    shape = param.reshape(-1, param.shape[-1]).shape if param.ndim > 1 else (1, param.size)

    def side(size: int) -> _Side | None:
        if param.ndim < 2 or not 1 < size <= max_features:
            return None
        return _Side(jnp.zeros((size, size), dtype), jnp.eye(size, dtype=dtype))

    return _Moments(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), *map(side, shape))


def _observe(old: _Moments, gradient: jax.Array, b1: float, b2: float) -> _Moments:
    """Moves every running average towards this gradient."""

    def observe_side(side: _Side | None, vectors: jax.Array) -> _Side | None:
        if side is None:
            return None
        covariance = b2 * side.covariance + (1 - b2) * _matmul(vectors, vectors.T)
        return _Side(covariance, side.basis)

    return _Moments(
        mean=b1 * old.mean + (1 - b1) * gradient,
        square=b2 * old.square + (1 - b2) * _rotate(gradient, old) ** 2,
        rows=observe_side(old.rows, gradient),
        columns=observe_side(old.columns, gradient.T),
    )


def _refresh(moments: _Moments) -> _Moments:
    """One power iteration on each basis."""

    def refresh_side(
        side: _Side | None, square: jax.Array, axis: int
    ) -> tuple[_Side | None, jax.Array]:
        if side is None:
            return None, square
        image = _matmul(side.covariance, side.basis)
        # QR favours its first columns, so the largest go first, and their moments with them.
        order = jnp.argsort(-jnp.sum(side.basis * image, axis=0))
        basis = _orthonormalize(image[:, order])
        return _Side(side.covariance, basis), jnp.take(square, order, axis=axis)

    rows, square = refresh_side(moments.rows, moments.square, 0)
    columns, square = refresh_side(moments.columns, square, 1)
    return _Moments(moments.mean, square, rows, columns)


def _orthonormalize(matrix: jax.Array) -> jax.Array:
    def by_qr(matrix: jax.Array) -> jax.Array:
        return jnp.linalg.qr(matrix).Q

    # A batched LAPACK call waits on XLA's thread pool from inside it, and several can deadlock.
    one_at_a_time = jax.custom_batching.sequential_vmap(by_qr)
    return jax.lax.platform_dependent(matrix, cpu=one_at_a_time, default=by_qr)


def _rotate(matrix: jax.Array, moments: _Moments) -> jax.Array:
    if moments.rows is not None:
        matrix = _matmul(moments.rows.basis.T, matrix)
    return matrix if moments.columns is None else _matmul(matrix, moments.columns.basis)


def _rotate_back(matrix: jax.Array, moments: _Moments) -> jax.Array:
    if moments.rows is not None:
        matrix = _matmul(moments.rows.basis, matrix)
    return matrix if moments.columns is None else _matmul(matrix, moments.columns.basis.T)


def _matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision=_PRECISION)
