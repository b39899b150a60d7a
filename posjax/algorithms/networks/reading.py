"""Extracts an algorithm from the weights of a partner network."""

import numpy as np
from numpy.typing import ArrayLike

from posjax.algorithms.algorithm import Algorithm
from posjax.algorithms.automata.algorithm import Automaton
from posjax.algorithms.automata.state_merging import MOST_STATES, fit_automaton
from posjax.algorithms.networks.algorithm import PartnerAlgorithm
from posjax.algorithms.networks.model import PartnerModel
from posjax.algorithms.networks.rounding import rounded
from posjax.algorithms.wiring import Wiring
from posjax.errors import InputError
from posjax.tasks.lists.prefixes import ALL, PREFIX, SUFFIX, Prefixes
from posjax.tasks.lists.sampling import TRAINING_BOUND
from posjax.tasks.specs import ArraySpec
from posjax.types import Params

_PROBED_NUMBERS, _PROBED_SYMBOLS = 2**12, 2**15
# The largest relative difference allowed between the algorithm's outputs and the network's.
_MOST_DRIFT = 0.05


def read_network(
    model: PartnerModel, params: Params, inputs: ArrayLike | None, most_drift: float = _MOST_DRIFT
) -> Algorithm:
    x = _probes(model.spec, inputs)
    if not np.isfinite(model.predict(params, x)).all():
        raise InputError("its weights are not finite, or its states overflow")
    if model.spec.num_symbols:
        return _automaton_from_outputs(model, params, x)
    return _algorithm_from_weights(model, params, x, most_drift)


def _automaton_from_outputs(model: PartnerModel, weights: Params, x: np.ndarray) -> Automaton:
    """Fits an automaton to the network's outputs on the strings `x`.

    The automaton is inferred from the outputs alone, because the network's hidden states are real
    vectors and cannot be read directly as discrete states.
    """
    spec, (count, n) = model.spec, x.shape
    if not (spec.num_symbols and spec.num_classes):
        raise InputError("a partner network on symbols is read only if it answers with classes")
    if spec.per_example:
        by_length = [model.predict(weights, x, np.full(count, at + 1, np.int32)) for at in range(n)]
        readings = {ALL: (x, np.stack(by_length, axis=1))}
    else:
        logits = model.predict(weights, x)
        readings = {PREFIX: (x, logits), SUFFIX: (x[:, ::-1], logits[:, ::-1])}
    for over, (strings, logits) in readings.items():
        prefixes = Prefixes(strings, logits.argmax(axis=-1), np.ones(x.shape, bool))
        if table := fit_automaton(prefixes, spec.num_symbols):
            return Automaton(
                spec.per_example, over, True, table.transitions, table.outputs[:, None]
            )
    raise InputError(f"no automaton of up to {MOST_STATES:,} states gives all its answers")


def _algorithm_from_weights(
    model: PartnerModel, weights: Params, x: np.ndarray, most_drift: float
) -> PartnerAlgorithm:
    spec = model.spec
    if spec.in_features or spec.answer_shape:
        raise InputError("a partner network on numbers is read only if it maps one to one")
    wiring: Wiring = tuple((int(a), int(b)) for a, b in np.asarray(model.network.wiring(weights)))
    with np.errstate(over="ignore", invalid="ignore"):
        algorithm = rounded(model.network, weights, wiring, spec.per_example, x.astype(np.float64))
    outputs = model.predict(weights, x)
    drift, size = (np.linalg.norm(np.float64(y)) for y in (algorithm(x) - outputs, outputs))
    if not drift <= most_drift * size:
        raise InputError(
            f"each step rounds, but over a whole list the result is off by {drift / size:.0%}"
        )
    return algorithm


def _probes(spec: ArraySpec, inputs: ArrayLike | None) -> np.ndarray:
    rng = np.random.default_rng(0)
    if inputs is not None:
        x = spec.read(inputs).inputs
        if not len(x) or x.shape[1] < 2:
            raise InputError(f"inputs must hold lists of 2 values or more, got shape {x.shape}")
        return x
    if spec.num_symbols:
        shape = -(-_PROBED_SYMBOLS // spec.n), spec.n
        return rng.integers(spec.num_symbols, size=shape, dtype=np.int32)
    size = -(-_PROBED_NUMBERS // spec.n), *spec.example().shape[1:]
    return rng.uniform(-TRAINING_BOUND, TRAINING_BOUND, size).astype(np.float32)
