"""The families that a search tries."""

import dataclasses

from posjax.algorithms.algorithm import Algorithm
from posjax.algorithms.alphabets.family import Alphabets
from posjax.algorithms.automata.family import Automata
from posjax.algorithms.clamps.family import ClampedRecurrences
from posjax.algorithms.family import Family
from posjax.algorithms.networks.family import PartnerNetworks
from posjax.algorithms.paths.family import PathAlgorithms
from posjax.algorithms.recurrences.family import Recurrences
from posjax.algorithms.scans.family import ScanFamily
from posjax.algorithms.statistics.family import Statistics
from posjax.algorithms.tables.pairs.family import PairTables
from posjax.algorithms.tables.quantiles.family import Quantiles
from posjax.algorithms.weighted.family import WeightedAutomata
from posjax.errors import InputError
from posjax.models.base import Model
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.specs import ArraySpec, InputSpec
from posjax.types import Json

_SCANS: list[ScanFamily] = [
    Recurrences(),
    Automata(),
    WeightedAutomata(),
    Statistics(),
    ClampedRecurrences(),
]
# Stages are tried in order of `rank`. Stages of equal rank are tried in the order of this list.
FAMILIES: list[Family] = [
    *_SCANS,
    Alphabets(_SCANS),
    Quantiles(),
    PartnerNetworks(),
    PathAlgorithms(),
    PairTables(),
]


def families_for(spec: InputSpec) -> list[Family]:
    return [family for family in FAMILIES if isinstance(spec, family.reads)]


def family_named(name: str) -> Family:
    for family in FAMILIES:
        if family.name == name:
            return family
    raise InputError(
        f"this model is of the family of algorithms {name!r}, which this posjax does not have; "
        "upgrade posjax, or register the family first"
    )


def family_of(algorithm: Algorithm) -> Family:
    return next(family for family in FAMILIES if isinstance(algorithm, family.algorithm_type))


def model_for(architecture: Json, spec: InputSpec) -> Model:
    """Builds the network that a candidate's `architecture` describes."""
    family = family_named(architecture["family"])
    if not isinstance(spec, family.reads):
        raise InputError(f"a model of the family {family.name!r} cannot read this task's inputs")
    if limits := architecture.get("limits"):
        assert isinstance(spec, ArraySpec)
        spec = dataclasses.replace(spec, item_limits=ItemLimits.from_json(limits))
    return family.model(architecture["sizes"], spec).with_architecture(architecture)
