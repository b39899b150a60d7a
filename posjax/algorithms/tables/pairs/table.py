"""`PairTable`, the representation of a dynamic program on two sequences a and b.

Cell (i, j) covers the first i items of a and the first j items of b. It holds one or more named
values, called *registers*. The first register, d, is the dynamic program's own value. Any others
are running maxima or minima of d, which affine gap costs and local alignment need.

The table has four *regions*: the corner (0, 0), the rest of the first column, the rest of the first
row, and the inner cells. The first three are its *borders*. In each region, each register is
computed by an expression called its *rule*.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from posjax.algorithms.snapping import as_fraction
from posjax.algorithms.symbolic.expressions import Expression, Linear
from posjax.algorithms.tables.pairs.items import (
    EQUALITY,
    FEATURES,
    OF_A,
    OF_B,
    SCORE_KINDS,
    SymbolScore,
)
from posjax.algorithms.tables.rules import (
    decoded,
    encoded,
    evaluate,
    parts_in,
    variables_in,
    without,
)
from posjax.errors import InputError
from posjax.protocols.domains import FLOATS, Domain
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.pairs.reading import Alphabet
from posjax.types import Json, Params

MAIN = "d"
ABOVE, LEFT, DIAGONAL = "above", "left", "diagonal"
# Each neighbour's offset from the cell, as (rows up, columns to the left).
OFFSETS = {ABOVE: (1, 0), LEFT: (0, 1), DIAGONAL: (1, 1)}
REGIONS = CORNER, FIRST_COLUMN, FIRST_ROW, INNER = "corner", "first_column", "first_row", "inner"
NEIGHBOURS = {CORNER: (), FIRST_COLUMN: (ABOVE,), FIRST_ROW: (LEFT,), INNER: tuple(OFFSETS)}


def read_from(register: str, neighbour: str) -> str:
    """Returns the variable by which a rule reads a neighbour's register, such as "d_above".

    A rule reads a register of its own cell by the register's plain name, such as "d".
    """
    return f"{register}_{neighbour}"


def on_border(rule: Expression, region: str) -> "Expression | None":
    """Adapts an inner cell's rule to a border, by dropping operands that lie outside the table.

    Returns None if every operand is dropped.
    """
    lacking = tuple(f"_{neighbour}" for neighbour in OFFSETS.keys() - set(NEIGHBOURS[region]))
    return without(rule, [name for name in variables_in(rule) if name.endswith(lacking)])


def gap_rule(
    inner: Expression, region: str, scores: Mapping[str, SymbolScore]
) -> "Expression | None":
    """Adapts the inner rule to the first row or column, where only one sequence has an item.

    The result is the part of the inner rule that aligns an item with a gap. For edit distance and
    the first column, that is `d_above + 1`. Returns None if the rule has no such part, or if that
    part reads an item of the other sequence.
    """
    own, other = (OF_A, "{b}") if region == FIRST_COLUMN else (OF_B, "{a}")
    lacking = {name for name, score in scores.items() if score.kind != own}
    lacking |= {name for name, feature in FEATURES.items() if other in feature.text}
    rule = on_border(inner, region)
    return rule if rule is not None and lacking.isdisjoint(variables_in(rule)) else None


class TableRegister(NamedTuple):
    """One named value that every cell holds, with the rule that computes it in each region.

    A rule may read the registers of neighbouring cells, the cell's two items, and the earlier
    registers of the same cell.
    """

    name: str
    corner: Expression
    first_column: Expression
    first_row: Expression
    inner: Expression

    @classmethod
    def from_inner(cls, name: str, inner: Expression) -> "TableRegister":
        """Builds a register from its rule for inner cells, and derives its rules for the borders.

        Each border's rule is the inner rule without the neighbours that the border lacks. The
        corner has no neighbours, so the inner rule must also read the d of its own cell.
        """
        return cls(name, *(on_border(inner, region) or MAIN for region in REGIONS))


@dataclasses.dataclass(frozen=True)
class PairTable:
    """The rules of every cell, and how the last cell gives the answer.

    Attributes:
        scores: the look-up tables of symbol scores that the rules read, by variable name.
        answer: the final answer, as an expression in the last cell's registers.
        takes_root: whether the square root of `answer` is returned instead.
        if_empty: the answer when either sequence is empty, or None to use the borders as usual.
        limits: the range of items to accept. It is set only if the table is wrong on numbers that
            the task's sampler never draws.
    """

    num_symbols: int | None
    registers: tuple[TableRegister, ...]
    scores: Mapping[str, SymbolScore] = dataclasses.field(default_factory=dict)
    answer: Expression = MAIN
    takes_root: bool = False
    if_empty: Fraction | float | None = None
    limits: ItemLimits | None = None

    @property
    def alphabet(self) -> Alphabet:
        only_compares = all(score.kind == EQUALITY for score in self.scores.values())
        return Alphabet(self.num_symbols, bool(self.num_symbols) and only_compares, self.limits)

    @property
    def names(self) -> list[str]:
        return [register.name for register in self.registers]

    def rules(self, region: str) -> dict[str, Expression]:
        return {register.name: getattr(register, region) for register in self.registers}

    def variables(self, region: str) -> set[str]:
        return self._variables[region]

    def cell(self, region: str, known: Mapping[str, Any], domain: Domain) -> list[Any]:
        """Computes the registers of one cell in this region.

        `known` holds the variables that the rules read: the neighbours' registers, and the features
        or scores of the cell's two items.
        """
        values = dict(known)
        for name, rule in self.rules(region).items():
            values[name] = evaluate(rule, values, domain)
        return [values[name] for name in self.names]

    def features(self, region: str, a: Any, b: Any, domain: Domain) -> dict[str, Any]:
        wanted = sorted(self.variables(region) & FEATURES.keys())
        return {name: FEATURES[name].compute(a, b, domain) for name in wanted}

    def operands(self, region: str, cells: np.ndarray, a: Any, b: Any, i: Any, j: Any) -> dict:
        """Returns the variables that the rules of cell (i, j) read, by name.

        They come from the neighbours in `cells`, which must be filled already, and from the
        sequences a and b. `i` and `j` may be arrays of indices.
        """
        a_item = a[:, i - 1] if ABOVE in NEIGHBOURS[region] else None
        b_item = b[:, j - 1] if LEFT in NEIGHBOURS[region] else None
        known = self.features(region, a_item, b_item, FLOATS)
        for name in self.variables(region) & self.scores.keys():
            known[name] = self.scores[name].of(a_item, b_item, self.num_symbols or 0)
        for neighbour in NEIGHBOURS[region]:
            down, across = OFFSETS[neighbour]
            for name, values in zip(self.names, cells, strict=True):
                known[read_from(name, neighbour)] = values[:, i - down, j - across]
        return known

    def filled(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Fills the whole table in float64, for unpadded sequences a [count, m] and b [count, n].

        The result has shape [registers, count, m + 1, n + 1].
        """
        if not self.num_symbols:
            a, b = a.astype(float), b.astype(float)
        (count, m), n = a.shape, b.shape[1]
        cells = np.empty((len(self.registers), count, m + 1, n + 1))

        def fill(region: str, i: Any, j: Any) -> None:
            results = self.cell(region, self.operands(region, cells, a, b, i, j), FLOATS)
            for values, result in zip(cells, results, strict=True):
                values[:, i, j] = result

        with np.errstate(all="ignore"):
            fill(CORNER, 0, 0)
            for i in range(1, m + 1):
                fill(FIRST_COLUMN, i, 0)
            for j in range(1, n + 1):
                fill(FIRST_ROW, 0, j)
            for total in range(2, m + n + 1):
                rows = np.arange(max(1, total - n), min(m + 1, total))
                fill(INNER, rows, total - rows)
        return cells

    @functools.cached_property
    def largest_whole_step(self) -> float:
        """An upper bound on how much any rule adds to or subtracts from a neighbour's value.

        It is used to decide whether float32 can hold every cell exactly. It is infinite if a rule
        may add a non-integer, scale a value, or add two cells together.
        """
        rules = [rule for region in REGIONS for rule in self.rules(region).values()]
        sums = [part for rule in rules for part in parts_in(rule) if isinstance(part, Linear)]
        numbers: list[Any] = [each.constant for each in sums] + [self.if_empty or 0]
        numbers += [value for score in self.scores.values() for value in score.values]
        finite = [abs(number) for number in numbers if math.isfinite(number)]
        grows = any(
            sum(abs(factor) for factor, term in each.terms if term not in self.scores) > 1
            or any(abs(factor) != 1 for factor, _ in each.terms)
            for each in sums
        )
        if grows or any(number % 1 for number in finite):
            return math.inf
        return float(max(finite) * (1 + len(self.scores)))

    def stored(self) -> tuple[Json, Params]:
        """Returns the table's structure as JSON, and all its numbers as one float32 array."""
        weights: list[Any] = [] if self.if_empty is None else [self.if_empty]
        weights += [value for score in self.scores.values() for value in score.values]
        sizes = {
            "has_if_empty": self.if_empty is not None,
            "scores": [[name, s.kind, len(s.values)] for name, s in self.scores.items()],
            "registers": [
                [name, *(encoded(rule, weights) for rule in rules)]
                for name, *rules in self.registers
            ],
            "answer": encoded(self.answer, weights),
            "takes_root": self.takes_root,
            "limits": self.limits and self.limits.as_json(),
        }
        return sizes | {"weights": len(weights)}, {"weights": np.array(weights, np.float32)}

    @classmethod
    def from_stored(cls, sizes: Json, params: Params, num_symbols: int | None) -> Self:
        """Rebuilds a table from the result of `stored`.

        The stored names end up in generated code that is executed, so a name that is not a Python
        identifier is refused.
        """
        weights: Any = map(simple_number, np.asarray(params["weights"]).tolist())
        try:
            if_empty = next(weights) if sizes["has_if_empty"] else None
            scores = {
                name: SymbolScore(kind, tuple(next(weights) for _ in range(count)))
                for name, kind, count in sizes["scores"]
            }
            names = [name for name, *_ in sizes["registers"]]
            _check_names([*names, *scores], [score.kind for score in scores.values()])
            known = {*FEATURES, *scores, *names}
            known |= {read_from(name, neighbour) for name in names for neighbour in OFFSETS}
            registers = tuple(
                TableRegister(name, *(decoded(rule, weights, known) for rule in rules))
                for name, *rules in sizes["registers"]
            )
            answer = decoded(sizes["answer"], weights, known)
            limits = ItemLimits.from_json(sizes["limits"]) if sizes["limits"] else None
        except (LookupError, TypeError, ValueError, RuntimeError, StopIteration) as error:
            raise InputError(f"the stored table is damaged ({error})") from None
        return cls(
            num_symbols, registers, scores, answer, bool(sizes["takes_root"]), if_empty, limits
        )

    @functools.cached_property
    def _variables(self) -> dict[str, set[str]]:
        return {region: variables_in(*self.rules(region).values()) for region in REGIONS}


def simple_number(value: float) -> Fraction | float:
    return value if math.isinf(value) else as_fraction(value)


def _check_names(names: Iterable[str], kinds: Iterable[str]) -> None:
    if not (all(map(str.isidentifier, names)) and set(kinds) <= set(SCORE_KINDS)):
        raise ValueError("it has a name that is not one of posjax's")
