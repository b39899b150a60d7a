"""`Predictor`, on every kind of model."""

import pickle
import tarfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import posjax
from posjax.tasks.tokens.prompt_text import EXAMPLE
from support import DATA, contents_of, random_normal, run_python

LISTS, IDS = random_normal(0, 4, 3), np.int32([[1, 4, 5, 4], [0, 6, 7, 8]])
INPUTS = {
    "positional": LISTS[:, :2],
    "two_seeds": LISTS[:, :2],
    "normalized": LISTS,
    "looped": LISTS,
    "khop": IDS,
}

WITHOUT_POSJAX = """
import pathlib, sys
import jax, numpy as np
program = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
print(*program.call(np.float32([[3, 1, 2]] * 5))[4])
assert not {"posjax", "flax"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(DATA / "release_1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "runs"


@pytest.mark.parametrize("name", INPUTS)
def test_it_gives_the_same_under_jit_vmap_and_export(name, runs):
    predictor, x = posjax.load(runs / name), INPUTS[name]
    expected = predictor(x)
    assert type(expected) is type(predictor(jnp.asarray(x))) is np.ndarray
    lengths = [np.full(len(x), x.shape[1], np.int32)] * predictor.variable_length
    for outputs in (
        jax.jit(predictor)(x),
        jax.vmap(predictor)(x),
        jax.jit(lambda: predictor(x))(),
        predictor(x[None, :, None])[0, :, 0],
        predictor.export(length=x.shape[1]).call(np.float32(x), *lengths),
    ):
        np.testing.assert_allclose(outputs, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["positional", "normalized", "looped"])
def test_its_gradient_is_that_of_its_module_on_a_single_list(name, runs):
    predictor, x = posjax.load(runs / name), LISTS[0]
    ours = jax.jit(jax.jacrev(predictor))(x)
    plain = jax.jit(jax.jacrev(lambda x: predictor.model.apply(predictor.variables, x)))(x)
    assert np.abs(ours).max() > 0.01
    np.testing.assert_allclose(ours, plain, atol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.jacfwd(predictor))(x), plain, atol=1e-5)


def test_under_jit_what_would_be_refused_is_not_finite(runs):
    assert np.isnan(jax.jit(posjax.load(runs / "khop"))(np.int32([1, 4, -1]))[-1]).all()
    masked = jax.jit(posjax.load(runs / "two_seeds"))(LISTS, np.int32([1, 3, 0, 4]))
    assert np.isnan(masked[:, 0]).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("positional", [np.ma.array([1, 999, 2], mask=[0, 1, 0])], "masked entries"),
        ("positional", [[np.ma.array([1, 999, 2], mask=[0, 1, 0])]], "masked entries"),
        ("positional", [LISTS, [3, 3, 3, 3]], "not trained on lists of different lengths"),
        ("positional", [[]], "got a list of 0 values"),
        ("hybrid", [[1e38, -1e38, 1]], "overflow"),
        ("two_seeds", [LISTS, [1, 2, 3, 4]], "from 1 to 3, got 4"),
        ("khop", [[4, 5, 6, 4, 6]], "position 0 must be a hop count, .* got 4"),
        ("khop", [[1, 14, 15]], "position 1 must be a letter, .* got 14"),
        ("khop", [[[1, 4, 5], [1, 4, 2]]], "position 2 of input 1 must be a letter"),
    ],
)
def test_what_it_cannot_answer_is_refused(name, arguments, message, runs):
    with pytest.raises(ValueError, match=message):
        posjax.load(runs / name)(*arguments)


def test_it_warns_of_letters_that_it_cannot_know(runs):
    with pytest.warns(UserWarning, match="letter 9 never occurs in training") as caught:
        posjax.load(runs / "khop")([1, 4, 9])
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "seed", "x"),
    [("two_seeds", 1, [1, 2]), ("looped", 0, LISTS), ("mixed", 0, EXAMPLE), ("gpt2", 0, EXAMPLE)],
)
def test_load_gives_back_what_was_saved(name, seed, x, runs, tmp_path):
    predictor = posjax.load(runs / name, seed)
    predictor.save(tmp_path)
    again = posjax.load(tmp_path)
    np.testing.assert_array_equal(again(x), predictor(x))
    assert (again.history, again.results) == (predictor.history, predictor.results)
    assert again.history
    assert again.results


def test_saving_replaces_nothing_unasked(runs, tmp_path):
    first, second = posjax.load(runs / "positional"), posjax.theory.exact_model("sort", 3)
    for _ in range(2):
        first.save(tmp_path)
    before = contents_of(tmp_path) | contents_of(runs / "rope")
    with pytest.raises(ValueError, match="pass overwrite=True"):
        second.save(tmp_path)
    with pytest.raises(ValueError, match="holds a run"):
        second.save(runs / "rope", overwrite=True)
    with pytest.raises(ValueError, match="a saved model"):
        posjax.fit("sort", workdir=tmp_path, num_layers=1, train_samples=8)
    assert contents_of(tmp_path) | contents_of(runs / "rope") == before
    old_weights = (tmp_path / "weights.npz").read_bytes()
    second.save(tmp_path, overwrite=True)
    assert (posjax.load(tmp_path).results, posjax.load(tmp_path).model) == (None, second.model)
    (tmp_path / "weights.npz").write_bytes(old_weights)
    with pytest.raises(ValueError, match="checksum is wrong"):
        posjax.load(tmp_path)


def test_loading_builds_no_optimiser_and_the_result_can_be_pickled(runs, monkeypatch):
    monkeypatch.delattr(optax, "chain")
    predictor = posjax.load(runs / "positional")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(predictor))(LISTS), predictor(LISTS))
    assert (predictor.pad_with_max, predictor.variable_length) == (True, False)
    assert posjax.load(runs / "mixed").operations == ("min",)


def test_an_export_runs_in_a_process_without_posjax(runs, tmp_path):
    predictor = posjax.load(runs / "positional")
    predictor.export(tmp_path / "model.bin")
    printed, _ = run_python(WITHOUT_POSJAX, tmp_path / "model.bin")
    np.testing.assert_allclose(np.float32(printed.split()), predictor([3, 1, 2]), rtol=1e-5)
    with pytest.raises(ValueError, match="reads text"):
        posjax.load(runs / "mixed").export()


def test_a_plot_has_the_curves_of_each_predictor(runs):
    ours, rival = posjax.load(runs / "two_seeds"), posjax.load(runs / "standard")
    training, _ = ours.plot().axes[0].lines
    assert list(training.get_ydata()) == [row["loss"] for row in ours.history]
    figure = ours.plot(rival, of="scale")
    (axes,) = figure.axes
    names, presets = zip(*(line.get_label().split(", ", 1) for line in axes.lines), strict=True)
    assert names == ("positional", "standard")
    assert "fast preset" in presets[0]
    assert "paper preset" in presets[1]
    assert axes.lines[1].get_ydata()[-1] == rival.results["metrics"]["scale"]["10"]["mse"]
    assert len(axes.collections) == 1  # The shaded range of the two seeds.
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="has no such curve"):
        ours.plot(of="length")
