"""The looped model of a graph task: a `PairNetwork`, and what it is trained on."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from posjax.config import presets
from posjax.config.models import PairSettings
from posjax.errors import InputError, named
from posjax.layers.looped import pairs
from posjax.layers.looped.pairs import FROM_PIVOT, INTO_PIVOT, PAIRS, PairNetwork, Start
from posjax.models.base import Footprint, Model
from posjax.models.graphs.snapping import EXACT, error_of, snapped
from posjax.models.kind import Blueprint, ModelKind
from posjax.models.objective import Objective
from posjax.models.stages import Stage
from posjax.tasks.examples import VALIDATION, Examples, Splits
from posjax.tasks.graphs.matrices import GraphSpec, check_vertices, read_graphs
from posjax.tasks.graphs.problems import PathProblem
from posjax.tasks.graphs.task import GraphTask, without_infinities
from posjax.tasks.numbers import is_traced
from posjax.tasks.specs import Query, as_rows
from posjax.types import Array, Params

_LARGEST_PICTURE, _KEPT_PER_NODE_AND_ROUND = 16, 16
_SMALL_GRAPH, _MORE_VERTICES, _SNAPPED_RESTARTS = 3, 3, 8
# The wiring hardens between these shares of the steps, and the corners all along.
_HARDENING, _HARDEST = (0.3, 0.7), 20.0
_FIRST_TEMPERATURE, _COOLING = 0.5, 6.0
_FAR = 5.0  # What stands for infinity in the loss, in mean targets.


class PairModel(Model):
    module: PairNetwork

    def init(self, key: jax.Array) -> Params:
        return jax.jit(self.module.init)(key, np.zeros((1, 1), np.float32))["params"]

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        check_vertices(length)

    def read(self, params: Params, given: Array, lengths: Array = None) -> Query:
        """Keeps float64 for `vetted`, as rounding can make or hide a negative cycle."""
        problem = _problem(params)
        # Traced weights cannot say which of two parallel edges is better.
        prefers_heavy = not is_traced(problem) and problem.prefers_heavy_edges
        graphs = read_graphs(given, np.float32, prefers_heavy, rounded=False)
        return as_rows(graphs, graphs.ndim - 2)

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        return super().predict(params, inputs.astype(np.float32), lengths)

    def vetted(self, params: Params, inputs: Array, outputs: Array) -> Array:
        return _problem(params).vetted(inputs, outputs)

    def attention(self, params: Params, inputs: Array, lengths: Array = None) -> np.ndarray:
        """Returns [rounds, heads, n^2, n^2], with the pairs row by row."""
        check_vertices(n := inputs.shape[1], most=_LARGEST_PICTURE, hint=" for a picture")
        heads = np.asarray(pairs.wiring(params["tables"]))
        senders = [[pairs.senders(PAIRS[at], n, k) for at in heads] for k in range(n)]
        return np.eye(n * n, dtype=np.float32)[np.array(senders)]

    def layer_names(self, params: Params) -> list[str]:
        return [f"k = {k}" for k in range(self.spec.n)]


def _problem(params: Params) -> PathProblem:
    with jax.ensure_compile_time_eval():  # Fixed weights stay known under a user's `jit`.
        problem = _traced_problem(params)
    return problem if is_traced(problem) else jax.device_get(problem)


@jax.jit
def _traced_problem(params: Params) -> PathProblem:
    wanted = np.array([PAIRS.index(INTO_PIVOT), PAIRS.index(FROM_PIVOT)])
    relaxes = (pairs.wiring(params["tables"]).sort() == wanted).all()
    step = functools.partial(pairs.step, params["forms"])
    return PathProblem.of(Start.of(params), step, relaxes)


class _TwoSizes(Objective):
    """Trains on smaller graphs too. At one size, a step that scales every state would also fit."""

    model: PairModel
    task: GraphTask

    @functools.cached_property
    def units(self) -> tuple[float, ...]:
        """Training sees weights and targets over their mean sizes, so one recipe suits any unit."""
        drawn = self.task.draw(np.random.default_rng(0), 100, self.model.spec.n)
        sizes = (np.abs(x[np.isfinite(x) & (x != 0)]) for x in self.task.examples(drawn)[:2])
        return tuple(float(each.mean()) if each.size else 1.0 for each in sizes)

    def training_arrays(self, examples: Examples) -> list[Examples]:
        n, rng = min(_SMALL_GRAPH, self.model.spec.n - 1), np.random.default_rng(0)
        smaller = self.task.examples(self.task.draw(rng, len(examples.inputs), n))
        return [self.validation_arrays(each) for each in (examples, smaller)]

    def validation_arrays(self, examples: Examples) -> Examples:
        return Examples(examples.inputs / self.units[0], examples.targets / self.units[1])

    def in_the_tasks_units(self, params: Params) -> Params:
        (weight, target), start = self.units, params["start"]
        scaled = {"kernel": start["kernel"] * target / weight, "bias": start["bias"] * target}
        return params | {"start": scaled}

    def loss(self, weights: Params, batch: list[Examples], key: Array, step: Array = 0) -> Array:
        """Sums each size's mean root error, by which graphs that are nearly right still pull."""
        progress = step / max(self.recipe.steps, 1)
        sharpness = _HARDEST ** jnp.interp(progress, np.array(_HARDENING), np.array([0.0, 1.0]))
        softness = sharpness, _FIRST_TEMPERATURE * jnp.exp(-_COOLING * progress)

        def of_one_size(graphs: Examples) -> jax.Array:
            outputs: Array = self.model.module.apply(
                {"params": weights}, graphs.inputs, *softness, method="soft"
            )
            # An infinite target draws its output only so far. A diagonal's would leak into paths.
            apart = ~np.eye(outputs.shape[-1], dtype=bool)[None]
            short = apart * jax.nn.relu(_FAR - jnp.sign(graphs.targets) * outputs)
            near = outputs - without_infinities(graphs.targets)
            errors = jnp.where(jnp.isinf(graphs.targets), short, near)
            return jnp.sqrt((errors**2).mean(axis=(1, 2)) + 1e-12).mean()

        return sum(map(of_one_size, batch))


class _PairStage(Stage):
    objective: _TwoSizes

    def initial_params(self, best: Params, key: jax.Array) -> Params:
        return jax.jit(jax.vmap(self.objective.model.init))(jax.random.split(key, self.restarts))

    def winner(self, restarts: Sequence[Params], seed: int, splits: Splits) -> tuple[float, Params]:
        """Snaps the best restarts in turn, until one is exact, and judges on larger graphs."""
        task, examples = self.objective.task, splits.validation
        trained = [self.objective.in_the_tasks_units(params) for params in restarts]
        if np.isfinite(examples.inputs[:, ~np.eye(examples.inputs.shape[1], dtype=bool)]).all():
            for params in trained:  # Whatever it would do with a missing edge is chance.
                params["start"]["bias"][1] = np.nan
        trained.sort(key=lambda params: error_of(params, examples))
        exact = (snapped(params, examples) for params in trained[:_SNAPPED_RESTARTS])
        best = next(filter(None, exact), trained[0])
        rng = task.split_plan(seed).rng(VALIDATION, 1, "larger")
        larger = task.draw(rng, len(examples.inputs), task.spec.n + _MORE_VERTICES)
        return error_of(best, task.examples(larger)), best


def _stages(objective: Objective, start: Params) -> list[Stage]:
    assert isinstance(objective.settings, PairSettings)
    if start is not None or objective.recipe.trials:
        unused = named("trials" if start is None else "init_from")
        raise InputError(f"{unused}: this model has random restarts of its own; drop it")
    return [_PairStage("pairs", objective, objective.settings.restarts, exact_below=EXACT)]


def _build(blueprint: Blueprint[PairSettings, GraphSpec]) -> PairModel:
    n = blueprint.spec.n
    kept = blueprint.settings.restarts * n**3 * _KEPT_PER_NODE_AND_ROUND
    return PairModel(PairNetwork(), blueprint.spec, Footprint(n * n, kept, 2**20))


KIND = ModelKind(["looped"], GraphSpec, PairSettings, _build, presets.PAIRS, _TwoSizes, _stages)
