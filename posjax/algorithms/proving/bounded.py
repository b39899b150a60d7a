"""Bounded model checking: asking Z3 for a failing list of each length in turn."""

import math
from collections.abc import Iterator

import numpy as np
import z3

from posjax.algorithms.proving.smt import Solver, fractions_in
from posjax.algorithms.proving.specifications import Outputs
from posjax.algorithms.proving.verdicts import Finding, Items
from posjax.tasks.specs import axis_of


def length_by_length(
    solver: Solver, algorithm: Outputs, task: Outputs, items: Items, only_last: bool = False
) -> Iterator[Finding]:
    method = "by asking for a failing list of each length"
    for n in range(1, solver.budget.longest + 1):
        x, asked = real_variables(solver, n, *axis_of(items.in_features)), slice(-only_last, None)
        given, wanted = algorithm(x, solver.reals), task(x, solver.reals)
        claim = z3.Implies(solver.allowed(x, items), all_equal(given[asked], wanted[asked]))
        if (model := solver.find_counterexample([claim])) is not None:
            yield Finding(method, failing=fractions_in(model, x))
            return
        yield Finding(method, n)


def real_variables(solver: Solver, *shape: int) -> np.ndarray:
    return np.array(z3.RealVector("x", math.prod(shape), solver.context), object).reshape(shape)


def all_equal(first: np.ndarray, second: np.ndarray) -> z3.BoolRef:
    return z3.And(*(a == b for a, b in zip(first.flat, second.flat, strict=True)))
