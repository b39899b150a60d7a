"""Speeds up test files that repeat the `TINY` run many times, and check only its folder."""

import pytest

from posjax.cli import training
from posjax.training import dispatch


@pytest.fixture(scope="module", autouse=True)
def shortcuts(finished_run):
    """Skips the figures, and traces a built-in task's training step only once."""
    make_program, programs = dispatch.make_program, {}

    def cached(trainer, placement):
        objective = trainer.objective
        if objective.task.name != "cummin":
            return make_program(trainer, placement)
        key = objective.model, objective.recipe, placement
        return programs.setdefault(key, make_program(trainer, placement))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "draw_figures", lambda predictor: None)
        patch.setattr(dispatch, "make_program", cached)
        yield
