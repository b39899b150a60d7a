"""For test files that make the `TINY` run over and over, and care only for its folder."""

import pytest

from posjax.cli import training
from posjax.training import dispatch


@pytest.fixture(scope="module", autouse=True)
def shortcuts(finished_run):
    """Draws no figures, and traces the step of a built-in task once."""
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
