"""Defines *exact*: a network is exact if it gives no wrong answer on any test.

A predicted class is wrong if it is not the target. A predicted number is wrong if its error exceeds
`TOLERANCE` times the largest target in its example, which allows for float32 rounding. If the
inputs and targets are all integers, an error of 1 is wrong even where that tolerance would allow it
(for targets up to `_LARGEST_COUNT`).

A network is tested first on the validation sets, by this module. If it passes, `refuting.py` tries
to find an input that it gets wrong. The run's test sets come last, and do not influence the search.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from posjax.models.base import Model
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples
from posjax.tasks.metrics import class_metrics
from posjax.tasks.numbers import real_nodes
from posjax.tasks.specs import InputSpec
from posjax.types import Array, Params

TOLERANCE = 1e-3
# Up to this magnitude, float32's rounding error on an integer result is much less than 0.5.
_LARGEST_COUNT = 2**20
# On long inputs, the tolerance grows to this value times the number of items, because float32
# errors can accumulate along a list, for example in a sum.
_ROUNDING_PER_ITEM = 2.0**-22
_TINY = 1e-20
_RARELY = 0.01
# The most counterexamples of one network that are fed back to the learner. The shortest are chosen,
# as they are the easiest to learn from.
MOST_FED_BACK = 3


class Judgement(NamedTuple):
    """How a network does on some tests.

    Attributes:
        error: the relative MSE, or the fraction of wrong classes, on the network's worst test. It
            is used to rank networks that are not exact.
        exact: whether no answer is wrong.
        refutation: for a network that passed validation but was refuted later, a phrase that says
            how, such as "is wrong on an input of size 64".
    """

    error: float
    exact: bool
    refutation: str | None = None

    def beats(self, other: "Judgement") -> bool:
        if self.exact or other.exact:
            return self.exact
        return self.error < other.error or other.error == math.inf


UNJUDGED = Judgement(math.inf, False)


class Judge:
    """Tests networks on validation inputs that are larger than those they were trained on."""

    def __init__(self, task: BaseTask, seed: int, count: int | None = None) -> None:
        """`count` is the number of examples in each test; by default the run's `eval_samples`."""
        self._task, self._seed, self._count = task, seed, count or task.settings.eval_samples

    def __call__(self, model: Model, params: Params) -> Judgement:
        return judgement_on(self._tests, model, params)

    def near_misses(self, model: Model, params: Params) -> tuple[Examples, ...]:
        """Returns the shortest validation inputs that a network gets wrong, each as a batch of one.

        The result is empty if the network is often wrong even at the training size. Its training
        examples already show such errors, so counterexamples would add nothing.
        """
        misses = []
        for examples in sorted(self._tests, key=functools.partial(_size, spec=model.spec)):
            outputs = np.asarray(model.predict(params, examples.inputs, examples.lengths), float)
            with np.errstate(all="ignore"):
                wrong = wrong_examples(outputs, examples, model.spec)
            if _size(examples, model.spec) <= model.spec.n and wrong.mean() > _RARELY:
                return ()
            misses += [examples.rows(row[None]) for row in np.flatnonzero(wrong)[:MOST_FED_BACK]]
        return tuple(each.unpadded(model.spec.per_example) for each in misses[:MOST_FED_BACK])

    @functools.cached_property
    def _tests(self) -> list[Examples]:
        return list(self._task.larger_validation_sets(self._seed, self._count))


def _size(examples: Examples, spec: InputSpec) -> int:
    return spec.size_of(examples.unpadded(spec.per_example).inputs)


def judgement_on(tests: Iterable[Examples], model: Model, params: Params) -> Judgement:
    errors, exact = [], True
    for examples in tests:
        outputs = np.asarray(model.predict(params, examples.inputs, examples.lengths), float)
        with np.errstate(all="ignore"):
            errors.append(_error(outputs, examples, model.spec))
            exact = exact and not wrong_examples(outputs, examples, model.spec).any()
    if not errors:
        return UNJUDGED
    return Judgement(float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max()), exact)


def wrong_examples(outputs: np.ndarray, examples: Examples, spec: InputSpec) -> Array:
    """Returns, for each example, whether any of its answers is wrong."""
    if spec.num_classes:
        wrong = (outputs.argmax(axis=-1) != examples.targets) | ~np.isfinite(outputs).all(axis=-1)
        return _by_example(wrong & _is_scored(examples, spec)).any(axis=1)
    errors, targets = _errors_and_targets(outputs, examples, spec)
    # Errors are measured relative to a scale, which is each example's largest target. With one
    # scale for all examples, a huge target such as a long product would hide the errors on the
    # others. A scale below the median is raised to the median, because a target near zero may be a
    # difference of large numbers, and so have their rounding error.
    scales = np.abs(targets).max(axis=1)
    scales = np.maximum(scales, np.median(scales[scales > 0]) if scales.any() else _TINY)
    allowed = max(TOLERANCE, _ROUNDING_PER_ITEM * spec.size_of(examples.inputs)) * scales
    if all((array % 1 == 0).all() for array in (targets, *jax.tree.leaves(examples.inputs))):
        allowed = np.where(scales < _LARGEST_COUNT, np.minimum(allowed, 0.5), allowed)
    return ~(errors <= allowed[:, None]).all(axis=1)


def _error(outputs: np.ndarray, examples: Examples, spec: InputSpec) -> float:
    if spec.num_classes:
        lengths = None if spec.per_example else examples.lengths
        scores = class_metrics(outputs, examples.targets, lengths)
        return 1 - scores["accuracy"] + 1e-9 * scores["cross_entropy"]  # The loss breaks ties.
    errors, targets = _errors_and_targets(outputs, examples, spec)
    return (errors**2).sum() / ((targets**2).sum() + _TINY)


def _errors_and_targets(
    outputs: np.ndarray, examples: Examples, spec: InputSpec
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the absolute errors and the targets, each as an array [count, answers].

    Both are 0 at padded positions. An infinite target is returned as 0, and its error is 0 if the
    output is the same infinity.
    """
    targets, is_scored = np.float64(examples.targets), _is_scored(examples, spec)
    errors = np.where(is_scored & (outputs != targets), np.abs(outputs - targets), 0)
    return _by_example(errors), _by_example(np.where(is_scored & np.isfinite(targets), targets, 0))


def _is_scored(examples: Examples, spec: InputSpec) -> np.ndarray | bool:
    if spec.per_example or examples.lengths is None:
        return True
    return real_nodes(examples.lengths, examples.targets)


def _by_example(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)
