"""Piecewise-linear expressions with exact coefficients, which print as pseudo-code.

`value_of` evaluates an expression in any `Domain`, which supplies the arithmetic of one type of
number. The type may be floats, fractions, the variables of a parallel protocol (`Word`) or Z3
terms.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Literal, TypeAlias

from posjax.algorithms.symbolic.simplifying import Simplifier
from posjax.algorithms.symbolic.writing import assignments, function_text
from posjax.protocols.domains import Domain
from posjax.protocols.terms import constant, largest, smallest
from posjax.types import Array

Expression: TypeAlias = "str | Linear | Extreme"  # A string is a variable.


@dataclasses.dataclass(frozen=True)
class Linear:
    terms: tuple[tuple[Fraction, Expression], ...]
    constant: Fraction = Fraction(0)

    def __str__(self) -> str:
        signs = {Fraction(1): "", Fraction(-1): "-"}
        parts = [signs.get(factor, f"{factor} * ") + str(term) for factor, term in self.terms]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


@dataclasses.dataclass(frozen=True)
class Extreme:
    pick: Literal["min", "max"]
    first: Expression
    second: Expression

    def __str__(self) -> str:
        return f"{self.pick}({self.first}, {self.second})"


def linear(*terms: tuple[Fraction, Expression], constant: Fraction = Fraction(0)) -> Expression:
    """Builds a linear combination from pairs (coefficient, expression), plus a constant.

    A single term with coefficient 1 and no constant is returned as it is, so that evaluating it
    involves no arithmetic that could round.
    """
    terms = tuple(term for term in terms if term[0])
    is_alone = len(terms) == 1 and terms[0][0] == 1 and not constant
    return terms[0][1] if is_alone else Linear(terms, constant)


def value_of(expression: Expression, variables: Mapping[str, Array], domain: Domain) -> Array:
    if isinstance(expression, str):
        return variables[expression]
    if isinstance(expression, Extreme):
        operands = expression.first, expression.second
        pick = domain.min if expression.pick == "min" else domain.max
        return pick(*(value_of(operand, variables, domain) for operand in operands))
    # Write a constant as 0 times some variable, to give it the variables' shape and type.
    terms = expression.terms or ((Fraction(0), next(iter(variables))),)
    first, *rest = (value_of(term, variables, domain) * domain.number(f) for f, term in terms)
    total = sum(rest, first)
    return total + domain.number(expression.constant) if expression.constant else total


def jax_function(
    name: str, expression: Expression, variables: Sequence[str] | Mapping[str, str]
) -> str:
    """Returns the source of a JAX function that evaluates `expression` elementwise.

    The function's arguments are the `variables`. If `variables` is a mapping, it gives the argument
    name to use for each variable.
    """
    arguments = list(variables.values() if isinstance(variables, Mapping) else variables)
    simplifier = Simplifier()
    terms = [simplifier.variable() for _ in arguments]
    on_terms = Domain(constant, smallest, largest)
    value = value_of(expression, dict(zip(variables, terms, strict=True)), on_terms)
    known = dict(zip(arguments, terms, strict=True))
    lines = assignments({"result": simplifier.simplified([value])[0]}, known, like=arguments[0])
    body = [line.replace("result =", "return") for line in lines]
    return function_text(f"{name}({', '.join(arguments)})", *body)
