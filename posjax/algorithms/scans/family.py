"""The base class of scan families, which need only say how their weights define a `Loop`."""

import json
from typing import TypeVar

from numpy.typing import ArrayLike

from posjax.algorithms.family import Family
from posjax.algorithms.proving.lists import prove_on_lists
from posjax.algorithms.proving.verdicts import Budget, Verdict
from posjax.algorithms.scans.base import Scan
from posjax.algorithms.scans.model import ScanModel, ScanNetwork, ScanReader
from posjax.models.base import Footprint
from posjax.tasks.specs import ArraySpec
from posjax.types import Json, Params, Values

ScanT = TypeVar("ScanT", bound=Scan)


class ScanFamily(ScanReader, Family[ArraySpec, ScanModel, ScanT]):
    """A family whose algorithms are scans.

    A subclass implements `stages`, `shapes` and `algorithm`. The `sizes` of its candidates must
    include the key "over", which is "prefix", "suffix" or "all", as for a `Fold`.
    """

    reads = ArraySpec

    def model(self, sizes: Json, spec: ArraySpec) -> ScanModel:
        # The result is unused: `shapes` is called because it raises for a task that the family
        # cannot read.
        self.shapes(sizes, spec)
        network = ScanNetwork(spec, self, json.dumps(sizes, sort_keys=True))
        return ScanModel(network, spec, Footprint.of(spec.n, 1))

    def read(self, model: ScanModel, params: Params, inputs: ArrayLike | None) -> ScanT:
        """Returns the scan that the weights define.

        The search has already rounded the weights to simple numbers (see `snapping.py`), so they
        are used as they are.
        """
        return self.algorithm(model.module.sizes, params, model.spec)

    def prove(self, algorithm: ScanT, task: object, budget: Budget) -> Verdict:
        return prove_on_lists(algorithm, task, budget)

    @staticmethod
    def common_fields(sizes: Json, spec: ArraySpec) -> Values:
        """Returns the fields that every `Scan` has."""
        return {
            "per_example": spec.per_example,
            "over": sizes["over"],
            "gives_classes": bool(spec.num_classes),
        }
