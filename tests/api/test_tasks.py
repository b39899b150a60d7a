"""Every shape of problem that `posjax.Task` covers."""

import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import posjax
from posjax import Task
from posjax.cli.main import main
from posjax.tasks.io.opening import dataset_task
from support import TINY, random_normal, tiny_fit, validation

X = random_normal(0, 300, 3, 2)
LISTS = X[..., 0]
LENGTHS = 1 + np.arange(300) % 3
RAGGED = [row[:length] for row, length in zip(LISTS, LENGTHS, strict=True)]
LEARN = {"steps": 150, "log_every": 150, "learning_rate": 0.03, "num_layers": 2}
SIZES = [f for f in TINY if not f.startswith(("--task", "--n=", "--train_", "--eval_", "--scales"))]


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X, X[:, ::-1] @ np.float32([[1, 2, 0, 1], [0, 1, -1, 1]])),
        (X, X[:, 0] - X[:, 2]),
        (LISTS, LISTS.sum(axis=1)),
    ],
    ids=["features for each node", "a vector for each example", "a number for each example"],
)
@pytest.mark.slow
def test_arrays_are_learned_and_answered_in_their_own_shape(x, y):
    predictor = tiny_fit((x, y), **LEARN)
    assert validation(predictor) < 0.2
    assert np.mean((predictor(x) - y) ** 2) < 0.04 * np.mean(y**2)
    assert (predictor(x).shape, predictor(x[0]).shape) == (y.shape, y.shape[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "y", [X.argmax(axis=2), np.digitize(LISTS.sum(axis=1), [-1, 1])], ids=["nodes", "examples"]
)
def test_classes_come_as_logits_and_are_scored_by_accuracy(y):
    tests = {"all": (X, y), "wrong": (X, (y + 1) % 3)}
    predictor = tiny_fit(Task.from_arrays(X, y, num_classes=3, tests=tests), **LEARN)
    logits, scores = predictor(X), predictor.results["metrics"]["tests"]
    assert logits.shape == (*y.shape, 3)
    assert scores["wrong"]["accuracy"] < 0.1 < 0.9 < scores["all"]["accuracy"]
    assert scores["all"]["accuracy"] == pytest.approx(np.mean(logits.argmax(axis=-1) == y))
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    assert scores["all"]["cross_entropy"] == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.slow
def test_ragged_lists_and_padded_ones_are_the_same_task_whatever_the_padding_holds():
    targets = [row.cumsum() for row in RAGGED]
    padding = np.where(np.arange(3) < LENGTHS[:, None], 0, np.nan)
    padded = Task.from_arrays(LISTS + padding, LISTS.cumsum(axis=1) + padding, lengths=LENGTHS)
    predictor = tiny_fit((RAGGED, targets), **LEARN)
    assert tiny_fit(padded, **LEARN).history == predictor.history
    assert validation(predictor) < 0.2
    answers = predictor(RAGGED[:3])
    assert [len(answer) for answer in answers] == [1, 2, 3]
    np.testing.assert_allclose(answers[1], predictor(RAGGED[1]), rtol=1e-5)
    from_padded = predictor((LISTS + padding)[:3], LENGTHS[:3])
    np.testing.assert_allclose(from_padded[1], [*answers[1], 0], rtol=1e-5)


@pytest.mark.slow
def test_a_function_may_give_one_number_at_any_length():
    task = Task.from_function(max, scale_equivariant=True, tests={"mine": [[1, 5], [2, 0, 7]]})
    predictor = tiny_fit(task, variable_length=True, **LEARN)
    assert not predictor.model.network.use_bias
    np.testing.assert_allclose(predictor([[1, 5], [2, 0, 7]]), [5, 7], rtol=0.3)
    errors = predictor([[1, 5], [2, 0, 7]]) - [5, 7]
    assert predictor.results["metrics"]["tests"]["mine"]["mse"] == pytest.approx(np.mean(errors**2))


@pytest.mark.slow
def test_a_sampler_gives_the_inputs_with_their_features_and_type():
    def sampler(rng, count, n):
        return rng.integers(2, size=(count, n, 2))

    task = Task.from_function(lambda x: x[:, 0] & x[:, 1], sampler=sampler, num_classes=2)
    predictor = tiny_fit(task, **LEARN)
    assert list(predictor.results["metrics"]["scale"]) == ["1"]
    assert predictor([[1, 1], [0, 1], [1, 0]]).argmax(axis=-1).tolist() == [1, 0, 0]


@pytest.mark.slow
def test_a_custom_loss_is_what_is_minimised_and_never_sees_the_padding():
    def upper_quantile(outputs, targets):
        return jnp.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets))

    noise = [np.random.default_rng(i).uniform(1, 2, len(row)) for i, row in enumerate(RAGGED)]
    metrics = {"covered": lambda outputs, targets: outputs > targets, "least": lambda _, y: y.min()}
    task = Task.from_arrays(RAGGED, noise, loss=upper_quantile, metrics=metrics)
    predictor = tiny_fit(task, **LEARN, patience=0)
    scores = predictor.results["metrics"]["train"]
    assert scores["covered"] == pytest.approx(0.9, abs=0.05)
    assert scores["least"] >= 1
    assert predictor.history[-1]["validation_loss"] == pytest.approx(validation(predictor, "loss"))
    assert validation(predictor, "loss") < 0.07


def settled(task, **choices):
    return task.with_settings(choices | task.facts(choices))


def test_a_function_in_jax_runs_on_the_cpu_at_full_precision():
    seen = set()

    def total(values):
        seen.add((jax.config.jax_default_device, jax.config.jax_default_matmul_precision))
        return jnp.sum(values)

    with jax.default_device(jax.devices()[1]), jax.default_matmul_precision("bfloat16"):
        settled(Task.from_function(total), train_samples=2, eval_samples=1, scales=1).splits(0)
    assert seen == {("cpu", "highest")}


def test_the_held_out_tenth_is_not_the_last_of_sorted_data():
    splits = Task.from_arrays(LISTS, np.arange(300) // 100, num_classes=3).splits(0)
    assert set(splits.validation.targets) == {0, 1, 2}
    both = np.vstack([splits.train.inputs, splits.validation.inputs])
    assert len(np.unique(both, axis=0)) == len(both) == 300


def test_a_table_from_pandas_and_a_square_target_are_read_as_meant():
    table = pd.DataFrame(LISTS).convert_dtypes()
    facts = Task.from_arrays(table, table[0]).stored.settings
    assert (facts["n"], facts["per_example"], facts["out_features"]) == (3, True, None)
    assert not Task.from_arrays(LISTS, LISTS).stored.settings["per_example"]
    assert Task.from_arrays(LISTS, LISTS, per_example=True).stored.settings["out_features"] == 3


def with_one(value, array=LISTS):
    return np.where(np.arange(len(array))[:, None] == 7, value, array)


@pytest.mark.parametrize(
    ("x", "y", "more", "message"),
    [
        (LISTS[0], LISTS[0], {}, "x must be [examples, nodes]"),
        (LISTS, LISTS[:5], {}, "x has 300 examples in train, but y has shape (5, 3)"),
        (LISTS, X[:, :2], {}, "y must be [examples, 3] or"),
        (LISTS, LISTS[:, :2], {"per_example": False}, "with per_example=False"),
        (
            with_one(np.nan),
            LISTS,
            {},
            "x must be finite, but has nan in train example 7",
        ),
        (
            LISTS,
            with_one(1e39, np.float64(LISTS)),
            {},
            "y must be within float32's 3.4e38, but has 1e+39",
        ),
        (LISTS.astype(str), LISTS, {}, "x must be real numbers"),
        (np.ma.masked_less(LISTS, 0), LISTS, {}, "x has masked entries"),
        (LISTS, LISTS[:, 0], {"num_classes": 3}, "must be whole numbers from 0 to 2"),
        (LISTS, LENGTHS, {"num_classes": 1}, "num_classes=1: must be from 2"),
        (RAGGED, RAGGED[::-1], {}, "not as long as x in train example 0"),
        ([[1], []], [1, 2], {}, "example 1 of x is empty"),
        (
            LISTS,
            LISTS,
            {"lengths": LENGTHS + 1},
            "lengths must be whole numbers from 1 to 3, got 4",
        ),
        (LISTS, LISTS, {"lengths": LENGTHS[:5]}, "one entry for each example"),
        (LISTS, LISTS, {"validation": (X, X)}, "validation has in_features 2, but train has None"),
        (LISTS, LISTS, {"tests": {"t": (RAGGED, RAGGED)}}, "tests/t differ in length"),
        (LISTS, LISTS, {"tests": {"t": LISTS}}, "tests/t must be a pair"),
        (LISTS, LISTS, {"tests": (LISTS, LISTS)}, "tests must be a dict"),
        (LISTS, LISTS, {"loss": "mae"}, "loss='mae': must be a function"),
        (LISTS[:1], LISTS[:1], {}, "at least 2 examples"),
        (np.ones((2, 16_385)), [1, 2], {}, "16,385 nodes in an example; the limit is 16,384"),
    ],
)
def test_arrays_that_cannot_be_meant_are_refused(x, y, more, message):
    with pytest.raises(ValueError, match=r".") as refusal:
        Task.from_arrays(x, y, **more)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("task", "more", "message"),
    [
        (
            Task.from_arrays(LISTS, LISTS, tests={"t": (np.ones((2, 5)),) * 2}),
            {},
            "tests/t: got a list of 5",
        ),
        (
            Task.from_arrays(RAGGED, RAGGED, loss=lambda a, b: (a - b).sum()),
            {},
            "a loss for each node",
        ),
        (
            Task.from_arrays(LISTS, LISTS, loss=lambda a, b: np.abs(a - b)),
            {},
            "written with jax.numpy",
        ),
        (Task.from_arrays(LISTS, LISTS, metrics={"m": lambda a: a}), {}, "metrics['m']"),
        (
            Task.from_function(max, sampler=lambda rng, count, n: np.ones((count, 5))),
            {},
            "but gave (1, 5)",
        ),
        (Task.from_function(max, sampler=lambda *_: exit(0)), {}, "failed (SystemExit: 0)"),
        (Task.from_function(max, num_classes=2), {}, "must be whole numbers from 0 to 1"),
        (lambda x: x[x > 0], {}, "must return one value per input"),
        (lambda x: None, {}, "its targets must be real numbers"),
        ((LISTS, LISTS), {"n": 4}, "n=4: the data fixes it at 3"),
        ((LISTS, LISTS[:, 0]), {"model": "looped"}, "a target for every prefix"),
        (Task.from_function(abs, loss=optax.l2_loss), {"model": "looped"}, "no loss of its own"),
    ],
)
def test_a_faulty_task_is_refused_before_anything_is_written(task, more, message, tmp_path):
    with pytest.raises(ValueError, match=r".") as refusal:
        tiny_fit(task, workdir=tmp_path / "run", **more)
    assert message in str(refusal.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_npz_file_trains_as_its_arrays_do(tmp_path, capsys):
    y = LISTS.argmax(axis=1)
    np.savez(tmp_path / "d.npz", x=X, y=y, lengths=LENGTHS, x_new=X[:9], y_new=y[:9])
    flags = [f"--dataset={tmp_path / 'd.npz'}", "--num_classes=3", f"--workdir={tmp_path / 'run'}"]
    assert main(["run", *SIZES, *flags]) == 0
    assert "test 'new'" in capsys.readouterr().out
    task = Task.from_arrays(X, y, num_classes=3, lengths=LENGTHS, tests={"new": (X[:9], y[:9])})
    predictor = tiny_fit(task, log_every=10)
    assert predictor.results["metrics"] == posjax.load(tmp_path / "run").results["metrics"]
    values = ",".join(map(str, itertools.chain(*X[0])))
    assert main(["predict", flags[-1], f"--values={values}"]) == 0
    assert int(capsys.readouterr().out) == predictor(X[0]).argmax()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": LISTS, "y": LISTS}, "has no array 'x'; pick one of a, y with --input_feature"),
        ({"x": LISTS, "y": LISTS, "x_test": LISTS}, "would leave 'x_test' unused"),
        ({"x": LISTS, "y": LISTS, "val_x": X, "lengths_t": LENGTHS}, "'val_x', 'lengths_t' unused"),
        ({"x": LISTS, "y": LISTS, "x_train": LISTS}, "has both 'x' and 'x_train'"),
        ({"x": np.array(RAGGED, object), "y": LENGTHS}, "must be padded"),
        ({"x_train": with_one(np.inf), "y_train": LISTS}, "'x' must be finite"),
    ],
)
def test_a_faulty_npz_file_is_named(arrays, message, tmp_path, refusal):
    np.savez(tmp_path / "d.npz", **arrays)
    line = refusal("run", f"--dataset={tmp_path / 'd.npz'}", f"--workdir={tmp_path / 'run'}")
    assert message in line
    assert "--dataset=" in line


def test_every_array_of_an_npz_file_is_used_however_its_split_is_spelled(tmp_path):
    arrays = {"x_train": LISTS, "y_train": LISTS, "lengths": LENGTHS, "X_val": LISTS[:5]}
    np.savez(tmp_path / "d.npz", **arrays, y_val=LISTS[:5], X_test=LISTS[:7], Y_test=LISTS[:7])
    splits = settled(dataset_task({"dataset": tmp_path / "d.npz"}, 1)).splits(0)
    np.testing.assert_array_equal(splits.train.lengths, LENGTHS)
    assert (len(splits.validation.inputs), len(splits.others["tests/test"].inputs)) == (5, 7)


def test_a_compressed_npz_file_is_refused_before_it_is_unpacked(tmp_path):
    np.savez_compressed(
        tmp_path / "d.npz", x=np.zeros((10**6, 16), np.int8), y=np.zeros(10**6, bool)
    )
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"0.3 GB to be read, and the limit is max_memory_gb=0.2"):
        dataset_task({"dataset": tmp_path / "d.npz"}, 0.2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
