"""A clamped recurrence as a Flax module.

It is used when the weights are JAX tracers, as they are under `jax.grad`.
"""

import json
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from posjax.algorithms.clamps.rules import PREVIOUS, ClampRules
from posjax.types import Array


class ClampLayer(nn.Module):
    """Maps symbols [count, n] or numbers [count, n, features] to [count, n, answers].

    Attributes:
        sizes_text: the structure of the rules, from `ClampRules.stored`. It is a JSON string
            because a module's fields must be hashable.
    """

    sizes_text: str

    @nn.compact
    def __call__(self, items: jax.Array) -> jax.Array:
        sizes, (count, n) = json.loads(self.sizes_text), items.shape[:2]
        if items.ndim == 2:
            symbols, numbers = items.astype(np.int32), jnp.zeros((count, n, 0), np.float32)
        else:
            symbols, numbers = jnp.zeros((count, n), np.int32), items
        shapes = ClampRules.shapes(sizes, numbers.shape[-1])
        weights = {name: self.param(name, nn.initializers.zeros, shapes[name]) for name in shapes}
        remembered = numbers if sizes["memory"] == PREVIOUS else numbers.cumsum(axis=1)
        hidden = [jnp.pad(remembered[:, :-1], ((0, 0), (1, 0), (0, 0)))] if sizes["memory"] else []

        def step(answers: Array, inputs: Sequence[Array]) -> tuple[jax.Array, jax.Array]:
            is_first, symbol, *operands = inputs
            terms = (
                jnp.concatenate([answers, *operands], axis=-1)[:, None] * weights["factors"][None]
            )
            forms = terms.sum(axis=-1) + weights["constants"].T
            answers = _results(sizes["steps"], forms, symbol)
            if sizes["first"]:
                answers = jnp.where(is_first, _results(sizes["first"], forms, symbol), answers)
            return answers, answers

        # Make the start state finite, since an infinite start times a coefficient of 0 is NaN.
        start = jnp.nan_to_num(weights.get("start", np.zeros(len(sizes["steps"][0]), np.float32)))
        start = jnp.tile(start, (count, 1)).astype(jnp.result_type(start, numbers))
        inputs = [np.arange(n) == 0, *(each.swapaxes(0, 1) for each in (symbols, *hidden, numbers))]
        return jax.lax.scan(step, start, inputs)[1].swapaxes(0, 1)


def _results(steps: list[list[list[list[int]]]], forms: jax.Array, symbols: jax.Array) -> jax.Array:
    """Returns the answers [count, answers], by applying the step that each symbol selects.

    `forms` [count, forms] holds the values of the affine functions, and each step is a maximum of
    minima of those values.
    """

    def result(groups: list[list[int]]) -> jax.Array:
        return jnp.stack([forms[:, np.array(group)].min(axis=1) for group in groups]).max(axis=0)

    by_symbol = jnp.stack([jnp.stack([result(groups) for groups in row], -1) for row in steps])
    chosen = by_symbol.at[symbols, np.arange(len(forms))]
    return chosen.get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
