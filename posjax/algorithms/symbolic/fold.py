"""`Fold`, a loop that carries a state along a list. It describes both tasks and learned scans."""

import copy
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from posjax.algorithms.symbolic import exact, purity
from posjax.algorithms.symbolic.programs import Program, by_symbol, recorded, variables
from posjax.errors import InputError, named, users_code
from posjax.limits import check_count
from posjax.protocols.domains import FLOATS, FRACTIONS, Domain
from posjax.protocols.terms import NEVER, Term, largest, look_up
from posjax.tasks.functions import BatchFunction
from posjax.tasks.lists.prefixes import RANGES
from posjax.tasks.lists.task import Overflow
from posjax.tasks.numbers import real_numbers
from posjax.tasks.specs import MOST_SYMBOLS

Columns = Sequence[np.ndarray]  # One array for each component of a state or of an item.
# The relative tolerance of `check_recording`. The comparison cannot be exact, because the user's
# Python code rounds when it does arithmetic on a float constant and a boolean, while the traced
# program does not round.
_ROUNDING = Fraction(1, 10**9)


class DivisionByZero(InputError):
    """Raised when a fold divides by zero. `values` is the list on which it does so."""

    values: np.ndarray


class Fold(BatchFunction):
    """Defines a task, for `fit` and `prove`, as a state that is updated at each item of a list.

    `step`, `start` and `output` are ordinary Python functions, which may use arithmetic,
    comparisons, `if`, `min`, `max` and `abs`. They are traced once with symbolic numbers, so they
    must depend only on the values of their arguments. A function that uses `is`, `isinstance`,
    `type` or `try`, or that changes a variable outside itself, is refused. A proof treats their
    float constants as exact fractions, so 2.54 is 127/50.

    Calling the fold returns floats, or Python ints if a float would round an integer result.

    Args:
        step: `step(state, x)` gives the next state, which is a number or a tuple of numbers.
        start: the state before the first item, or a function `start(x)` that gives the state after
            the first item x. By default, the state after the first item is the item itself.
        output: `output(state)` gives the target, a number or a tuple; by default the state.
        over: the items that the target at position i depends on. "prefix" is items 0 to i, "suffix"
            is the last item back to item i, and "all" is the whole list.
        num_symbols: if given, each item is a symbol, which is a plain int from 0 to `num_symbols -
            1`.
        in_features: if given, an item is a tuple of this many numbers.

    Example:
        >>> Fold(max)([1, 3, 2]).tolist()
        [1.0, 3.0, 3.0]
        >>> Fold(lambda total, x: total + x, over="suffix")([1, 3, 2]).tolist()
        [6.0, 5.0, 2.0]
        >>> twos = Fold(lambda run, x: run + 1 if x == 2 else 0, start=0, num_symbols=3)
        >>> twos([2, 2, 0]).tolist()
        [1.0, 2.0, 0.0]
    """

    # Stored runs identify a fold's task by this name, so it must not change.
    name = "posjax.theory.proofs.specifications:Fold"

    def __init__(
        self,
        step: Callable[[Any, Any], Any],
        *,
        start: Any = None,
        output: Callable[[Any], Any] | None = None,
        over: str = "prefix",
        num_symbols: int | None = None,
        in_features: int | None = None,
    ) -> None:
        if over not in RANGES:
            raise InputError(f"{named('over', over)}: must be one of {', '.join(RANGES)}")
        if num_symbols is not None and in_features is not None:
            raise InputError("num_symbols and in_features: an item is one or the other; drop one")
        self.over = over
        if num_symbols is not None:
            self.num_symbols = check_count("num_symbols", num_symbols, MOST_SYMBOLS)
        if in_features is not None:
            self.in_features = check_count("in_features", in_features, MOST_SYMBOLS)
        self._record(step, start, output)

    def _record(self, step: Any, start: Any, output: Any) -> None:
        self._python = step, start, output
        self._outside = purity.outside_state(self._python)
        self._build(*(purity.inspected(f) if callable(f) else f for f in self._python))
        self._check_outside("while it was recorded")

    def _build(self, step: Any, start: Any, output: Any) -> None:
        item, like = variables(self.in_features or 1), None

        def first(x: Any) -> Any:
            nonlocal like
            like = _first_state(step, start, x)
            return like

        *begun, start_flag = self._for_each_item("start", first, item)
        state = variables(len(begun))
        *after, step_flag = self._for_each_item(
            "step", lambda x: step(_shaped_like(like, state), x), item
        )
        if len(after) != len(state):
            raise InputError(f"the fold's step must give {len(state)} numbers, not {len(after)}")
        *targets, output_flag = _recorded(
            "output", lambda terms: (output or _itself)(_shaped_like(like, terms)), state
        )
        self._start, self._step = Program(item, begun), Program(item + state, after)
        self._output = Program(state, targets)

        # `zero_divisions` is a second fold, which outputs 1 as soon as this fold has divided by
        # zero. It is None if this fold can never divide by zero.
        self.zero_divisions: Fold | None = None
        if any(flag is not NEVER for flag in (start_flag, step_flag, output_flag)):
            flags, (so_far,) = copy.copy(self), variables(1)
            flags._start = Program(item, [*begun, start_flag])
            flags._step = Program([*item, *state, so_far], [*after, largest(so_far, step_flag)])
            flags._output = Program([*state, so_far], [largest(so_far, output_flag)])
            self.zero_divisions = flags

    def check_recording(self, lists: np.ndarray) -> None:
        """Raises InputError if the traced programs disagree with the user's Python functions.

        The two are compared on `lists`, whose items are exact fractions.
        """
        self._check_outside("since it was recorded; make the Fold again")
        step, start, output = self._python
        for values, wanted in zip(lists, self(lists), strict=True):
            order = slice(None, None, -1 if self.over == "suffix" else 1)
            state, targets = None, []
            with users_code(f"the fold fails on {values.astype(float).tolist()}"):
                for at, value in enumerate(values[order]):
                    x = int(value) if self.num_symbols else _as_reals(value)
                    state = _as_reals(step(state, x) if at else _first_state(step, start, x))
                    if self.over != "all" or at == len(values) - 1:
                        targets.append(_as_reals((output or _itself)(copy.copy(state))))
            given = np.array(targets[order], object).reshape(len(targets), -1)
            wanted = wanted.reshape(len(values), -1)[-len(targets) :]
            if (np.abs(given - wanted) > _ROUNDING * max(1, *np.abs(wanted).flat)).any():
                raise InputError(
                    f"on {values.astype(float).tolist()} the fold's Python does not do what was "
                    "recorded; it must depend on the values of its arguments alone"
                )

    def _check_outside(self, when: str) -> None:
        if purity.outside_state(self._python) != self._outside:
            raise InputError(
                "a fold must depend on its arguments alone, but a variable outside its functions "
                f"has changed {when}"
            )

    @property
    def size(self) -> int:
        """The number of components of the state."""
        return len(self._start)

    @property
    def num_outputs(self) -> int:
        return len(self._output)

    @property
    def stays_whole(self) -> bool:
        """Whether integer items are guaranteed to give integer states."""
        return self._start.keeps_whole and self._step.keeps_whole

    @property
    def divides_by_a_variable(self) -> bool:
        return self._step.divides_by_a_variable or self._output.divides_by_a_variable

    def on_alphabet(self, items: Sequence[Any]) -> "Fold":
        """Returns an equivalent fold that reads symbols, where symbol i stands for `items[i]`."""
        (step, start, output), values = self._python, [_as_reals(np.array(x)[()]) for x in items]
        return Fold(
            lambda state, symbol: step(state, values[symbol]),
            start=lambda symbol: _first_state(step, start, values[symbol]),
            output=output,
            over=self.over,
            num_symbols=len(values),
        )

    def __call__(self, values: ArrayLike) -> np.ndarray:
        x = checked_lists(values, self.num_symbols, self.in_features)
        if self.zero_divisions is not None:
            flags = self.zero_divisions._without_rounding(x)
            if (places := np.argwhere(flags != 0)).size:
                culprit = x[tuple(places[0, :-1])]
                error = DivisionByZero(f"the fold divides by zero on {culprit.tolist()}")
                error.values = culprit
                raise error
        return self._without_rounding(x)

    def as_floats(self, values: ArrayLike) -> np.ndarray:
        return exact.nearest_floats(self(values))

    def _without_rounding(self, x: np.ndarray) -> np.ndarray:
        """Evaluates the fold in float64, but uses Python ints where an integer might be rounded.

        A list is evaluated again with Python's numbers if an intermediate value may have reached
        2^53, beyond which float64 cannot hold every integer.
        """
        items = self._items(x)
        if x.dtype == object:
            return self._shaped(self._results(self.states(items, FRACTIONS), FRACTIONS), x)
        with np.errstate(all="ignore"):  # Both branches of an `if` are evaluated.
            states = self.states(floats := items.astype(float), FLOATS)
            results = self._results(states, FLOATS)
            item, state = list(np.abs(floats).max(axis=0)), list(np.abs(states).max(axis=1))
            programs = (self._start, item), (self._step, item + state), (self._output, state)
            sizes = np.max([program.largest_number(bounds) for program, bounds in programs], axis=0)
            if (rows := ~(sizes < exact.EXACT_IN_FLOAT64)).any():
                results = results.astype(object)
                results[rows] = self._on_python_numbers(items[..., rows])
                rounded = exact.nearest_floats(results)
                results = rounded if np.all((rounded == results) | np.isnan(rounded)) else results
        return self._shaped(results, x)

    def _on_python_numbers(self, items: np.ndarray) -> np.ndarray:
        are_whole = self.num_symbols or items.dtype.kind in "biu"
        numbers = items.astype(int if are_whole else float).astype(object)
        domain, settled = exact.PYTHON_NUMBERS, exact.as_ints_or_floats
        try:
            states = [settled(np.array(self.first(list(numbers[0]), domain)))]
            for item in numbers[1:]:
                states.append(settled(np.array(self.next(states[-1], list(item), domain))))
            return settled(self._results(np.array(states).swapaxes(0, 1), domain))
        except OverflowError as error:
            raise Overflow(f"the fold reaches a number too large for a float ({error})") from None

    def first(self, item: Columns, domain: Domain) -> list[np.ndarray]:
        return self._start(item, domain)

    def next(self, state: Columns, item: Columns, domain: Domain) -> list[np.ndarray]:
        return self._step([*item, *state], domain)

    def last(self, state: Columns, domain: Domain) -> list[np.ndarray]:
        return self._output(state, domain)

    def states(self, items: np.ndarray, domain: Domain) -> np.ndarray:
        """Runs the fold on items [n, features, ...], and returns all its states [size, n, ...].

        Both arrays are in the order in which the fold reads the items, which is last to first for a
        fold over suffixes.
        """
        states = [self.first(list(items[0]), domain)]
        for item in items[1:]:
            states.append(self.next(states[-1], list(item), domain))
        return np.array(states).swapaxes(0, 1)

    def outputs(self, x: np.ndarray, domain: Domain) -> np.ndarray:
        return self._shaped(self._results(self.states(self._items(x), domain), domain), x)

    def _items(self, x: np.ndarray) -> np.ndarray:
        """Rearranges the lists to [n, features, lists], in the order that the fold reads them."""
        x = x if self.in_features else x[..., None]
        items = x.reshape(-1, *x.shape[-2:]).transpose(1, 2, 0)
        return items[::-1] if self.over == "suffix" else items

    def _results(self, states: np.ndarray, domain: Domain) -> np.ndarray:
        """Computes the targets [lists, n, outputs] from the states [size, n, lists].

        The states are in the order in which the fold reads the items, and the targets are in the
        list's own order.
        """
        results = np.array(self.last(list(states), domain)).T
        if self.over == "all":
            results[:] = results[:, -1:]
        return results[:, ::-1] if self.over == "suffix" else results

    def _shaped(self, results: np.ndarray, x: np.ndarray) -> np.ndarray:
        positions = x.shape[:-1] if self.in_features else x.shape
        return results.reshape(positions + results.shape[2:] * (self.num_outputs > 1))

    def _for_each_item(
        self, name: str, function: Callable[[Any], Any], item: list[Term]
    ) -> list[Term]:
        if self.num_symbols is None:
            return _recorded(name, function, tuple(item) if self.in_features else item[0])
        results = [_recorded(name, function, symbol) for symbol in range(self.num_symbols)]
        with users_code(f"the fold's {name} cannot be recorded"):
            return by_symbol(item[0], results)


class BuiltFold(Fold):
    """A fold whose functions are posjax's own, so the checks on a user's code are skipped."""

    def _record(self, step: Any, start: Any, output: Any) -> None:
        self._build(step, start, output)

    def check_recording(self, lists: np.ndarray) -> None:
        pass

    @classmethod
    def of_automaton(cls, transitions: np.ndarray, outputs: np.ndarray, over: str) -> Self:
        """Builds an automaton's fold, which starts in state 0. `outputs` is [states, outputs]."""
        table, symbols = transitions.ravel().tolist(), transitions.shape[1]
        fold = cls(
            lambda state, x: look_up(table, state * symbols + x),
            start=0,
            output=lambda state: [look_up(column, state) for column in outputs.T.tolist()],
            over=over,
        )
        # Set `num_symbols` only after tracing. The step is then traced once, as a single look-up,
        # rather than once for each symbol.
        fold.num_symbols = symbols
        return fold


def checked_lists(
    values: ArrayLike, num_symbols: int | None = None, in_features: int | None = None
) -> np.ndarray:
    """Validates lists and returns them as an array. Exact fractions are kept as they are."""
    is_exact = isinstance(values, np.ndarray) and all(isinstance(v, Fraction) for v in values.flat)
    x = np.asarray(values) if is_exact else real_numbers(values)
    if in_features and x.shape[1:][-1:] != (in_features,):
        raise InputError(f"expected a list of shape [..., n, {in_features}], got shape {x.shape}")
    if not x.ndim or not x.shape[-2 if in_features else -1]:
        raise InputError(f"expected a list of at least one value, got shape {x.shape}")
    if not is_exact and not (finite := np.isfinite(x)).all():
        raise InputError(f"values must be finite, got {x[~finite][0]}")
    if x.dtype.kind in "iu" and (lossy := np.abs(x.astype(float)) >= 2**53).any():
        raise InputError(f"{x[lossy][0]} is too large a whole number for float64 to hold")
    if num_symbols and not (known := np.isin(x.astype(float), range(num_symbols))).all():
        stray = float(x[~known][0])
        raise InputError(
            f"symbols must be whole numbers from 0 to {num_symbols - 1}, got {stray:g}"
        )
    return x


def _recorded(name: str, function: Callable[[Any], Any], argument: Any) -> list[Term]:
    def as_list() -> Sequence[Any]:
        result = function(argument)
        return result if isinstance(result, tuple | list) else [result]

    with users_code(f"the fold's {name} cannot be recorded"):
        return recorded(as_list)


def _shaped_like(like: Any, terms: list[Any]) -> Any:
    if not isinstance(like, tuple | list):
        return terms[0]
    # A named tuple keeps its type. A list is copied each time, because a step may modify it.
    return list(terms) if isinstance(like, list) else getattr(like, "_make", tuple)(terms)


def _first_state(step: Any, start: Any, x: Any) -> Any:
    if start is None:
        return x
    return start(x) if callable(start) else step(copy.copy(start), x)


def _itself(state: Any) -> Any:
    return state


def _as_reals(numbers: Any) -> Any:
    if isinstance(numbers, np.ndarray):
        numbers = tuple(numbers)
    entries = numbers if isinstance(numbers, tuple | list) else [numbers]
    return _shaped_like(numbers, [exact.Real.of(entry) for entry in entries])
