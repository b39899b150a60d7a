"""Metrics get the user's labels, and labels come back as they were given."""

import copy
import functools
import pickle

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from scipy.special import softmax
from sklearn import metrics as sk

import posjax
from posjax import Task
from posjax.storage.fingerprints import what_changed
from posjax.tasks.examples import Examples
from posjax.training.evaluate import fingerprint
from support import contents_of, objective_of, random_normal, tiny_fit

X = random_normal(0, 90, 5)
TWO, THREE = np.int32(X[:, 0] > 0.5), X[:, :3].argmax(axis=1)
LOGITS = X[:, :3] + random_normal(1, 90, 3)
# The labels of classes 0, 1 and 2. Those of a Categorical are not in sorted order.
LABELS = {
    "from 0": [0, 1, 2],
    "from 1": [1, 2, 3],
    "negative": [-7, -2, 5],
    "huge": [2**60, 2**60 + 1, 2**60 + 2],
    "text": ["cold", "ill", "well"],
    "categorical": ["well", "cold", "ill"],
    "mixed": [1, 2, "a"],
    "past int64": [2**70, 2**70 + 1, 2**70 + 2],
    "boolean": [False, True],
}
partial = functools.partial


def settled(task):
    return task.with_settings(task.facts({}))


def scored(metric, labels, numbers, rows=slice(None), as_categorical=False):
    """Returns the metric's value for LOGITS, whose column i is for labels[i]."""
    y = [labels[number] for number in numbers]
    y = pd.Categorical(y, labels) if as_categorical else y
    task = settled(Task.from_arrays(X, y, num_classes=len(labels), metrics={"m": metric}))
    assert task.spec.classes.tolist() == labels
    examples = Examples(X, numbers).rows(rows)
    return task.metrics(LOGITS[rows, : len(labels)], examples)["m"]


@pytest.mark.parametrize("kind", LABELS)
def test_metrics_of_two_classes_are_about_the_class_that_pos_label_names(kind):
    labels, chances = LABELS[kind][:2], softmax(np.float64(LOGITS[:, :2]), axis=1)
    score = partial(scored, labels=labels, numbers=TWO, as_categorical=kind == "categorical")
    for number, label in enumerate(labels):
        is_it, said, chance = number == TWO, chances.argmax(axis=1) == number, chances[:, number]
        for metric, given in [
            (sk.recall_score, said),
            (sk.f1_score, said),
            (sk.average_precision_score, chance),
            (sk.brier_score_loss, chance),
        ]:
            assert score(partial(metric, pos_label=label)) == pytest.approx(metric(is_it, given))
    # By default the positive class is the label 1, as in scikit-learn, or else the second class.
    positive = labels.index(1) if 1 in labels else 1
    recall = np.mean(chances.argmax(axis=1)[positive == TWO] == positive)
    assert score(sk.recall_score) == pytest.approx(recall)
    assert score(lambda y_true, y_pred: sk.recall_score(y_true, y_pred)) == pytest.approx(recall)
    for metric, given in [
        (sk.roc_auc_score, chances[:, 1]),
        (sk.log_loss, chances[:, 1]),
        (sk.hinge_loss, LOGITS[:, 1] - LOGITS[:, 0]),
        (sk.cohen_kappa_score, chances.argmax(axis=1)),
    ]:
        assert score(metric) == pytest.approx(metric(TWO, given))


@pytest.mark.parametrize("kind", [kind for kind in LABELS if kind != "boolean"])
def test_metrics_of_three_classes_do_not_depend_on_what_the_classes_are_called(kind):
    labels, chances = LABELS[kind], softmax(np.float64(LOGITS), axis=1)
    score = partial(scored, labels=labels, numbers=THREE, as_categorical=kind == "categorical")
    said, one_hot = chances.argmax(axis=1), np.eye(3)[THREE]
    for metric, truth, given in [
        (sk.matthews_corrcoef, THREE, said),
        (sk.adjusted_rand_score, THREE, said),
        (sk.log_loss, THREE, chances),
        (sk.top_k_accuracy_score, THREE, chances),
        (partial(sk.roc_auc_score, multi_class="ovr"), THREE, chances),
        (sk.average_precision_score, one_hot, chances),
        (sk.hinge_loss, THREE, LOGITS),
        (sk.ndcg_score, one_hot, chances),
        (sk.label_ranking_loss, one_hot, chances),
    ]:
        assert score(metric) == pytest.approx(metric(truth, given)), metric
    of_the_last = partial(sk.recall_score, labels=labels[2:], average="macro")
    assert score(of_the_last) == pytest.approx(np.mean(said[THREE == 2] == 2))


@pytest.mark.parametrize("numbers", [TWO, THREE], ids=["two", "three"])
@pytest.mark.parametrize("absent", [0, 1])
def test_a_split_may_lack_a_class(numbers, absent):
    count, rows = numbers.max() + 1, numbers != absent
    score = partial(scored, labels=LABELS["categorical"][:count], numbers=numbers, rows=rows)
    logits, right = LOGITS[rows, :count], np.eye(count, dtype=bool)[numbers[rows]]
    log_loss = -np.log(softmax(logits, axis=1)[right]).mean()
    hinge = np.maximum(0, 1 - logits[right] + np.where(right, -np.inf, logits).max(axis=1)).mean()
    assert score(sk.log_loss, as_categorical=True) == pytest.approx(log_loss, rel=1e-5)
    assert score(sk.hinge_loss, as_categorical=True) == pytest.approx(hinge, rel=1e-5)


def test_a_metric_may_take_the_labels_as_quantities():
    said = np.array([1, 5, 9])[LOGITS.argmax(axis=1)]
    expected = np.abs(said - np.array([1, 5, 9])[THREE]).mean()
    assert scored(sk.mean_absolute_error, [1, 5, 9], THREE) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(90,), (90, 2), (90, 5), (90, 5, 2)])
def test_regression_metrics_take_targets_of_any_shape(shape):
    y, answers = np.exp(random_normal(2, 2, *shape))
    metrics = {"mae": sk.mean_absolute_error, "max": sk.max_error, "r2": sk.r2_score}
    metrics |= {"poisson": sk.mean_poisson_deviance, "own": lambda y, y_pred: y_pred - y}
    found = settled(Task.from_arrays(X, y, metrics=metrics)).metrics(answers, Examples(X, y))
    columns = [each.reshape(-1, shape[-1] if shape[1:] else 1) for each in (y, answers)]
    expected = {
        "mae": np.abs(answers - y).mean(),
        "max": np.abs(answers - y).max(),
        "r2": sk.r2_score(*columns),
        "poisson": 2 * np.mean(y * np.log(y / answers) - y + answers),
        "own": np.mean(answers - y),
    }
    assert {name: found[name] for name in metrics} == pytest.approx(expected, rel=1e-4)


def test_a_metric_with_no_value_at_some_answers_costs_no_other_score():
    y = np.abs(X[:, 0]).round()
    task = settled(Task.from_arrays(X, y, metrics={"poisson": sk.mean_poisson_deviance}))
    task.check_metrics(task.stored.read())
    found = task.metrics(y - 1, Examples(X, y))
    assert np.isnan(found["poisson"])
    assert found["mse"] == 1


def worst(outputs, targets):
    return np.abs(outputs).max()


@pytest.mark.parametrize(
    ("y", "more", "message"),
    [
        (X[:, 0], {"metrics": {"mse": worst}}, "another name, such as 'my_mse'"),
        (X[:, 0], {"metrics": {"mape": sk.mean_absolute_percentage_error}}, "'my_mape'"),
        (X[:, 0], {"metrics": {"relative_error": worst}}, "'my_relative_error'"),
        (X[:, 0], {"metrics": {"loss": worst}, "loss": lambda a, b: abs(a - b)}, "'my_loss'"),
        (TWO > 0, {"metrics": {"accuracy": sk.balanced_accuracy_score}}, "'my_accuracy'"),
        (TWO > 0, {"metrics": {"cross_entropy": worst}}, "'my_cross_entropy'"),
        (TWO > 0, {"metrics": {"wrong_infinities": worst}}, "'my_wrong_infinities'"),
        (TWO > 0, {"metrics": {"m": sk.confusion_matrix}}, "must give one score"),
        (TWO > 0, {"metrics": {"m": partial(sk.f1_score, pos_label="ill")}}, "not a valid label"),
    ],
)
def test_a_metric_that_would_mislead_is_refused_before_training(y, more, message):
    with pytest.raises(ValueError, match=message):
        tiny_fit(Task.from_arrays(X, y, **more), steps=10**6)


def test_a_metric_may_have_a_built_in_name_if_it_replaces_nothing():
    y = X[:, 0]
    metrics = {"mse": sk.mean_squared_error, "accuracy": lambda a, b: (a > 0) == (b > 0)}
    task = settled(Task.from_arrays(X, y, metrics=metrics))
    task.check_metrics(task.stored.read())
    scores = task.metrics(-y, Examples(X, y))
    assert (scores["mse"], scores["accuracy"]) == pytest.approx((np.mean(4 * y**2), 0))


def test_a_run_whose_metrics_got_class_numbers_resumes_unless_its_loss_has_changed():
    def fingerprint_with(**more):
        task = Task.from_arrays(X, 1 + np.arange(90) % 3 // 2, num_classes=2, **more)
        objective = objective_of(task)
        return fingerprint(objective, [objective.task.splits(0)])

    def squares(logits, one_hot):
        return ((logits - one_hot) ** 2).sum(axis=-1)

    # Release 0.2.0 stored only the scores, and treated the second class as the label 1.
    as_before = fingerprint_with(loss=squares, metrics={"m": partial(sk.f1_score, pos_label=2)})
    stored = {key: as_before[key] for key in ("data", "loss", "model")}
    today = fingerprint_with(loss=squares, metrics={"m": sk.f1_score})
    assert what_changed(stored, today) is None
    assert "loss or a metric" in what_changed(as_before, today)
    for other in {}, {"loss": lambda a, b: 2 * squares(a, b)}:
        assert what_changed(stored, fingerprint_with(metrics={"m": sk.f1_score}, **other))


@pytest.mark.parametrize(
    "y",
    [
        [f"{value:.2f}" for value in X[:, 0]],
        [str(20 + index % 30) for index in range(90)],
        [f"{value:.1f} kg".replace(".", ",") for value in X[:, 0]],
        [f"${1000 * value:,.0f}" for value in X[:, 0].round(1)],
        [*X[1:, 0].round(1).tolist(), "N/A"],
        [f"patient {index}" for index in range(90)],
    ],
    ids=["decimals", "ages", "units", "prices", "a stray word", "ids"],
)
def test_quantities_and_ids_in_text_are_not_taken_for_classes(y):
    with pytest.raises(ValueError, match="Convert text to numbers"):
        Task.from_arrays(X, y)
    count = len(set(y))
    assert Task.from_arrays(X, y, num_classes=count).stored.settings["num_classes"] == count


@pytest.mark.parametrize(
    "labels", [["a", 1, 2], ["1", 1, 2.5], ["10", "20"], list(map(str, range(30)))], ids=str
)
def test_text_that_repeats_and_the_numbers_among_it_are_labels(labels):
    y = [labels[index % len(labels)] for index in range(90)]
    task = settled(Task.from_arrays(X, y, validation=(X, y)))
    assert task.spec.classes[task.stored.read().train.targets].tolist() == y


@pytest.fixture(scope="module")
def huge():
    table = pd.DataFrame(100 * X, columns=list("abcde"))
    return tiny_fit((table, 2**60 + THREE.astype(int)), num_classes=3, model=nn.Dense(3), steps=0)


def test_huge_labels_are_stored_whole_and_never_cut_down_by_jax(huge, tmp_path):
    huge.save(tmp_path)
    assert (posjax.load(tmp_path).predict(X) - 2**60).tolist() == huge(X).argmax(axis=1).tolist()
    with pytest.raises(ValueError, match="no JAX array holds the labels"):
        jax.jit(huge.predict)(X)


def test_a_duplicate_column_is_named_unless_the_model_does_not_read_it(huge):
    table = pd.DataFrame(X[:, [0, 1, 2, 3, 4, 0, 0]], columns=list("abcdezz"))
    np.testing.assert_array_equal(huge(table), huge(X))
    table.columns = list("abcdebz")
    for given in table, table.iloc[0], [table]:
        with pytest.raises(ValueError, match="two columns named 'b'"):
            huge(given)


def assert_copies_answer_alike(predictor, *inputs):
    for copied in pickle.loads(pickle.dumps(predictor)), copy.deepcopy(predictor):
        assert type(copied.model) is type(predictor.model)
        assert repr(copied) == repr(predictor)
        assert copied.results == predictor.results
        np.testing.assert_array_equal(copied(*inputs), predictor(*inputs))


def test_a_predictor_of_a_users_module_can_be_pickled_with_or_without_its_class(huge, tmp_path):
    huge.save(tmp_path)
    for predictor in huge, posjax.load(tmp_path):
        assert_copies_answer_alike(predictor, X)


@pytest.mark.slow
def test_the_other_kinds_of_predictor_can_be_pickled():
    class Local(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(nn.BatchNorm(use_running_average=True)(x))

    linear, bridge = nnx.Linear(5, 1, rngs=nnx.Rngs(0)), nnx.bridge.to_linen(nnx.Linear, 5, 1)
    for model in Local(), linear, bridge, "standard":
        assert_copies_answer_alike(tiny_fit((X, X[:, 0]), model=model, steps=0), X)
    assert_copies_answer_alike(posjax.theory.exact_model("sort", 3), [3, 1, 2])


@pytest.mark.parametrize(
    "name",
    [
        *("scaling.npz", "module/exported.bin", "module/fields.json", "posjax_incoming/notes.txt"),
        *("config.json", "weights.npz", "results.json", "metrics.jsonl"),
    ],
)
def test_save_leaves_a_users_own_file_alone(huge, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents_of(tmp_path)
    with pytest.raises(ValueError, match=name.partition("/")[0]):
        huge.save(tmp_path)
    assert contents_of(tmp_path) == before


def test_save_replaces_such_a_file_if_told_to_and_keeps_any_other(huge, tmp_path):
    for name in "scaling.npz", "notes.txt":
        (tmp_path / name).write_text("mine")
    huge.save(tmp_path, overwrite=True)
    np.testing.assert_array_equal(posjax.load(tmp_path)(X), huge(X))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_saving_again_keeps_results_that_the_user_put_beside_a_predictor_with_none(huge, tmp_path):
    unscored = copy.copy(huge)
    unscored.results = None
    unscored.save(tmp_path)
    (tmp_path / "results.json").write_text("{}")
    with pytest.raises(ValueError, match=r"results\.json of your own"):
        unscored.save(tmp_path)
