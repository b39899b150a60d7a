"""Checks with Z3 that an algorithm's step is Floyd-Warshall's, over a semiring of path values."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import z3

from posjax.algorithms.paths.algorithm import PairAlgorithm
from posjax.algorithms.proving.smt import Solver
from posjax.algorithms.proving.verdicts import Budget, Finding
from posjax.protocols.domains import Domain
from posjax.tasks.graphs.task import Paths


def check(algorithm: PairAlgorithm, paths: Paths, budget: Budget) -> Finding:
    """Checks that the algorithm's step is Floyd-Warshall's, and that the semiring axioms hold.

    If Z3 finds a counterexample, the result's `failing` holds its values of d[i, j], d[i, k] and
    d[k, j].
    """
    return Solver(budget).attempt(_by_the_laws, algorithm, paths)


def _by_the_laws(solver: Solver, algorithm: PairAlgorithm, paths: Paths) -> Iterator[Finding]:
    number = functools.partial(_Extended.of, solver)
    extended = Domain(number, lambda a, b: -(-a).maximum(-b), _Extended.maximum)
    operations = {"sum": operator.add, "min": extended.min, "max": extended.max}
    plus, times = operations[paths.best], operations[paths.along]
    weighted, _, *ends = paths.start
    zero, one = map(number, ends)

    def allowed(x: _Extended) -> object:
        return plus(zero, times(one, x)).equals(x)

    def values(name: str) -> list[_Extended]:
        is_free = weighted or paths.along == "sum"
        return [_Extended(0, z3.Real(name, solver.context)) if is_free else number(1), zero, one]

    for a, b, c in itertools.product(*map(values, "abc")):
        equations = [
            (algorithm.relax(a, b, c, extended), plus(a, times(b, c))),
            (plus(a, b), plus(b, a)),
            (plus(a, a), a),
            (plus(a, zero), a),
            *((join(join(a, b), c), join(a, join(b, c))) for join in (plus, times)),
            (times(a, plus(b, c)), plus(times(a, b), times(a, c))),
            (times(plus(a, b), c), plus(times(a, c), times(b, c))),
            *((times(x, y), zero) for x, y in [(a, zero), (zero, a)]),
            *((times(x, y), a) for x, y in [(a, one), (one, a)]),
        ]
        laws = [allowed(plus(a, b)), allowed(times(a, b)), *(x.equals(y) for x, y in equations)]
        given = [allowed(x) for x in (a, b, c) if x is not zero and x is not one]
        if (
            model := solver.find_counterexample(
                [z3.Implies(z3.And(*given, solver.context), z3.And(*laws))]
            )
        ) is not None:
            reals = (model.eval(x.real, model_completion=True).as_fraction() for x in (a, b, c))
            found = [
                math.inf if x is zero else x.infinite + real
                for x, real in zip((a, b, c), reals, strict=True)
            ]
            yield Finding("", failing=np.array(found, float))
            return
    if algorithm.start == paths.start:
        method = "by induction on the rounds, as the step is Floyd and Warshall's over a semiring"
        yield Finding(method, math.inf)


@dataclasses.dataclass(frozen=True)
class _Extended:
    """An extended real number for Z3, whose own reals have no infinity.

    For a finite number, the field `infinite` is 0 and `real` is the number's Z3 term. For any other
    number, `infinite` is the Python float inf, -inf or NaN, and `real` is ignored.
    """

    infinite: float
    real: Any

    @classmethod
    def of(cls, solver: Solver, number: Any) -> "_Extended":
        if math.isfinite(number):
            return cls(0, solver.number(number))
        return cls(number, solver.number(0))

    def __add__(self, other: "_Extended") -> "_Extended":
        return _Extended(self.infinite + other.infinite, self.real + other.real)

    def __mul__(self, constant: "_Extended") -> "_Extended":
        return _Extended(self.infinite * constant.real.as_fraction(), self.real * constant.real)

    def __neg__(self) -> "_Extended":
        return _Extended(-self.infinite, -self.real)

    def maximum(self, other: "_Extended") -> "_Extended":
        if self.infinite == other.infinite:
            return _Extended(self.infinite, z3.If(self.real < other.real, other.real, self.real))
        return self if self.infinite > other.infinite or math.isnan(self.infinite) else other

    def equals(self, other: "_Extended") -> object:
        if self.infinite or other.infinite:
            return z3.BoolVal(self.infinite == other.infinite, self.real.ctx)
        return self.real == other.real
