"""A maximum of minima of affine functions. Each affine function is called a form (`Form`).

Every continuous piecewise-linear function can be written this way. A minimum or a maximum picks one
of its operands, so it adds no rounding error, and an infinite operand is harmless.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np

from posjax.algorithms.snapping import as_fraction
from posjax.algorithms.symbolic.expressions import Expression, Extreme, linear
from posjax.types import Params

Numbers: TypeAlias = tuple[Fraction, ...]
_ZERO, _ONE = Fraction(0), Fraction(1)


class Form(NamedTuple):
    """An affine function: the sum of each operand times its coefficient, plus a constant.

    Attributes:
        factors: the coefficient of each operand.
        constants: one constant, or one for each case. A case is a value of the step's discrete
            input, such as a symbol or a pair of symbols.
    """

    factors: Numbers
    constants: Numbers = (_ZERO,)

    @classmethod
    def of(cls, factors: Iterable[float], constants: Iterable[float] = (0,)) -> Self:
        """Builds a form from float32 weights, converting each to an exact number.

        Each weight becomes the simple fraction or short decimal that rounds to it in float32.
        """
        by_case = tuple(map(as_fraction, constants))
        by_case = by_case if len(set(by_case)) > 1 else by_case[:1]
        return cls(tuple(map(as_fraction, factors)), by_case)

    def constant(self, case: int) -> Fraction:
        return self.constants[case if len(self.constants) > 1 else 0]

    def constants_at(self, cases: np.ndarray | None) -> np.ndarray:
        constants = np.array(self.constants, float)
        return constants[cases] if len(constants) > 1 else constants

    def without(self, part: "Form") -> "Form":
        """Returns this form minus `part`, which must have the same constant in every case."""
        factors = tuple(own - other for own, other in zip(self.factors, part.factors, strict=True))
        return Form(factors, tuple(each - part.constant(0) for each in self.constants))


@dataclasses.dataclass(frozen=True)
class MaxMin:
    """A piecewise-linear function: `max(min(forms of group) for group in groups)`."""

    groups: tuple[tuple[Form, ...], ...]

    @classmethod
    def of(cls, groups: Iterable[Iterable[Form]]) -> Self:
        """Builds a `MaxMin` in a canonical order, without repeated forms or redundant groups.

        A group is redundant if it contains another group, since its minimum is then never larger.
        """
        sets = {frozenset(group) for group in groups}
        needed = (group for group in sets if not any(other < group for other in sets))
        return cls(tuple(sorted(tuple(sorted(group)) for group in needed)))

    @classmethod
    def from_stored(cls, groups: Sequence[Sequence[int]], params: Params) -> Self:
        """Rebuilds a `MaxMin` from the groups and weights that `stored` returns."""
        rows = (np.asarray(params[name]).tolist() for name in ("factors", "constants"))
        forms = [Form.of(*row) for row in zip(*rows, strict=True)]
        return cls.of([forms[at] for at in group] for group in groups)

    def stored(self) -> tuple[list[list[int]], Params]:
        """Returns each group as a list of indices into `forms`, and the forms' float32 weights.

        The weights are `factors` [forms, operands] and `constants` [forms, 1 or cases].
        """
        groups = [[self.forms.index(form) for form in group] for group in self.groups]
        factors = np.array([form.factors for form in self.forms], np.float32)
        constants = np.broadcast_arrays(*(np.array(form.constants) for form in self.forms))
        return groups, {"factors": factors, "constants": np.array(constants, np.float32)}

    @functools.cached_property
    def forms(self) -> list[Form]:
        return sorted({form for group in self.groups for form in group})

    def __call__(self, operands: np.ndarray, cases: np.ndarray | None = None) -> np.ndarray:
        """Maps finite operands [count, operands] to results [count], in float64."""
        values = {
            form: operands @ np.array(form.factors, float) + form.constants_at(cases)
            for form in self.forms
        }
        return np.max([np.min([values[f] for f in group], axis=0) for group in self.groups], axis=0)

    def expression(
        self, operands: Sequence[Expression], look_up: Callable[[Numbers], Expression] | None = None
    ) -> Expression:
        """Returns the function as an expression that a person might write.

        Terms that all the forms share are factored out. For example, `max(a + x, b + x)` becomes
        `max(a, b) + x`.

        Args:
            operands: the expression for each operand.
            look_up: needed only if a form's constant depends on the case (see `Form`). It takes
                that form's `constants`, and returns an expression that picks the right one.
        """

        def written(form: Form, *others: Expression) -> Expression:
            terms = [(_ONE, other) for other in others]
            terms += sorted(zip(form.factors, operands, strict=True), key=lambda term: term[0] < 0)
            if len(form.constants) == 1:
                return linear(*terms, constant=form.constant(0))
            assert look_up is not None
            return linear(*terms, (_ONE, look_up(form.constants)))

        common = _common_part(self.forms)
        groups = [{form.without(common) for form in group} for group in self.groups]
        shifts = [_common_part(group) for group in groups]
        shapes = {
            frozenset(form.without(shift) for form in group)
            for group, shift in zip(groups, shifts, strict=True)
        }
        # If every group is the same minimum plus a term of its own, write the step as the maximum
        # of those terms plus that minimum. For example, the step of dynamic time warping becomes
        # `max(x - y, y - x) + min(a, b, c)`.
        if len(groups) > 1 and len(shapes) == 1:
            cost = _extreme("max", [*map(written, shifts)])
            return written(common, cost, _extreme("min", [*map(written, shapes.pop())]))
        shared = set.intersection(*groups)
        smallest_of = [*map(written, shared)]
        if len(groups) > 1:
            minima = [_extreme("min", [*map(written, group - shared)]) for group in groups]
            smallest_of.append(_extreme("max", minima))
        return written(common, _extreme("min", smallest_of))


def _common_part(forms: Collection[Form]) -> Form:
    """Returns the terms that all the forms share. For a single form, it returns the zero form."""
    first, *others = forms

    def shared(weights: Iterable[Fraction]) -> Fraction:
        distinct = set(weights)
        return distinct.pop() if others and len(distinct) == 1 else _ZERO

    factors = (shared(form.factors[at] for form in forms) for at in range(len(first.factors)))
    return Form(tuple(factors), (shared(each for form in forms for each in form.constants),))


def _extreme(pick: Literal["min", "max"], operands: Collection[Expression]) -> Expression:
    """Returns the minimum or maximum of the operands, in an order that is easy to read.

    Shorter operands come first, but constants come last, as in `min(state + x, 5)`.
    """

    def place(operand: Expression) -> tuple[bool, int, str]:
        return not getattr(operand, "terms", True), len(str(operand)), str(operand)

    return functools.reduce(functools.partial(Extreme, pick), sorted(operands, key=place))
