"""Compares with the outputs of the authors' PyTorch code. See `tests/data/README.md`."""

import jax
import numpy as np
import pytest

import posjax
from posjax.layers.fast.folded import apply_folded, fold
from support import DATA

both_models = pytest.mark.parametrize("attention", ["positional", "standard"])


def load(attention):
    stored = dict(np.load(DATA / f"parity_{attention}.npz"))

    def group(prefix):
        return {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}

    return stored, group("weights/"), group("grads/")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)


@both_models
@pytest.mark.parametrize("folded", [False, True])
def test_outputs_and_gradients(attention, folded):
    stored, weights, gradients = load(attention)
    model, variables = posjax.from_torch(weights, attention)

    def loss(variables, x):
        if folded:
            outputs = apply_folded(fold(model, variables["params"], stored["positions"]), x)
        else:
            outputs = model.apply(variables, x, stored["positions"])
        return ((outputs[:, :-1] - stored["targets"]) ** 2).mean(), outputs

    differentiate = jax.jit(jax.value_and_grad(loss, argnums=(0, 1), has_aux=True))
    (value, outputs), (to_weights, to_inputs) = differentiate(variables, stored["inputs"])
    assert_close(outputs, stored["outputs"])
    assert_close(value, stored["loss"])
    assert_close(to_inputs, stored["input_grad"])
    jax.tree.map(assert_close, to_weights, posjax.from_torch(gradients, attention)[1])


@both_models
def test_the_benchmarks_pytorch_model_is_the_authors(attention):
    torch = pytest.importorskip("torch")
    from posjax.baselines.torch_model import TorchTransformer

    stored, weights, gradients = load(attention)
    model = TorchTransformer(attention, num_nodes=5, num_layers=2, width=8, mlp_width=12)
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    outputs = model(torch.tensor(stored["inputs"]), torch.tensor(stored["positions"]))
    ((outputs[:, :-1] - torch.tensor(stored["targets"])) ** 2).mean().backward()
    assert_close(outputs.detach(), stored["outputs"])
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, gradients[name])
    ours, variables = posjax.from_torch(dict(model.named_parameters()), attention)
    assert_close(ours.apply(variables, stored["inputs"], stored["positions"]), stored["outputs"])


def test_the_model_multiplies_at_full_precision():
    stored, weights, _ = load("positional")
    model, variables = posjax.from_torch(weights)
    lowered = jax.jit(model.apply).lower(variables, stored["inputs"], stored["positions"])
    assert lowered.as_text().count("dot_general") == lowered.as_text().count("HIGHEST, HIGHEST") > 0


def test_a_state_dict_that_does_not_fit_is_refused():
    _, weights, _ = load("positional")
    with pytest.raises(ValueError, match="must have shape"):
        posjax.from_torch(weights, "standard")
    with pytest.raises(ValueError, match=r"norm\.weight"):
        posjax.from_torch({**weights, "norm.weight": np.ones(8)})
    del weights["decoding.bias"]
    with pytest.raises(ValueError, match=r"no 'decoding\.bias'"):
        posjax.from_torch(weights)
