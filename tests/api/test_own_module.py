"""A user's Flax module under our trainer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import posjax
from support import random_normal, tiny_fit, validation

LISTS = random_normal(0, 5, 3)


class Mine(nn.Module):
    widths: list[int]
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x, lengths=None, deterministic=True):
        n = x.shape[1]
        mask = None if lengths is None else (jnp.arange(n)[None] < lengths[:, None])[:, None, None]
        x = nn.Dense(self.widths[0])(x[..., None])
        x += posjax.PositionalAttention(2)(x, posjax.sinusoidal_positions(n, 4) * 3, mask)
        x *= nn.Dense(self.widths[0])(posjax.sinusoidal_positions(n, 4))[None]
        x = nn.Dropout(self.dropout)(x, deterministic)
        return nn.Dense(1)(x)


class Module(nn.Module):
    """Whatever `body` does."""

    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    settings = {"model": Mine([8], 0.05), "variable_length": True, "steps": 180}
    settings |= {"workdir": folder, "learning_rate": 0.03}
    return tiny_fit("cumsum", **settings), settings


def test_it_learns_and_is_called_as_it_was_written(trained):
    predictor, _ = trained
    assert validation(predictor) < 0.2
    direct = predictor.model.apply(predictor.variables, LISTS)[..., 0]
    np.testing.assert_allclose(predictor(LISTS), direct, atol=1e-5)
    np.testing.assert_allclose(predictor(LISTS[:, :2]), predictor(LISTS, [2] * 5)[:, :2], atol=1e-6)
    assert predictor.attention([1, 2, 3]).shape == (1, 2, 3, 3)
    assert predictor(np.ones(7)).shape == (7,)


def test_dropout_has_a_new_key_at_each_step_and_none_in_evaluation():
    same = np.ones((40, 3), np.float32)
    frozen = {"learning_rate": 0, "optimizer": "sgd", "steps": 4, "log_every": 1}
    history = tiny_fit((same, same), model=Mine([8], 0.5), **frozen).history
    assert len({row["loss"] for row in history}) == 4
    assert len({row["validation_mse"] for row in history}) == 1


def test_it_loads_without_its_class_and_still_transforms(trained, tmp_path):
    predictor, settings = trained
    posjax.load(settings["workdir"]).save(tmp_path)
    loaded = posjax.load(tmp_path)
    assert not isinstance(loaded.model, Mine)
    np.testing.assert_allclose(loaded(LISTS[:, :2]), predictor(LISTS[:, :2]), atol=1e-5)
    slopes = [
        jax.jit(jax.vmap(jax.grad(lambda x, p=p: p(x)[-1])))(LISTS) for p in (loaded, predictor)
    ]
    np.testing.assert_allclose(*slopes, atol=1e-5)
    assert posjax.load(tmp_path, model=settings["model"]).model == settings["model"]
    with pytest.raises(ValueError, match="computes something else"):
        posjax.load(tmp_path, model=Mine([4]))
    (tmp_path / "module" / "exported.bin").write_bytes(b"torn")
    with pytest.raises(ValueError, match="pass the module"):
        posjax.load(tmp_path)


def test_a_folder_is_resumed_only_by_the_module_that_began_it(trained):
    predictor, settings = trained
    assert tiny_fit("cumsum", **settings).history == predictor.history
    with pytest.raises(ValueError, match="its module now computes something else"):
        tiny_fit("cumsum", **settings | {"model": Mine([4], 0.05)})
    with pytest.raises(ValueError, match="holds this run, but its module"):
        tiny_fit("cumsum", **settings | {"model": Mine([8], 0.5)})


def test_it_can_be_trained_further(trained):
    predictor, _ = trained
    assert validation(tiny_fit("cumsum", init_from=predictor, steps=0)) == validation(predictor)


def test_an_nnx_module_trains_through_the_bridge():
    model = nnx.bridge.to_linen(nnx.Linear, 3, 3)
    assert validation(tiny_fit("cumsum", model=model, learning_rate=0.1, steps=120)) < 0.05


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (posjax.PositionalTransformer(), "failed as module.x. .* argument: 'p'"),
        (Module(lambda x: nn.Dense(2)(x)), r"must give outputs \[2, 3\] for this task"),
        (Module(lambda x: nn.Dense(3)(x - x.mean(axis=0, keepdims=True))), "mixes the examples"),
        (Module(lambda x: nn.BatchNorm(False)(x)), "has the collection 'batch_stats'"),
        (Module(lambda x: nn.Dropout(0.1, deterministic=False)(nn.Dense(3)(x))), "deterministic"),
        (Module(lambda x: x), "has no parameters"),
    ],
)
def test_a_module_that_cannot_work_is_refused_before_training(model, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny_fit("cumsum", model=model, workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
