"""How a user's arrays are read, split and scaled. Nothing here trains."""

import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from posjax import Task
from posjax.tasks.arrays.ridge import fit_ridge
from posjax.tasks.examples import Examples
from support import config_of, random_normal, request_of

X = random_normal(0, 120, 4)
CLASSES = X.argmax(axis=1)
WORDS = np.array(["ant", "bee", "cat", "dog"])
LENGTHS = 1 + np.arange(120) % 4
RAGGED = [row[:length] for row, length in zip(X, LENGTHS, strict=True)]


def settled(task, **choices):
    request = request_of(task, **choices)
    return request.task.with_settings(request.resolve().values)


def labels_read(task):
    """Returns the label that was read for each training example's first node, in the order of X."""
    facts, train = task.stored.settings, task.stored.read().train
    assert np.array_equal(train.inputs[:, 0], X[:, 0])
    return np.array(facts["labels"] or range(facts["num_classes"]))[train.targets]


@pytest.mark.parametrize(
    ("y", "num_classes", "expected"),
    [
        (WORDS[CLASSES], None, WORDS[CLASSES]),
        (WORDS[CLASSES].tolist(), 4, WORDS[CLASSES]),
        (pd.Series(WORDS[CLASSES]), None, WORDS[CLASSES]),
        (pd.DataFrame({"animal": WORDS[CLASSES]}), None, WORDS[CLASSES]),
        (pd.Categorical(WORDS[CLASSES], ["dog", "eel", "cat", "bee", "ant"]), None, WORDS[CLASSES]),
        (pd.Series(10 * CLASSES, dtype="category"), None, 10 * CLASSES),
        (CLASSES > 1, None, CLASSES > 1),
        (pd.Series(CLASSES > 1, dtype="boolean"), 2, CLASSES > 1),
        (CLASSES, 5, CLASSES),
        (CLASSES + 1.0, 4, CLASSES + 1),
        (2 * (CLASSES > 1) - 1, 2, 2 * (CLASSES > 1) - 1),
        (np.eye(4)[CLASSES], 4, CLASSES),
        (pd.get_dummies(WORDS[CLASSES]), 4, WORDS[CLASSES]),
        (WORDS[np.int32(X > 0)], None, WORDS[np.int32(X > 0)]),
        (np.eye(2)[np.int32(X > 0)], 2, np.int32(X > 0)),
    ],
)
def test_labels_come_back_as_they_were_given(y, num_classes, expected):
    read = labels_read(Task.from_arrays(X, y, num_classes=num_classes, validation=(X, y)))
    np.testing.assert_array_equal(read, expected)
    assert read.dtype.kind == expected.dtype.kind


def test_a_label_that_only_pads_is_no_class():
    tags = np.where(np.arange(4) < LENGTHS[:, None], WORDS[np.int32(X > 0)], "<pad>")
    ragged = [row[:length].tolist() for row, length in zip(tags, LENGTHS, strict=True)]
    for task in Task.from_arrays(X, tags, lengths=LENGTHS), Task.from_arrays(RAGGED, ragged):
        assert task.stored.settings["labels"] == ("ant", "bee")


@pytest.mark.parametrize(
    ("y", "more"),
    [
        (CLASSES, {}),
        (X[:, :3] > 0, {}),
        (CLASSES > 1, {"loss": optax.sigmoid_binary_cross_entropy}),
        (np.eye(4)[CLASSES], {"loss": optax.softmax_cross_entropy}),
        (np.eye(4)[CLASSES], {"per_example": False}),
    ],
    ids=["whole numbers", "several flags", "flags with a loss", "one-hot with a loss", "declared"],
)
def test_these_targets_stay_numbers(y, more):
    assert Task.from_arrays(X, y, **more).stored.settings["num_classes"] is None


@pytest.mark.parametrize(
    ("x", "y", "more", "message"),
    [
        (X, np.eye(4)[CLASSES], {}, "has one-hot rows. If they are classes, pass num_classes=4"),
        (X[:, :2], np.eye(2)[CLASSES % 2], {"num_classes": 2}, "has one-hot rows"),
        (X, np.eye(3)[CLASSES % 3], {"num_classes": 5}, "has rows of 3 values"),
        (X, WORDS[CLASSES], {"num_classes": 3}, "4 different labels, but needs num_classes=3"),
        (X, ["a"] * 120, {}, "needs at least 2"),
        (X, [*WORDS[CLASSES][1:], None], {}, "has nan in train example 119"),
        (X, pd.Categorical([*CLASSES[1:], np.nan]), {}, "has nan in train example 119"),
        (X, X[:, 0].astype(str), {}, "Convert text to numbers"),
        (X, CLASSES + 2, {"num_classes": 3}, "must be whole numbers from 0 to 2, got 3"),
        (pd.DataFrame({"a": X[:, 0], "b": WORDS[CLASSES]}), CLASSES, {}, "column 'b' has text"),
        (pd.DataFrame(X, columns=list("abca")), CLASSES, {}, "two columns named 'a'"),
    ],
)
def test_what_is_ambiguous_or_missing_is_refused(x, y, more, message):
    with pytest.raises(ValueError, match=r".") as refusal:
        Task.from_arrays(x, y, **more)
    assert message in str(refusal.value)


def test_the_columns_of_a_test_are_matched_by_name():
    x, y = pd.DataFrame(X, columns=list("abcd")), pd.DataFrame(X[:, :2], columns=list("uv"))
    task = Task.from_arrays(x, y, tests={"t": (x[list("dcba")], y[list("vu")])})
    inputs, targets, *_ = task.stored.read().others["tests/t"]
    assert np.array_equal(inputs, X)
    assert np.array_equal(targets, X[:, :2])


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_identical_inputs_stay_on_one_side_of_the_split(preset):
    task = settled((np.tile(X, (5, 1)), random_normal(1, 600)), preset=preset)
    train, validation = ({row.tobytes() for row in part.inputs} for part in task.splits(0)[:2])
    assert (len(train), len(validation), len(train | validation)) == (108, 12, 120)
    assert (task.settings.train_samples, task.settings.eval_samples) == (540, 60)


def test_every_class_is_held_out_in_its_share_but_never_wholly():
    y = np.repeat([0, 1, 2, 3], [1, 59, 40, 20])
    train, validation = settled(Task.from_arrays(X, y, num_classes=4)).splits(0)[:2]
    assert np.bincount(validation.targets).tolist() == [0, 6, 4, 2]
    assert 0 in train.targets


def test_no_row_of_a_truth_table_is_kept_from_training():
    bits = np.random.default_rng(0).integers(2, size=(200, 3))
    train = settled((bits, bits.sum(axis=1) % 2 == 1)).splits(0).train
    assert len(np.unique(train.inputs, axis=0)) == 8


def test_a_series_shares_its_statistics_and_a_table_does_not():
    series, table = (settled((x, X[:, 0])).spec.scaling for x in (50 * X, X * [1, 1, 1, 50]))
    assert (series.deviation.shape, table.deviation.shape) == ((1, 1), (1, 4))


def test_the_ridge_is_scikit_learns_and_its_errors_are_of_examples_left_out():
    x = np.tile(np.float64(X[:30]), (2, 1))
    y = x @ [1, -2, 0, 0] + 3 * random_normal(1, 60)
    ridge, z = fit_ridge(Examples(x, y), None, False), (x - x.mean(axis=0)) / x.std(axis=0)
    weights = ridge.weights[:, 0] * x.std(axis=0)
    penalty = z[:, 0] @ (y - y.mean() - z @ weights) / weights[0]
    np.testing.assert_allclose(weights, Ridge(penalty).fit(z, y).coef_, rtol=1e-6)
    others = np.arange(60) % 30 != 7
    alone = Ridge(penalty).fit(z[others], y[others]).predict(z[[7]])
    assert ridge.errors[7] == pytest.approx(alone[0] - y[7])


@pytest.mark.parametrize(
    ("loss", "scaled"),
    [(optax.huber_loss, True), (lambda rates, counts: np.e**rates - counts * rates, False)],
    ids=["on the targets' scale", "on a log scale"],
)
def test_targets_are_scaled_only_for_a_loss_that_is_least_at_them(loss, scaled):
    task = settled(Task.from_arrays(X, np.round(20 + 3 * X[:, 0]), loss=loss))
    assert (task.spec.scaling.bias is not None) == scaled


def test_the_run_is_sized_to_the_data_for_either_attention_and_not_under_paper():
    x = random_normal(0, 20_000, 4)
    for model in ("positional", "standard"):
        few, many = (config_of((x[:size], x[:size, 0]), model=model) for size in (200, 20_000))
        assert few.recipe.steps < many.recipe.steps
        assert few.model.num_layers < many.model.num_layers
        assert few.recipe.patience
        assert few.task.linear_path
        assert few.task.standardize_inputs
    paper = config_of((1000 * X, 1000 * X[:, 0]), preset="paper")
    assert not (paper.recipe.patience)
    assert not (any(paper.task.scalings.values()))
    assert (paper.model.pooling, paper.model.patch_size) == ("scratch", 1)


def test_scaling_is_refused_for_a_task_that_draws_its_examples():
    with pytest.raises(ValueError, match="linear_path=True: applies only to arrays of your own"):
        config_of("cumsum", linear_path=True)
