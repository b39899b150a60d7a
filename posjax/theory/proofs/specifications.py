"""What a task on numbers means, in terms that a solver can read."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError, named, users_code
from posjax.tasks.functions import scale_equivariant
from posjax.tasks.lists import targets
from posjax.theory.extraction.algorithms import checked_lists
from posjax.theory.protocols.domains import Domain, domain_of
from posjax.theory.protocols.interpreter import evaluate
from posjax.theory.protocols.protocol import Protocol
from posjax.theory.protocols.words import Trace, Word, maximum, minimum

# It maps lists [..., n] in a domain to their targets.
Outputs: TypeAlias = Callable[[np.ndarray, Domain], np.ndarray]
Specification: TypeAlias = "Fold | Outputs"

_RANGES = ("prefix", "suffix", "all")


class Fold:
    """A task's meaning, for `prove`: a state that is carried along the list, a value at a time.

    Its functions are given words, so they may use +, -, abs, * and / by a number, `minimum` and
    `maximum`. A fold is also a function of a list, so `fit` can learn it. In a proof its constants
    are exact, so 2.54 is 127/50.

    Args:
        step: `step(state, x)` gives the next state, which is a word or a tuple of words.
        start: `start(x)` gives the state after the first value; by default that value.
        output: `output(state)` gives the target; by default the state.
        over: what the target at position i folds. "prefix" is values 0 to i, "suffix" is the
            last value back to value i, and "all" is the whole list.

    Example:
        >>> from posjax.theory import maximum
        >>> Fold(maximum)([1, 3, 2]).tolist()
        [1.0, 3.0, 3.0]
        >>> Fold(lambda total, x: total + x, over="suffix")([1, 3, 2]).tolist()
        [6.0, 5.0, 2.0]
    """

    def __init__(
        self,
        step: Callable[[Any, Word], Any],
        *,
        start: Callable[[Word], Any] | None = None,
        output: Callable[[Any], Word] | None = None,
        over: str = "prefix",
    ) -> None:
        if over not in _RANGES:
            raise InputError(f"{named('over', over)}: must be one of {', '.join(_RANGES)}")
        self.over, are_several = over, False

        def first(x: Word) -> Any:
            nonlocal are_several
            state = x if start is None else start(x)
            are_several = isinstance(state, tuple | list)
            return state

        def state_of(words: Sequence[Word]) -> Any:
            return tuple(words) if are_several else words[0]

        result = output or (lambda state: state)
        self._start = _traced("start", first, 1)
        self.size = size = len(self._start.outputs)
        self._step = _traced("step", lambda x, *state: step(state_of(state), x), 1 + size, size)
        self._output = _traced("output", lambda *state: result(state_of(state)), size, 1)

    def __call__(self, values: ArrayLike) -> np.ndarray:
        x = checked_lists(values)
        return self.outputs(x if x.dtype == object else x.astype(float), domain_of(x))

    def first(self, x: np.ndarray, domain: Domain) -> list[np.ndarray]:
        return evaluate(self._start, [x], domain)

    def next(self, state: Sequence[np.ndarray], x: np.ndarray, domain: Domain) -> list[np.ndarray]:
        return evaluate(self._step, [x, *state], domain)

    def last(self, state: Sequence[np.ndarray], domain: Domain) -> np.ndarray:
        return evaluate(self._output, state, domain)[0]

    def outputs(self, x: np.ndarray, domain: Domain) -> np.ndarray:
        results, state = np.empty_like(x), None
        for at in range(x.shape[-1])[:: -1 if self.over == "suffix" else 1]:
            value = x[..., at : at + 1]
            state = self.first(value, domain) if state is None else self.next(state, value, domain)
            results[..., at : at + 1] = self.last(state, domain)
        if self.over == "all":
            results[...] = results[..., -1:]
        return results


def _traced(name: str, function: Callable[..., Any], inputs: int, outputs: int = 0) -> Trace:
    """Records one of a fold's functions as a protocol for one machine."""
    protocol = Protocol(1)
    with users_code(f"the fold's {name} failed on words"):
        result = function(*(protocol.input(name) for _ in range(inputs)))
        protocol.output(*(result if isinstance(result, tuple | list) else [result]))
    if outputs and (count := len(protocol.trace.outputs)) != outputs:
        raise InputError(f"the fold's {name} must give {outputs} words, not {count}")
    return protocol.trace


def specification_of(function: Any) -> "Specification | None":
    """Returns what a function is known to compute. A wrapper may compute anything, so has none."""
    # Only `scale_equivariant` is seen through. `functools.wraps` copies every mark but the code.
    while getattr(function, "__code__", None) is scale_equivariant(abs).__code__:
        function = function.__closure__[0].cell_contents
    if type(function).__call__ is Fold.__call__:
        return function
    return next((known for key, known in BUILT_IN.items() if key is function), None)


def _sorted_prefixes(x: np.ndarray, domain: Domain) -> list[list[np.ndarray]]:
    """Sorts each prefix by insertion."""
    prefixes: list[list[np.ndarray]] = [[]]
    for new in np.split(x, x.shape[-1], axis=-1):
        smaller = []
        for old in prefixes[-1]:
            smaller.append(domain.min(old, new))
            new = domain.max(old, new)
        prefixes.append([*smaller, new])
    return prefixes[1:]


def in_order(x: np.ndarray, domain: Domain) -> np.ndarray:
    return np.concatenate(_sorted_prefixes(x, domain)[-1], axis=-1)


def _medians(x: np.ndarray, domain: Domain) -> np.ndarray:
    middles = [s[len(s) // 2] + s[~(len(s) // 2)] for s in _sorted_prefixes(x, domain)]
    return np.concatenate(middles, axis=-1) * domain.number(Fraction(1, 2))


def _kadane(state: tuple[Word, Word], x: Word) -> tuple[Word, Word]:
    best_ending_here = maximum(state[0], 0) + x
    return best_ending_here, maximum(state[1], best_ending_here)


# Each is under the function that gives the task's targets.
BUILT_IN: dict[Callable[..., Any], Specification] = {
    targets.cumsum: Fold(lambda total, x: total + x),
    targets.cummin: Fold(minimum),
    targets.cummedian: _medians,
    targets.sort: in_order,
    targets.maxsubarray: Fold(_kadane, start=lambda x: (x, x), output=lambda state: state[1]),
}
