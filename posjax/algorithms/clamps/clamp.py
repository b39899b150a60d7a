"""A clamp: a step that scales a scalar state, shifts it, and clips it to limits.

The composition of two clamps is again a clamp, so a loop of clamps can run as a parallel scan.
"""

from fractions import Fraction
from typing import NamedTuple, Self

from posjax.algorithms.steps.max_min import Form, MaxMin


class Clamp(NamedTuple):
    """The step `max(min(slope * state + shift, high), low)`, with a slope of 0 or more.

    `shift`, `low` and `high` are functions of the item alone. Each is stored as a `MaxMin` with the
    same operands as a whole step (the state, then the item's numbers), but with a coefficient of 0
    for the state. Either limit may be None.
    """

    slope: Fraction
    shift: MaxMin
    low: MaxMin | None
    high: MaxMin | None

    @classmethod
    def of(cls, step: MaxMin) -> Self | None:
        """Returns the clamp that equals this step, or None if there is none."""
        clamp = cls.like(step)
        return clamp if clamp and clamp.step == step else None

    @classmethod
    def like(cls, step: MaxMin) -> Self | None:
        """Returns a clamp that is built from the step's affine pieces, or None.

        The pieces that read the state must all have the same positive coefficient for it, which
        becomes the slope. The clamp may differ from the step, because it applies the upper limit to
        all of those pieces, whereas the step may cap only some of them.
        """
        slopes = {form.factors[0] for form in step.forms} - {0}
        if not slopes:
            return cls(Fraction(0), step, None, None)
        if len(slopes) > 1 or min(slopes) < 0:
            return None
        shifts, lows, highs = [], [], []
        for group in step.groups:
            limits = [form for form in group if not form.factors[0]]
            if len(limits) == len(group):
                lows.append(limits)
            else:
                shifts.append([_with_slope(form, Fraction(0)) for form in group if form.factors[0]])
                highs += [limits] if limits else []
        low, high = (MaxMin.of(groups) if groups else None for groups in (lows, highs))
        return cls(slopes.pop(), MaxMin.of(shifts), low, high)

    @property
    def step(self) -> MaxMin:
        moves = [[_with_slope(form, self.slope) for form in group] for group in self.shift.groups]
        highs = self.high.groups if self.high else [()]
        capped = [[*move, *high] for move in moves for high in highs]
        return MaxMin.of([*capped, *(self.low.groups if self.low else ())])


def _with_slope(form: Form, slope: Fraction) -> Form:
    return form._replace(factors=(slope, *form.factors[1:]))
