"""A graph model in NNX, in which each example has its own positional encodings P.

Each example is a random graph with 8 to 12 nodes and a number on every node. The target is the
result of letting those numbers diffuse along the edges. The model is never given the edges. Instead
P holds the eigenvectors of the graph's Laplacian, from which the attention must learn to find each
node's neighbours.

    python examples/graph.py
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import posjax

MAX_NODES, EIGENVECTORS = 12, 6


class Graphs(NamedTuple):
    x: np.ndarray  # [count, N, 1]
    p: np.ndarray  # [count, N, EIGENVECTORS]
    real: np.ndarray  # [count, N]: False for the nodes that pad a graph to N.
    y: np.ndarray  # [count, N, 1]


def random_graph(rng: np.random.Generator) -> Graphs:
    """Returns a path graph with a few extra random edges, padded to `MAX_NODES`."""
    size = rng.integers(8, MAX_NODES + 1)
    edges = np.eye(size, k=1, dtype=bool) | np.triu(rng.random((size, size)) < 0.05, 1)
    adjacency = 1.0 * (edges | edges.T)
    values, vectors = np.linalg.eigh(np.diag(adjacency.sum(axis=1)) - adjacency)
    # The eigenvectors' signs are arbitrary, so the model sees both in training.
    p = (vectors * np.exp(-values / 2))[:, :EIGENVECTORS] * rng.choice([-1, 1], EIGENVECTORS)
    x = rng.normal(size=(size, 1))
    y = vectors * np.exp(-values) @ vectors.T @ x
    x, p, y = (
        np.pad(np.float32(a), ((0, MAX_NODES - size), (0, 0))) for a in (x, p * size**0.5, y)
    )
    return Graphs(x, p, np.arange(MAX_NODES) < size, y)


def random_graphs(seed: int, count: int) -> Graphs:
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda *parts: np.stack(parts), *(random_graph(rng) for _ in range(count)))


def relative_error(model: nnx.Module, graphs: Graphs) -> jax.Array:
    """Returns the squared error on the real nodes, divided by that of always predicting zero."""
    outputs = model(graphs.x, graphs.p, graphs.real[:, None, None, :])
    return jnp.sum((outputs - graphs.y) ** 2, where=graphs.real[..., None]) / jnp.sum(graphs.y**2)


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, graphs: Graphs) -> None:
    optimizer.update(model, nnx.grad(relative_error)(model, graphs))


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args(arguments).steps

    model = posjax.nnx.PositionalTransformer(
        1, EIGENVECTORS, num_layers=1, features=16, rngs=nnx.Rngs(0)
    )
    adam = optax.adam(optax.cosine_decay_schedule(3e-2, steps))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    for step in range(steps):
        train_step(model, optimizer, random_graphs(seed=1 + step, count=16))

    graphs, evaluate = random_graphs(seed=0, count=200), nnx.jit(relative_error)
    error = float(evaluate(model, graphs))
    with_wrong_p = float(evaluate(model, graphs._replace(p=np.roll(graphs.p, 1, axis=0))))
    print(f"relative error on new graphs: {error:.3f}; with another graph's P: {with_wrong_p:.3f}")
    return error, with_wrong_p


if __name__ == "__main__":
    main()
