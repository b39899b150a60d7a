"""Learns a (max, +) recurrence by gradient descent.

Each maximum is replaced by a soft maximum (log-sum-exp), whose temperature falls during training.

Training runs sequentially along the list. If the state has k numbers (registers), that costs k^2
operations per item, whereas a parallel scan costs k^3. The batch axis is last so that XLA can
vectorise over it, as there are too few registers to fill the SIMD lanes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from posjax.algorithms.model import count_outputs
from posjax.algorithms.recurrences.pruning import Sample
from posjax.algorithms.scans.model import item_features
from posjax.algorithms.snapping import root_mean_square
from posjax.layers.looped.scans import FRESH_TERMS, MAX_PLUS, SEMIRINGS
from posjax.models.base import Model
from posjax.models.objective import Objective
from posjax.tasks.examples import TRAIN, Examples
from posjax.tasks.lists.prefixes import Prefixes, prefixes_of
from posjax.tasks.lists.task import ListTask
from posjax.tasks.numbers import pad_nodes
from posjax.tasks.specs import ArraySpec, node_features
from posjax.types import Array, Params

_COOLING = 4.0  # Over training, the temperature falls by a factor of exp(_COOLING).
_INITIAL_SCALE, GATE_GAIN, _LOGIT_GAIN = 0.3, 4.0, 3.0
_SIZE_PENALTY, _CLOSING, _CLOSED = 1e-3, 1e-3, -30.0
_MEASURED_LISTS = 64
# Snapping (rounding the weights to simple, exact numbers) uses at most this many items of each
# list, because it takes longer on longer lists.
_MOST_SNAPPED_ITEMS = 40
_HARD = 1e-4  # A temperature at which the soft maximum is effectively hard.


@dataclasses.dataclass(frozen=True)
class SoftRecurrence:
    """A differentiable version of a (max, +) `SemiringScan`, for training.

    Each term of the step also has a learned gate: a non-negative amount that is subtracted from the
    term. A large gate is "closed", since its term then never wins the maximum.
    """

    registers: int
    spec: ArraySpec

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        k, symbols = self.registers, self.spec.num_symbols
        features = symbols or (self.spec.in_features or 1) + 1
        return {
            "first": (k, FRESH_TERMS, features),
            "step": (k, k + FRESH_TERMS, features),
            "gates": (k, k + FRESH_TERMS, symbols or 1),
            "readout": (k + 1, count_outputs(self.spec)),
        }

    def initial(self, rng: np.random.Generator, restarts: int) -> Params:
        shapes = {name: (restarts, *shape) for name, shape in self.shapes.items()}
        params = {name: _INITIAL_SCALE * rng.normal(size=shape) for name, shape in shapes.items()}
        return params | {"gates": rng.random(shapes["gates"]) / GATE_GAIN}

    def gated(self, params: Params) -> Array:
        """Returns the step's weights with the gates subtracted.

        If the items are symbols, a term has one weight for each symbol, and each weight has its own
        gate. If the items are numbers, a term is an affine function of the item, and its single
        gate is subtracted from that function's constant.
        """
        gates, step = GATE_GAIN * abs(params["gates"]), params["step"]
        is_gated = np.arange(step.shape[-1]) >= step.shape[-1] - gates.shape[-1]
        return step - gates * is_gated[None, None]

    def apply(self, params: Params, features: Array, temperature: Array) -> jax.Array:
        """Maps features [batch, n, features] to [batch, n, outputs]."""

        def soft_maximum(weights: Array, item: Array, sources: Array) -> jax.Array:
            sums = weighted(weights, item) + sources
            top = jax.lax.stop_gradient(sums.max(axis=1))
            return top + temperature * jnp.log(jnp.exp((sums - top[:, None]) / temperature).sum(1))

        def advance(state: jax.Array, item: Array) -> tuple[jax.Array, jax.Array]:
            state = soft_maximum(step, item, jnp.pad(state, ((0, FRESH_TERMS), (0, 0)))[None])
            return state, state

        items, step, readout = features.transpose(1, 2, 0), self.gated(params), params["readout"]
        first = soft_maximum(params["first"], items[0], 0)
        states = jnp.concatenate([first[None], jax.lax.scan(advance, first, items[1:])[1]])
        outputs = (states[:, :, None] * readout[None, :-1, :, None]).sum(axis=1)
        return outputs.transpose(2, 0, 1) + readout[None, -1:]


class SoftModel(Model):
    module: SoftRecurrence
    spec: ArraySpec

    def param_shapes(self) -> Params:
        return {k: jax.ShapeDtypeStruct(v, np.float32) for k, v in self.module.shapes.items()}


@dataclasses.dataclass(frozen=True)
class MaxPlusObjective(Objective):
    """The training objective of a (max, +) recurrence.

    It uses only the first few items of each list. Items and outputs are rescaled by `units`, so
    that the network works with numbers of about size 1.
    """

    semiring: ClassVar[str] = MAX_PLUS
    operations: ClassVar[str] = "(max, +)"
    network_type: ClassVar[type[SoftRecurrence]] = SoftRecurrence
    most_items: ClassVar[int] = 8  # Longer lists cost more, and have more bad local minima.
    snapped_lists: ClassVar[int] = 256
    first_temperature: ClassVar[float] = 2.0

    model: SoftModel
    task: ListTask
    over: str

    @staticmethod
    def suits(spec: ArraySpec) -> bool:
        return True

    @functools.cached_property
    def units(self) -> tuple[float, float]:
        """The typical size of an item, and the typical change between consecutive targets.

        The network's inputs are divided by the first value, and its outputs are multiplied by the
        second. If the targets are classes, the second value is instead a constant that scales the
        logits.
        """
        lists, targets, scored = self.training_arrays(self._measured_examples())
        changes = np.diff(np.float64(targets), axis=1)[scored[:, 1:]]
        of_items = 1.0 if self.model.spec.num_symbols else _size(lists[scored].astype(float))
        if self.model.spec.num_classes:
            return of_items, _LOGIT_GAIN
        # If the two sizes are similar, use the same unit for items and targets. Weights that are
        # integers in the task's own units then stay integers after rescaling.
        ratio = _size(changes) / of_items
        return of_items, of_items * (1 if 0.1 < ratio < 4 else ratio)

    def _measured_examples(self) -> Examples:
        """Returns examples for measuring `units`. They are the same for every seed."""
        if self.task.has_own_data:
            return self.task.splits(0).train.rows(slice(_MEASURED_LISTS))
        rng = self.task.split_plan(0).rng(TRAIN, 1, "units")
        lists = self.task.draw(rng, _MEASURED_LISTS, self._items)
        return Examples(lists, self.task.targets(lists), np.full(len(lists), self._items))

    def training_arrays(self, examples: Examples) -> Prefixes:
        prefixes = prefixes_of(self.task, examples, self.over)
        return jax.tree.map(lambda array: array[:, : self._items], prefixes)

    validation_arrays = training_arrays

    def loss(self, weights: Params, batch: Prefixes, key: Array, step: Array = 0) -> jax.Array:
        loss = self._loss(weights, batch, self.temperature(step))
        if self.model.spec.num_classes:
            return loss
        # Use the relative RMSE. Unlike the MSE's, its gradient does not vanish near an exact fit,
        # so the small penalty in `regularised` cannot pull the weights away from such a fit.
        return jnp.sqrt(loss / (jnp.mean(batch.targets**2) + 1e-20) + 1e-12)

    def regularised(self, loss: jax.Array, params: Params, step: Array) -> jax.Array:
        """Adds a penalty that favours small weights and closed gates, for a simple recurrence."""
        recurrence, symbols = self.model.module, self.model.spec.num_symbols
        share = 2 / symbols if symbols else 1
        size = share * jnp.abs(params["step"]).sum() + jnp.abs(params["readout"]).sum()
        constants = recurrence.gated(params)[..., 0 if symbols else -1 :]
        openness = share * jnp.maximum(constants, _CLOSED).sum() / recurrence.registers
        return loss + _SIZE_PENALTY * size + _CLOSING * openness

    def validation_loss(self, params: Params, examples: Prefixes, batch_size: int) -> jax.Array:
        return self._loss(params, examples, _HARD)

    @property
    def snapping_units(self) -> np.ndarray:
        """The units in which items and targets are measured during snapping.

        Each unit is 1, unless the values are very large or very small. In that case the unit is a
        power of ten, so that a weight with few decimal digits still has few digits after it is
        converted back to the task's units.
        """
        powers = np.round(np.log10(self.units))
        return 10.0 ** np.where(np.abs(powers) > 2, powers, 0)

    def sample_of(self, examples: Examples, counterexamples: Sequence[Examples] = ()) -> Sample:
        """Returns the `Sample` for snapping: the first few examples and the counterexamples."""
        batches = examples.rows(slice(self.snapped_lists)), *counterexamples
        parts = [prefixes_of(self.task, batch, self.over) for batch in batches]
        n = min(max(part.scored.shape[1] for part in parts), _MOST_SNAPPED_ITEMS)

        def joined(*arrays: np.ndarray) -> np.ndarray:
            return np.concatenate([pad_nodes(array[:, :n], n) for array in arrays])

        return self.sample(jax.tree.map(joined, *parts))

    def sample(self, prefixes: Prefixes) -> Sample:
        spec, (of_items, of_targets) = self.model.spec, self.snapping_units
        inputs = prefixes.inputs if spec.num_symbols else prefixes.inputs / of_items
        if not spec.num_classes:
            prefixes = prefixes._replace(targets=prefixes.targets / of_targets)
        types = bool(spec.num_symbols), bool(spec.num_classes)
        multiplies = SEMIRINGS[self.semiring].multiplies
        return Sample(item_features(spec, inputs), prefixes, *types, multiplies)

    def hardened(self, params: Params) -> Params:
        """Converts trained parameters to the weights of a `SemiringScan`, with hard maxima.

        The gates are folded into the weights, and the result is in `snapping_units`.
        """
        weights = {name: params[name] for name in ("first", "readout")}
        return rescaled(
            weights | {"step": self.model.module.gated(params)}, *self.units / self.snapping_units
        )

    def temperature(self, step: Array) -> jax.Array:
        return self.first_temperature * jnp.exp(-_COOLING * self.progress(step))

    def outputs_at(self, params: Params, batch: Prefixes, temperature: Array) -> jax.Array:
        """Returns the outputs at this temperature: logits, or numbers in the task's own units."""
        spec, (of_items, of_targets) = self.model.spec, self.units
        x = node_features(batch.inputs, spec.in_features is not None, spec.num_symbols)
        if not spec.num_symbols:
            x = jnp.pad(x / of_items, ((0, 0), (0, 0), (0, 1)), constant_values=1)
        return of_targets * self.model.module.apply(params, x, temperature)

    @property
    def _items(self) -> int:
        return min(self.most_items, self.model.spec.n)

    def _loss(self, params: Params, batch: Prefixes, temperature: Array) -> jax.Array:
        """Returns the task's own MSE or cross-entropy."""
        outputs = self.outputs_at(params, batch, temperature)
        if self.model.spec.num_classes:
            losses = optax.softmax_cross_entropy_with_integer_labels(outputs, batch.targets)
        else:
            losses = optax.squared_error(outputs, batch.targets.reshape(outputs.shape)).mean(-1)
        return losses.mean(where=batch.scored)


def rescaled(params: Params, of_items: float, of_targets: float) -> Params:
    """Rescales (max, +) weights for items and targets that are multiplied by these factors."""
    first, step, readout = (np.array(params[name], float) for name in ("first", "step", "readout"))
    first[..., -1] *= of_items
    step[..., -1] *= of_items
    readout[:-1] /= of_items
    return {"first": first, "step": step, "readout": of_targets * readout}


def weighted(weights: Array, item: Array) -> jax.Array:
    """Maps weights [k, terms, features] and items [features, batch] to [k, terms, batch]."""
    if len(item) > 3:
        return jnp.einsum("ijf,fb->ijb", weights, item)
    # With few features, multiply and sum. XLA can fuse those with adjacent operations, which it
    # cannot do with a matmul.
    return (weights[..., None] * item[None, None]).sum(axis=2)


def _size(values: np.ndarray) -> float:
    return root_mean_square(values) or 1.0
