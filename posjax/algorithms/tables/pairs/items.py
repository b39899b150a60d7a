"""The ways in which the rule for cell (i, j) may depend on the items a[i] and b[j].

If the items are numbers, the rule reads *features*, such as abs(a - b). If they are symbols, it
reads *scores*, which are looked up in a table such as a substitution matrix.
"""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from posjax.algorithms.tables.rules import number_text
from posjax.protocols.domains import Domain


class Feature(NamedTuple):
    """A function of two numbers a and b.

    `text` is a format string for its formula, which is valid both as pseudo-code and as JAX code.
    """

    text: str
    compute: Callable[[Any, Any, Domain], Any]


FEATURES = {
    "a": Feature("{a}", lambda a, b, domain: a),
    "b": Feature("{b}", lambda a, b, domain: b),
    "size_of_a": Feature("abs({a})", lambda a, b, domain: domain.max(a, -a)),
    "size_of_b": Feature("abs({b})", lambda a, b, domain: domain.max(b, -b)),
    "distance": Feature("abs({a} - {b})", lambda a, b, domain: domain.max(a - b, b - a)),
    "squared_distance": Feature("({a} - {b}) ** 2", lambda a, b, domain: (a - b) * (a - b)),
    "product": Feature("{a} * {b}", lambda a, b, domain: a * b),
}

# The kinds of score. A score depends on whether the two symbols are equal, on the symbol from a
# alone, on the symbol from b alone, or on both symbols.
SCORE_KINDS = EQUALITY, OF_A, OF_B, OF_BOTH = "equality", "a", "b", "both"


def cases_of(kind: str, a: Any, b: Any, num_symbols: int) -> Any:
    """Returns the index into `SymbolScore.values` for the symbols a and b."""
    if kind == EQUALITY:
        return np.where(a == b, 0, 1)
    return a if kind == OF_A else b if kind == OF_B else a * num_symbols + b


@dataclasses.dataclass(frozen=True)
class SymbolScore:
    """A look-up table that gives a score for two symbols.

    `kind` is one of `SCORE_KINDS`, and says how the symbols index `values`. For example, a score of
    kind `EQUALITY` has two values: one for equal symbols and one for different symbols. An infinite
    score forbids a move, such as substituting one symbol for another, because that move can then
    never be the best.
    """

    kind: str
    values: tuple[Fraction | float, ...]

    def of(self, a: Any, b: Any, num_symbols: int) -> np.ndarray:
        return np.array(self.values, float)[cases_of(self.kind, a, b, num_symbols)]

    def pseudocode(self, name: str, a: str, b: str) -> str:
        if self.kind != EQUALITY:
            return f"{name}[{ {OF_A: a, OF_B: b, OF_BOTH: f'{a}, {b}'}[self.kind] }]"
        if set(self.values) == {0, 1}:
            return f"({a} {'==' if self.values[0] else '!='} {b})"
        same, different = map(number_text, self.values)
        return f"({same} if {a} == {b} else {different})"

    def jax_code(self, name: str, num_symbols: int) -> str:
        if self.kind == EQUALITY:
            same, different = (str(float(value)).replace("inf", "jnp.inf") for value in self.values)
            return f"jnp.where(a == b, {same}, {different})"
        index = f"{num_symbols} * a + b" if self.kind == OF_BOTH else self.kind
        return f'jnp.take(jnp.array({name.upper()}, float), {index}, mode="clip")'

    def listing(self, num_symbols: int) -> str:
        """Writes the values as a Python list, with a row for each symbol of a."""
        texts = [number_text(value) for value in self.values]
        if self.kind != OF_BOTH:
            return f"[{', '.join(texts)}]"
        width = max(map(len, texts))
        rows = np.reshape([text.rjust(width) for text in texts], (num_symbols, num_symbols))
        return "\n".join(["[", *(f"    [{', '.join(row)}]," for row in rows), "]"])
