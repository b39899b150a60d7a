"""Compares an attention layer of your own with the built-in one, under the same model and recipe.

The variant subtracts `slope * |i - j|` from the logit with which node i attends to node j, so that
it prefers nearby nodes. A sweep trains it at several slopes, and a report ranks the results.

    python examples/attention_variant.py --workdir=runs/distance_bias
"""

import argparse
import functools
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import posjax


class DistanceBias(posjax.PositionalAttention):
    """As a subclass, it has all the fields that a block sets, such as `num_heads`."""

    slope: float = 1.0

    def __call__(
        self,
        x: jax.Array,
        p: jax.Array,
        mask: jax.Array | None = None,
        *,
        bias: jax.Array | None = None,
        **options: Any,
    ) -> jax.Array:
        index = jnp.arange(p.shape[-2])
        penalty = self.slope * jnp.abs(index[:, None] - index[None, :])
        bias = -penalty if bias is None else bias - penalty
        return super().__call__(x, p, mask, bias=bias, **options)


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workdir", default="runs/distance_bias")
    parser.add_argument("--task", default="cummin")
    parser.add_argument("--slopes", type=float, nargs="+", default=[0.25, 1.0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--n", type=int, default=8)
    parser.add_argument("--num_layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--optimizer", default="soap")
    settings = vars(parser.parse_args(arguments))

    layers: dict[str, Any] = {"built in": posjax.PositionalAttention}
    for slope in settings.pop("slopes"):
        layers[f"slope {slope}"] = functools.partial(DistanceBias, slope=slope)
    runs = posjax.sweep(grid={"attention": layers.values()}, **settings)

    errors = {}
    for name, layer in layers.items():
        scores = [run["metrics"]["validation"] for run in runs if run["attention"] is layer]
        errors[name] = statistics.median(score["mse"] for score in scores)
        print(f"{name}: median validation MSE {errors[name]:.2e}")
    print(f"The figures are in {posjax.report(settings['workdir'])}")
    return errors


if __name__ == "__main__":
    main()
