"""Builds looped models and algorithms from given weights, so that tests need no training."""

import jax
import numpy as np

from posjax.algorithms.algorithm import PARTNER, STATE, X
from posjax.algorithms.automata.algorithm import Automaton
from posjax.algorithms.networks.algorithm import PartnerAlgorithm
from posjax.algorithms.recurrences.algorithm import Recurrence
from posjax.algorithms.recurrences.model import recurrence_candidate
from posjax.algorithms.symbolic.expressions import Extreme, linear
from posjax.algorithms.wiring import LAST, MIRROR, SAME
from posjax.kinds import build_model
from posjax.layers.looped.partner import HALVES
from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from posjax.tasks.registry import TASKS
from support import request_of

MIN, MAX = Extreme("min", STATE, PARTNER), Extreme("max", STATE, PARTNER)
SUM = linear((1, STATE), (1, PARTNER))


def arithmetic(wiring, lower, upper, start=X, per_example=False):
    return PartnerAlgorithm(per_example, tuple(wiring), start, (lower, upper))


def automaton(name, per_example=False):
    task = TASKS[name]
    over = "all" if per_example else "prefix"
    return Automaton(per_example, over, True, task.transitions, task.outputs[:, None])


def max_plus(first, step, readout, over="prefix", classes=False, symbols=None):
    """Builds a (max, +) recurrence. Each register is a dict of the terms of its maximum.

    A term's key is the register that it reads, or "u" or "v" if it reads none.

    A weight is (slope, constant), or one number for each symbol.
    """
    k, absent = len(step), [-np.inf] * symbols if symbols else [0, -np.inf]
    first, step = (
        np.array([[row.get(key, absent) for key in keys] for row in rows], float)
        for rows, keys in [(first, "uv"), (step, [*range(k), "u", "v"])]
    )
    reads, readout = "symbol" if symbols else "number", np.array(readout, float).reshape(k + 1, -1)
    return Recurrence(False, over, classes, "max_plus", reads, first, step, readout)


def plus_times(matrix, of_x, readout):
    """Builds a linear recurrence whose state starts at 0."""
    k = len(matrix)
    step = np.zeros((k, k + 2, 2))
    step[:, :k, 1], step[:, k, 0] = matrix, of_x
    weights = step[:, k:].copy(), step, np.array(readout, float)[:, None]
    return Recurrence(False, "prefix", False, "plus_times", "number", *weights)


ITEM, KEPT, NEVER = (1, 0), (0, 0), -np.inf
KADANE = max_plus(
    [{"u": ITEM}] * 2, [{0: ITEM, "u": ITEM}, {0: ITEM, 1: KEPT, "u": ITEM}], [0, 1, 0]
)

RIGHT = {
    "cummin": arithmetic([LAST], STATE, MIN),
    "cumsum": arithmetic([LAST], STATE, SUM),
    "sort": arithmetic([MIRROR, SAME], MIN, MAX),
    "maxsubarray": KADANE,
    **{name: automaton(name) for name in ("parity", "cycle_navigation", "even_pairs")},
}


def untrained(task, seed=0, is_large=False, **choices):
    """A looped model that holds a partner network with random weights."""
    request, rng = request_of(task, model="looped", **choices), np.random.default_rng(seed)
    config = request.resolve()
    model = build_model(config, request.task)
    if not is_large:
        features, units = (12, 24) if model.spec.num_classes else (1, 4)
        sizes = model.architecture["sizes"] | {"features": features, "mlp_features": [units]}
        model = build_model(
            config, request.task, architecture={"family": "networks", "sizes": sizes}
        )
    params = jax.tree.map(
        lambda like: np.float32(rng.normal(size=like.shape) / np.sqrt((*like.shape, 1)[0])),
        model.param_shapes(),
    )
    return Predictor(model, params, Origin(config.stored, [], seed))


def with_weights(predictor, weights):
    return Predictor(predictor._model, weights, predictor._origin)


def logits(wiring):
    return np.eye(2, dtype=np.float32)[np.array(wiring)].ravel()


def on_numbers(wiring, lower, upper, scale=-1.7, offset=0.0, task="cummin", **choices):
    """Builds a partner network. A step (a, b, c) adds a*own + b*partner + c*relu(own - partner).

    To imitate trained weights, the ReLU is spread over a unit, its duplicate and its mirror image,
    and the other units are noise. The state is `scale` times the output, plus `offset`.
    """
    predictor = untrained(task, inner_loop=len(wiring) > 1, use_bias=bool(offset), **choices)
    rng = np.random.default_rng(1)
    weights = predictor.variables["params"]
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


def holding(task, candidate, **choices):
    """Returns a looped model of this task that holds the candidate's network."""
    request = request_of(task, model="looped", **choices)
    config = request.resolve()
    model = build_model(config, request.task, architecture=candidate.architecture)
    return Predictor(model, candidate.params, Origin(config.stored, [], 0))


def with_scan(task, algorithm, snapped=True, **choices):
    params = {part: getattr(algorithm, part) for part in ("first", "step", "readout")}
    candidate = recurrence_candidate(params, algorithm.semiring, algorithm.over, snapped)
    return holding(task, candidate, **choices)
