"""Finds the matrix of a scan's step, if the step is linear in the state over some semiring.

A semiring is named by its sum and its product. The three that are tried are (+, *), (max, +) and
(max, *). For example, `h = max(h + x, 0)` is linear in `h` over (max, +). The step's expressions
are expanded by the distributive law to find the coefficients. Matrix products over a semiring are
associative, so on real numbers the resulting parallel form equals the loop.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from posjax.algorithms.scans.loop import Maps, Numbers, RecordedLoop
from posjax.algorithms.symbolic.simplifying import Simplifier, any_of, is_constant, subterms
from posjax.layers.looped.scans import MAX_PLUS, MAX_TIMES, PLUS_TIMES, SEMIRINGS, Semiring
from posjax.protocols.terms import Term

# A linear combination of the registers plus a constant, as a dict of coefficients. A register's key
# is the pair (register index, sign), where the sign is -1 if the register is read negated. The key
# None holds the constant term, which may depend on the item but not on the state.
_Form: TypeAlias = dict[tuple[int, int] | None, Term]

# A matrix counts as growing if squaring it repeatedly, up to 24 times, gives an entry whose
# magnitude exceeds 64.
_MOST_GAIN, _SQUARINGS = 64, 24


class _NotLinear(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class LinearStep:
    """A scan's step as a matrix M over a semiring.

    With h as the old registers, the new register i is the sum over j of `M[i][j] * h[j]`, using the
    semiring's sum and product.

    Attributes:
        signs: for each register, -1 if its update takes a minimum, so that its row of M is over
            (min, +), and otherwise 1. If registers i and j have different signs, the update of
            register i reads `-h[j]` instead of `h[j]`.
        cases: a matrix for each symbol, or a single matrix if the items are numbers. A matrix's
            last column is the constant term.
    """

    recorded: RecordedLoop
    ring: Semiring
    signs: Sequence[int]
    cases: Sequence[list[list[Term]]]

    @functools.cached_property
    def matrix(self) -> list[list[Term]]:
        """The matrix as a function of the item. For symbols, its entries are table look-ups."""
        return [self.recorded.joined(rows) for rows in zip(*self.cases, strict=True)]

    def step(self) -> list[Term]:
        return self._times(self.matrix, [*self.recorded.state, self.ring.one])

    def maps(self) -> Maps:
        """Returns the parallel form, in which a map is the flattened matrix.

        The entry named `a_b` is the coefficient of register b in the update of register a. The
        entry named `a_0` is the constant term of that update.
        """
        size, names = len(self.signs), self.recorded.names

        def rows_of(entries: Numbers) -> list[Numbers]:
            return [entries[at : at + size + 1] for at in range(0, len(entries), size + 1)]

        def merge(earlier: Numbers, later: Numbers) -> list[Term]:
            last_row = *[self.ring.zero] * size, self.ring.one
            columns = zip(*rows_of(earlier), last_row, strict=True)
            products = [self._times(rows_of(later), column) for column in columns]
            return [column[row] for row in range(size) for column in products]

        return Maps(
            element=lambda x: [entry for row in self._matrix_of(x) for entry in row],
            merge=merge,
            apply=lambda entries, state: self._times(rows_of(entries), [*state, self.ring.one]),
            names=[f"{row}_{column}" for row in names for column in (*names, 0)],
            grows=self.grows,
        )

    @property
    def grows(self) -> bool:
        """Whether products of the items' matrices may grow without bound."""
        if not self.ring.multiplies:
            return False
        entries = [[row[:-1] for row in matrix] for matrix in self.cases]
        bounds = np.array([[[*map(_bound, row)] for row in matrix] for matrix in entries])
        if not np.isfinite(bounds).all():
            return True
        if any((bounds.sum(axis) <= 1 + 1e-12).all() for axis in (1, 2)):
            return False
        same = [entry for row in self.matrix for entry in row[:-1]]
        # If every item has the same matrix, test the powers of that matrix itself. Positive and
        # negative entries may cancel in the powers, which the bounds on their magnitudes would
        # miss.
        if all(map(is_constant, same)) and not self.ring.maximises:
            return _powers_grow(np.reshape([float(entry.value) for entry in same], bounds[0].shape))
        return _powers_grow(bounds.max(axis=0))

    @property
    def gain(self) -> Term | None:
        """The matrix's infinity norm (largest absolute row sum), as a term in the item.

        Matrix products cannot grow on a list where the norm is at most 1 for every item. The result
        is None if the norm is constant, the items are symbols, or the semiring is not (+, *).
        """
        simplifier, build = self.recorded.simplifier, self.recorded.simplifier.build
        if self.ring.maximises or self.recorded.loop.num_symbols:
            return None
        sizes = ([build("max", w, build("multiply", w, -1)) for w in r[:-1]] for r in self.matrix)
        gain = simplifier.reduce("max", (simplifier.reduce("add", row) for row in sizes))
        return None if is_constant(gain) else gain

    def _matrix_of(self, x: Any) -> list[list[Term]]:
        return self.cases[x if self.recorded.loop.num_symbols else 0]

    def _times(self, rows: Iterable[Numbers], column: Numbers) -> list[Term]:
        simplifier, results = self.recorded.simplifier, []
        for sign, row in zip(self.signs, rows, strict=True):
            read = [
                simplifier.build("multiply", value, sign * its_sign)
                for value, its_sign in zip(column, [*self.signs, 1], strict=True)
            ]
            products = [
                _product(simplifier, self.ring, *pair) for pair in zip(row, read, strict=True)
            ]
            total = ("max" if sign > 0 else "min") if self.ring.maximises else "add"
            results.append(simplifier.reduce(total, products))
        return results


def linear_step(recorded: RecordedLoop) -> LinearStep | None:
    """Returns the step as a matrix over the first semiring in which it is linear, or None."""
    for name in (PLUS_TIMES, MAX_PLUS, MAX_TIMES):
        expansion = _Expansion(recorded, SEMIRINGS[name])
        if (signs := expansion.signs()) is not None:
            cases = [expansion.matrix(step, signs) for step in recorded.steps]
            return LinearStep(recorded, SEMIRINGS[name], signs, cases)
    return None


class _Expansion:
    """Expands a step's terms into linear combinations of the registers, over one semiring."""

    def __init__(self, recorded: RecordedLoop, ring: Semiring) -> None:
        self._recorded, self._ring, self._build = recorded, ring, recorded.simplifier.build
        self._places = {id(register): at for at, register in enumerate(recorded.state)}
        self._forms: dict[tuple[int, int], _Form] = {}
        self._reads_state = set(self._places)
        for term in subterms(term for step in recorded.steps for term in step):
            if any(id(operand) in self._reads_state for operand in term.operands):
                self._reads_state.add(id(term))

    def signs(self) -> list[int] | None:
        """Chooses which registers to negate so that the step is linear.

        Negating a register turns its minimum into a maximum. The result has -1 for each negated
        register and +1 for the others, or is None if no such choice is found.
        """
        options = [self._options(at) for at in range(len(self._places))]
        signs: dict[int, int] = {}
        for at in sorted(range(len(options)), key=lambda at: len(options[at])):
            attempts = (_propagated(options, signs, at, sign) for sign in options[at])
            if not (signs := next(filter(None, attempts), {})):
                return None
        return [signs[at] for at in range(len(options))]

    def matrix(self, step: Sequence[Term], signs: Sequence[int]) -> list[list[Term]]:
        sources, rows = [*enumerate(signs), None], []
        for term, sign in zip(step, signs, strict=True):
            form = self._form(term, sign)
            weights = (form.get(source, self._ring.zero) for source in sources)
            rows.append([self._build("multiply", weight, sign) for weight in weights])
        return rows

    def _options(self, at: int) -> dict[int, set[tuple[int, int]]]:
        """Finds whether the update of register `at` is linear as it is, when negated, or both.

        The result has the key +1 if the update is linear as it is, and the key -1 if its negation
        is linear. Each value lists the registers that the update then reads, as pairs (register
        index, sign that this register must have).
        """
        options, recorded = {}, self._recorded
        start = recorded.simplifier.constant(recorded.start[at] if recorded.start else 0)
        infinity = any_of([recorded.infinities[at], recorded.simplifier.infinity_of(start)])
        for sign in (1,) if self._ring.multiplies else (1, -1):
            if infinity and not (self._ring.maximises and infinity == -sign):
                continue  # This infinity would combine with the semiring's zero to give NaN.
            try:
                forms = [self._form(step[at], sign) for step in self._recorded.steps]
            except _NotLinear:
                continue
            options[sign] = {source for form in forms for source in form if source}
        return options

    def _form(self, term: Term, sign: int) -> _Form:
        """Returns `sign * term` as a linear form, or raises `_NotLinear`."""
        if (key := (id(term), sign)) not in self._forms:
            self._forms[key] = self._expanded(term, sign)
        return self._forms[key]

    def _expanded(self, term: Term, sign: int) -> _Form:
        ring, build, operation = self._ring, self._build, term.operation
        if id(term) in self._places:
            return {(self._places[id(term)], sign): self._recorded.simplifier.constant(ring.one)}
        if id(term) not in self._reads_state:
            return {None: build("multiply", term, sign)}
        varying = [each for each in term.operands if id(each) in self._reads_state]
        fixed = [each for each in term.operands if id(each) not in self._reads_state]
        total = "max" if ring.maximises else "add"

        def combined(operation: str, *operands: Term, test: Sequence[Term] = ()) -> _Form:
            forms = [self._form(operand, sign) for operand in operands]
            sources = dict.fromkeys(source for form in forms for source in form)
            return {
                s: build(operation, *test, *(f.get(s, ring.zero) for f in forms)) for s in sources
            }

        def scaled(operation: str, by: Term) -> _Form:
            return {s: build(operation, w, by) for s, w in self._form(varying[0], sign).items()}

        if operation == (total if sign > 0 else "min"):
            return combined(total, *term.operands)
        if operation == "if_less" and not any(
            id(t) in self._reads_state for t in term.operands[:2]
        ):
            return combined(operation, *term.operands[2:], test=term.operands[:2])
        if len(varying) == len(fixed) == 1:
            if not ring.multiplies and operation == "add":
                return scaled(operation, build("multiply", fixed[0], sign))
            if not ring.multiplies and operation == "multiply" and is_constant(fixed[0], -1):
                return self._form(varying[0], -sign)
            is_a_factor = operation == "multiply" or (
                operation == "divide" and fixed[0] is term.operands[1]
            )
            keeps_order = not ring.maximises or (is_constant(fixed[0]) and fixed[0].value > 0)
            if ring.multiplies and is_a_factor and keeps_order:
                return scaled(operation, fixed[0])
        raise _NotLinear


def _propagated(
    options: Sequence[dict[int, set[tuple[int, int]]]], signs: dict[int, int], at: int, sign: int
) -> dict[int, int] | None:
    """Gives register `at` a sign, and propagates the signs that this forces on other registers.

    It returns the extended copy of `signs`, or None if there is a contradiction.
    """
    signs, pending = dict(signs), [(at, sign)]
    while pending:
        at, sign = pending.pop()
        if sign not in options[at] or signs.get(at, sign) != sign:
            return None
        if at not in signs:
            signs[at] = sign
            pending += options[at][sign]
    return signs


def _product(simplifier: Simplifier, ring: Semiring, a: Any, b: Any) -> Term:
    build = simplifier.build
    if not ring.multiplies:
        return build("add", a, b)
    if not ring.maximises:
        return build("multiply", a, b)
    # Over (max, *), -inf marks an absent term, so its product with anything must be -inf.
    product = build("if_less", -math.inf, b, build("multiply", a, b), -math.inf)
    return build("if_less", -math.inf, a, product, -math.inf)


def _bound(weight: Term) -> float:
    """Bounds a coefficient's magnitude over all items. An absent term (-inf) counts as 0."""
    if is_constant(weight):
        return 0 if weight.value == -math.inf else float(abs(weight.value))
    sizes = [_bound(operand) for operand in weight.operands[-2:]]
    if weight.operation in ("if_less", "max", "min"):
        return max(sizes)
    if weight.operation in ("add", "multiply"):
        return sum(sizes) if weight.operation == "add" else math.prod(sizes)
    return math.inf


def _powers_grow(matrix: np.ndarray) -> bool:
    for _ in range(_SQUARINGS):
        matrix = matrix @ matrix
        if np.abs(matrix).max() > _MOST_GAIN:
            return True
    return False
