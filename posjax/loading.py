"""Opening a stored model. It writes nothing, and imports no user's task."""

import logging
import os

from posjax.errors import InputError, named
from posjax.models.configs import stored_config
from posjax.models.predictor import Origin, Predictor
from posjax.runs.folder import RunFolder
from posjax.runs.state import TrainState
from posjax.runs.trees import stacked_shapes, unstack
from posjax.theory.stored import load_compiled
from posjax.types import Json

_logger = logging.getLogger(__name__)


def load(workdir: str | os.PathLike[str], seed: int | None = None) -> Predictor:
    """The trained or compiled model in a run's folder, as a function of a raw batch.

    It has `.model` and `.variables`. `seed` picks one of a `--num_seeds` run; the first by
    default. Raises ValueError if the folder holds no run that can be read.
    """
    folder = RunFolder(workdir)
    stored = folder.read_config()
    if "kind" not in stored:
        return _load_trained(folder, stored, seed)
    if seed is not None:
        raise InputError(f"{named('seed', seed)}: a compiled run has no seeds; drop it")
    return load_compiled(folder)


def _load_trained(folder: RunFolder, stored: Json, seed: int | None) -> Predictor:
    from posjax.runs.checkpoints import Checkpoints  # Orbax is slow to import.

    config = stored_config(stored)
    seeds, steps = config.run.seeds, config.recipe.steps
    seed = seeds[0] if seed is None else seed
    if seed not in seeds:
        raise InputError(f"{named('seed', seed)}: this run has seeds {seeds[0]} to {seeds[-1]}")
    model = config.build(folder.path)
    like = TrainState(stacked_shapes(model.param_shapes(), len(seeds)))
    checkpoint = Checkpoints(folder.checkpoints).restore(like)
    if checkpoint is None:
        raise folder.refusal("holds no checkpoint yet")
    if checkpoint.step < steps:
        _logger.warning("these weights are from step %d of %d", checkpoint.step, steps)
    origin = Origin(stored, seed, folder.read_history(), folder.read_results(), folder.name)
    return Predictor(model, unstack(checkpoint.state.params, seeds.index(seed)), origin)
