"""Looped models that look trained, and algorithms as `extract` gives them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from posjax.layers.looped.partner import HALVES, PartnerNetwork
from posjax.models.looped.partner import CHOSEN
from posjax.models.registry import build_model
from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from posjax.theory.extraction.algorithms import PARTNER, STATE, Arithmetic, Tables, X
from posjax.theory.extraction.expressions import Extreme, linear
from posjax.theory.extraction.wiring import FIRST, LAST, MIRROR, SAME
from support import request_of

MIN, MAX = Extreme("min", STATE, PARTNER), Extreme("max", STATE, PARTNER)
SUM = linear((1, STATE), (1, PARTNER))


def arithmetic(wiring, lower, upper, start=X, per_example=False):
    return Arithmetic(tuple(wiring), per_example, start, (lower, upper))


def tables(wiring, start, lower, upper, classes, per_example=False):
    """A step is a function of the two states, or None to keep the node's own."""
    own, partner = np.indices((len(classes),) * 2)
    steps = [own if step is None else step(own, partner) for step in (lower, upper)]
    return Tables(tuple(wiring), per_example, np.array(start), np.array(steps), np.array(classes))


def hypercube_parity(place):
    """Bit 0 of a state is the parity of its prefix, and bit 1 that of its block."""
    return tables(
        [place], [0, 3], lambda a, b: a ^ b & 2, lambda a, b: a ^ b // 2 * 3, [0, 1, 0, 1]
    )


RIGHT = {
    "cummin": arithmetic([LAST], STATE, MIN),
    "cumsum": arithmetic([LAST], STATE, SUM),
    "sort": arithmetic([MIRROR, SAME], MIN, MAX),
    "parity": tables([LAST], [0, 1], None, np.bitwise_xor, range(2)),
    "cycle_navigation": tables([LAST], [4, 0, 1], None, lambda a, b: (a + b) % 5, range(5)),
    # Bit 0 of a state is its block's first symbol, and bit 1 its own.
    "even_pairs": tables([FIRST], [0, 3], None, lambda a, b: a & 2 | b & 1, [0, 1, 1, 0]),
}


def untrained(task, seed=0, size=0, **choices):
    """A looped model that answers with the network which `size` numbers."""
    request, rng = request_of(task, model="looped", **choices), np.random.default_rng(seed)
    config = request.resolve()
    model = build_model(config, request.task)
    params = jax.tree.map(
        lambda like: np.float32(rng.normal(size=like.shape) / np.sqrt((*like.shape, 1)[0])),
        model.param_shapes(),
    )
    return Predictor(model, params | {CHOSEN: np.float32(size)}, Origin(config.stored, [], seed))


def with_weights(predictor, weights, network=None):
    model, params = predictor._model, predictor.variables["params"]
    size = model.module.sizes[int(params[CHOSEN])]
    if network is not None:
        module = model.module.clone(sizes=(size._replace(network=network),))
        model, params = dataclasses.replace(model, module=module), {CHOSEN: np.float32(0)}
    return Predictor(model, params | {size.name: weights}, predictor._origin)


def logits(wiring):
    return np.eye(2, dtype=np.float32)[np.array(wiring)].ravel()


def on_numbers(wiring, lower, upper, scale=-1.7, offset=0.0, task="cummin", **choices):
    """A step (a, b, c) adds a * own + b * partner + c * relu(own - partner).

    The ReLU is shared among a unit, its duplicate and its mirror image, and the rest are noise.
    The state is `scale` times the output, plus `offset`.
    """
    predictor = untrained(task, size=len(wiring) - 1, use_bias=bool(offset), **choices)
    rng = np.random.default_rng(1)
    _, weights = predictor._model.chosen(predictor.variables["params"])
    weights = jax.tree.map(lambda leaf: 3e-4 * rng.normal(size=leaf.shape), weights)
    weights["tables"] += logits(wiring)
    for name, (kernel, bias) in {
        "encoder": (scale, offset),
        "decoder": (1 / scale, -offset / scale),
    }.items():
        weights[name] = {"kernel": np.array([[kernel]])} | (
            {"bias": np.array([bias])} if offset else {}
        )
    for half, (a, b, c) in zip(HALVES, (lower, upper), strict=True):
        gains, shares = np.array([0.9, 0.3, -0.6]), np.array([0.5, 0.2, 0.3])
        weights[f"{half}_0"]["kernel"][:, :3] += np.outer([1, -1], gains) / scale
        mirrored = c * shares[2]  # relu(z) = relu(-z) + z
        weights[f"{half}_out"]["kernel"][:2, 0] += a + mirrored, b - mirrored
        weights[f"{half}_out"]["kernel"][2:5, 0] += c * scale * shares / abs(gains)
        if offset:
            weights[f"{half}_out"]["bias"] -= (a + b) * offset
    return with_weights(predictor, jax.tree.map(np.float32, weights))


@dataclasses.dataclass(frozen=True)
class _Blurred(PartnerNetwork):
    """Each state of some tables is a cloud of vectors around a code."""

    def encode(self, params, x):
        return jnp.tensordot(params["codes"][params["start"]], x, (0, 0))

    def update(self, params, half, own, partner):
        entry = (jnp.tensordot(params["codes"], s, 1).argmax(axis=0) for s in (own, partner))
        codes = params["codes"][params["steps"][HALVES.index(half), *entry]]
        return jnp.moveaxis(codes, -1, 0) + 0.1 * jnp.sin(50 * own + 70 * partner)

    def decode(self, params, states):
        state = jnp.tensordot(params["codes"], states, 1).argmax(axis=0)
        return jax.nn.one_hot(params["classes"][state], self.out_features, axis=0)


def on_symbols(task, algorithm, **choices):
    codes = np.random.default_rng(0).choice(np.float32([-1, 1]), (len(algorithm.classes), 32))
    weights = {name: getattr(algorithm, name) for name in ("start", "steps", "classes")}
    weights |= {"codes": codes, "tables": logits(algorithm.wiring)}
    network = _Blurred(len(algorithm.start), 32, int(algorithm.classes.max()) + 1, ())
    return with_weights(untrained(task, **choices), weights, network)
