"""Operations on *rules*, the expressions that compute a table's cell from its operands.

A rule is an `Expression` made of sums, minima and maxima, whose variables may be infinite. The same
rule can be printed as pseudo-code, written as JAX code, evaluated on Z3 terms or on a protocol's
variables, and stored as JSON.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from fractions import Fraction
from typing import Any

from posjax.algorithms.symbolic.expressions import Expression, Extreme, Linear, linear
from posjax.protocols.domains import Domain
from posjax.tasks.lists.item_limits import ItemLimits

# A rule writes infinity as a variable of this name, because a `Linear` has only finite constants.
INFINITY = "inf"


def constant_rule(value: float | Fraction) -> Expression:
    if math.isinf(value):
        return linear((Fraction(1 if value > 0 else -1), INFINITY))
    return linear(constant=Fraction(value))


def is_unbounded(value: object) -> bool:
    """Whether `value` is an infinite or NaN float, which neither Z3 nor a protocol can hold."""
    return isinstance(value, float) and not math.isfinite(value)


def evaluate(rule: Expression, variables: Mapping[str, Any], domain: Domain) -> Any:
    """Evaluates a rule with the arithmetic of `domain`.

    An infinite variable must be given as a Python float. This function handles infinities itself,
    so the domain never has to represent infinity.
    """
    if isinstance(rule, str):
        return math.inf if rule == INFINITY else variables[rule]
    if isinstance(rule, Extreme):
        first, second = (evaluate(each, variables, domain) for each in (rule.first, rule.second))
        return extreme(rule.pick, first, second, domain)
    terms = [(factor, evaluate(term, variables, domain)) for factor, term in rule.terms]
    if unbounded := [float(factor) * value for factor, value in terms if is_unbounded(value)]:
        return sum(unbounded)
    parts = [value if factor == 1 else value * domain.number(factor) for factor, value in terms]
    if rule.constant or not parts:
        parts.append(domain.number(rule.constant))
    return sum(parts[1:], parts[0])


def extreme(pick: str, first: Any, second: Any, domain: Domain) -> Any:
    """Returns the minimum or the maximum of two values, either of which may be infinite."""
    loser = math.inf if pick == "min" else -math.inf
    if not (is_unbounded(first) or is_unbounded(second)):
        return (domain.min if pick == "min" else domain.max)(first, second)
    if any(is_unbounded(value) and math.isnan(value) for value in (first, second)):
        return math.nan
    if is_unbounded(first) and first == loser:
        return second
    return first if is_unbounded(second) and second == loser else -loser


def operands_of(rule: Extreme) -> list[Expression]:
    """Returns the operands of nested minima or maxima: [a, b, c] for min(min(a, b), c)."""
    operands = []
    for operand in (rule.first, rule.second):
        is_nested = isinstance(operand, Extreme) and operand.pick == rule.pick
        operands += operands_of(operand) if is_nested else [operand]  # type: ignore[arg-type]
    return operands


def parts_in(rule: Expression) -> Iterator[Expression]:
    """Yields the rule and all its subexpressions.

    Nested minima such as min(min(a, b), c) count as one expression with three operands, and so do
    nested maxima.
    """
    yield rule
    if not isinstance(rule, str):
        inner = operands_of(rule) if isinstance(rule, Extreme) else (term for _, term in rule.terms)
        for part in inner:
            yield from parts_in(part)


def variables_in(*rules: Expression) -> set[str]:
    return {part for rule in rules for part in parts_in(rule) if isinstance(part, str)} - {INFINITY}


def without(rule: Expression, missing: Collection[str]) -> "Expression | None":
    """Drops each operand of a min or max that reads a `missing` variable.

    It returns None if nothing is left of the rule.
    """
    if not isinstance(rule, Extreme):
        return rule if variables_in(rule).isdisjoint(missing) else None
    first, second = without(rule.first, missing), without(rule.second, missing)
    if first is None or second is None:
        return second if first is None else first
    return Extreme(rule.pick, first, second)


def as_pseudocode(rule: Expression, names: Mapping[str, str]) -> str:
    return _written(rule, names, lambda pick, texts: f"{pick}({', '.join(texts)})")


def as_jax(rule: Expression, names: Mapping[str, str]) -> str:
    def nested(pick: str, texts: list[str]) -> str:
        *others, last = texts
        return f"jnp.{pick}imum({nested(pick, others)}, {last})" if others else last

    return _written(rule, {INFINITY: "jnp.inf", **names}, nested)


def number_test(limits: ItemLimits | None) -> str:
    """Returns the source of a JAX expression that tests whether x is finite and within `limits`."""
    return " & ".join(["jnp.isfinite(x)", *(limits.tests_in_jax(["x"]) if limits else ())])


def number_text(number: float | Fraction) -> str:
    """Formats a number as a decimal if that is exact, such as 0.25, and otherwise as 1/3."""
    text = str(float(number)).removesuffix(".0")
    return text if math.isinf(number) or Fraction(text) == number else str(number)


def _written(
    rule: Expression, names: Mapping[str, str], call: Callable[[str, list[str]], str]
) -> str:
    if isinstance(rule, str):
        return names.get(rule, rule)
    if isinstance(rule, Extreme):
        return call(rule.pick, [_written(operand, names, call) for operand in operands_of(rule)])
    parts = []
    for factor, term in rule.terms:
        text = _written(term, names, call)
        text = f"({text})" if isinstance(term, Linear) else text
        parts.append({1: "", -1: "-"}.get(factor, f"{number_text(factor)} * ") + text)  # type: ignore[call-overload]
    if rule.constant or not parts:
        parts.append(number_text(rule.constant))
    return " + ".join(parts).replace("+ -", "- ")


def encoded(rule: Expression, weights: list[Fraction]) -> Any:
    """Returns the rule's structure as JSON, and appends its numbers to `weights`."""
    if isinstance(rule, str):
        return rule
    if isinstance(rule, Extreme):
        return [rule.pick, encoded(rule.first, weights), encoded(rule.second, weights)]
    weights.extend([rule.constant, *(factor for factor, _ in rule.terms)])
    return ["sum", *(encoded(term, weights) for _, term in rule.terms)]


def decoded(structure: Any, weights: Iterator[Fraction], known: set[str]) -> Expression:
    """Rebuilds a rule from the result of `encoded`, taking its numbers from `weights`.

    Variable names end up in generated code that is executed, so a name that is not in `known`
    raises ValueError.
    """
    if isinstance(structure, str):
        if structure != INFINITY and structure not in known:
            raise ValueError(f"it has an unknown variable, {structure!r}")
        return structure
    operation, *operands = structure
    if operation != "sum":
        first, second = (decoded(operand, weights, known) for operand in operands)
        return Extreme("min" if operation == "min" else "max", first, second)
    constant, *factors = (next(weights) for _ in structure)
    terms = [decoded(operand, weights, known) for operand in operands]
    return linear(*zip(factors, terms, strict=True), constant=constant)
