"""How each rung of the looped model is trained and judged, and the kind's recipe."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.config.models import LadderSettings
from posjax.errors import InputError, named
from posjax.layers.looped.bitwise import count_levels
from posjax.layers.looped.partner import PartnerNetwork
from posjax.models.base import Footprint
from posjax.models.kind import Blueprint, ModelKind
from posjax.models.looped.partner import CHOSEN, Ladder, LadderModule, OneRung, Rung, features_of
from posjax.models.objective import Objective, Stage
from posjax.tasks.base import Task
from posjax.tasks.examples import VALIDATION, Examples
from posjax.tasks.lists.pieces import Pieces, cut_into_pieces
from posjax.tasks.lists.sampling import FAMILIES, sample_family
from posjax.tasks.lists.task import ListTask
from posjax.tasks.metrics import class_metrics
from posjax.tasks.numbers import pad_nodes
from posjax.tasks.specs import ArraySpec
from posjax.types import Array, Json, Params, Values

# When things happen, as shares of a rung's steps.
_HARDENING, _PENALTY_EASED = (0.4, 0.5), 0.8
_ALL_LEVELS_ON, _ALL_LEVELS_ON_FOR_CLASSES = 0.3, 0.8
_HARDEST = 3000.0
_EASED_PENALTY = 0.05  # Once the algorithm is found, more would only bend it in rare cases.
_SMALLEST_SIZE = 1e-3
_TINY_MSE = 1e-20  # Keeps the root's slope finite.
_JITTER, _SMOOTHING = 0.05, 0.01
_VALIDATION_STRETCH, _SHORT = 4, (3, 6, 13)


class _OnPieces(Objective):
    def arrays(self, examples: Examples) -> Pieces:
        return cut_into_pieces(self.task, examples)


class EveryLevel(_OnPieces):
    """Of one rung. One pass over a list also runs all the pieces that it can be cut into."""

    def loss(self, weights: Params, batch: Pieces, key: Array, step: Array = 0) -> jax.Array:
        network, spec, done = (
            self.model.module,
            self.model.spec,
            step / max(self.recipe.steps, 1),
        )
        x, levels = features_of(spec, batch.inputs), count_levels(spec.n)
        all_on = _ALL_LEVELS_ON_FOR_CLASSES if spec.num_classes else _ALL_LEVELS_ON
        levels_on = 1 + done * levels / all_on // 1
        # States that recover from noise do not drift on a long string.
        noise = jax.random.uniform(key, (network.features, 2**levels, len(x)), minval=-1)
        outputs = network.every_level(
            weights,
            x,
            batch.lengths,
            levels=levels_on,
            sharpness=_HARDEST ** jnp.interp(done, np.array(_HARDENING), np.array([0.0, 1.0])),
            jitter=_JITTER * math.sqrt(3) * noise if network.discrete else 0,
        )
        if spec.num_classes:
            # Smoothing draws all states of one class together, where certainty would not.
            wanted = optax.smooth_labels(
                jax.nn.one_hot(batch.targets, spec.num_classes), _SMOOTHING
            )
            losses = optax.kl_divergence(jax.nn.log_softmax(outputs), wanted)
        else:
            # Over each list's mean square, so that small lists count as much as large.
            errors = optax.squared_error(outputs, batch.targets.reshape(outputs.shape))
            sizes = jnp.mean(x**2, axis=(1, 2), keepdims=True) + _SMALLEST_SIZE
            losses = errors.mean(axis=-1) / sizes
        counted = batch.scored & (np.arange(levels + 1)[None, :, None] <= levels_on)
        by_level = jnp.where(counted, losses, 0).sum(axis=2) / jnp.maximum(counted.sum(axis=2), 1)
        # Against the root of the MSE, unlike the MSE, a small penalty leaves an exact fit exact.
        return jnp.mean(by_level if spec.num_classes else jnp.sqrt(by_level + _TINY_MSE))

    def regularised(self, loss: jax.Array, params: Params, step: Array) -> jax.Array:
        """Of the blocks that fit short lists, the one with the fewest ReLUs fits long ones."""
        eased = jnp.where(step < _PENALTY_EASED * self.recipe.steps, 1, _EASED_PENALTY)
        return loss + self.settings.relu_penalty * eased * self.model.module.relu_size(params)

    def trial_errors(self, candidates: list[Params], seed: int) -> list[float]:
        """Each one's worst score on lists of up to 4n, which nearly right algorithms fail."""
        count = -(-self.task.settings.eval_samples // len(candidates))
        tests = list(self._validation_lists(seed, count))
        return [np.max([self._error(each, *test) for test in tests]) for each in candidates]

    def _validation_lists(self, seed: int, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        plan, longest = self.task.split_plan(seed), _VALIDATION_STRETCH * self.task.settings.n
        samplers = [
            functools.partial(lambda rng, *size, of: sample_family(rng, of, *size), of=family)
            for family in FAMILIES
        ]
        # In all but the first, some nodes lack a partner. A long list may hide what that does.
        for length in (longest, 5 * longest // 8 | 1, *(n for n in _SHORT if n < longest)):
            for number, sample in enumerate(samplers if plan.families else [self.task.draw]):
                lists = sample(plan.rng(VALIDATION, 1, f"{length} {number}"), count, length)
                yield lists, self.task.targets(lists)

    def _error(self, weights: Params, lists: np.ndarray, targets: np.ndarray) -> float:
        """The relative MSE, or the share of wrong classes with the loss to break ties."""
        spec, (count, length) = self.model.spec, lists.shape[:2]
        padded = pad_nodes(lists, _VALIDATION_STRETCH * spec.n)
        outputs = self.model.predict(weights, padded, np.full(count, length, np.int32))
        outputs = np.float64(outputs if spec.per_example else outputs[:, :length])
        if spec.num_classes:
            scores = class_metrics(outputs, targets)
            return 1 - scores["accuracy"] + 1e-9 * scores["cross_entropy"]
        return np.mean((outputs - targets) ** 2) / (np.mean(np.float64(targets) ** 2) + _TINY_MSE)


class Climb(_OnPieces):
    """Of the whole ladder."""

    def training_score(self, params: Params, examples: Examples) -> Json:
        return self.score(params, examples.rows(slice(self.task.settings.eval_samples)))

    def stages(self, start: Params = None) -> list[Stage]:
        """Each rung has its own steps, or an even share of those left. The last has the rest."""
        if self.recipe.trials:
            raise InputError(f"{named('trials')}: is for {named('block', 'heads')}; drop it")
        rungs, left = self.model.module.rungs, self.recipe.steps
        stages: list[Stage] = []
        if start is not None:
            rungs = [rungs[int(start[CHOSEN])]._replace(candidates=1, steps=left)]
        for index, rung in enumerate(rungs):
            steps = min(rung.steps, -(-left // (len(rungs) - index)))
            model = OneRung(rung.network, self.model.spec, _footprint(rung, self.model.spec))
            recipe = dataclasses.replace(self.recipe, steps=steps)
            objective = EveryLevel(model, self.task, self.settings, recipe)
            stages += [Stage(rung.name, objective, rung.candidates)] * (steps > 0 or not stages)
            left -= steps
        return stages

    def starts(self, params: Params, stage: Stage, key: Array) -> Params:
        """The first has the model's own weights for this rung."""
        fresh = jax.jit(jax.vmap(stage.objective.model.init))(
            jax.random.split(key, stage.candidates)
        )
        return jax.tree.map(
            lambda own, new: np.stack([own, *np.asarray(new)[1:]]), params[stage.name], fresh
        )

    def adopt(self, params: Params, stage: str, weights: Params) -> Params:
        """The largest network also starts from the tables that the smallest has learned.

        It has room to make do with a poor wiring, and so would be less likely to find a good one.
        """
        names = [rung.name for rung in self.model.module.rungs]
        if stage == names[0]:
            large = params[names[-1]]
            tables = np.concatenate([weights["tables"], large["tables"][len(weights["tables"]) :]])
            params = params | {names[-1]: large | {"tables": tables}}
        return params | {stage: weights, CHOSEN: np.float32(names.index(stage))}


def _rungs(settings: LadderSettings, spec: ArraySpec) -> tuple[Rung, ...]:
    inputs, outputs = (
        spec.num_symbols or spec.in_features or 1,
        math.prod(spec.answer_shape),
    )
    discrete, hidden = bool(spec.num_classes), (settings.mlp_width,) * settings.num_layers
    large = PartnerNetwork(
        inputs, settings.width, outputs, hidden, settings.inner_loop, settings.use_bias, discrete
    )
    features = min(settings.width, 12 if discrete else max(inputs, outputs))
    relus = min(settings.mlp_width, 24 if discrete else 4 * features)
    small = dataclasses.replace(large, features=features, mlp_features=(relus,), inner_loop=False)
    # With numbers, about one start in four finds a sorting network.
    plain, nested = ((6, 600), (2, 300)) if discrete else ((8, 4000), (32, 2500))
    return (
        Rung("small", small, *plain),
        Rung("small_with_inner_loop", dataclasses.replace(small, inner_loop=True), *nested),
        Rung("large", large, settings.candidates, 10**9),
    )


def _footprint(rung: Rung, spec: ArraySpec) -> Footprint:
    network = rung.network
    kept = len(network.steps(spec.n)) * 4 * (network.features + sum(network.mlp_features))
    nodes = 2 ** count_levels(spec.n)
    return Footprint(nodes, rung.candidates * nodes * kept, 2**20)  # Whole batches.


def _build(blueprint: Blueprint) -> Ladder:
    _, settings, spec, *_ = blueprint
    rungs = _rungs(settings, spec)
    return Ladder(
        LadderModule(rungs, spec),
        spec,
        max(_footprint(rung, spec) for rung in rungs),
    )


def _fast(chosen: Values, task: Task) -> Values:
    if not isinstance(task, ListTask) or task.custom_loss or chosen.get("n") == 1:
        raise InputError(
            f"{named('model', 'looped')}: cuts lists into shorter ones and needs their targets, so "
            f"it takes a function or an automaton, with no loss of its own, and {named('n')} of 2 "
            "or more"
        )
    recipe: Values = {"n": 16, "train_samples": 20_000, "families": task.has_papers_lists}
    recipe |= {"encoding": "binary", "warmup_steps": 50}
    if chosen.get("num_classes"):
        recipe |= {"num_layers": 1, "width": 32, "mlp_width": 192, "candidates": 1}
        recipe |= {"steps": 5000, "batch_size": 12, "learning_rate": 0.01}
        recipe |= {"weight_decay": 0.3, "relu_penalty": 0.0}
        lengths: tuple[int, ...] = (41, 100, 250, 500, 4096)
    else:
        recipe |= {"num_layers": 3, "width": 8, "mlp_width": 16, "candidates": 4}
        recipe |= {"steps": 30_000, "batch_size": 32, "learning_rate": 0.02}
        recipe |= {"schedule": "quadratic", "relu_penalty": 3e-4}
        lengths = (16, 64, 256, 1000, 4096)
    symmetric = task.scale_equivariant and not chosen.get("num_classes")
    return recipe | {"use_bias": not symmetric, "lengths": () if task.stored else lengths}


KIND = ModelKind(["looped"], ArraySpec, LadderSettings, _build, {"fast": _fast}, Climb)
