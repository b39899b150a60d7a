"""Fine-tuning matches classes and columns by name."""

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest

import posjax
from posjax.config.process import Options
from posjax.training.preparation.resolve import Request
from support import random_normal, tiny_fit

X = random_normal(0, 200, 4)
TABLE = pd.DataFrame(X * [1, 10, 100, 1000], columns=list("abcd"))
WORDS = np.array(["ant", "bee", "cat", "dog"])
Y = WORDS[X[:, :3].argmax(axis=1)]
ADAM = {"optimizer": "adam", "learning_rate": 0.03}


class Classifier(nn.Module):
    """A module whose last layer is hard to identify.

    Its hidden layer is as wide as its last, and its softmax makes each output depend on every
    weight.
    """

    classes: int

    @nn.compact
    def __call__(self, x):
        return nn.log_softmax(nn.Dense(self.classes, name="a")(nn.Dense(3, name="b")(x)))


@pytest.fixture(scope="module")
def source():
    return tiny_fit((TABLE, Y), **ADAM)


@pytest.fixture(scope="module")
def own_source():
    return tiny_fit((TABLE, Y), model=Classifier(3), **ADAM)


def start_of(x, y, source, **more):
    return tiny_fit((x, y), init_from=source, steps=0, **ADAM | more)


def request_with(source, x, y):
    return Request.of({"task": (x, y)}, Options(), source)


def logits_of(predictor, x):
    return pd.DataFrame(predictor(x), columns=predictor.classes)


@pytest.mark.parametrize("kind", ["source", pytest.param("own_source", marks=pytest.mark.slow)])
def test_classes_and_columns_in_another_order_give_the_same_answers(kind, request):
    source, table = request.getfixturevalue(kind), TABLE[list("cadb")]
    start = start_of(table, pd.Categorical(Y, ["cat", "ant", "bee"]), source)
    assert start.classes.tolist() == ["cat", "ant", "bee"]
    # An array has no column names, so it is read in the new table's order.
    for given in TABLE, table.to_numpy():
        np.testing.assert_allclose(
            logits_of(start, given)[source.classes], source(TABLE), atol=1e-4
        )


def test_a_dropped_class_leaves_the_others_their_logits(source):
    start = start_of(TABLE[Y != "ant"], Y[Y != "ant"], source)
    np.testing.assert_allclose(start(TABLE), source(TABLE)[:, 1:], atol=1e-4)


def test_an_added_class_leaves_the_others_their_logits(source):
    y = np.where(X[:, 3] > 1, "bat", Y)
    start = start_of(TABLE, y, source)
    assert start.classes.tolist() == ["ant", "bat", "bee", "cat"]
    np.testing.assert_allclose(logits_of(start, TABLE)[source.classes], source(TABLE), atol=1e-4)
    assert np.mean(start.predict(TABLE) == y) > 0.8


@pytest.mark.slow
def test_a_users_module_may_be_given_again_with_another_number_of_classes(own_source):
    start = start_of(TABLE[Y != "bee"], Y[Y != "bee"], own_source, model=Classifier(2))
    expected = jax.nn.log_softmax(own_source(TABLE)[:, [0, 2]])
    np.testing.assert_allclose(start(TABLE), expected, atol=1e-4)


def test_classes_with_no_name_in_common_get_a_new_last_layer(source):
    request = request_with(source, TABLE, np.char.upper(Y))
    _, afresh = request.start(request.resolve())
    assert sorted(afresh) == ["readout.bias", "readout.kernel"]


@pytest.mark.slow
def test_the_order_of_the_columns_is_stored_and_inherited(own_source, tmp_path):
    table = TABLE[list("dcab")]
    first = start_of(table, Y, own_source, workdir=tmp_path / "run")
    first.save(tmp_path / "saved")
    second = start_of(TABLE[list("badc")], Y, first)
    x = np.float32(table)
    for answers in (
        posjax.load(tmp_path / "run")(x),
        posjax.load(tmp_path / "saved")(x),
        first.export().call(x),
        first.model.apply(first.variables, x),
        second(TABLE),
    ):
        np.testing.assert_allclose(answers, own_source(TABLE), atol=1e-4)


@pytest.mark.slow
def test_target_columns_are_matched_by_name():
    y = pd.DataFrame({"u": 50 + X[:, 0] ** 2, "v": 1000 * X[:, 1], "w": X[:, 2]})
    source = tiny_fit((X, y[["u", "v"]]), **ADAM)
    start = start_of(X, y[["w", "v", "u"]], source)
    np.testing.assert_allclose(start(X)[:, [2, 1]], source(X), rtol=1e-4, atol=1e-2)
    np.testing.assert_allclose(start(X)[:, 0], y["w"], atol=0.01)


@pytest.mark.slow
def test_classes_at_each_node_are_matched_by_name_within_a_patch():
    y = WORDS[np.digitize(X, [-0.5, 0.5])]
    source = tiny_fit((X, y), patch_size=2, **ADAM)
    start = start_of(X, np.where(y == "ant", "dog", y), source)
    np.testing.assert_allclose(start(X)[..., :2], source(X)[..., 1:], atol=1e-4)


def test_a_column_that_is_added_or_dropped_is_named(source):
    with pytest.raises(ValueError, match="The new table adds 'e'"):
        start_of(TABLE.assign(e=1.0), Y, source)
    with pytest.raises(ValueError, match="The new table lacks 'b'"):
        start_of(TABLE.drop(columns="b"), Y, source)


def test_a_column_with_a_new_name_takes_the_place_of_the_one_that_is_gone(source):
    table = TABLE[list("bcda")].rename(columns={"a": "e"})
    assert request_with(source, table, Y).resolve().task.column_order == (3, 0, 1, 2)
