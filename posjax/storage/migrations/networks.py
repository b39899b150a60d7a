"""Upgrades the weights of looped models from formats 1 and 2, which recorded no architecture.

In those formats, a looped model for lists held every network that the search could try, and its
parameter "chosen" was the index of the winner. The parameters of an automaton or a recurrence were
zero-padded to the largest size that the search tried for that kind of network.
"""

import numpy as np
from flax import traverse_util

from posjax.config.schema import settings_of
from posjax.storage.migrations.format_1 import upgraded_paths
from posjax.storage.state import Arrays, Weights
from posjax.trees import checksum
from posjax.types import Json, Params, Values

_PARTNER_NETWORKS = ("small", "small_with_inner_loop", "large")
_SEMIRINGS = {"linear": "plus_times", "max_plus": "max_plus", "max_times": "max_times"}
# "chosen" is an index into this list, after removing the networks that the model did not hold.
_ORDER = (*_PARTNER_NETWORKS, "linear", "automaton", "max_plus", "max_times")
_DIRECTIONS = ("prefix", "suffix", "all")
_TERMS_WITHOUT_A_REGISTER = 2


def upgraded_weights(arrays: Arrays, stored: Json) -> tuple[Weights, int | None]:
    """Returns a saved predictor's weights in the current layout, and their expected checksum.

    Args:
        arrays: the contents of its `weights.npz`.
        stored: its upgraded `config.json`.
    """
    arrays, expected = upgraded_paths(arrays, stored), stored["checksum"]
    if "architecture" in stored or not chose_a_network(settings_of(stored["of"])):
        return Weights(arrays, stored.get("architecture")), expected
    params = traverse_util.unflatten_dict(arrays, sep=".")
    if checksum(params) != expected:
        raise ValueError("its checksum is wrong")
    return chosen_network(params, settings_of(stored["of"])), None


def chose_a_network(settings: Values) -> bool:
    """Returns whether a run with these settings searched for an algorithm."""
    return settings.get("model") == "looped" and settings.get("block") != "heads"


def chosen_network(params: Params, settings: Values) -> Weights:
    """Extracts the winning network from the parameters, and removes its padding."""
    if "chosen" not in params:  # A graph model had one network, of one size.
        return Weights.of(params, {"family": "paths", "sizes": {}})
    name = [name for name in _ORDER if name in params][int(params["chosen"])]
    if name in _PARTNER_NETWORKS:
        return _partner_network(params[name], bool(settings.get("num_classes")))
    return _automaton(params[name]) if name == "automaton" else _recurrence(params[name], name)


def _partner_network(params: Params, has_classes: bool) -> Weights:
    hidden_layers = sum(name.startswith("lower_") for name in params) - 1
    # In a network for classification, each hidden unit multiplies two linear outputs, and so takes
    # up two columns of the kernel.
    columns_per_unit = 2 if has_classes else 1
    sizes = {
        "features": params["encoder"]["kernel"].shape[1],
        "mlp_features": [
            params[f"lower_{index}"]["kernel"].shape[1] // columns_per_unit
            for index in range(hidden_layers)
        ],
        "inner_loop": len(params["tables"]) > 4,
        "use_bias": "bias" in params["encoder"],
    }
    return Weights.of(params, {"family": "networks", "sizes": sizes})


def _automaton(padded: Params) -> Weights:
    states = max(int(padded["size"]), 1)
    params = {name: padded[name][:states] for name in ("transitions", "outputs")}
    sizes = {"states": states, "over": _DIRECTIONS[int(padded["over"])]}
    return Weights.of(params, {"family": "automata", "sizes": sizes})


def _recurrence(padded: Params, name: str) -> Weights:
    registers = max(int(padded["size"]), 1)
    # Each row holds the coefficients of the real registers, then padding, and then the terms that
    # use no register (for the readout, a constant). Keep both ends, and drop the padding.
    terms = np.r_[:registers, -_TERMS_WITHOUT_A_REGISTER:0]
    params = {
        "first": padded["first"][:registers],
        "step": padded["step"][:registers, terms],
        "readout": padded["readout"][np.r_[:registers, -1]],
    }
    sizes = {
        "semiring": _SEMIRINGS[name],
        "registers": registers,
        "over": _DIRECTIONS[int(padded["over"])],
        "snapped": bool(padded["is_exact"]),
    }
    return Weights.of(params, {"family": "recurrences", "sizes": sizes})
