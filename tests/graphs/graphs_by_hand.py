"""Exact weights for the built-in graph tasks, and graphs to try them on."""

import numpy as np

from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from support import config_of, objective_of

OWN, FIRST, SECOND, BOTH = (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 1, 1)
# For each task: the step's linear forms, and then the initial values (an edge's slope and
# intercept, a missing edge, and the diagonal).
WEIGHTS = {
    "shortest_paths": ([[OWN, BOTH], [OWN, BOTH]], (1, 0, np.inf, 0)),
    "widest_paths": ([[OWN, OWN], [FIRST, SECOND]], (1, 0, 0, np.inf)),
    "reachability": ([[SECOND, FIRST], [OWN, OWN]], (0, 1, 0, 1)),
}


def params_of(forms, start, heads=("kj", "ik")):
    tables = np.eye(3, dtype=np.float32)[[["ijk".index(index) for index in head] for head in heads]]
    start = {"kernel": np.float32(start[0]), "bias": np.float32(start[1:])}
    return {"tables": tables, "forms": np.float32(forms), "start": start}


def predictor_of(task, params=None):
    model, config = objective_of(task, model="looped").model, config_of(task, model="looped")
    return Predictor(model, params or params_of(*WEIGHTS[task]), Origin(config.stored, []))


def random_graph(n, density, seed=0, draw=lambda rng, shape: rng.uniform(0.1, 2, shape)):
    """Returns a weight matrix with 0 for a missing edge, and some self-loops."""
    rng = np.random.default_rng(seed)
    return np.where(rng.random((n, n)) < density, draw(rng, (n, n)), 0)
