"""A wrapper around the SMT solver Z3, with a time limit."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from fractions import Fraction
from typing import Any

import numpy as np
import z3

from posjax.algorithms.proving.verdicts import Budget, Finding, Items
from posjax.protocols.domains import HUGE, Domain, as_written

_MOST_LISTED = 32


class _Stopped(Exception):
    pass


class Solver:
    """Builds Z3 terms and checks claims, until the time is up or the user interrupts."""

    def __init__(self, budget: Budget) -> None:
        self.context = z3.Context()  # Z3's default context is not thread-safe.
        self.budget, self._is_stopped, self._z3 = budget, False, z3.Solver(ctx=self.context)
        self._z3.set(ctrl_c=False)
        self.reals = Domain(
            self._operation(self.number, 1),
            self._operation(lambda a, b: z3.If(a <= b, a, b)),
            self._operation(lambda a, b: z3.If(a <= b, b, a)),
            self._operation(lambda a, b: z3.If(b == 0, 0, a / b)),
            self._operation(lambda a: z3.ToReal(z3.ToInt(a)), 1),
            self._operation(lambda a, b, then, otherwise: z3.If(a < b, then, otherwise), 4),
            lambda table, index: self._operation(functools.partial(_looked_up, table.tolist()), 1)(
                index
            ),
            self._operation(self._function),
        )
        self.bits = Domain(bool, self._operation(z3.And), self._operation(z3.Or))

    def number(self, constant: float | Fraction) -> "z3.ArithRef":
        return z3.RealVal(as_written(constant), self.context)

    def attempt(self, method: Callable[..., Iterator[Finding]], *arguments: object) -> Finding:
        """Runs a proof method until it ends or time runs out, and returns its last finding.

        The method runs in a separate thread, because in the main thread Z3's calls and destructors
        would swallow a KeyboardInterrupt.
        """
        found = [Finding("")]

        def search() -> None:
            # Release every Z3 term before returning. Z3 can take minutes to free any that are left
            # at exit.
            try:
                with contextlib.suppress(_Stopped):
                    found.extend(method(self, *arguments))
            except z3.Z3Exception:
                # An interrupt can make any Z3 call raise, not only `check`.
                if not self._is_stopped:
                    raise
            self._z3.reset()

        with futures.ThreadPoolExecutor(1) as pool:
            work = pool.submit(search)
            try:
                futures.wait([work], min(self.budget.seconds_left, threading.TIMEOUT_MAX))
            finally:
                self._is_stopped = True
                while not work.done():
                    self._z3.interrupt()
                    futures.wait([work], 0.01)
        work.result()
        return found[-1]

    def find_counterexample(self, claims: Sequence[object]) -> "z3.ModelRef | None":
        """Returns a Z3 model that falsifies some claim, or None if the claims always hold."""
        self._check_time()
        self._z3.reset()
        self._z3.add(z3.Not(z3.And(*claims, self.context)))
        if (outcome := self._z3.check()) == z3.unknown:
            raise _Stopped
        return self._z3.model() if outcome == z3.sat else None

    def allowed(self, x: np.ndarray, items: Items) -> "z3.BoolRef":
        """Returns the constraint that the Z3 variables `x` are valid items of a list.

        If the items are vectors, each item's features must be consecutive in `x`.
        """
        if items.num_symbols:
            return z3.And(*(z3.Or(*(v == s for s in range(items.num_symbols))) for v in x.flat))
        claims = []
        for variable, (low, high, whole) in zip(x.flat, itertools.cycle(items.features)):
            claims += [self.number(low) <= variable] if math.isfinite(low) else []
            claims += [variable <= self.number(high)] if math.isfinite(high) else []
            # Z3 is much faster on a disjunction of the possible values than on an integrality
            # constraint.
            if whole and high - low < _MOST_LISTED:
                claims.append(z3.Or(*(variable == v for v in range(int(low), int(high) + 1))))
            elif whole:
                claims.append(z3.IsInt(variable))
        return z3.And(*claims, self.context)

    def _operation(self, build: Callable[..., Any], operands: int = 2) -> np.ufunc:
        def in_time(*terms: object) -> object:
            self._check_time()
            return build(*terms)

        return np.frompyfunc(in_time, operands, 1)

    def _function(self, name: str, x: z3.ArithRef) -> z3.ArithRef:
        # Z3 cannot reason about sqrt, exp or log, so those stop the proof attempt.
        if name != "reciprocal":
            raise _Stopped
        return z3.If(x == 0, self.number(HUGE), 1 / x)

    def _check_time(self) -> None:
        if self._is_stopped or self.budget.seconds_left <= 0:
            raise _Stopped


def fractions_in(model: "z3.ModelRef", terms: np.ndarray) -> np.ndarray:
    def value(term: z3.ArithRef) -> Fraction:
        number = model.eval(term, model_completion=True)
        if not z3.is_rational_value(number):  # Nonlinear arithmetic can give an irrational value.
            raise _Stopped
        return number.as_fraction()

    return np.frompyfunc(value, 1, 1)(terms)


def _looked_up(table: Sequence[Fraction], index: z3.ArithRef, first: int = 0) -> z3.ArithRef:
    if len(set(table)) == 1:
        return z3.RealVal(as_written(table[0]), index.ctx)
    half = len(table) // 2
    sides = _looked_up(table[:half], index, first), _looked_up(table[half:], index, first + half)
    return z3.If(index < first + half, *sides)
