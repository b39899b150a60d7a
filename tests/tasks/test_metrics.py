import numpy as np
import pytest

from posjax.tasks.examples import Examples
from posjax.tasks.metrics import list_metrics, mse_loss

OUTPUTS = np.float32([[3, 1], [5, 99]])
EXAMPLES = Examples(None, targets=np.float32([[2, 0], [2, 0]]), lengths=np.int32([2, 1]))


def test_lists_count_equally_and_padding_and_zero_targets_do_not():
    assert list_metrics(OUTPUTS, EXAMPLES) == pytest.approx(
        {"mse": (1 + 9) / 2, "mape": (50 / 2 + 150) / 1.5, "relative_error": (5 / 3) ** 0.5}
    )
    assert mse_loss(OUTPUTS, EXAMPLES) == 5


def test_ratios_are_undefined_when_every_target_is_zero():
    scores = list_metrics(OUTPUTS, EXAMPLES._replace(targets=np.zeros((2, 2))))
    assert scores["mse"] == 15
    assert np.isnan([scores["mape"], scores["relative_error"]]).all()
