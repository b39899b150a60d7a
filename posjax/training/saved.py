"""Opening a saved run."""

import logging

from etils import epath

from posjax.errors import InputError
from posjax.models.predictor import Predictor
from posjax.training.checkpoints import Checkpoints
from posjax.training.compiled import is_compiled, load_compiled
from posjax.training.config import Config
from posjax.training.experiment import Experiment, unstack
from posjax.training.run_folder import RunFolder

_logger = logging.getLogger(__name__)


def load_predictor(workdir: epath.PathLike, seed: int | None = None) -> Predictor:
    """A run's newest whole weights. Writes nothing, and imports no user's task."""
    folder = RunFolder(workdir)
    stored = folder.read_config()
    if is_compiled(stored):
        if seed is not None:
            raise InputError(f"--seed={seed}: a compiled run has no seeds; drop it")
        return load_compiled(folder)
    config = Config.from_json(stored)
    seed = config.seed if seed is None else seed
    if seed not in config.seeds:
        raise InputError(f"--seed={seed}: this run has seeds {config.seed} to {config.seeds[-1]}")
    experiment = Experiment(config)
    shapes = experiment.state_shapes.params
    checkpoint = Checkpoints(folder.checkpoints).restore({"params": shapes})
    if checkpoint is None:
        raise InputError(f"--workdir={folder.name}: holds no checkpoint yet")
    if checkpoint.step < config.steps:
        _logger.warning("these weights are from step %d of %d", checkpoint.step, config.steps)
    return experiment.predictor(unstack(checkpoint.trees["params"], config.seeds.index(seed)))
