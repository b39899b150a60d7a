"""A clamped recurrence as a sequential loop and, where possible, as an associative scan."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from posjax.algorithms.clamps.clamp import Clamp
from posjax.algorithms.clamps.rules import PREVIOUS, ClampRules, Steps
from posjax.algorithms.scans.algorithm import ScanAlgorithm
from posjax.algorithms.scans.loop import Loop, Maps, Numbers
from posjax.algorithms.steps.max_min import MaxMin
from posjax.algorithms.symbolic.expressions import value_of
from posjax.protocols.domains import Domain
from posjax.protocols.terms import largest, smallest

_TERMS = Domain(lambda number: number, smallest, largest)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ClampedRecurrence(ScanAlgorithm):
    """A recurrence whose step is piecewise linear, such as `min(max(level + x, 0), 100)`.

    Each answer is a maximum of minima of affine functions of the previous answers and the item.

    Attributes:
        symbols: the number of symbols, if the items are symbols.
        features: how many numbers an item has, if it is a vector.
    """

    rules: ClampRules
    symbols: int | None
    features: int | None

    def describe(self) -> Loop:
        rules, count = self.rules, len(self.rules.steps[0])
        hidden = _names(rules.memory, self.features or 1) if rules.memory else []
        zeros = [0] * len(hidden)
        first = functools.partial(self._next, rules.first or (), [0] * count + zeros)
        return Loop(
            start=rules.start and [*rules.start, *zeros],
            first=first if rules.first else None,
            step=functools.partial(self._next, rules.steps),
            output=lambda state: state[:count],
            num_symbols=self.symbols,
            in_features=self.features,
            names=[*_names("state", count), *hidden],
            maps=self._maps(),
        )

    def _next(self, steps: Steps, state: Numbers, x: Any) -> Numbers:
        case, item = self._case_and_item(x)
        answers = [_step_value(step, state, item) for step in steps[case]]
        if not self.rules.memory:
            return answers
        if self.rules.memory == PREVIOUS:
            return [*answers, *item]
        totals = state[len(answers) :]
        return [*answers, *(total + number for total, number in zip(totals, item, strict=True))]

    def _case_and_item(self, x: Any) -> tuple[int, Numbers]:
        return (x, []) if self.symbols else (0, x if self.features else [x])

    def _maps(self) -> Maps | None:
        """Returns the `Maps` that run the loop as an associative scan, or None.

        This applies only if every step is a `Clamp`. Two clamps compose to a clamp, so the effect
        of any run of consecutive items is described by one slope, one shift and the limits. A step
        that is not a clamp may still be linear over a semiring, in which case the scan is derived
        automatically from the `Loop`.
        """
        if self.rules.memory or len(self.rules.steps[0]) > 1:
            return None
        clamps = [clamp for (step,) in self.rules.steps if (clamp := Clamp.of(step))]
        sides = {(bool(clamp.low), bool(clamp.high)) for clamp in clamps if clamp.slope}
        if len(clamps) < len(self.rules.steps) or len(sides) != 1 or sides == {(False, False)}:
            return None
        ((has_low, has_high),) = sides
        names = ["slope", "shift", *["low"] * has_low, *["high"] * has_high]

        def named(entries: Numbers) -> dict[str, Any]:
            return dict(zip(names, entries, strict=True))

        def element(x: Any) -> Numbers:
            case, item = self._case_and_item(x)
            clamp = clamps[case]
            # A step with slope 0 resets the state to `shift`, and has no limits of its own. So use
            # `shift` as both limits.
            parts = (getattr(clamp, name) or clamp.shift for name in names[1:])
            return [clamp.slope, *(_value(part, [0, *item]) for part in parts)]

        def merge(earlier_entries: Numbers, later_entries: Numbers) -> Numbers:
            earlier, later = named(earlier_entries), named(later_entries)
            slope, shift, low, high = (later.get(name) for name in Clamp._fields)
            merged = [slope * earlier["slope"], slope * earlier["shift"] + shift]
            if has_low:
                merged.append(_clipped(slope * earlier["low"] + shift, low, high))
            if has_high:
                merged.append(_clipped(slope * earlier["high"] + shift, None, high))
            return merged

        def apply(entries: Numbers, state: Numbers) -> Numbers:
            slope, shift, low, high = (named(entries).get(name) for name in Clamp._fields)
            return [_clipped(slope * state[0] + shift, low, high)]

        return Maps(element, merge, apply, names, grows=any(clamp.slope > 1 for clamp in clamps))


def _step_value(step: MaxMin, state: Numbers, item: Numbers) -> Any:
    """Evaluates a step. A `Clamp` is evaluated as one clipped sum, which gives shorter code."""
    if len(state) > 1 or not (clamp := Clamp.of(step)):
        return _value(step, [*state, *item])
    shift, low, high = (part and _value(part, [0, *item]) for part in clamp[1:])
    return _clipped(clamp.slope * state[0] + shift if clamp.slope else shift, low, high)


def _clipped(value: Any, low: Any, high: Any) -> Any:
    value = value if high is None else smallest(value, high)
    return value if low is None else largest(value, low)


def _value(step: MaxMin, operands: Numbers) -> Any:
    variables = {str(at): operand for at, operand in enumerate(operands)}
    return value_of(step.expression(list(variables)), variables, _TERMS)


def _names(stem: str, count: int) -> Sequence[str]:
    return [stem] if count == 1 else [f"{stem}{at}" for at in range(count)]
