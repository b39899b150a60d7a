"""Piecewise-linear expressions with exact coefficients, which print as pseudo-code.

One expression runs on floats, on fractions, on a protocol's words and on a solver's terms.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from posjax.theory.protocols.words import Maximum, Sum, Word

Expression: TypeAlias = "str | Linear | Extreme"  # A string is a variable.


@dataclasses.dataclass(frozen=True)
class Linear:
    terms: tuple[tuple[Fraction, Expression], ...]
    constant: Fraction = Fraction(0)

    def __str__(self) -> str:
        parts = [
            f"{factor} * {term}" if abs(factor) != 1 else "-" * (factor < 0) + str(term)
            for factor, term in self.terms
        ]
        parts += [str(self.constant)] * bool(self.constant or not parts)
        return " + ".join(parts).replace("+ -", "- ")


@dataclasses.dataclass(frozen=True)
class Extreme:
    pick: Literal["min", "max"]
    first: Expression
    second: Expression

    def __str__(self) -> str:
        return f"{self.pick}({self.first}, {self.second})"


class Domain(NamedTuple):
    """What an expression's values are. They must take + and * themselves."""

    number: Callable[[Fraction], Any]
    min: Callable[[Any, Any], Any]
    max: Callable[[Any, Any], Any]


FLOATS = Domain(float, np.minimum, np.maximum)
FRACTIONS = FLOATS._replace(number=Fraction)
as_fractions = np.frompyfunc(Fraction, 1, 1)


def linear(*terms: tuple[Fraction, Expression], constant: Fraction = Fraction(0)) -> Expression:
    """A variable alone stays itself, so that nothing is computed that could round it."""
    terms = tuple(term for term in terms if term[0])
    is_alone = len(terms) == 1 and terms[0][0] == 1 and not constant
    return terms[0][1] if is_alone else Linear(terms, constant)


def value_of(expression: Expression, variables: Mapping[str, Any], domain: Domain) -> Any:
    if isinstance(expression, str):
        return variables[expression]
    if isinstance(expression, Extreme):
        operands = expression.first, expression.second
        pick = domain.min if expression.pick == "min" else domain.max
        return pick(*(value_of(operand, variables, domain) for operand in operands))
    # A constant is a multiple of some variable too, which gives it their shape and type.
    terms = expression.terms or ((Fraction(0), next(iter(variables))),)
    products = (value_of(term, variables, domain) * domain.number(factor) for factor, term in terms)
    total = functools.reduce(operator.add, products)
    return total + domain.number(expression.constant) if expression.constant else total


def expression_of(word: Word, names: Mapping[Word, str]) -> Expression:
    """Of a word on one machine, in terms of the named ones."""
    if word in names:
        return names[word]
    if word.fixed is not None:
        return linear(constant=_as_written(word.fixed.item()))
    if isinstance(word, Maximum):
        return Extreme("max", *(expression_of(operand, names) for operand in word.operands))
    assert isinstance(word, Sum)
    return linear(*((_as_written(f), expression_of(term, names)) for f, term in word.terms))


def _as_written(number: float) -> Fraction:
    """The float that 1 / 3 or 0.1 gives stands for that fraction."""
    simple = Fraction(number).limit_denominator()
    return simple if float(simple) == number else Fraction(number)
