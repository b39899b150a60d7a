import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

from posjax import soap
from support import random_normal, relative_distance


def updates_for(optimizer, gradients):
    """One update for each gradient along the leading axis."""

    def step(state, gradient):
        update, state = optimizer.update(gradient, state)
        return state, update

    state = optimizer.init(jax.tree.map(lambda leaf: leaf[0], gradients))
    return jax.lax.scan(step, state, gradients)[1]


def test_it_is_adam_until_the_first_refresh_and_always_on_vectors():
    gradients = {
        name: random_normal(len(name), 9, *shape)
        for name, shape in {
            "a": (),
            "bb": (4,),
            "ccc": (4, 3),
            "dddd": (4, 3),
            "eeeee": (2, 4, 3),
        }.items()
    }
    ours = updates_for(soap(0.1, refresh_every=5), gradients)
    adam = updates_for(optax.adam(0.1, b1=0.95, b2=0.95, eps=1e-12), gradients)
    for name in gradients:
        np.testing.assert_allclose(ours[name][:5], adam[name][:5], atol=1e-5)
        assert np.allclose(ours[name], adam[name], atol=1e-5) == (name in ("a", "bb"))


def test_it_matches_a_plain_numpy_soap():
    gradients = random_normal(0, 12, 4, 3)
    mean, square, expected = np.zeros((4, 3)), np.zeros((4, 3)), []
    covariances, bases = [np.zeros((4, 4)), np.zeros((3, 3))], [np.eye(4), np.eye(3)]
    for step, gradient in enumerate(np.float64(gradients), 1):
        left, right = bases
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.8 * square + 0.2 * (left.T @ gradient @ right) ** 2
        ratio = (left.T @ mean @ right) / (1 - 0.9**step) / np.sqrt(square / (1 - 0.8**step))
        expected.append(-left @ ratio @ right.T)
        for axis, vectors in enumerate([gradient, gradient.T]):
            covariances[axis] = 0.8 * covariances[axis] + 0.2 * vectors @ vectors.T
            if step % 4 == 0:
                order = np.argsort(-np.diag(bases[axis].T @ covariances[axis] @ bases[axis]))
                bases[axis] = np.linalg.qr(covariances[axis] @ bases[axis][:, order]).Q
                square = square.take(order, axis)
    actual = updates_for(soap(1.0, b1=0.9, b2=0.8, refresh_every=4), gradients)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_it_beats_adam_on_an_ill_conditioned_problem():
    rotation = np.linalg.qr(random_normal(0, 8, 8)).Q
    inputs = np.float32(np.diag(np.logspace(0, -2, 8)) @ rotation)
    solution = random_normal(1, 8, 4)

    def final_error(make):
        optimizer = make(optax.linear_schedule(0.1, 0, 400))

        def step(_, carry):
            kernel, state = carry
            update, state = optimizer.update(inputs.T @ inputs @ (kernel - solution), state)
            return kernel + update, state

        start = jnp.zeros((8, 4))
        kernel, _ = jax.lax.fori_loop(0, 400, step, (start, optimizer.init(start)))
        return relative_distance(kernel, solution)

    assert final_error(soap) < 0.1 * final_error(optax.adam)


def test_many_large_matrices_on_every_device_do_not_deadlock():
    gradients = [random_normal(size, 4, 6, size, size) for size in (32, 33, 34) for _ in range(12)]
    updates = jax.pmap(lambda g: updates_for(soap(1.0, refresh_every=1), g))(gradients)
    assert all(np.isfinite(update).all() for update in updates)


def test_zero_gradients_leave_only_weight_decay_in_the_parameters_dtype():
    params = {"kernel": jnp.full((3, 2), 4, jnp.bfloat16)}
    optimizer = soap(0.5, weight_decay=0.25, refresh_every=1)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for _ in range(2):
        updates, state = update(optax.tree.zeros_like(params), state, params)
    assert updates["kernel"].dtype == jnp.bfloat16
    assert (updates["kernel"] == -0.5).all()


def test_a_long_side_is_not_rotated():
    state = jax.eval_shape(soap(1.0, max_features=10).init, jnp.zeros((50, 4)))
    assert max(leaf.size for leaf in jax.tree.leaves(state)) == 50 * 4


@pytest.mark.parametrize("settings", [{"refresh_every": 0}, {"b2": 1.0}])
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        soap(0.1, **settings)


@pytest.mark.parametrize("weight_decay", [0.0, 0.5])
def test_injected_hyperparameters_work_under_jit(weight_decay):
    params, settings = random_normal(0, 4, 3), {"weight_decay": weight_decay, "refresh_every": 1}
    plain, injected = soap(0.1, **settings), optax.inject_hyperparams(soap)(0.7, **settings)

    @jax.jit
    def second_updates():
        updates, state = [], injected.init(params)
        state.hyperparams["learning_rate"] = jnp.float32(0.1)
        for optimizer, start in [(plain, plain.init(params)), (injected, state)]:
            _, middle = optimizer.update(params, start, params)
            updates.append(optimizer.update(params**2, middle, params)[0])
        return updates

    np.testing.assert_allclose(*second_updates(), atol=1e-5)


def test_injected_settings_that_are_bad_are_never_silent():
    params = jnp.ones(2)
    optimizer = optax.inject_hyperparams(soap)(0.1)
    state = optimizer.init(params)
    state.hyperparams["b1"] = jnp.float32(1.5)
    assert np.isnan(jax.jit(optimizer.update)(params, state, params)[0]).all()
    with pytest.raises(ValueError, match="static_args"):
        jax.jit(optax.inject_hyperparams(soap)(0.1, max_features=8).init)(params)


def test_complex_parameters_are_refused():
    with pytest.raises(ValueError, match="complex"):
        soap(0.1).init({"real": np.ones(2), "complex": np.ones((2, 2), np.complex64)})


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_parameters_of_one_shape_may_be_partitioned_differently(kind):
    names = [(None, "a", "b"), (None, "b", None)]
    gradients = [nn.Partitioned(random_normal(k, 6, 4, 4), n) for k, n in enumerate(names)]
    run = jax.jit(lambda gradients: updates_for(soap(0.1, refresh_every=4), gradients))
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))):
        updates = run(jax.device_put(gradients, nn.get_partition_spec(gradients)))
    assert relative_distance(jax.device_get(updates), run(gradients)) < 1e-4
    if kind == AxisType.Explicit:
        assert [tuple(update.value.sharding.spec) for update in updates] == names
