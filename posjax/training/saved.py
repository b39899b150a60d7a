"""Opening a saved run."""

import logging
from typing import Any

from etils import epath

from posjax.errors import InputError
from posjax.models.predictor import AnyPredictor
from posjax.training.checkpoints import Checkpoints
from posjax.training.compiled import is_compiled, load_compiled
from posjax.training.config import Config
from posjax.training.experiments import experiment_for
from posjax.training.experiments.base import Experiment, unstack
from posjax.training.run_folder import RunFolder

_logger = logging.getLogger(__name__)


def load_predictor(workdir: epath.PathLike, seed: int | None = None) -> AnyPredictor:
    """A run's newest whole weights. Writes nothing, and imports no user's task."""
    folder = RunFolder(workdir)
    if not is_compiled(folder.read_config()):
        experiment, params = load_trained(folder, seed)
        return experiment.predictor(params)
    if seed is not None:
        raise InputError(f"--seed={seed}: a compiled run has no seeds; drop it")
    return load_compiled(folder)


def load_trained(folder: RunFolder, seed: int | None = None) -> tuple[Experiment, Any]:
    """A training run's experiment, and one seed's parameters; the first by default."""
    config = Config.from_json(folder.read_config())
    seed = config.seed if seed is None else seed
    if seed not in config.seeds:
        raise InputError(f"--seed={seed}: this run has seeds {config.seed} to {config.seeds[-1]}")
    experiment = experiment_for(config, folder.path)
    shapes = experiment.state_shapes.params
    checkpoint = Checkpoints(folder.checkpoints).restore({"params": shapes})
    if checkpoint is None:
        raise InputError(f"--workdir={folder.name}: holds no checkpoint yet")
    if checkpoint.step < config.steps:
        _logger.warning("these weights are from step %d of %d", checkpoint.step, config.steps)
    return experiment, unstack(checkpoint.trees["params"], config.seeds.index(seed))
