"""Training, resuming and loading a model whose attention layer is the user's own."""

import functools
import shutil
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from posjax.trees import by_path
from support import TINY, config_of, objective_of, tiny_fit

BRIEF = {"steps": 20, "log_every": 5, "checkpoint_every": 10, "optimizer": "sgd", "scales": (1,)}
LISTS = np.float32([[3, 1, 2], [-50, 20, 10]])


class Nearby(posjax.PositionalAttention):
    slope: float = 0.0

    def __call__(self, x, p, mask=None, *, bias=None, **options):
        distances = np.abs(np.arange(len(p)) - np.arange(len(p))[:, None])
        return super().__call__(x, p, mask, bias=-self.slope * distances, **options)


class Gated(posjax.PositionalAttention):
    @nn.compact
    def __call__(self, x, p, mask=None, **options):
        gate = self.param("gate", nn.initializers.constant(0.25), ())
        return gate * super().__call__(x, p, mask, **options)


class Centred(posjax.PositionalAttention):
    def __call__(self, x, p, mask=None, **options):
        return super().__call__(x - x.mean(axis=0, keepdims=True), p, mask, **options)


STEEP = functools.partial(Nearby, slope=2.0)


def losses(predictor):
    return [row["loss"] for row in predictor.history]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("steep")
    return workdir, tiny_fit("cummin", attention=STEEP, workdir=workdir, **BRIEF)


def test_the_built_in_layer_gives_the_defaults_losses(trained):
    default = losses(tiny_fit("cummin", **BRIEF))
    assert losses(tiny_fit("cummin", attention=posjax.PositionalAttention, **BRIEF)) == default
    # A subclass does not take the folded path, so its rounding differs.
    assert losses(tiny_fit("cummin", attention=Nearby, **BRIEF)) == pytest.approx(default, rel=1e-4)
    assert losses(trained[1]) != pytest.approx(default, rel=1e-4)


@pytest.mark.parametrize("task", ["sort", "khop"])
def test_a_variant_changes_no_other_setting(task):
    name = f"{__name__}:Nearby(slope=2.0)"
    expected = config_of(task).values | {"attention": name}
    assert config_of(task, attention=STEEP).values == expected
    assert config_of(task, attention=f"{__name__}:Nearby( slope = 2.0 )").values == expected


def test_a_variants_own_parameters_keep_their_initialiser_and_the_rest_start_alike():
    default, gated = (
        by_path(objective_of("sort", n=2, num_layers=2, **choice).model.init(jax.random.key(1)))
        for choice in ({}, {"attention": Gated})
    )
    assert [gated.pop(f"network.layer_{i}.attention.gate") for i in (0, 1)] == [0.25, 0.25]
    jax.tree.map(np.testing.assert_array_equal, gated, default)


@pytest.mark.parametrize("task", ["sort", "khop"])
def test_a_variant_drops_weights_only_in_training(task):
    dropping = functools.partial(Nearby, dropout_rate=0.5)
    model = objective_of(task, n=4, num_layers=1, attention=dropping).model

    def program(key):
        apply = functools.partial(model.apply, inputs=model.spec.example(), lengths=None, key=key)
        return str(jax.make_jaxpr(apply)(model.param_shapes()))

    assert "bernoulli" in program(jax.random.key(0))
    assert "bernoulli" not in program(None)


def test_a_run_loads_without_its_code_and_with_it(trained, tmp_path, monkeypatch):
    workdir, predictor = trained
    with_code = posjax.load(workdir, attention=STEEP)
    np.testing.assert_array_equal(with_code.attention(LISTS[0]), predictor.attention(LISTS[0]))
    assert "with Nearby(slope=2.0) attention" in repr(with_code)

    monkeypatch.setitem(sys.modules, __name__, None)  # Any import of this module now fails.
    posjax.load(workdir).save(tmp_path)
    np.testing.assert_allclose(posjax.load(tmp_path)(LISTS), predictor(LISTS), rtol=1e-5)
    with pytest.raises(ValueError, match="pass that as attention too"):
        posjax.fit("cummin", init_from=workdir)


def test_a_run_resumes(trained, tmp_path):
    workdir = shutil.copytree(trained[0], tmp_path / "run")
    (workdir / "results.json").unlink()
    shutil.rmtree(workdir / "checkpoints" / "20")
    resumed = tiny_fit("cummin", attention=STEEP, workdir=workdir, **BRIEF)
    assert losses(resumed) == losses(trained[1])


def test_edited_code_and_another_field_are_noticed(trained, monkeypatch):
    workdir, flat = trained[0], functools.partial(Nearby, slope=1.9)
    with pytest.raises(ValueError, match=r"holds another run \(attention is .*slope=2.0"):
        tiny_fit("cummin", attention=flat, workdir=workdir, **BRIEF)
    with pytest.raises(ValueError, match="computes something else"):
        posjax.load(workdir, attention=flat)
    monkeypatch.setattr(Nearby, "__call__", posjax.PositionalAttention.__call__)
    with pytest.raises(ValueError, match="now computes something else"):
        tiny_fit("cummin", attention=STEEP, workdir=workdir, **BRIEF)


@pytest.mark.slow
def test_fine_tuning_keeps_the_variant(trained):
    workdir, predictor = trained
    for source in ({"init_from": predictor}, {"init_from": workdir, "attention": STEEP}):
        tuned = tiny_fit("cummin", **source, **BRIEF | {"steps": 0})
        np.testing.assert_allclose(tuned(LISTS), predictor(LISTS), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("task", [TINY, ["--task=khop", "--n=6", "--num_layers=1", "--steps=4"]])
def test_a_command_imports_a_variant(task, tmp_path):
    flags = [*task, "--train_samples=64", "--eval_samples=8", "--optimizer=sgd"]
    assert main(["run", *flags, f"--attention={__name__}:STEEP", f"--workdir={tmp_path}"]) == 0
    with_code = posjax.load(tmp_path, attention=STEEP)
    inputs = with_code._model.spec.example()
    np.testing.assert_allclose(posjax.load(tmp_path)(inputs), with_code(inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"attention": Nearby(num_heads=2)}, "not an instance"),
        ({"attention": "nearby"}, "must be one of positional.* module:name"),
        ({"attention": "no_such_module:Nearby"}, "must be an importable module:name"),
        ({"attention": f"{__name__}:Nearby(2)"}, r"or module:name\(field=value"),
        ({"attention": f"{__name__}:Nearby(slope=exit())"}, "must be a Python literal"),
        ({"attention": functools.partial(Nearby, slop=1)}, "unexpected keyword argument 'slop'"),
        ({"attention": posjax.nnx.PositionalAttention}, "must be a Linen module"),
        ({"attention": Centred}, "mixes the examples of a batch"),
        ({"attention": Nearby, "model": "looped"}, "does not apply to"),
    ],
)
def test_a_bad_variant_is_refused_before_anything_is_written(choices, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny_fit("cummin", workdir=tmp_path, **choices)
    assert not list(tmp_path.iterdir())
