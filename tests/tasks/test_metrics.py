import numpy as np
import pytest

from posjax.tasks.metrics import error_metrics, mean_loss

OUTPUTS = np.float32([[3, 1], [5, 99]])
TARGETS, LENGTHS = np.float32([[2, 0], [2, 0]]), np.int32([2, 1])


def test_lists_count_equally_and_padding_and_zero_targets_do_not():
    assert error_metrics(OUTPUTS, TARGETS, LENGTHS) == pytest.approx(
        {"mse": (1 + 9) / 2, "mape": (50 / 2 + 150) / 1.5, "relative_error": (5 / 3) ** 0.5}
    )
    assert mean_loss((OUTPUTS - TARGETS) ** 2, LENGTHS) == 5


def test_ratios_are_undefined_when_every_target_is_zero():
    scores = error_metrics(OUTPUTS, 0 * TARGETS, LENGTHS)
    assert scores["mse"] == 15
    assert np.isnan([scores["mape"], scores["relative_error"]]).all()
