"""The constructed weights of a list task as a predictor."""

import dataclasses
import math

import numpy as np

from posjax.layers.weights import read_weights
from posjax.models.base import Footprint
from posjax.models.transformer import ListModel, ListTransformer
from posjax.predictor import Predictor
from posjax.storage.saved import Origin
from posjax.tasks.lists.task import LIST_TASKS, ListTask
from posjax.tasks.specs import ArraySpec, Query, as_rows
from posjax.theory.compiler.compiled import network_of
from posjax.theory.compiler.precision import CheckedModel, precise_lists
from posjax.theory.compiler.weights import SATURATED
from posjax.types import Array, Params

KIND = "compiled"


def exact_predictor(params: Params, origin: Origin) -> Predictor:
    network, query = network_of(params["network"]), read_weights(params["network"]).blocks[0].query
    nodes = len(query.kernel)
    # The first release left attention soft at the default error too, so only the weights tell.
    saturates = round(np.max(query.kernel) / math.sqrt(nodes)) >= SATURATED
    model = _ExactModel(
        ListModel(network, nodes - 1),
        _PreciseLists(nodes - 1, pad_with_max=True),
        Footprint.of(nodes, network.features),
        0.0 if saturates else origin.config["error"],
        LIST_TASKS[origin.config["task"]],
    )
    return Predictor(model, params, origin)


class _PreciseLists(ArraySpec):
    def read(self, given: Array, lengths: Array = None) -> Query:
        lists = precise_lists(given)
        return as_rows(lists, lists.ndim - 1)


@dataclasses.dataclass(frozen=True, eq=False)
class _ExactModel(CheckedModel, ListTransformer):
    task: ListTask

    def expected(self, inputs: np.ndarray) -> np.ndarray:
        return self.task.evaluate(inputs)
