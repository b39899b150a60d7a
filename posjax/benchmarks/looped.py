"""Measures how the looped model's inference time and memory grow with the list's length."""

import functools

import jax
import numpy as np

from posjax.benchmarks.timing import compiled_peak_bytes, median_seconds
from posjax.config.process import Options
from posjax.kinds import build_model
from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from posjax.training.preparation.resolve import Request

_LENGTHS = (4096, 65_536)


def time_lengths(rounds: int) -> list[list[str]]:
    """Times inference on one list of each length, with the looped model's largest default network.

    Each row holds the length, the time in ms and the peak memory in MB.
    """
    request = Request.of({"task": "maxsubarray", "model": "looped"}, Options())
    config = request.resolve()
    model = build_model(config, request.task, None)
    predictor = Predictor(model, model.init(jax.random.key(0)), Origin(config.stored, []))
    rng = np.random.default_rng(0)
    lists = {n: rng.uniform(-2, 2, (1, n)).astype(np.float32) for n in _LENGTHS}
    seconds = median_seconds({n: functools.partial(predictor, lists[n]) for n in lists}, rounds)

    def megabytes(n: int) -> float:
        lowered = jax.jit(predictor.model.apply).lower(predictor.variables, lists[n])
        return compiled_peak_bytes(lowered.compile()) / 1e6

    return [[f"{n:,}", f"{1e3 * seconds[n]:.1f}", f"{megabytes(n):.1f}"] for n in lists]
