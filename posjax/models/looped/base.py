"""What both looped models share: a loss at every level, and being judged on longer lists."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.config.models import LoopedSettings
from posjax.models.base import Model, check_between
from posjax.models.objective import Objective
from posjax.tasks.examples import VALIDATION, Examples, Splits
from posjax.tasks.lists.pieces import Pieces, cut_into_pieces
from posjax.tasks.lists.sampling import FAMILIES, sample_family
from posjax.tasks.lists.task import ListTask
from posjax.tasks.metrics import class_metrics
from posjax.tasks.numbers import pad_nodes
from posjax.tasks.specs import ArraySpec, node_features
from posjax.types import Array, Json, Params

LONGEST_PICTURE = 256
EASED_PENALTY = 0.05  # Once the algorithm is found, more would only bend it in rare cases.
_LONGEST = 2**20
_SMALLEST_SIZE, _TINY_MSE, _LABEL_SMOOTHING = 1e-3, 1e-20, 0.01
_VALIDATION_STRETCH, _SHORT_LENGTHS = 4, (3, 6, 13)


class LoopedModel(Model):
    """A model that takes lists of any length."""

    spec: ArraySpec

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        check_between(length, 1, _LONGEST)


class LoopedNetwork(LoopedModel, abc.ABC):
    """A looped model that `EveryLevel` can train. `progress` runs from 0 to 1 as it does."""

    fills_lists: ClassVar[bool] = False  # If so, only a power of two is its own length.

    @abc.abstractmethod
    def every_level(
        self, weights: Params, batch: Pieces, key: Array, progress: Array
    ) -> tuple[jax.Array, Array]:
        """Returns the outputs [batch, levels + 1, n, k], and the last level that counts yet."""

    @abc.abstractmethod
    def mean_loss(self, by_level: jax.Array) -> jax.Array:
        """Reduces each list's loss at each level, [batch, levels + 1], to one number."""

    @abc.abstractmethod
    def penalised(self, loss: Array, params: Params, penalty: float, progress: Array) -> jax.Array:
        """Adds a cost for ReLUs, as the simplest block that fits short lists fits long ones."""


class EveryLevel(Objective):
    """Trains on lengths 1, 2, 4, ..., n at once.

    After l levels the model has treated each block of 2^l values as a list by itself, so one
    pass over a list also runs all the pieces that it can be cut into.
    """

    model: LoopedNetwork
    task: ListTask
    settings: LoopedSettings

    def training_arrays(self, examples: Examples) -> Pieces:
        return cut_into_pieces(self.task, examples)

    def loss(self, weights: Params, batch: Pieces, key: Array, step: Array = 0) -> jax.Array:
        spec = self.model.spec
        outputs, last_level = self.model.every_level(weights, batch, key, self._progress(step))
        if spec.num_classes:
            # Smoothing draws all states of one class together, where certainty would not.
            wanted = jax.nn.one_hot(batch.targets, spec.num_classes)
            wanted = optax.smooth_labels(wanted, _LABEL_SMOOTHING)
            losses = optax.kl_divergence(jax.nn.log_softmax(outputs), wanted)
        else:
            # Over each list's mean square, so that small lists count as much as large.
            errors = optax.squared_error(outputs, batch.targets.reshape(outputs.shape))
            sizes = jnp.mean(features_of(spec, batch.inputs) ** 2, axis=(1, 2), keepdims=True)
            losses = errors.mean(axis=-1) / (sizes + _SMALLEST_SIZE)
        counted = batch.scored & (np.arange(losses.shape[1])[None, :, None] <= last_level)
        totals = jnp.where(counted, losses, 0).sum(axis=2)
        return self.model.mean_loss(totals / jnp.maximum(counted.sum(axis=2), 1))

    def regularised(self, loss: jax.Array, params: Params, step: Array) -> jax.Array:
        return self.model.penalised(loss, params, self.settings.relu_penalty, self._progress(step))

    def after_trials(self) -> Self:
        eased = EASED_PENALTY * self.settings.relu_penalty
        settings = dataclasses.replace(self.settings, relu_penalty=eased)
        return dataclasses.replace(self, settings=settings)

    def training_score(self, params: Params, examples: Examples) -> Json:
        return self.score(params, examples.rows(slice(self.task.settings.eval_samples)))

    def restart_errors(self, restarts: Sequence[Params], seed: int, splits: Splits) -> list[float]:
        """Returns each one's worst error on lists of up to 4n, which nearly right ones fail."""
        count = -(-self.task.settings.eval_samples // len(restarts))
        tests = [(lists, self.task.targets(lists)) for lists in self._validation_lists(seed, count)]
        return [np.max([self._error(params, *test) for test in tests]) for params in restarts]

    def _progress(self, step: Array) -> Array:
        return step / max(self.recipe.steps, 1)

    def _validation_lists(self, seed: int, count: int) -> Iterator[np.ndarray]:
        plan, longest = self.task.split_plan(seed), _VALIDATION_STRETCH * self.model.spec.n
        lengths = [longest]
        if not self.model.fills_lists:  # In these some nodes lack a partner.
            lengths += [5 * longest // 8 | 1, *(n for n in _SHORT_LENGTHS if n < longest)]
        for length in lengths:
            rng = functools.partial(plan.rng, VALIDATION, 1)
            if not plan.families:
                yield self.task.draw(rng(f"{length} 0"), count, length)
                continue
            for number, family in enumerate(FAMILIES):
                yield sample_family(rng(f"{length} {number}"), family, count, length)

    def _error(self, params: Params, lists: np.ndarray, targets: np.ndarray) -> float:
        """Returns the relative MSE, or the share of wrong classes with the loss to break ties."""
        spec, (count, length) = self.model.spec, lists.shape[:2]
        padded = pad_nodes(lists, _VALIDATION_STRETCH * spec.n)  # So that all share one compile.
        outputs = self.model.predict(params, padded, np.full(count, length, np.int32))
        outputs = np.float64(outputs if spec.per_example else outputs[:, :length])
        if spec.num_classes:
            scores = class_metrics(outputs, targets)
            return 1 - scores["accuracy"] + 1e-9 * scores["cross_entropy"]
        return np.mean((outputs - targets) ** 2) / (np.mean(np.float64(targets) ** 2) + _TINY_MSE)


def root(mse: jax.Array) -> jax.Array:
    """Against the root of the MSE, unlike the MSE, a small penalty leaves an exact fit exact."""
    return jnp.sqrt(mse + _TINY_MSE)  # The root has no slope at 0.


def features_of(spec: ArraySpec, inputs: Array) -> jax.Array:
    return node_features(inputs, spec.in_features is not None, spec.num_symbols)


def step_names(steps: np.ndarray) -> list[str]:
    return [f"{'inner' if inner else 'level'} {level}" for level, inner in steps]
