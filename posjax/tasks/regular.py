"""The built-in automaton tasks.

Four are the regular-language tasks of Delétang et al. (2023, arXiv:2207.02098). The fifth is the
running product in S5, the group of permutations of five items.
"""

import itertools
from typing import NamedTuple

from posjax.tasks.automata import AutomatonTask, tabulated

_CYCLE = _MODULUS = 5
PLUS, MINUS, TIMES = range(_MODULUS, _MODULUS + 3)  # Symbols 0 to 4 are digits.
PERMUTATIONS = list(itertools.permutations(range(5)))


class _Expression(NamedTuple):
    """The state of evaluating a sum of products, modulo 5."""

    finished_terms: int = 0
    term: int = 1
    value: int = 0  # The value of the expression up to its latest digit.
    awaits_digit: bool = True


def _read_expression(state: _Expression, symbol: int) -> _Expression | None:
    if state.awaits_digit != (symbol < _MODULUS):
        return None
    if state.awaits_digit:
        term = state.term * symbol % _MODULUS
        value = (state.finished_terms + term) % _MODULUS
        return _Expression(state.finished_terms, term, value, awaits_digit=False)
    if symbol == TIMES:
        return state._replace(awaits_digit=True)
    return _Expression(state.value, 1 if symbol == PLUS else _MODULUS - 1, state.value)


def _products() -> list[list[int]]:
    """Returns the multiplication table of S5, over indices into `PERMUTATIONS`.

    The entry in row p and column q is the index of the permutation i -> p[q[i]].
    """
    number = {permutation: index for index, permutation in enumerate(PERMUTATIONS)}
    return [[number[tuple(p[i] for i in q)] for q in PERMUTATIONS] for p in PERMUTATIONS]


def _first_and_last(bits: str, bit: int) -> str:
    return f"{bits[:1] or bit}{bit}"


REGULAR_TASKS = {
    str(task.name): task
    for task in (
        AutomatonTask.of([[0, 1], [1, 0]], name="parity"),
        # The number of adjacent pairs "01" and "10" is odd exactly when the first and last bits
        # differ.
        tabulated("even_pairs", 2, "", _first_and_last, lambda bits: int(bits in ("01", "10"))),
        tabulated("cycle_navigation", 3, 0, lambda at, move: (at + move - 1) % _CYCLE, int),
        tabulated(
            "modular_arithmetic", TIMES + 1, _Expression(), _read_expression, lambda s: s.value
        ),
        AutomatonTask.of(_products(), name="s5"),
    )
}
