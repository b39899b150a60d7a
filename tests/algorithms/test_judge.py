import numpy as np
import pytest

from posjax.algorithms.judging.judge import wrong_examples
from posjax.tasks.examples import Examples
from posjax.tasks.specs import ArraySpec

WHOLE, REAL = np.float32([[1, 1, 1]]), np.float32([[0.5, 1, 1]])


@pytest.mark.parametrize(
    ("inputs", "targets", "outputs", "is_wrong"),
    [
        (REAL, [0.5, 2, 100], [0.55, 2, 100], False),
        (REAL, [0.5, 2, 100], [0.7, 2, 100], True),
        (REAL, [0.5, 2, 100], [0.5, np.nan, 100], True),
        (WHOLE, [1, 2, 5000], [1, 2, 5001], True),
        (WHOLE, [1, 2, 5000], [1, 2, 5000.01], False),
        (WHOLE, [1, 2, 2**30], [1, 2, 2**30 + 64], False),
        (REAL, [1, np.inf, 2], [1, np.inf, 2], False),
        (REAL, [1, np.inf, 2], [1, 1e30, 2], True),
        (REAL, [0, 0, 0], [0, 1e-6, 0], True),
    ],
)
def test_a_number_is_wrong_if_rounding_cannot_explain_its_error(inputs, targets, outputs, is_wrong):
    examples = Examples(inputs, np.float32([targets]))
    with np.errstate(invalid="ignore"):
        assert wrong_examples(np.array([outputs], float), examples, ArraySpec(3)) == [is_wrong]


def test_one_huge_example_does_not_hide_the_errors_of_the_others():
    targets = np.float32([[1.5, 2, 3], [1.5, 2, 3], [1, 1e9, 1e18]])
    outputs = targets + np.float32([[0, 0, 0], [0, 0.1, 0], [0, 0, 1e11]])
    wrong = wrong_examples(outputs, Examples(REAL.repeat(3, axis=0), targets), ArraySpec(3))
    assert wrong.tolist() == [False, True, False]


def test_padding_is_not_judged():
    examples = Examples(np.zeros((2, 3), int), np.zeros((2, 3), int), np.int32([2, 3]))
    logits = np.eye(2)[[[0, 0, 1], [0, 0, 1]]]
    assert wrong_examples(logits, examples, ArraySpec(3, num_classes=2)).tolist() == [False, True]
