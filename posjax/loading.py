"""`load`, which opens a stored model. It writes nothing, and imports none of the user's code."""

import contextlib
import logging
import os

import jax
from flax import traverse_util

from posjax.config.schema import differences, settings_of
from posjax.errors import InputError, describe, named
from posjax.kinds import build_model, read_config
from posjax.layers.dense import AttentionLike
from posjax.libraries import quiet_libraries
from posjax.models.variant import Variant, read_variant
from posjax.predictor import Predictor
from posjax.storage import migrations, saved
from posjax.storage.checkpoints import Checkpoints
from posjax.storage.folder import CONFIG, RunFolder
from posjax.storage.saved import Origin, damaged_weights, read_arrays
from posjax.storage.state import TrainState
from posjax.storage.store import Damaged
from posjax.trees import checksum, from_paths, stacked_shapes
from posjax.types import Json, Module, Params, Values

_logger = logging.getLogger(__name__)


def load(
    workdir: str | os.PathLike[str],
    seed: int | None = None,
    *,
    model: Module | None = None,
    attention: AttentionLike | None = None,
) -> Predictor:
    """Returns the predictor in a folder that `fit`, `Predictor.save` or a command wrote.

    For an unfinished run, it loads the newest intact checkpoint and logs a warning. It raises
    ValueError if the folder holds nothing that can be read.

    Args:
        workdir: the folder, local or `gs://`.
        seed: which seed to load from a run with `num_seeds`. By default, the first.
        model: your own module, if the run trained one. Without it, an exported copy of the module
            is used. The copy computes the same function, but cannot show attention weights, take
            inputs of other lengths or be trained further.
        attention: your own attention layer, if the run trained with one. Without it you get an
            exported copy, as for `model`.

    Example:
        >>> import posjax, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = posjax.fit("sort", n=2, num_layers=1, steps=5, workdir=folder, progress=False)
        ...     load(folder).results["steps"]
        5
    """
    folder = saved.current(RunFolder(workdir))
    stored = folder.read_config()
    openers = {None: _open_run, saved.KIND: _open_saved}
    if stored.get("kind") not in openers:
        raise folder.refusal(f"holds a {stored['kind']} model, which needs a newer posjax")
    with quiet_libraries(), jax.set_mesh(None):
        variant = None if attention is None else read_variant(attention)
        return openers[stored.get("kind")](folder, stored, seed, model, variant)


def _open_run(
    folder: RunFolder,
    stored: Json,
    seed: int | None,
    module: Module | None,
    variant: Variant | None,
) -> Predictor:
    config, task = read_config(stored)
    seeds, steps = config.run.seeds, config.recipe.steps
    seed = seeds[0] if seed is None else seed
    if seed not in seeds:
        raise InputError(f"{named('seed', seed)}: this run has seeds {seeds[0]} to {seeds[-1]}")
    model = build_model(config, task, module, folder.path, variant)

    def vet(notes: Json) -> None:
        copy = settings_of(notes["config"]) if "config" in notes else _scored_settings(folder)
        _check_unedited(folder, stored, copy)

    shapes = model.param_shapes()
    like = TrainState(stacked_shapes(shapes, len(seeds)))
    checkpoint, _ = Checkpoints(folder).newest(like, stored, vet)
    if checkpoint is None:
        raise folder.refusal(
            "holds no whole checkpoint; the call or command that began it makes one"
        )
    if not (finished := checkpoint.notes["finished"]):
        _logger.warning("these weights are from step %d of %d", checkpoint.step, steps)
    results = folder.sound_results(stored) if finished else None
    origin = Origin(stored, folder.history_until(checkpoint), seed, results, folder.name)
    weights = checkpoint.state.weights(seeds.index(seed))
    if weights.architecture is not None:
        model = build_model(config, task, module, folder.path, variant, weights.architecture)
        shapes = model.param_shapes()
    return Predictor(model, from_paths(weights.arrays, shapes), origin)


def _open_saved(
    folder: RunFolder,
    stored: Json,
    seed: int | None,
    module: Module | None,
    variant: Variant | None,
) -> Predictor:
    config, stored_arrays = stored["of"], read_arrays(folder)
    try:
        (arrays, architecture), expected = migrations.upgraded_weights(stored_arrays, stored)
    except ValueError as error:
        raise damaged_weights(folder, str(error)) from error
    if seed not in (None, only := stored["seed"]):
        held = "this model has no seeds" if only is None else f"only seed {only} was saved here"
        raise InputError(f"{named('seed', seed)}: {held}")
    _check_unedited(folder, config, _scored_settings(folder))
    results = folder.sound_results(config)
    origin = Origin(config, folder.read_history(), stored["seed"], results, folder.name)

    def checked(params: Params) -> Params:
        if expected not in (None, checksum(params)):
            raise damaged_weights(folder, "its checksum is wrong")
        return params

    if "kind" in config:
        if module is not None or variant is not None:
            given = "attention" if module is None else "model"
            raise InputError(f"{given}: this folder holds a compiled model; drop it")
        return _compiled(folder, checked(traverse_util.unflatten_dict(arrays, sep=".")), origin)
    model = build_model(*read_config(config), module, folder.path, variant, architecture)
    shapes = model.param_shapes()
    try:
        params = from_paths(arrays, shapes)
    except ValueError as error:
        raise damaged_weights(folder, str(error)) from error
    return Predictor(model, checked(params), origin)


def _compiled(folder: RunFolder, params: Params, origin: Origin) -> Predictor:
    """Returns the predictor for a saved model that `posjax.theory` compiled from an algorithm.

    The weights' shapes define the network, so the algorithm need not be compiled again.
    """
    # Imported here, because no other model needs the compiler.
    from posjax.theory.compiler.exact_models import COMPILED_KINDS

    try:
        return COMPILED_KINDS[origin.config["kind"]](params, origin)
    except (LookupError, TypeError, ValueError) as error:
        raise damaged_weights(folder, f"it does not fit {CONFIG}: {describe(error)}") from error


def _scored_settings(folder: RunFolder) -> Values | None:
    with contextlib.suppress(Damaged):  # `sound_results` warns about the damage later.
        return (folder.read_results() or {}).get("config")
    return None


def _check_unedited(folder: RunFolder, config: Json, copy: Values | None) -> None:
    """Raises an error if config.json was edited after the weights were made.

    `copy` holds the settings that a checkpoint or the results recorded, and is None if there is no
    such record. Without this check, the model would silently give different answers under the
    edited settings.
    """
    if copy is not None and (found := differences(copy, settings_of(config))):
        raise folder.refusal(
            f"its {CONFIG} is not the one that its weights were made with ({'; '.join(found)}); "
            "undo the edit"
        )
