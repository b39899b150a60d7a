"""The SOAP optimiser (Vyas et al. 2024).

For each weight matrix, it keeps running covariances of the gradient's rows and of its columns, as
Shampoo does. It rotates the gradient into their eigenbases, takes an Adam step there, and rotates
the step back.
"""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.layers.inputs import refuse_or_poison
from posjax.layers.sharding import replicate, spec_of, with_spec
from posjax.optim.stacks import Stacking, Stacks
from posjax.types import Tree

# Rotations need full precision. Rounding error would leak from the gradient's large directions into
# the small ones, which SOAP amplifies.
_PRECISION = jax.lax.Precision.HIGHEST
_MAX_FEATURES = 1024


class _Side(NamedTuple):
    """The gradient's covariance along one axis of a matrix, and its approximate eigenbasis."""

    covariance: jax.Array
    basis: jax.Array


class _Moments(NamedTuple):
    """The optimiser's state for one parameter.

    `rows` or `columns` is None if the gradient is not rotated along that axis.
    """

    # Adam's first moment. It is stored in the parameter's original coordinates, so it stays valid
    # when the basis changes.
    mean: jax.Array
    square: jax.Array  # Adam's second moment, in the rotated coordinates.
    rows: _Side | None
    columns: _Side | None


class SoapState(NamedTuple):
    """The number of updates so far, and the moments of the parameters, stacked by shape.

    Stacking turns many tiny operations into a few large ones, which compile and run faster.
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
    max_features: int | None = None,
) -> optax.GradientTransformation:
    """The SOAP optimiser, which runs Adam in the eigenbasis of Shampoo's preconditioner.

    A parameter with two or more axes is treated as a matrix whose columns are its last axis.
    Vectors and scalars get plain Adam. The eigenbases start as the identity and take some steps to
    adapt, so use a learning-rate warm-up. Parameters must be real. On a mesh with Explicit axes,
    the optimiser's state is replicated on every device.

    Args:
        learning_rate: a number or an Optax schedule.
        b1: the decay rate of the gradient's moving average.
        b2: the decay rate of the squared gradient's moving average, and of the covariances.
        eps: added to the denominator.
        weight_decay: decoupled weight decay, as in AdamW. Unless it is 0, `update` needs the
            parameters.
        refresh_every: the number of steps between updates of the eigenbases.
        max_features: an axis longer than this is not rotated, as its covariance would be too large.
            The default is 1,024. This argument determines the shapes of the state, so if you pass
            it through `optax.inject_hyperparams`, name it in `static_args`.

    Returns:
        An Optax transformation.

    Example:
        >>> optimizer = soap(0.1)
        >>> params = {"kernel": jnp.ones((3, 2))}
        >>> updates, state = optimizer.update(params, optimizer.init(params), params)
        >>> updates["kernel"].shape
        (3, 2)
    """
    # Under `optax.inject_hyperparams` any hyperparameter may be traced. An invalid traced value
    # cannot raise an error, so it makes the updates NaN instead.
    faults = [
        refuse_or_poison(refresh_every < 1, f"refresh_every={refresh_every} must be at least 1"),
        refuse_or_poison(_is_invalid_decay(b1), f"b1={b1} must lie in [0, 1)"),
        refuse_or_poison(_is_invalid_decay(b2), f"b2={b2} must lie in [0, 1)"),
    ]
    epsilon = eps + sum(poison for poison in faults if poison is not None)
    decays = isinstance(weight_decay, jax.core.Tracer) or weight_decay != 0

    def init(stacks: Stacks) -> SoapState:
        if isinstance(max_features, jax.core.Tracer):
            raise ValueError("max_features sets the state's shapes: name it in `static_args`")
        if any(map(jnp.iscomplexobj, stacks.values())):
            raise ValueError("SOAP takes no complex parameters: split them into two real arrays")
        longest = _MAX_FEATURES if max_features is None else max_features
        start = jax.vmap(lambda param: _initial_moments(param, longest))
        return SoapState(jnp.zeros((), jnp.int32), {k: start(v) for k, v in stacks.items()})

    def update(stacks: Stacks, state: SoapState, _: Tree = None) -> tuple[Stacks, SoapState]:
        step = jnp.asarray(optax.safe_increment(state.step))

        def update_one(gradient: jax.Array, old: _Moments) -> tuple[jax.Array, _Moments]:
            new = _update_moments(
                old, gradient.reshape(old.mean.shape).astype(old.mean.dtype), b1, b2
            )
            # Where x64 is enabled, the bias corrections would turn the whole update into float64.
            first, second = (jnp.asarray(1 - b**step, new.mean.dtype) for b in (b1, b2))
            mean = _rotate(new.mean, new) / first
            denominator = jnp.sqrt(new.square / second) + epsilon
            return _rotate_back(mean / denominator, new).reshape(gradient.shape), new

        directions, moments = {}, {}
        for shape, gradients in stacks.items():
            directions[shape], moments[shape] = jax.vmap(update_one)(
                gradients, state.moments[shape]
            )
        # Refresh the bases every `refresh_every` steps, with a loop of zero or one iterations
        # instead of `lax.cond`. Under vmap, `cond` would run both branches, and so would compute
        # the QR decompositions at every step.
        iterations = (step % refresh_every == 0).astype(jnp.int32)
        moments = jax.lax.fori_loop(0, iterations, lambda _, old: _refresh_bases(old), moments)
        return directions, SoapState(step, moments)

    return _by_shape(
        optax.chain(
            optax.GradientTransformation(init, update),
            optax.add_decayed_weights(weight_decay) if decays else optax.identity(),
            optax.scale_by_learning_rate(learning_rate),
        )
    )


def _is_invalid_decay(rate: float) -> bool:
    return (rate < 0) | (rate >= 1) | (rate != rate)


def _by_shape(rule: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps a transformation of arrays stacked by shape, so that it takes any parameter tree.

    Each update keeps the dtype and the sharding of its gradient.
    """

    def stacked(tree: Tree) -> Stacks:
        return Stacking(tree, only_small=False).stack(jax.tree.map(jnp.asarray, replicate(tree)))

    def like_gradient(update: jax.Array, gradient: jax.Array) -> jax.Array:
        return with_spec(update.astype(gradient.dtype), spec_of(gradient), like=gradient)

    def update(gradients: Tree, state: Tree, params: Tree = None, **_: object) -> tuple[Tree, Tree]:
        stacks, state = rule.update(
            stacked(gradients), state, None if params is None else stacked(params)
        )
        updates = Stacking(gradients, only_small=False).unstack(stacks)
        return jax.tree.map(like_gradient, updates, gradients), state

    return optax.GradientTransformationExtraArgs(lambda params: rule.init(stacked(params)), update)


def _initial_moments(param: jax.Array, max_features: int) -> _Moments:
    dtype = jnp.promote_types(param.dtype, jnp.float32)
    shape = param.reshape(-1, param.shape[-1]).shape if param.ndim > 1 else (1, param.size)

    def side(size: int) -> _Side | None:
        if param.ndim < 2 or not 1 < size <= max_features:
            return None
        return _Side(jnp.zeros((size, size), dtype), jnp.eye(size, dtype=dtype))

    return _Moments(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), *map(side, shape))


def _update_moments(old: _Moments, gradient: jax.Array, b1: float, b2: float) -> _Moments:
    """Updates the moving averages of the gradient, its square and its covariances."""

    def update_side(side: _Side | None, vectors: jax.Array) -> _Side | None:
        if side is None:
            return None
        covariance = b2 * side.covariance + (1 - b2) * _matmul(vectors, vectors.T)
        return _Side(covariance, side.basis)

    return _Moments(
        mean=b1 * old.mean + (1 - b1) * gradient,
        square=b2 * old.square + (1 - b2) * _rotate(gradient, old) ** 2,
        rows=update_side(old.rows, gradient),
        columns=update_side(old.columns, gradient.T),
    )


def _refresh_bases(moments: dict[str, _Moments]) -> dict[str, _Moments]:
    """Improves every eigenbasis by one step of power iteration with a QR decomposition.

    All bases of one size are processed as a batch, so that the QR is compiled once for each size.
    """
    by_size = collections.defaultdict(list)
    for shape, stack in moments.items():
        for axis, side in enumerate((stack.rows, stack.columns)):
            if side is not None:
                by_size[side.basis.shape[-1], side.basis.dtype].append((shape, axis, side))

    moments = dict(moments)
    for group in by_size.values():
        shapes, axes, sides = zip(*group, strict=True)
        joined = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *sides)
        ends = np.cumsum([len(side.basis) for side in sides[:-1]], dtype=int)
        bases, orders = (jnp.split(array, ends) for array in jax.vmap(_next_basis)(joined))
        for shape, axis, side, basis, order in zip(shapes, axes, sides, bases, orders, strict=True):
            reorder = jax.vmap(functools.partial(jnp.take, axis=axis, mode="clip"))
            mean, square, *both = moments[shape]
            both[axis] = _Side(side.covariance, basis)
            moments[shape] = _Moments(mean, reorder(square, order), *both)
    return moments


def _next_basis(side: _Side) -> tuple[jax.Array, jax.Array]:
    """Returns the next eigenbasis, and the permutation that was applied to its vectors.

    The caller must apply the same permutation to the second moments.
    """
    image = _matmul(side.covariance, side.basis)
    # Sort the vectors by estimated eigenvalue, largest first, as QR preserves the direction of its
    # first columns best.
    order = jnp.argsort(-jnp.sum(side.basis * image, axis=0))
    return _orthonormalize(image[:, order]), order


def _orthonormalize(matrix: jax.Array) -> jax.Array:
    def by_qr(matrix: jax.Array) -> jax.Array:
        return jnp.linalg.qr(matrix).Q

    # On a CPU, a batched LAPACK call runs on one of XLA's threads and waits for other threads of
    # the same pool, so several such calls can deadlock. The matrices are therefore decomposed one
    # at a time.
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
