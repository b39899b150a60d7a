"""Tasks whose targets are a function of a graph.

They include the path problems (`Paths`), for which a trained model can be proved correct.
"""

import dataclasses
import numbers
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from posjax.config.tasks import GraphSettings
from posjax.errors import InputError, named, users_code
from posjax.layers.looped.pairs import Start
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import TEST, TRAIN, VALIDATION, Examples, SplitPlan, Splits
from posjax.tasks.functions import on_the_cpu
from posjax.tasks.graphs.matrices import GraphSpec, read_graphs
from posjax.tasks.graphs.problems import PathProblem
from posjax.tasks.lists.splits import LENGTH_GROUPS, lists_at_length
from posjax.tasks.metrics import error_metrics
from posjax.tasks.numbers import real_numbers
from posjax.types import Array, Json

Sampler = Callable[[np.random.Generator, int, int], Array]
# The range of edge probabilities for each family of random graphs on n vertices. Sparse graphs are
# rarely connected.
_DENSITIES = {
    "any": lambda n: (min(0.1, 1 / n), 1),
    "sparse": lambda n: (1 / n, 3 / n),
    "dense": lambda n: (0.5, 1),
}
# A learned algorithm is validated on graphs with this many more vertices than in training.
_MORE_VERTICES = 3
_OPERATIONS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_NEUTRAL = {"sum": 0.0, "min": np.inf, "max": -np.inf}


@dataclasses.dataclass(frozen=True)
class Paths:
    """A path problem. `along` combines a path's edges, and `best` chooses among the paths."""

    along: str
    best: str
    start: Start

    @classmethod
    def of(
        cls, along: str, best: str, weighted: bool, no_path: float | None, empty_path: float | None
    ) -> "Paths":
        if best not in ("min", "max"):
            raise InputError(f"{named('best', best)}: must be min or max")
        if along not in (others := [name for name in _OPERATIONS if name != best]):
            raise InputError(f"{named('along', along)}: must be {' or '.join(others)}")
        neutral = _NEUTRAL[best], _NEUTRAL[along]
        given = no_path, empty_path
        worst, empty = (
            n if value is None else value for n, value in zip(neutral, given, strict=True)
        )
        are_numbers = all(isinstance(value, numbers.Real) for value in (worst, empty))
        if not (are_numbers and _OPERATIONS[best](worst, empty) == empty != worst):
            raise InputError(f"empty_path={empty!r} must be a better number than no_path={worst!r}")
        if along == "sum" and (worst, empty) != neutral:
            raise InputError(f"a sum needs no_path={neutral[0]} and empty_path=0; drop them")
        return cls(
            along, best, Start(float(weighted), float(not weighted), float(worst), float(empty))
        )

    def __call__(self, weights: Array) -> np.ndarray:
        problem = PathProblem.of(self.start, self.step, True)
        graphs = read_graphs(weights, prefers_heavy_edges=problem.prefers_heavy_edges)
        values = self.start(graphs)
        with np.errstate(all="ignore"):
            for k in range(graphs.shape[-1]):
                values = self.step(values, values[..., k, None], values[..., None, k, :])
            return problem.vetted(graphs, values)

    def step(self, known: Array, first: Array, second: Array) -> Array:
        return _OPERATIONS[self.best](known, _OPERATIONS[self.along](first, second))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class GraphTask(BaseTask):
    """Random graphs, with targets from a function of one matrix. A target may be infinite."""

    Settings, SpecType = GraphSettings, GraphSpec
    scores_all_training = False

    function: Callable[[np.ndarray], Array] | None = None
    sampler: Sampler | None = None
    settings: GraphSettings = dataclasses.field(default_factory=GraphSettings, repr=False)

    @property
    def spec(self) -> GraphSpec:
        return GraphSpec(self.settings.n)

    def draw(self, rng: np.random.Generator, count: int, n: int, family: str = "any") -> np.ndarray:
        """Samples weight matrices in float64, rounded to values that float32 represents exactly."""
        if self.sampler is None:
            density = rng.uniform(*_DENSITIES[family](n), (count, 1, 1))
            weights = np.where(
                rng.random((count, n, n)) < density, 2 - 2 * rng.random((count, n, n)), np.inf
            )
            weights = np.where(np.eye(n), 0, weights)
        else:
            with users_code(f"sampler(rng, {count}, {n}) failed"), on_the_cpu():
                weights = real_numbers(self.sampler(rng, count, n), "its weights")
            if weights.shape != (count, n, n):
                raise InputError(
                    f"sampler(rng, {count}, {n}) must give shape [{count}, {n}, {n}], "
                    f"but gave {weights.shape}"
                )
        return weights.astype(np.float32).astype(np.float64)

    def evaluate(self, matrices: np.ndarray) -> np.ndarray:
        assert self.function is not None
        if isinstance(self.function, Paths):
            return self.function(matrices)
        size, targets = f"a graph of {matrices.shape[-1]} vertices", np.empty(matrices.shape)
        with users_code(f"{named('task', self.name)}: failed on {size}"), on_the_cpu():
            for index, weights in enumerate(matrices):
                # Pass a copy, since such functions often modify the matrix in place.
                target = real_numbers(self.function(weights.copy()), "its targets")
                if target.shape != weights.shape or np.isnan(target).any():
                    got = "NaN" if target.shape == weights.shape else f"shape {target.shape}"
                    raise InputError(f"it must give a matrix of numbers of that size, not {got}")
                targets[index] = target
        return targets

    def examples(self, matrices: np.ndarray) -> Examples:
        return Examples(read_graphs(matrices, np.float32), np.float32(self.evaluate(matrices)))

    def sample(self, plan: SplitPlan) -> Splits:
        def draw(split: int, count: int, scale: float = 1) -> Examples:
            return self.examples(scale * self.draw(plan.rng(split, scale), count, plan.n))

        larger = {}
        for n in self.settings.lengths:
            for family in ["sampled"] if self.sampler else ["sparse", "dense"]:
                count = lists_at_length(plan.eval_samples, n * n)
                drawn = self.draw(plan.rng(TEST, 1, family, str(n)), count, n, family)
                for group, factor in LENGTH_GROUPS.items():
                    larger[f"{group}/{n}/{family}"] = self.examples(factor * drawn)
        tests = {scale: draw(TEST, plan.eval_samples, scale) for scale in plan.scales}
        train, validation = draw(TRAIN, plan.train_samples), draw(VALIDATION, plan.eval_samples)
        return Splits(train, validation, tests, larger)

    def larger_validation_sets(self, seed: int, count: int) -> Iterator[Examples]:
        rng = self.split_plan(seed).rng(VALIDATION, 1, "larger")
        yield self.examples(self.draw(rng, count, self.settings.n + _MORE_VERTICES))

    def example_of(self, given: np.ndarray) -> Examples:
        return self.examples(given[None])

    def loss(self, outputs: Array, batch: Examples) -> jax.Array:
        """Returns the MSE, in which infinite targets contribute no error."""
        errors = without_infinities(outputs) - without_infinities(batch.targets)
        return jnp.where(jnp.isfinite(batch.targets), errors**2, 0).mean()

    def metrics(self, outputs: np.ndarray, examples: Examples) -> Json:
        return metrics_with_infinities(outputs, examples.targets)


def metrics_with_infinities(outputs: np.ndarray, targets: np.ndarray) -> Json:
    """Returns the regression metrics, and `wrong_infinities`.

    The regression metrics treat each infinity as 0. `wrong_infinities` is the fraction of outputs
    that are infinite when they should not be, or that fail to match an infinite target.
    """
    wrong = (np.isinf(outputs) | np.isinf(targets)) & (outputs != targets)
    errors = error_metrics(*map(without_infinities, (outputs, targets)))
    return errors | {"wrong_infinities": float(wrong.mean())}


def without_infinities(values: Array) -> Array:
    xp = values.__array_namespace__()
    return xp.where(xp.isinf(values), 0, values)


GRAPH_TASKS = {
    name: GraphTask(name=name, function=paths)
    for name, paths in {
        "shortest_paths": Paths.of("sum", "min", True, None, None),
        "widest_paths": Paths.of("min", "max", True, 0, None),
        "reachability": Paths.of("min", "max", False, 0, 1),
    }.items()
}
