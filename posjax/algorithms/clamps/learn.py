"""Fitting the rules of a clamped recurrence to examples of its step.

The state is the answer itself, so the examples show each step's inputs and its result. Fitting is
therefore plain regression, and needs no backpropagation through the recurrence.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from posjax.algorithms.clamps.clamp import Clamp
from posjax.algorithms.clamps.rules import ClampRules, Start, Steps
from posjax.algorithms.clamps.transitions import Transitions
from posjax.algorithms.snapping import as_fraction
from posjax.algorithms.steps.max_min import Form, MaxMin
from posjax.algorithms.steps.pieces import Points, refitted_form
from posjax.algorithms.steps.regression import fit_max_min, fits

_MOST_STARTS = 256
_FAR = 1e30  # Replaces an infinite start state while that state is tested on the examples.


def fit_rules(
    data: Transitions,
    num_symbols: int,
    memory: str | None,
    seed: int,
    earlier: ClampRules | None = None,
) -> ClampRules | None:
    """Returns rules that give every answer, or None if it finds none.

    Args:
        data: the examples.
        num_symbols: the number of symbols, or 1 if the items are numbers.
        memory: what the hidden registers in `data.operands` hold, as in `ClampRules`.
        seed: seeds the random choice of examples.
        earlier: rules that were fitted to some of the examples. They are returned if they fit all
            the examples. Otherwise their affine pieces are a starting point for the new fit.
    """
    if earlier and _explains(earlier, data):
        return earlier
    firsts, others = data.rows(data.is_first), data.rows(~data.is_first)
    if (steps := _fit_steps(others, num_symbols, seed, earlier and earlier.steps)) is None:
        return None
    if data.answers.shape[1] == 1 and not memory:
        steps = _as_clamps([step for (step,) in steps], others)
    starts = _likely_starts(np.random.default_rng(seed), steps, firsts)
    for start in itertools.islice(starts, _MOST_STARTS):
        if _explains(rules := ClampRules(steps, memory, start, None), firsts):
            return rules
    first = _fit_steps(firsts, num_symbols, seed, earlier and earlier.first)
    return ClampRules(steps, memory, None, first) if first else None


def _explains(rules: ClampRules, data: Transitions) -> bool:
    firsts = data.rows(data.is_first)
    if rules.start:
        firsts.operands[:, : len(rules.start)] = np.array(rules.start, float).clip(-_FAR, _FAR)
    return _give(rules.first or rules.steps, firsts) and _give(
        rules.steps, data.rows(~data.is_first)
    )


def _give(steps: Steps, data: Transitions) -> bool:
    return all(_give_for(row, data.rows(data.symbols == at)) for at, row in enumerate(steps))


def _give_for(steps: Sequence[MaxMin], data: Transitions) -> bool:
    pairs = zip(steps, data.answers.T, strict=True)
    return all(fits(step, data.operands, answers).all() for step, answers in pairs)


def _fit_steps(
    data: Transitions, num_symbols: int, seed: int, earlier: Steps | None
) -> Steps | None:
    steps: list[list[MaxMin]] = [[] for _ in range(num_symbols)]
    for symbol, row in enumerate(steps):
        own = data.rows(data.symbols == symbol)
        for at, answers in enumerate(own.answers.T):
            likely = earlier[symbol][at].forms if earlier else ()
            if (step := fit_max_min(own.operands, answers, seed=seed, likely=likely)) is None:
                return None
            row.append(step)
    return steps


def _as_clamps(steps: Sequence[MaxMin], data: Transitions) -> Steps:
    """Adds to each symbol's step any limit that another symbol's step has, if it still fits.

    Fitting omits any limit that the state never reaches in a step. For example, a step that
    decrements a counter needs no upper limit. Adding the limit anyway lets the steps be composed in
    a parallel scan, and makes them read as a person would write them.
    """
    clamps = [Clamp.like(step) for step in steps]
    moving = [clamp for clamp in clamps if clamp and clamp.slope]
    lows = list(dict.fromkeys(clamp.low for clamp in moving if clamp.low))
    highs = list(dict.fromkeys(clamp.high for clamp in moving if clamp.high))

    def completed(symbol: int, step: MaxMin, clamp: Clamp | None) -> MaxMin:
        if not (clamp and clamp.slope):
            return step
        own = data.rows(data.symbols == symbol)
        limits = itertools.product(
            [clamp.low] if clamp.low else [*lows, None],
            [clamp.high] if clamp.high else [*highs, None],
        )
        fuller = (clamp._replace(low=low, high=high).step for low, high in limits)
        return next((each for each in fuller if _give_for([each], own)), step)

    return [[completed(at, *pair)] for at, pair in enumerate(zip(steps, clamps, strict=True))]


def _likely_starts(rng: np.random.Generator, steps: Steps, firsts: Transitions) -> Iterator[Start]:
    """Yields initial states to try.

    Each entry of a state is tried with three kinds of value: 0, a value from which one of the
    step's affine pieces would give the first answer, and an infinity.
    """

    def of_answer(answer: int) -> list[Fraction | float]:
        solved = [
            _solved_start(rng, form, answer, firsts.rows(firsts.symbols == symbol))
            for symbol, row in enumerate(steps)
            for form in row[answer].forms
        ]
        # Try infinite starts only if the state's coefficients are all 0 or 1. A long product of
        # other coefficients may underflow to 0 in the parallel form, and 0 * inf is NaN.
        factors = {form.factors[answer] for row in steps for step in row for form in step.forms}
        infinite = [-math.inf, math.inf] if factors <= {0, 1} else []
        starts = dict.fromkeys([Fraction(0), *solved, *infinite])
        return [start for start in starts if start is not None]

    return itertools.product(*map(of_answer, range(len(steps[0]))))


def _solved_start(
    rng: np.random.Generator, form: Form, answer: int, firsts: Transitions
) -> Fraction | None:
    """Solves for the initial value of the state's entry at index `answer`, or returns None.

    This assumes that the affine function `form` gave the first answer. Each list then implies an
    initial value, and the value that fits the most lists is returned.
    """
    if not (form.factors[answer] and len(firsts.answers)):
        return None
    factor, rest = float(form.factors[answer]), MaxMin.of([[form]])(firsts.operands)
    points = Points.of(rest / factor, firsts.answers[:, answer] / factor).sample(rng)
    guesses = np.c_[np.ones(len(points)), points.targets - points.operands[:, 0]]
    best = guesses[(points.sides(guesses) == 0).sum(axis=1).argmax()]
    refitted = refitted_form(best, points, only_constant=True)
    return None if refitted is None else as_fraction(refitted[-1])
