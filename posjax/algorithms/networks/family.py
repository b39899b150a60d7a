"""The family of partner networks, and the stages that train them.

The search trains two small networks first, because an algorithm can be extracted only from a small
network. It trains a large network last.

A task that looks like a scan (each answer depends only on a prefix, or only on a suffix, of the
list) is treated differently. The scan families run earlier. If they have found no exact algorithm,
the large network could only approximate the task, and training it would double the time until the
search gives up. So such a task gets no small networks, and its large network trains only for the
steps that the user asks for beyond `_STEPS_FOR_SCANS`.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from posjax.algorithms.family import Candidate, Evidence, Family, SearchProblem, Stage
from posjax.algorithms.judging.judge import Judge
from posjax.algorithms.model import count_outputs
from posjax.algorithms.networks.algorithm import PartnerAlgorithm
from posjax.algorithms.networks.exact import SnappedPartnerModel
from posjax.algorithms.networks.learn import PartnerObjective, snapped_network
from posjax.algorithms.networks.model import PartnerModel
from posjax.algorithms.networks.proof import prove_partner_algorithm
from posjax.algorithms.networks.reading import read_network
from posjax.algorithms.scans.model import scan_direction
from posjax.config.models import PartnerSettings
from posjax.errors import InputError, named
from posjax.layers.looped.wiring import FIRST, LAST
from posjax.models.search import Descent
from posjax.tasks.lists.pieces import PieceCutter
from posjax.tasks.lists.prefixes import PREFIX, SUFFIX
from posjax.tasks.specs import ArraySpec
from posjax.trees import stack
from posjax.types import Json, Params

_SMALL, _NESTED, _LARGE = "small", "small_with_inner_loop", "large"
_DESCRIPTIONS = {
    _SMALL: "a small partner network",
    _NESTED: "a small partner network with an inner loop",
    _LARGE: "a large partner network",
}
_STEPS_FOR_SCANS = 10_000
_SNAPPED_LISTS = 64
# A network with a larger relative MSE than this has not found an exact algorithm.
_WORTH_SNAPPING = 1e-6
_OUTER_TABLE = slice(4)  # The first four logits in "tables" choose the outer loop's wiring.


class PartnerNetworks(Family[ArraySpec, PartnerModel, PartnerAlgorithm]):
    """The family of partner networks.

    Its `sizes` dict has the keys `features`, `mlp_features`, `inner_loop` and `use_bias`, which are
    arguments of `PartnerNetwork`. An optional key, `snapped`, marks weights that were rounded to an
    exact algorithm.
    """

    name = "networks"
    reads = ArraySpec
    algorithm_type = PartnerAlgorithm
    read = staticmethod(read_network)
    prove = staticmethod(prove_partner_algorithm)

    def stages(self, problem: SearchProblem) -> list[Stage]:
        # Training needs the targets of sublists of each list, so it must be able to call the task's
        # function on new inputs.
        if not problem.can_query:
            return []
        settings, steps, start = problem.settings, problem.recipe.steps, problem.start
        cut = PieceCutter(problem.task)
        if start and start.family == self.name:
            return [_FineTuning(problem, _name_of(start, problem), 1, steps, cut)]
        stage = functools.partial(_PartnerTraining, problem, cut=cut)
        if scan_direction(problem):
            added = steps - _STEPS_FOR_SCANS
            return [stage(_LARGE, settings.candidates, added)] if added > 0 else []
        large = stage(_LARGE, settings.candidates, steps)
        if problem.task.spec.num_classes:
            return [stage(_SMALL, 6, 600), stage(_NESTED, 2, 300), large]
        # About one restart in five finds a sorting network.
        plain, nested = (4, 24) if settings.semirings else (8, 32)
        return [stage(_SMALL, plain, 4000), stage(_NESTED, nested, 2500), large]

    def advice(self, problem: SearchProblem) -> str | None:
        if problem.can_query and not self.stages(problem):
            steps = named("steps", 2 * _STEPS_FOR_SCANS)
            return f"With {steps}, it also trains a large network, which may come closer"
        return None

    def model(self, sizes: Json, spec: ArraySpec) -> PartnerModel:
        return (SnappedPartnerModel if sizes.get("snapped") else PartnerModel).of(sizes, spec)

    def untrained_sizes(self, settings: PartnerSettings, spec: ArraySpec) -> Json:
        return _network_sizes(settings, spec)[_LARGE]


class _PartnerTraining(Stage):
    rank = 4  # These stages run last, as partner networks are the slowest to train and to run.
    uses_counterexamples = False

    def __init__(
        self, problem: SearchProblem, name: str, restarts: int, steps: int, cut: PieceCutter
    ) -> None:
        self.name, self.description, self._problem = name, _DESCRIPTIONS[name], problem
        task, settings = problem.task, problem.settings
        self._sizes = _network_sizes(settings, task.spec)[name]
        self._model = PartnerModel.of(self._sizes, task.spec, restarts)
        recipe = dataclasses.replace(problem.recipe, steps=steps)
        objective = PartnerObjective(self._model, task, settings, recipe, cut)
        self.descent = Descent(name, objective, restarts)

    def initial_params(self, key: jax.Array, best: Candidate) -> Params:
        """Initialises each restart (an independently trained copy), with a good wiring if known.

        The large network can fit short lists even with a poor wiring, so training would rarely lead
        it to a good one. If the task looks like a prefix or suffix scan, every restart therefore
        begins with that scan's wiring. Otherwise, if the best candidate so far is a partner
        network, the large network's first restart copies the wiring of that candidate's outer loop.
        """
        params = jax.tree.map(np.array, super().initial_params(key, best))
        if wiring := {PREFIX: LAST, SUFFIX: FIRST}.get(scan_direction(self._problem) or ""):
            params["tables"][:, _OUTER_TABLE] = np.eye(2)[list(wiring)].ravel()
        elif self.name == _LARGE and best.family == PartnerNetworks.name:
            params["tables"][0, _OUTER_TABLE] = best.params["tables"][_OUTER_TABLE]
        return params

    def candidates(self, evidence: Evidence, restarts: Sequence[Params]) -> Iterator[Candidate]:
        """Yields the best restart: first with snapped weights if possible, and then as trained.

        Snapping rounds the weights to simple numbers that fit the examples exactly. That keeps
        small errors from accumulating on long lists.
        """
        share = math.ceil(evidence.task.settings.eval_samples / len(restarts))
        judge = Judge(evidence.task, evidence.seed, share)
        errors = [judge(self._model, params).error for params in restarts]
        params, examples = (
            restarts[int(np.argmin(errors))],
            evidence.train.rows(slice(_SNAPPED_LISTS)),
        )
        if min(errors) < _WORTH_SNAPPING and (
            simple := snapped_network(self._model, params, examples)
        ):
            yield Candidate(PartnerNetworks.name, self._sizes | {"snapped": True}, simple)
        yield Candidate(PartnerNetworks.name, self._sizes, params)


class _FineTuning(_PartnerTraining):
    """Continues training the network of the saved model that `init_from` names."""

    def initial_params(self, key: jax.Array, best: Candidate) -> Params:
        assert self._problem.start is not None
        return stack([self._problem.start.params])


def _network_sizes(settings: PartnerSettings, spec: ArraySpec) -> dict[str, Json]:
    """Returns the sizes of the three networks, by stage name.

    The settings give the sizes of the large network. The two small networks have one hidden layer
    and a state of minimal width, and differ only in whether they have an inner loop.
    """
    large = {
        "features": settings.width,
        "mlp_features": [settings.mlp_width] * settings.num_layers,
        "inner_loop": settings.inner_loop,
        "use_bias": settings.use_bias,
    }
    inputs = spec.num_symbols or spec.in_features or 1
    features = min(settings.width, 12 if spec.num_classes else max(inputs, count_outputs(spec)))
    hidden_units = min(settings.mlp_width, 24 if spec.num_classes else 4 * features)
    small = large | {"features": features, "mlp_features": [hidden_units], "inner_loop": False}
    return {_SMALL: small, _NESTED: small | {"inner_loop": True}, _LARGE: large}


def _name_of(start: Candidate, problem: SearchProblem) -> str:
    """Returns which of the three networks has the sizes of the model in `init_from`."""
    for name, sizes in _network_sizes(problem.settings, problem.task.spec).items():
        if sizes.items() <= start.sizes.items():
            return name
    raise InputError(
        f"{named('init_from')}: its network has other sizes than the settings give; keep its own"
    )
