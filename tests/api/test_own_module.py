"""A user's Flax module under our trainer."""

import functools
import json
import shutil
import tarfile

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import posjax
import support
from support import DATA, random_normal, validation

LISTS = random_normal(0, 5, 3)
tiny_fit = functools.partial(support.tiny_fit, optimizer="adam")  # SOAP is slow to compile.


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
    """A module whose forward pass is the function `body`."""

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


@pytest.mark.slow
def test_it_learns_and_is_called_as_it_was_written(trained):
    predictor, _ = trained
    assert validation(predictor) < 0.2
    direct = predictor.model.apply(predictor.variables, LISTS)[..., 0]
    np.testing.assert_allclose(predictor(LISTS), direct, atol=1e-5)
    np.testing.assert_allclose(predictor(LISTS[:, :2]), predictor(LISTS, [2] * 5)[:, :2], atol=1e-6)
    assert predictor.attention([1, 2, 3]).shape == (1, 2, 3, 3)
    assert predictor(np.ones(7)).shape == (7,)


@pytest.mark.slow
def test_dropout_has_a_new_key_at_each_step_and_none_in_evaluation():
    same = np.ones((40, 3), np.float32)
    frozen = {"learning_rate": 0, "optimizer": "sgd", "steps": 4, "log_every": 1}
    history = tiny_fit((same, same), model=Mine([8], 0.5), **frozen).history
    assert len({row["loss"] for row in history}) == 4
    assert len({row["validation_mse"] for row in history}) == 1


@pytest.mark.slow
def test_it_loads_without_its_class_and_still_transforms(trained, tmp_path):
    predictor, settings = trained
    posjax.load(settings["workdir"]).save(tmp_path)
    loaded = posjax.load(tmp_path)
    assert not isinstance(loaded.model, Mine)
    fields = json.loads((settings["workdir"] / "module" / "fields.json").read_text())
    assert fields == {"widths": "[8]", "dropout": "0.05"}
    np.testing.assert_allclose(loaded(LISTS[:, :2]), predictor(LISTS[:, :2]), atol=1e-5)
    slopes = [
        jax.jit(jax.vmap(jax.grad(lambda x, p=p: p(x)[-1])))(LISTS) for p in (loaded, predictor)
    ]
    np.testing.assert_allclose(*slopes, atol=1e-5)
    assert posjax.load(tmp_path, model=settings["model"]).model == settings["model"]
    with pytest.raises(ValueError, match="computes something else"):
        posjax.load(tmp_path, model=Mine([4]))
    (tmp_path / "module" / "exported.bin").write_bytes(b"corrupt")
    with pytest.raises(ValueError, match="pass the module"):
        posjax.load(tmp_path)


@pytest.mark.slow
def test_a_folder_is_resumed_only_by_the_module_that_began_it(trained):
    predictor, settings = trained
    assert tiny_fit("cumsum", **settings).history == predictor.history
    with pytest.raises(ValueError, match="its module now computes something else"):
        tiny_fit("cumsum", **settings | {"model": Mine([4], 0.05)})
    with pytest.raises(ValueError, match="holds this run, but its module"):
        tiny_fit("cumsum", **settings | {"model": Mine([8], 0.5)})


@pytest.mark.slow
def test_it_can_be_trained_further(trained):
    predictor, _ = trained
    assert validation(tiny_fit("cumsum", init_from=predictor, steps=0)) == validation(predictor)


class Mean(nnx.Module):
    """Computes the right mean only if it is given the lengths, and dropout is off in evaluation."""

    def __init__(self, rngs):
        self.linear = nnx.Linear(1, 1, rngs=rngs)
        self.dropout = nnx.Dropout(0.02, rngs=rngs)

    def __call__(self, x, lengths=None):
        mean = x.sum(axis=1) / (x.shape[1] if lengths is None else lengths)
        return self.linear(self.dropout(mean[:, None]))


class Net(nnx.Module):
    """An NNX module with a list of layers, a posjax layer, dropout and several kinds of state."""

    def __init__(self, seed=0, momentum=0.8):
        rngs = nnx.Rngs(seed)
        norm = nnx.BatchNorm(4, momentum=momentum, rngs=rngs)
        self.first = nnx.Sequential(nnx.Linear(1, 4, rngs=rngs), norm, nnx.Dropout(0.01))
        self.attention = posjax.nnx.PositionalAttention(4, 3, 1, dropout_rate=0.01, rngs=rngs)
        self.last = nnx.Linear(4, 1, rngs=rngs)
        self.p = posjax.one_hot_positions(3)
        self.steps, self.gain = nnx.Variable(jnp.int32(0)), nnx.Variable(jnp.full((3, 4), 0.3))

    def __call__(self, x, train=False, rngs=None, sow_weights=False):
        self.steps[...] += train
        x = self.first(x[..., None], rngs=rngs) * self.gain[None]
        return self.last(x + self.attention(x, self.p, sow_weights=sow_weights))


class Normalised(nn.Module):
    param_dtype: object = jnp.float32

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.8, param_dtype=self.param_dtype)(x)
        return nn.Dense(3, param_dtype=self.param_dtype)(x)


class Noisy(nnx.Linear):
    def __call__(self, x, rngs):
        return super().__call__(x) + rngs.normal(x.shape)


class Stateful(nn.Module):
    first: object
    next: object

    @nn.compact
    def __call__(self, x):
        state = self.variable("memory", "state", self.first, x)
        if not self.is_initializing():
            state.value = self.next(state.value, x)
        return nn.Dense(3)(x)


def shifted(rng, count, n):
    return rng.normal(5, 2, (count, n))


SHIFTED = posjax.Task.from_function(lambda x: (x - 5) / 2, sampler=shifted)
FAR = 2 * LISTS + 5


def weights_of(module):
    return nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.RngKey)))


@pytest.fixture(scope="module")
def trained_nnx(tmp_path_factory):
    settings = {"model": Net(), "workdir": tmp_path_factory.mktemp("nnx"), "checkpoint_every": 40}
    settings |= {"steps": 80, "learning_rate": 0.1, "weight_decay": 0.01}
    return tiny_fit(SHIFTED, **settings), settings


@pytest.mark.slow
def test_an_nnx_instance_is_trained_as_a_copy_with_its_state(trained_nnx):
    predictor, settings = trained_nnx
    assert validation(predictor) < 0.1
    np.testing.assert_allclose(predictor.model(FAR)[..., 0], predictor(FAR), atol=1e-5)
    assert predictor.model.steps[...] == 80
    np.testing.assert_array_equal(predictor.model.gain, Net().gain)
    assert predictor.results["parameters"] == sum(
        x.size for x in jax.tree.leaves(nnx.state(Net(), nnx.Param))
    )
    assert predictor.attention([1, 2, 3]).shape == (1, 1, 3, 3)
    jax.tree.map(np.testing.assert_array_equal, weights_of(settings["model"]), weights_of(Net()))
    assert settings["model"].attention.deterministic is None


def test_an_nnx_instance_is_saved_loaded_and_exported(trained_nnx, tmp_path):
    predictor, _ = trained_nnx
    predictor.save(tmp_path)
    for answer in (
        posjax.load(tmp_path),
        posjax.load(tmp_path, model=Net(1)),
        predictor.export().call,
    ):
        np.testing.assert_allclose(answer(FAR), predictor(FAR), atol=1e-5)


@pytest.mark.slow
def test_an_nnx_run_resumes_to_the_same_weights_and_state(trained_nnx, tmp_path):
    _, settings = trained_nnx
    half = shutil.copytree(settings["workdir"], tmp_path / "half")
    shutil.rmtree(half / "checkpoints" / "80")
    (half / "results.json").unlink()
    for other in (Net(seed=1), Net(momentum=0.5)):
        with pytest.raises(ValueError, match="its module now computes something else"):
            tiny_fit(SHIFTED, **settings | {"workdir": half, "model": other})
    tiny_fit(SHIFTED, **settings | {"workdir": half, "model": Net()})
    ours, theirs = (posjax.load(folder).variables for folder in (half, settings["workdir"]))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@pytest.mark.slow
def test_an_nnx_instance_starts_from_its_own_weights(trained_nnx):
    predictor, _ = trained_nnx
    for start in ({"model": predictor.model}, {"init_from": predictor}):
        assert validation(tiny_fit(SHIFTED, steps=0, **start)) == validation(predictor)


@pytest.mark.parametrize("make", [lambda: Mean(nnx.Rngs(0)), lambda: nnx.bridge.to_linen(Mean)])
def test_nnx_gets_the_lengths_and_dropout_only_in_training(make):
    predictor = tiny_fit(np.mean, model=make(), variable_length=True, learning_rate=0.1, steps=90)
    assert predictor([2, 2]) == pytest.approx(2, abs=0.1)
    assert predictor.history[-1]["loss"] > 10 * predictor.history[-1]["validation_mse"]


def test_batch_statistics_are_those_of_the_whole_batch_on_any_number_of_devices():
    x = FAR.repeat(8, axis=0) + random_normal(1, 40, 3)
    task = posjax.Task.from_function(abs, sampler=lambda rng, count, n: np.resize(x, (count, n)))
    predictor = tiny_fit(
        task, model=Normalised(), train_samples=32, steps=1, standardize_inputs=False
    )
    statistics = predictor.variables["batch_stats"]["BatchNorm_0"]
    np.testing.assert_allclose(statistics["var"], 0.8 + 0.2 * x[:32].var(axis=0), rtol=1e-4)
    direct = predictor.model.apply(predictor.variables, FAR, train=False)
    np.testing.assert_allclose(predictor(FAR), direct, atol=1e-5)


def test_early_stopping_returns_the_state_of_the_best_step():
    x = 2 * random_normal(1, 64, 3) + 5
    # The validation targets are the opposite of those in training, so an early step is the best.
    task = posjax.Task.from_arrays(x, x - 5, validation=(x, 5 - x))
    model = Stateful(lambda x: jnp.int32(0), lambda state, x: state + 1)
    predictor = tiny_fit(task, model=model, patience=5, log_every=1, learning_rate=0.1)
    best = min(predictor.history, key=lambda line: line["validation_mse"])
    assert (
        predictor.variables["memory"]["state"] == best["step"] < predictor.history[-1]["step"] < 60
    )
    assert validation(predictor, "mse") == pytest.approx(best["validation_mse"], rel=1e-4)


@pytest.mark.parametrize("optimizer", ["adam", pytest.param("soap", marks=pytest.mark.slow)])
def test_bfloat16_weights_train_and_are_stored(optimizer, tmp_path):
    model, settings = Normalised(jnp.bfloat16), {"learning_rate": 0.1, "optimizer": optimizer}
    settings["steps"] = 180
    predictor = tiny_fit(SHIFTED, model=model, workdir=tmp_path / "run", **settings)
    assert validation(predictor) < 0.1
    assert predictor.variables["params"]["Dense_0"]["kernel"].dtype == jnp.bfloat16
    predictor.save(tmp_path / "saved")
    for loaded in (posjax.load(tmp_path / "run"), posjax.load(tmp_path / "saved", model=model)):
        np.testing.assert_allclose(loaded(FAR), predictor(FAR), atol=1e-5)


def test_updates_that_bfloat16_would_round_away_add_up():
    model = nn.Dense(3, use_bias=False, param_dtype=jnp.bfloat16, kernel_init=nn.initializers.ones)
    settings = {"learning_rate": 1e-3, "schedule": "constant"}
    kernel = tiny_fit(lambda x: -x, model=model, **settings).variables["params"]["kernel"]
    assert (np.float32(kernel).diagonal() < 0.96).all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (posjax.PositionalTransformer(), "failed as module.x. .* argument: 'p'"),
        (Module(lambda x: nn.Dense(2)(x)), r"must give outputs \[2, 3\] for this task"),
        (Module(lambda x: nn.Dense(3)(x - x.mean(axis=0, keepdims=True))), "mixes the examples"),
        (Module(lambda x: nn.BatchNorm(False)(x)), "must use its running averages"),
        (Noisy(3, 3, rngs=nnx.Rngs(0)), "is random when it predicts"),
        (Stateful(jnp.sum, lambda state, x: x), "state whose shapes change"),
        (Stateful(lambda x: jnp.int32(2**24 + 1), lambda state, x: state), "integers above"),
        (nnx.Linear, "a Linen or NNX module's instance"),
        (Module(lambda x: nn.Dropout(0.1, deterministic=False)(nn.Dense(3)(x))), "deterministic"),
        (Module(lambda x: x), "has no parameters"),
    ],
)
def test_a_module_that_cannot_work_is_refused_before_training(model, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny_fit("cumsum", model=model, workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


class Numbered(nnx.Module):
    """A module whose last layer's index would sort before its second's if compared as text."""

    def __init__(self, rngs):
        kinds = [
            nnx.Linear(3, 3, rngs=rngs) if at in (0, 2, 10) else nnx.identity for at in range(11)
        ]
        self.layers = nnx.List(kinds)

    def __call__(self, x):
        return functools.reduce(lambda x, layer: layer(x), self.layers, x)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("bridge", nnx.bridge.to_linen(Numbered)),
        pytest.param("half", nn.Dense(3, param_dtype=jnp.float16), marks=pytest.mark.slow),
    ],
)
def test_what_the_release_stored_opens_and_resumes(name, model, tmp_path):
    with tarfile.open(DATA / "release_modules.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    stored = json.loads((tmp_path / "answers.json").read_text())
    resumed = posjax.fit("cumsum", model=model, workdir=tmp_path / name, **stored["settings"])
    saved = posjax.load(tmp_path / f"{name}_saved", model=model)
    for predictor in (saved, resumed, posjax.load(tmp_path / name)):
        np.testing.assert_allclose(predictor(stored["inputs"]), stored[name], atol=5e-3)
