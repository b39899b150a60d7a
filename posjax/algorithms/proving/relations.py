"""A candidate invariant: a relation that is fitted to points, and widened to cover new points.

The relation is a union of *cells*, with one cell for each combination of values of the discrete
variables. A cell consists of the linear equations that all its points satisfy, and of octagon
constraints: bounds on each variable, and on the sum and the difference of each pair of variables.
"""

import functools
import itertools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import z3

MOST_CELLS = 300
# A bound that has to be relaxed more often than this is dropped, so that the search for an
# invariant converges. In abstract interpretation, this is called widening.
_MOST_MOVES = 2


class Relation:
    def __init__(
        self, points: np.ndarray, most_values: int, bounded: int, context: z3.Context
    ) -> None:
        """Fits the relation to `points`, an array [count, variables] of fractions.

        The points from shorter lists must come first. A variable with at most `most_values`
        distinct values is treated as discrete. Only the first `bounded` variables get octagon
        constraints.
        """
        size = points.shape[1]
        self._discrete = [at for at in range(size) if len(set(points[:, at])) <= most_values]
        self.is_too_large = False
        self._context = context
        self._variables = z3.RealVector("v", size, context)
        # Cached, as cells share many constraints.
        self._fact = functools.cache(functools.partial(_fact, self._variables))
        units = np.eye(bounded, size, dtype=int)
        forms = [*units, *(a + s * b for a, b in itertools.combinations(units, 2) for s in (1, -1))]
        self._forms = np.array([*forms, *(-form for form in forms)], int).reshape(-1, size)
        self._cells: dict[tuple[Fraction, ...], _Cell] = {}
        self.add(points)

    def add(self, points: np.ndarray) -> None:
        rows: dict[tuple[Fraction, ...], list[int]] = {}
        for row, key in enumerate(points[:, self._discrete]):
            rows.setdefault(tuple(key), []).append(row)
        self.is_too_large = len(rows.keys() | self._cells.keys()) > MOST_CELLS
        for key, its_rows in () if self.is_too_large else rows.items():
            if key in self._cells:
                self._cells[key].add(points[its_rows])
            else:
                self._cells[key] = _Cell(points[its_rows], self._forms, self._fact, self._context)

    def holds(self, terms: np.ndarray) -> z3.BoolRef:
        union = z3.Or(*(cell.formula for cell in self._cells.values()), self._context)
        return z3.substitute(union, *zip(self._variables, terms, strict=True))


class _Cell:
    def __init__(
        self,
        points: np.ndarray,
        forms: np.ndarray,
        fact: Callable[..., z3.BoolRef],
        context: z3.Context,
    ) -> None:
        self._forms, self._fact, self._context = forms, fact, context
        # Each equation is a row of coefficients, one per variable and then a constant. It states
        # that `row . (variables, 1) == 0`.
        self._equations = _cleared(np.c_[np.eye(points.shape[1], dtype=int), -points[0]])
        self._moves = np.zeros(len(forms), int)
        self._bounds = self._largest(points[: (len(points) + 3) // 4])
        self.add(points)
        self._moves[self._moves > 0] = _MOST_MOVES

    def add(self, points: np.ndarray) -> None:
        self.__dict__.pop("formula", None)
        for point in _cleared(np.c_[points, np.ones(len(points), int)])[::-1]:
            if (wrong := np.flatnonzero(sums := self._equations @ point)).size:
                # Drop one violated equation, and subtract a multiple of it from the others so that
                # they hold at the new point.
                lost = wrong[-1]
                shares = sums[wrong] / Fraction(sums[lost])
                self._equations[wrong] -= np.outer(shares, self._equations[lost])
                self._equations = _cleared(np.delete(self._equations, lost, axis=0))
        largest = self._largest(points)
        self._moves += largest > self._bounds
        self._bounds = np.maximum(self._bounds, largest)

    @functools.cached_property
    def formula(self) -> z3.BoolRef:
        facts = [self._fact(*row, is_equation=True) for row in self._equations.tolist()]
        # If an equation fixes a variable at one value, skip the bounds that involve that variable.
        # They would only repeat an equation or another bound.
        has = self._equations[:, :-1] != 0
        is_fixed = has[has.sum(axis=1) == 1].any(axis=0)
        is_useful = (self._moves <= _MOST_MOVES) & ~self._forms[:, is_fixed].any(axis=1)
        bounds = np.c_[self._forms, -self._bounds][is_useful]
        return z3.And(*facts, *(self._fact(*row) for row in bounds.tolist()), self._context)

    def _largest(self, points: np.ndarray) -> np.ndarray:
        """Returns the maximum, over the points, of each expression that the cell bounds.

        Each expression is a row of `_forms`, such as the coefficients of `a - b`.

        For speed, the maximising point is chosen in floating point. If rounding picks the wrong
        point, the bound is too tight, and a later counterexample from Z3 corrects it.
        """
        best = points[(np.float64(points) @ self._forms.T).argmax(axis=0)]
        return (best * self._forms).sum(axis=1)


def _fact(variables: list[z3.ArithRef], *row: Fraction, is_equation: bool = False) -> z3.BoolRef:
    """Returns the constraint `row . (variables, 1) <= 0`, or `== 0` if `is_equation`."""
    context = variables[0].ctx
    terms = [
        z3.RealVal(f, context) * variable for f, variable in zip(row, variables, strict=False) if f
    ]
    total, bound = z3.Sum(terms), z3.RealVal(-row[-1], context)
    return total == bound if is_equation else total <= bound


def _cleared(rows: np.ndarray) -> np.ndarray:
    """Multiplies each row of fractions by its least common denominator, to give integers.

    Python's arithmetic is many times faster on integers than on fractions.
    """
    scales = [math.lcm(*(entry.denominator for entry in row)) for row in rows]
    pairs = zip(rows, scales, strict=True)
    whole = [[each.numerator * (scale // each.denominator) for each in row] for row, scale in pairs]
    return np.array(whole, object).reshape(rows.shape)
