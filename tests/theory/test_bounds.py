"""The capacity term, the Lipschitz bound and the search for slopes."""

import math

import jax
import numpy as np
import pytest

from posjax import PositionalTransformer
from posjax.config.symmetry import EQUIVARIANT, INVARIANT, Symmetries
from posjax.models.base import Footprint
from posjax.models.transformer import ListModel, ListTransformer
from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from posjax.tasks.specs import ArraySpec
from posjax.theory import exact_model
from posjax.theory.bounds import lipschitz
from posjax.theory.bounds.capacity import capacity, layer_norms, matrix_norms
from posjax.theory.bounds.lipschitz import lipschitz_bound, steepest_slope


def random_predictor(seed=0, variable_length=False, wrapper=None, **network):
    network = PositionalTransformer(**{"num_layers": 2, "features": 4} | network)
    model, rng = ListModel(network, n=4, **(wrapper or {})), np.random.default_rng(seed)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 4), np.float32))
    variables = jax.tree.map(lambda leaf: rng.normal(0, 0.6, leaf.shape).astype("f4"), shapes)
    wrapped = ListTransformer(model, ArraySpec(4, variable_length), Footprint.of(5, 4))
    predictor = Predictor(wrapped, variables["params"], Origin({}, []))
    predictor.variables = variables  # As NumPy arrays, which the tests can edit.
    return predictor


def params_of(predictor):
    return predictor.variables["params"]["network"]


def capacity_of(predictor):
    network = predictor.model.network
    return capacity(network, layer_norms(network, params_of(predictor)), nodes=5, samples=1000)


@pytest.mark.parametrize(
    "settings",
    [
        {"mlp_features": (5, 3)},
        {"residual": True, "use_bias": False, "variable_length": True},
        {"residual": True, "wrapper": {"encoding": "learned", "positions_in_input": True}},
    ],
)
def test_no_slope_exceeds_the_bound_and_positive_weights_attain_it(settings):
    for seed in range(5):
        predictor = random_predictor(seed, **settings)
        assert 0 < steepest_slope(predictor, rounds=3) <= lipschitz_bound(predictor)

    # With positive weights, every ReLU is active and nothing cancels. The bound is then loose only
    # by the attention to the scratch node.
    predictor.variables = jax.tree.map(np.abs, predictor.variables)
    p = predictor.variables["params"].get("positions", {}).get("table")
    if p is not None:
        p[:] = np.eye(5)
    for index in range(2):
        params_of(predictor)[f"layer_{index}"]["attention"]["key"]["kernel"][-1] = -20
    slope, bound = steepest_slope(predictor, rounds=3), lipschitz_bound(predictor)
    print(f"\nslope {slope:.12g}, bound {bound:.12g}")
    assert 0.999 * bound < slope <= bound


def one_path(*kernels, biases=None, **wrapper):
    """Returns a model whose MLP has these kernels, and reads only the node's own value."""
    hidden = tuple(len(kernel) for kernel in kernels[1:])
    sizes = {"num_layers": 1, "features": 1, "num_heads": 1, "mlp_features": hidden}
    predictor = random_predictor(wrapper=wrapper, **sizes)
    predictor.variables = jax.tree.map(np.zeros_like, predictor.variables)
    params = params_of(predictor)
    params["encoder"]["kernel"][:] = params["decoder"]["kernel"][:] = 1
    names = [*(f"hidden_{depth}" for depth in range(len(hidden))), "out"]
    for name, kernel in zip(names, kernels, strict=True):
        params["layer_0"][name]["kernel"][: len(kernel)] = kernel
    params["layer_0"]["hidden_0"]["bias"][:] = biases or 0
    return predictor


def test_the_bound_is_tight_through_a_rotation():
    """Here products of absolute values give a bound of 2.4, and only spectral norms give 2."""
    cos, sin = math.cos(0.5), math.sin(0.5)
    rotation = np.array([[cos, sin], [-sin, cos]])
    predictor = one_path([[1, 1]], rotation, rotation.sum(axis=0)[:, None])
    assert lipschitz_bound(predictor) == pytest.approx(2)
    assert steepest_slope(predictor, rounds=1) == pytest.approx(2)


@pytest.mark.parametrize(("shift", "slope", "bound"), [(INVARIANT, 4.5, 6), (EQUIVARIANT, 5, 7)])
def test_the_bound_counts_the_mean_that_a_model_subtracts(shift, slope, bound):
    """Each output is -3 relu(x - mean) on four values, plus the mean if that is added back."""
    predictor = one_path([[1]], [[-3]], symmetries=Symmetries(shift_symmetry=shift))
    assert steepest_slope(predictor, rounds=1) == pytest.approx(slope)
    assert lipschitz_bound(predictor) == pytest.approx(bound)


def test_a_model_that_scales_its_input_has_no_bound():
    with pytest.raises(ValueError, match="divides each list"):
        lipschitz_bound(random_predictor(wrapper={"symmetries": Symmetries(EQUIVARIANT)}))


def test_the_search_climbs_to_a_narrow_cliff_outside_the_training_range():
    predictor = one_path([[1, 1]], [[1000], [-1000]], biases=[-2.5, -2.501])
    assert steepest_slope(predictor) == pytest.approx(1000)


def test_the_search_finds_the_known_constant_of_cumsum():
    exact = exact_model("cumsum", 4)
    assert steepest_slope(exact, rounds=1) == pytest.approx(4)
    assert lipschitz_bound(exact) >= 4
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("has_cpu", [True, False])
def test_the_search_runs_on_the_cpu_unless_jax_has_none(has_cpu, monkeypatch):
    def no_cpu(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    def spy(*arguments):
        results = gradient(*arguments)
        used.update(results[0].devices())
        return results

    used, gradient = set(), lipschitz._gradient
    cpu, *_, accelerator = jax.local_devices()  # The last one stands in for an accelerator.
    monkeypatch.setattr(lipschitz, "_gradient", spy)
    if not has_cpu:
        monkeypatch.setattr(jax, "local_devices", no_cpu)
    with jax.default_device(accelerator):
        assert steepest_slope(one_path([[1, 1]], [[2], [1]]), rounds=1) == pytest.approx(3)
    assert used == {cpu if has_cpu else accelerator}


@pytest.mark.parametrize("attention", ["standard", "rope", "hybrid"])
def test_attention_that_reads_the_values_has_no_bound(attention):
    with pytest.raises(ValueError, match="attention reads the values"):
        lipschitz_bound(random_predictor(attention=attention))


def test_norms_of_a_known_matrix():
    spectral, two_one = matrix_norms(np.array([[3.0, 0], [4, 0], [0, 2]]))
    assert (spectral, two_one) == pytest.approx((5, 5 + 2))


def test_the_capacity_term_by_hand():
    predictor = random_predictor(attention="standard")
    predictor.variables = jax.tree.map(lambda leaf: 0 * leaf, predictor.variables)
    layer = params_of(predictor)["layer_1"]
    layer["out"]["kernel"][:] = 1.5 * np.eye(4)
    layer["attention"]["value"]["kernel"][0] = [1, 0, 0, 3]  # One entry for each head.
    layer["attention"]["query"]["kernel"][0, 4] = 2
    layer["attention"]["key"]["kernel"][1, 4] = 5
    term = (2 * 3) ** 2 * 6 * math.sqrt(math.log(2 * 4 * 1000 * 5) / 1000)
    assert capacity_of(predictor) == pytest.approx((3, 6, 10 / 2, term, term * (1 + 5) ** 2))


@pytest.mark.parametrize("attention", ["positional", "standard", "rope", "hybrid"])
def test_scaling_wq_raises_only_the_standard_term(attention):
    predictor = random_predictor(attention=attention)
    before = capacity_of(predictor)
    for index in range(2):
        params_of(predictor)[f"layer_{index}"]["attention"]["query"]["kernel"] *= 10
    after = capacity_of(predictor)
    print(f"\n{attention}: the standard term grows {after.standard / before.standard:.1f} times")
    assert after.positional == before.positional
    assert after.query_key == pytest.approx(10 * before.query_key)
    assert after.standard > 10 * before.standard
