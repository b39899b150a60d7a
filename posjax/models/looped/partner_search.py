"""The sizes of partner network that a looped run tries, and the stage that trains each.

The smallest network that fits short lists is the likeliest to be an algorithm that fits long
ones, so they are tried in order, until one is exact.
"""

import dataclasses
import math

import jax
import numpy as np

from posjax.config import presets
from posjax.config.models import PartnerSettings
from posjax.errors import InputError, named
from posjax.layers.looped.partner import PartnerNetwork
from posjax.layers.looped.wiring import count_levels
from posjax.models.base import Footprint
from posjax.models.kind import Blueprint, ModelKind
from posjax.models.looped.base import EveryLevel
from posjax.models.looped.partner import CHOSEN, ModelSize, OneSize, PartnerModel, PartnerModule
from posjax.models.objective import Objective
from posjax.models.stages import Stage
from posjax.tasks.base import Task
from posjax.tasks.lists.task import ListTask
from posjax.tasks.specs import ArraySpec
from posjax.types import Params

_EXACT = 1e-6  # As a relative MSE, or as a share of wrong answers.
_NAMES = _SMALL, _NESTED, _LARGE = "small", "small_with_inner_loop", "large"


class _SizeStage(Stage):
    def initial_params(self, best: Params, key: jax.Array) -> Params:
        """The first restart has the weights that the model already holds for this size."""
        fresh = jax.jit(jax.vmap(self.objective.model.init))(jax.random.split(key, self.restarts))
        return jax.tree.map(
            lambda held, new: np.stack([held, *np.asarray(new)[1:]]), best[self.name], fresh
        )

    def adopt(self, best: Params, winner: Params) -> Params:
        """The largest network also starts from the tables that the smallest has learned.

        It has room to make do with a poor wiring, and so would be less likely to find a good one.
        """
        if self.name == _SMALL:
            learned, large = winner["tables"], best[_LARGE]
            tables = np.concatenate([learned, large["tables"][len(learned) :]])
            best = best | {_LARGE: large | {"tables": tables}}
        return best | {self.name: winner, CHOSEN: np.float32(_NAMES.index(self.name))}


def _stages(objective: Objective, start: Params) -> list[Stage]:
    """Each size has its own steps, or an even share of those left. The last has the rest."""
    model, recipe = objective.model, objective.recipe
    assert isinstance(model, PartnerModel)
    if recipe.trials:
        raise InputError(f"{named('trials')}: is for {named('block', 'heads')}; drop it")
    sizes, left = model.module.sizes, recipe.steps
    if start is not None:
        sizes = (sizes[int(start[CHOSEN])]._replace(restarts=1, steps=left),)
    stages: list[Stage] = []
    for index, size in enumerate(sizes):
        steps = min(size.steps, math.ceil(left / (len(sizes) - index)))
        if steps or not stages:
            of_this_size = dataclasses.replace(
                objective,
                model=OneSize(size.network, model.spec, _footprint(size, model.spec)),
                recipe=dataclasses.replace(recipe, steps=steps),
            )
            stages.append(_SizeStage(size.name, of_this_size, size.restarts, exact_below=_EXACT))
        left -= steps
    return stages


def _sizes(settings: PartnerSettings, spec: ArraySpec) -> tuple[ModelSize, ...]:
    inputs, outputs = spec.num_symbols or spec.in_features or 1, math.prod(spec.answer_shape)
    discrete, hidden = bool(spec.num_classes), (settings.mlp_width,) * settings.num_layers
    large = PartnerNetwork(
        inputs, settings.width, outputs, hidden, settings.inner_loop, settings.use_bias, discrete
    )
    features = min(settings.width, 12 if discrete else max(inputs, outputs))
    relus = min(settings.mlp_width, 24 if discrete else 4 * features)
    small = dataclasses.replace(large, features=features, mlp_features=(relus,), inner_loop=False)
    # With numbers, about one restart in four finds a sorting network.
    plain, nested = ((6, 600), (2, 300)) if discrete else ((8, 4000), (32, 2500))
    return (
        ModelSize(_SMALL, small, *plain),
        ModelSize(_NESTED, dataclasses.replace(small, inner_loop=True), *nested),
        ModelSize(_LARGE, large, settings.candidates, 10**9),
    )


def _footprint(size: ModelSize, spec: ArraySpec) -> Footprint:
    network, nodes = size.network, 2 ** count_levels(spec.n)
    kept = len(network.steps(spec.n)) * 4 * (network.features + sum(network.mlp_features))
    return Footprint(nodes, size.restarts * nodes * kept, 2**20)  # It takes whole batches.


def _build(blueprint: Blueprint[PartnerSettings, ArraySpec]) -> PartnerModel:
    sizes, spec = _sizes(blueprint.settings, blueprint.spec), blueprint.spec
    largest = max(_footprint(size, spec) for size in sizes)
    return PartnerModel(PartnerModule(sizes, spec), spec, largest)


def _check_task(task: Task) -> None:
    if not isinstance(task, ListTask) or task.custom_loss or task.spec.n == 1:
        raise InputError(
            f"{named('model', 'looped')}: cuts lists into shorter ones and needs their targets, so "
            f"it takes a function or an automaton, with no loss of its own, and {named('n')} of 2 "
            "or more"
        )


KIND = ModelKind(
    names=["looped"],
    reads=ArraySpec,
    settings=PartnerSettings,
    build=_build,
    presets=presets.PARTNER,
    objective=EveryLevel,
    stages=_stages,
    check_task=_check_task,
    block="partner",
)
