"""Calls a user's metric functions, choosing their arguments from their parameter names.

Two conventions are supported. A metric written as `metric(outputs, targets)` receives, for
classification, logits and class indices. A metric in scikit-learn's style, such as
`metric(y_true, y_pred)`, receives the true values first, and the user's own class labels.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from posjax.errors import USERS_ERRORS, InputError, describe
from posjax.tasks.custom_scores import TARGET_NAMES, Score
from posjax.types import Array, Values

# In scikit-learn, the name of a metric's second parameter says what the metric expects from a
# classifier: predicted labels, probabilities or decision values (logits).
_PREDICTED_LABELS = {"y_pred", "labels_pred"}
_PROBABILITIES = {"y_score", "y_proba", "y_prob"}
_DECISION_VALUES = "pred_decision"
_TWO_RATERS = ["y1", "y2"]  # The parameters of cohen_kappa_score.


class Answers(NamedTuple):
    """A whole split's outputs and targets, without padding.

    Attributes:
        weights: each row's weight, or None if all count equally.
        classes: the label of each logit, or None if the targets are numbers.
    """

    outputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None
    classes: np.ndarray | None

    @classmethod
    def of(
        cls, outputs: Array, targets: Array, lengths: Array, weights: Array, classes: Array
    ) -> "Answers":
        """Removes any padding, by concatenating the real nodes of all examples."""
        if lengths is not None:
            real = np.arange(targets.shape[1]) < lengths[:, None]
            outputs, targets = outputs[real], targets[real]
            weights = None if weights is None else np.repeat(weights, lengths)
        return cls(outputs, targets, weights, classes)


class _Call(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    keywords: Values


def score_of(name: str, metric: Score, answers: Answers) -> float:
    """Returns the mean of a metric's result on these answers.

    The ways of passing the arguments (see `_calls`) are tried in turn, until one succeeds.

    Raises:
        InputError: if every call fails. The message quotes the error from the first call.
    """
    errors: list[BaseException] = []
    for call in _calls(metric, answers):
        try:
            values = _called(metric, call, answers.weights)
            score = float(np.mean(values))
        except USERS_ERRORS as error:
            errors.append(error)
            continue
        is_a_table = np.ndim(values) > 1 and _origin(metric).startswith("sklearn.")
        if isinstance(values, tuple) or is_a_table:
            raise InputError(f"metrics[{name!r}] gives several results, and must give one score")
        has_a_value_for_each_row = np.shape(values)[:1] == call.first.shape[:1]
        if answers.weights is None or _takes_weights(metric) or not has_a_value_for_each_row:
            return score
        by_example = np.reshape(values, (len(answers.weights), -1)).mean(axis=1)
        return float(np.average(by_example, weights=answers.weights))
    raise InputError(
        f"metrics[{name!r}](outputs, targets) failed ({describe(errors[0])})"
    ) from errors[0]


def _called(metric: Score, call: _Call, weights: Array) -> Array:
    keywords = dict(call.keywords)
    if weights is not None and _takes_weights(metric):
        # If the call has a row for each node, repeat each example's weight.
        keywords["sample_weight"] = np.repeat(np.float64(weights), len(call.first) // len(weights))
    # The arrays are copied, in case the metric edits them.
    return metric(call.first.copy(), call.second.copy(), **keywords)


def _takes_weights(metric: Score) -> bool:
    return "sample_weight" in _parameters(metric)


def _calls(metric: Score, answers: Answers) -> Iterator[_Call]:
    """Yields the arguments to try the metric with, in order of preference.

    For a metric in scikit-learn's style, the first attempt uses the arguments that scikit-learn
    would pass.
    """
    outputs, targets, _, classes = answers
    parameters = _parameters(metric)
    first, second = [*parameters, "", ""][:2]
    options = dict(list(parameters.items())[2:])
    is_like_sklearn = second in {*_PREDICTED_LABELS, *_PROBABILITIES, _DECISION_VALUES}
    if classes is not None and (is_like_sklearn or [first, second] == _TWO_RATERS):
        yield from _calls_on_classes(metric, second, options, answers)
    elif not (is_like_sklearn or first in TARGET_NAMES):
        yield _Call(outputs, targets, {})
    else:
        yield _Call(targets, outputs, {})
        # scikit-learn's regression metrics take at most two axes, and some only one.
        if classes is None and targets.ndim > 1:
            for shape in (-1, targets.shape[-1]), (-1,):
                yield _Call(targets.reshape(shape), outputs.reshape(shape), {})


def _calls_on_classes(
    metric: Score, second: str, options: Values, answers: Answers
) -> Iterator[_Call]:
    """Yields the arguments to try a scikit-learn classification metric with.

    The targets are passed first as the user's labels, then as class indices, and last as one-hot
    rows. Indices are the fallback for labels that scikit-learn refuses, such as a mixture of text
    and numbers. One-hot rows are for scikit-learn's ranking metrics, which accept nothing else.
    """
    assert answers.classes is not None
    labels = answers.classes
    logits, targets = np.float64(answers.outputs).reshape(-1, len(labels)), answers.targets.ravel()
    # In older releases of scikit-learn, log_loss calls its probabilities y_pred.
    is_log_loss = _origin(metric).startswith("sklearn.") and "log_loss" in _origin(metric)
    wants_labels = second not in {*_PROBABILITIES, _DECISION_VALUES} and not is_log_loss
    scores = logits if second == _DECISION_VALUES else softmax(logits, axis=-1)
    numbers = {label: number for number, label in enumerate(labels.tolist())}
    positive = _positive_class(options, labels)

    for names in labels, np.arange(len(labels)):
        keywords = {} if positive is None else {"pos_label": names.tolist()[positive]}
        if options.get("labels") is not None and names is not labels:
            keywords["labels"] = [numbers.get(label, label) for label in options["labels"]]
        if wants_labels:
            yield _Call(names[targets], names[logits.argmax(axis=-1)], keywords)
            continue
        # scikit-learn expects the columns in the labels' sorted order, and needs `labels` in case a
        # split lacks a class.
        order = np.arange(len(names)) if names.dtype == object else np.argsort(names)
        if "labels" in options and options["labels"] is None:
            keywords["labels"] = names[order]
        if len(names) > 2:
            yield _Call(names[targets], scores[:, order], keywords)
        elif second == _DECISION_VALUES:
            # If a split has only one class, hinge_loss treats it as the negative class.
            negative = min(np.unique(targets), key=order.tolist().index)
            yield _Call(names[targets], scores[:, 1 - negative] - scores[:, negative], keywords)
        else:
            yield _Call(
                names[targets], scores[:, order[1] if positive is None else positive], keywords
            )
    if not wants_labels:
        yield _Call(np.equal.outer(targets, range(len(labels))).astype(int), scores, {})


def _positive_class(options: Values, labels: np.ndarray) -> int | None:
    """Returns the index of the class that `pos_label` names, if the metric has that parameter.

    In scikit-learn, `pos_label` defaults to 1 or None, which might not be among the user's labels.
    In that case, if there are two classes, the second is the positive class.
    """
    if "pos_label" not in options:
        return None
    if options["pos_label"] in labels.tolist():
        return labels.tolist().index(options["pos_label"])
    return 1 if len(labels) == 2 and options["pos_label"] in (1, None) else None


def _parameters(metric: Score) -> Mapping[str, Any]:
    """Maps the name of each parameter to its default, or to the value that `partial` bound."""
    try:
        return {name: each.default for name, each in inspect.signature(metric).parameters.items()}
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return {}


def _origin(metric: Score) -> str:
    """Returns the function's module and name, as in "sklearn.metrics._ranking.dcg_score"."""
    function = metric.func if isinstance(metric, functools.partial) else metric
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"
