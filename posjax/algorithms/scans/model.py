"""Wraps a scan as a model, which predicts by running the same code as the extracted algorithm."""

import abc
import dataclasses
import functools
import json
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.algorithms.family import SearchProblem
from posjax.algorithms.model import AnyLengthModel, ListNetwork, count_outputs
from posjax.algorithms.scans.base import Scan
from posjax.algorithms.scans.tiles import in_tiles
from posjax.errors import InputError
from posjax.layers.looped.wiring import LAST, count_levels, loop_steps
from posjax.models.looped.base import attention_of, step_names
from posjax.tasks.lists.prefixes import ALL, SUFFIX, find_range, reversal
from posjax.tasks.numbers import is_traced
from posjax.tasks.specs import ArraySpec
from posjax.types import Array, Json, Params

# Even in an exact scan, the correct class may score only 0.02 more than the runner-up. The scores
# are multiplied by this factor, so that softmax gives the correct class a probability near 1.
_EXACT_LOGIT_SCALE = 1000.0


class ScanReader(abc.ABC):
    """The interface through which a `ScanNetwork` turns a family's weights into an algorithm."""

    @abc.abstractmethod
    def shapes(self, sizes: Json, spec: ArraySpec) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of a candidate's float32 params."""

    @abc.abstractmethod
    def algorithm(self, sizes: Json, params: Params, spec: ArraySpec) -> Any:
        """Returns the `Scan` that these NumPy params stand for."""

    def layer(self, sizes: Json, spec: ArraySpec) -> nn.Module | None:
        """Returns a Flax layer that computes the scan from traced params, or None if there is none.

        The layer lets the params be trained. It maps symbols [count, n] or numbers
        [count, n, features] to [count, n, outputs]. It must be built with `parent=None`, because
        this method is called inside another module.
        """
        return None

    def is_sure(self, sizes: Json) -> bool:
        """Whether the weights are exact, so that the top class should get a probability near 1."""
        return True

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))


class ScanNetwork(ListNetwork):
    """A scan as a Flax module.

    With concrete parameters, it runs the algorithm that they define. With traced parameters, as
    under `jax.grad`, it runs the family's `layer` instead.

    Attributes:
        sizes_text: the candidate's sizes as JSON text, since a module's fields must be hashable.
    """

    reader: ScanReader
    sizes_text: str

    @property
    def sizes(self) -> Json:
        return json.loads(self.sizes_text)

    @property
    def over(self) -> str:
        return self.sizes["over"]

    def setup(self) -> None:
        shapes = self.reader.shapes(self.sizes, self.spec)
        zeros = nn.initializers.zeros
        self.weights = {name: self.param(name, zeros, shape) for name, shape in shapes.items()}

    def __call__(self, inputs: Array, lengths: Array = None) -> jax.Array:
        if is_traced(self.weights) or self.is_initializing():
            return super().__call__(inputs, lengths)
        scan = self.scan_of(self.weights)
        return self.shaped(scan, scan.module.run(inputs, lengths))

    def outputs(self, inputs: jax.Array, lengths: jax.Array) -> jax.Array:
        if self.is_initializing():
            return jnp.zeros((*inputs.shape[:2], count_outputs(self.spec)), np.float32)
        if (layer := self.reader.layer(self.sizes, self.spec)) is None:
            raise InputError(
                "this model's weights are an algorithm's constants, so they cannot be traced; "
                "close over them, as in jax.jit(predictor)"
            )
        scan: Any = functools.partial(layer.apply, {"params": dict(self.weights)})
        are_plain_numbers = not (self.spec.num_symbols or self.spec.in_features)
        items = inputs[..., None] if are_plain_numbers else inputs
        rows = np.arange(len(inputs))[:, None]
        if self.over == SUFFIX:
            order = reversal(lengths, inputs.shape[1])
            y = scan(items[rows, order])[rows, order]
        elif self.over == ALL:
            y = scan(items)
            y = jnp.broadcast_to(y[rows, lengths[:, None] - 1], y.shape)
        else:
            y = scan(items)
        return self._logit_scale * y if self.spec.num_classes else y

    @nn.nowrap
    def scan_of(self, params: Params) -> Scan:
        """Returns the algorithm, changed to output its class scores instead of their argmax."""
        arrays = {name: np.asarray(array, np.float32) for name, array in sorted(params.items())}
        key = tuple((name, array.shape, array.tobytes()) for name, array in arrays.items())
        return _cached_scan(self.reader, self.sizes_text, self.spec, key)

    @nn.nowrap
    def shaped(self, scan: Scan, answers: Array) -> Array:
        """Converts the answers of a scan from `scan_of` to the model's outputs, such as logits."""
        classes, xp = self.spec.num_classes, answers.__array_namespace__()
        if scan.num_outputs == 1 and self.spec.answer_shape:
            answers = answers[..., None]
        if scan.num_outputs == 1 and classes:  # The answer is the class's index.
            numbers = np.arange(classes, dtype=np.float32).reshape(*[1] * (answers.ndim - 1), -1)
            answers = xp.where(xp.isnan(answers), answers, (answers == numbers).astype(np.float32))
        return self._logit_scale * answers if classes else answers

    @property
    def _logit_scale(self) -> float:
        return _EXACT_LOGIT_SCALE if self.reader.is_sure(self.sizes) else 1.0


class ScanModel(AnyLengthModel):
    module: ScanNetwork

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        if is_traced(params):
            return super().predict(params, inputs, lengths)
        # NaN weights mean that training diverged.
        if any(np.isnan(leaf).any() for leaf in params.values()):
            return np.full((len(inputs), *self.spec.output_shape(inputs.shape[1])), np.inf)
        scan = self.module.scan_of(params)
        if is_traced((inputs, lengths)):
            return self.module.shaped(scan, scan.module.run(inputs, lengths))
        with np.errstate(all="ignore"):
            outputs = self.module.shaped(scan, in_tiles(scan, np.asarray(inputs), lengths))
        return np.where(np.isnan(outputs), np.inf, outputs)

    def has_open_length(self, params: Params) -> bool:
        return True

    def count_parameters(self, params: Params) -> int:
        """Counts the finite weights, since -inf marks an absent term."""
        return sum(int(np.isfinite(array).sum()) for array in jax.tree.leaves(params))

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        """Returns attention weights that show which node reads which in a parallel prefix scan.

        A node that reads no partner in a step attends to the scratch node, the extra node at index
        n.
        """
        n = inputs.shape[1]
        weights = attention_of(n, (LAST,), loop_steps(count_levels(n), False), upper_only=True)
        order = [*range(n)[:: -1 if self.module.over == SUFFIX else 1], n]
        return weights[:, :, order][..., order]

    def layer_names(self, params: Params) -> list[str]:
        return step_names(loop_steps(count_levels(self.spec.n), False))


@functools.lru_cache(maxsize=16)
def _cached_scan(reader: ScanReader, sizes_text: str, spec: ArraySpec, arrays: Any) -> Scan:
    params = {name: np.frombuffer(data, np.float32).reshape(shape) for name, shape, data in arrays}
    algorithm = reader.algorithm(json.loads(sizes_text), params, spec)
    return dataclasses.replace(algorithm, gives_classes=False)


def scan_direction(problem: SearchProblem) -> str | None:
    """Returns the value of `over` for the scans to try: "prefix", "suffix" or "all".

    It returns None if no direction suits the task, or if the setting `semirings` is off.
    """
    return _cached_range(problem.task) if problem.settings.semirings else None


_cached_range = functools.lru_cache(maxsize=1)(find_range)  # Every family asks about the same task.


def item_features(spec: ArraySpec, inputs: np.ndarray) -> np.ndarray:
    """Returns the feature vector of each item, which a scan's weights multiply.

    A symbol becomes a one-hot vector. A numeric item becomes its numbers followed by a constant 1.
    """
    if spec.num_symbols:
        return np.eye(spec.num_symbols)[inputs]
    numbers = np.float64(inputs).reshape(*inputs.shape[:2], -1)
    return np.concatenate([numbers, np.ones_like(numbers[..., :1])], axis=-1)


def constant_weights(features: np.ndarray) -> np.ndarray:
    """Returns the weights that represent the constant function 1 on these `item_features`.

    The dot product of the weights with any item's feature vector is 1.
    """
    end_in_a_one = (features[..., -1] == 1).all()
    return np.eye(features.shape[-1])[-1] if end_in_a_one else np.ones(features.shape[-1])
