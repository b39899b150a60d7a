"""A recurrence's weights as a candidate, and as a model."""

import jax
import numpy as np

from posjax.algorithms.family import Candidate
from posjax.algorithms.model import count_outputs
from posjax.algorithms.scans.model import EXACT_LOGIT_SCALE, ScanModel, ScanNetwork
from posjax.layers.looped.scans import SemiringScan
from posjax.tasks.specs import ArraySpec
from posjax.types import Json, Params

FAMILY_NAME = "recurrences"


def recurrence_candidate(params: Params, semiring: str, over: str, snapped: bool) -> Candidate:
    """`params` are a `SemiringScan`'s, and `snapped` says that they fit the examples exactly."""
    registers = len(params["step"])
    sizes = {"semiring": semiring, "registers": registers, "over": over, "snapped": snapped}
    return Candidate(FAMILY_NAME, sizes, jax.tree.map(np.float32, params))


def recurrence_model(sizes: Json, spec: ArraySpec) -> ScanModel:
    layer = SemiringScan(
        sizes["registers"], count_outputs(spec), sizes["semiring"], spec.num_symbols
    )
    logit_scale = EXACT_LOGIT_SCALE if sizes["snapped"] else 1.0
    return ScanModel.of(ScanNetwork(spec, layer, sizes["over"], logit_scale))
