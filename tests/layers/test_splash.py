"""The TPU's fused kernel against the plain formula, in Pallas's interpreter, and its lowering."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as pallas_splash
from jax.sharding import AxisType

import posjax
from posjax.layers.fast import splash, tiled
from posjax.layers.formula import plain_attention
from posjax.layers.inputs import read_rules
from support import random_normal, relative_distance

N = 150  # Two blocks, the second mostly padding.
QUERY, KEY, VALUE = (random_normal(seed, 3, N, 2, size) for seed, size in enumerate([3, 3, 4]))
# No padding; padding that leaves the first causal queries nothing to see; and nothing but padding.
PADDING = (np.arange(N) >= np.array([0, 135, N])[:, None])[:, None, None]
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_tpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setitem(tiled._TILE_SIZES, "accelerator", tiled.TileSize(1, 80))
    tiled._attend_on_tpu.clear_cache()  # It may have been traced for the interpreter.


@pytest.fixture
def interpreted(monkeypatch):
    """Runs the TPU's branch here, and checks that the test reached the kernel."""
    make, made = pallas_splash.make_splash_mha_single_device, []

    def make_interpreted(*args, **options):
        made.append(make(*args, **options, interpret=True))
        return made[-1]

    monkeypatch.setattr(pallas_splash, "make_splash_mha_single_device", make_interpreted)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, tpu, default: tpu(*args))
    yield
    assert made


def formula(query, key, value, mask=None, is_causal=False):
    shape = (*value.shape[:-3], 2, query.shape[-3], key.shape[-3])
    return plain_attention(query, key, value, read_rules(shape, mask, None, is_causal), None)


def outputs_and_gradients(attention, *arrays, **options):
    outputs, pull_back = jax.vjp(functools.partial(attention, **options), *arrays)
    return outputs, *pull_back(jnp.cos(outputs))


def assert_as_the_formula(transformed, *arrays, tolerance=2e-5):
    actual, expected = (
        jax.jit(functools.partial(transformed, attention))(*arrays)
        for attention in (posjax.positional_attention, formula)
    )
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert relative_distance(*map(np.float32, pair)) < tolerance


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        pytest.param((QUERY, KEY, VALUE), {"mask": PADDING, "is_causal": True}, id="both masks"),
        pytest.param((QUERY[0], KEY[0], VALUE[:1]), {}, id="one input", marks=SLOW),
        pytest.param((QUERY[:, :99], KEY[0], VALUE), {"mask": PADDING}, id="fewer", marks=SLOW),
    ],
)
def test_outputs_and_gradients_are_the_plain_formulas(arrays, options, interpreted):
    assert_as_the_formula(functools.partial(outputs_and_gradients, **options), *arrays)


@SLOW
def test_bfloat16(interpreted):
    arrays = (array[0].astype(jnp.bfloat16) for array in (QUERY, KEY, VALUE))
    assert_as_the_formula(outputs_and_gradients, *arrays, tolerance=0.03)


@SLOW
def test_forward_mode_and_second_derivatives(interpreted):
    def derivatives(attention, at):
        def loss(scales):
            arrays = scales[0] * QUERY[0], scales[1] * KEY[0], scales[2] * VALUE[0]
            return (attention(*arrays) ** 2).sum()

        return jax.jacfwd(loss)(at), jax.hessian(loss)(at), jax.jacrev(jax.grad(loss))(at)

    assert_as_the_formula(derivatives, np.ones(3, np.float32))


@SLOW
def test_the_gradient_under_vmap_and_remat(interpreted):
    def gradients(attention, *arrays):
        return outputs_and_gradients(jax.checkpoint(jax.vmap(attention)), *arrays, mask=PADDING)

    assert_as_the_formula(gradients, QUERY, KEY, VALUE)


@SLOW
def test_the_gradient_by_the_values_alone_in_a_scan_under_pmap(interpreted):
    def gradient(attention, query, key, value):
        def loss(value):
            twice = jax.lax.fori_loop(0, 2, lambda _, value: attention(query, key, value), value)
            return (twice**2).sum()

        return jax.grad(loss)(value)

    actual, expected = (
        jax.pmap(functools.partial(gradient, attention))(QUERY, KEY, VALUE)
        for attention in (posjax.positional_attention, formula)
    )
    assert relative_distance(actual, expected) < 2e-5


def gradient(query, key, value):
    return jax.grad(lambda *arrays: posjax.positional_attention(*arrays).sum(), (0, 1, 2))(
        query, key, value
    )


@SLOW
@pytest.mark.parametrize("platform", ["tpu", "cpu"])
def test_a_gradient_lowers_to_three_kernels_for_a_tpu_and_to_loops_elsewhere(platform):
    exported = jax.export.export(jax.jit(gradient), platforms=[platform])(QUERY, KEY, VALUE)
    text = exported.mlir_module()
    assert text.count("@tpu_custom_call") == (3 if platform == "tpu" else 0)
    assert ("stablehlo.while" in text) == (platform == "cpu")


def has_kernel(function, *arrays):
    return "pallas_call" in str(jax.make_jaxpr(function)(*arrays))


@pytest.mark.parametrize(
    "change",
    [
        {"query": QUERY[0], "key": KEY[0]},
        {"query": QUERY[:, :80]},
        {"query": QUERY[:, :99], "is_causal": True},
        {"value": VALUE.astype(np.float16)},
        {"value": np.tile(VALUE, 33)},
        {"mask": np.tri(N, dtype=bool)},
        {"mask": np.ones((2, 1, N), bool)},
        {"bias": np.ones(N, np.float32)},
        {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)},
        {"precision": "highest"},
    ],
    ids=lambda change: " and ".join(change),
)
def test_what_the_kernel_does_not_compute_stays_in_tiles(change):
    arguments = {"query": QUERY, "key": KEY, "value": VALUE} | change
    assert not has_kernel(lambda: posjax.positional_attention(**arguments))


def test_the_kernel_is_used_only_on_one_device_and_with_jaxs_default_types(monkeypatch):
    answers = []

    def ask(value):
        rules = read_rules((2, N, N), None, None, False)
        answers.append(splash.can_use_splash(QUERY[0], KEY[0], jnp.asarray(VALUE[0]), rules, None))
        return value

    def is_used(transform=lambda function: function):
        jax.eval_shape(transform(lambda value: ask(value)), np.ones(4, np.float32))
        return answers.pop()

    assert is_used()
    for setting in jax.default_matmul_precision("highest"), jax.enable_x64():
        with setting:
            assert not is_used()

    monkeypatch.setattr(jax, "device_count", lambda: 4)
    assert not is_used()
    assert is_used(jax.pmap)
    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
    for axis_type in AxisType.Auto, AxisType.Explicit:
        mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
        with jax.set_mesh(mesh):
            assert not is_used()
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    assert not is_used(functools.partial(jax.shard_map, mesh=mesh, **specs))
    assert is_used(functools.partial(jax.shard_map, mesh=mesh, check_vma=False, **specs))
