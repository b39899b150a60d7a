"""Rewrites terms that may be infinite as terms on real numbers, since Z3 has no infinities."""

from collections.abc import Sequence
from typing import NamedTuple

from posjax.algorithms.symbolic.simplifying import (
    EITHER,
    Simplifier,
    is_constant,
    subterms,
    tested_for_infinity,
)
from posjax.errors import InputError
from posjax.protocols.terms import VARIABLE, Term


class Flagged(NamedTuple):
    """A number that may be infinite, represented by a finite value and a flag.

    `is_finite` is 1 or 0. Where it is 0, the number is infinite and `value` is arbitrary.
    """

    value: Term
    is_finite: Term


def flagged(
    simplifier: Simplifier,
    terms: Sequence[Term],
    variables: Sequence[Term],
    flags: Sequence[Term],
) -> list[Flagged]:
    """Rewrites simplified terms as `Flagged` pairs, which contain no infinities.

    `variables` are the variables that may be infinite. `flags` has a term for each of them, which
    is 1 where the variable is finite.
    """
    zero, one = simplifier.constant(0), simplifier.constant(1)
    known = {id(each): Flagged(each, flag) for each, flag in zip(variables, flags, strict=True)}
    for term in subterms(terms):
        if is_constant(term):
            is_infinite = simplifier.infinity_of(term)
            known[id(term)] = Flagged(zero, zero) if is_infinite else Flagged(term, one)
        elif term.operation == VARIABLE:
            known.setdefault(id(term), Flagged(term, one))
        else:
            operands = [known[id(operand)] for operand in term.operands]
            known[id(term)] = _rewritten(simplifier, term, operands)
    return [known[id(term)] for term in terms]


def _rewritten(simplifier: Simplifier, term: Term, operands: list[Flagged]) -> Flagged:
    build, operation = simplifier.build, term.operation
    values, flags = zip(*operands, strict=True)
    signs = [simplifier.infinity_of(operand) for operand in term.operands]

    def where(flag: Term, then: Term, otherwise: Term) -> Term:
        return build("if_less", 0, flag, then, otherwise)

    if simplifier.infinity_of(term) == EITHER:
        raise InputError("a number in this loop may be inf as well as -inf")
    if not any(signs):
        return Flagged(build(operation, *values, table=term.value), simplifier.constant(1))
    if operation == "if_less" and not any(signs[:2]):
        return Flagged(build(operation, *values), build(operation, *values[:2], *flags[2:]))
    if operation == "if_less" and (tested := tested_for_infinity(term)) is not None:
        flag = flags[0] if tested is term.operands[0] else flags[1]
        is_finite = simplifier.constant(1)
        if simplifier.infinity_of(term):
            is_finite = where(flag, *flags[2:])
        return Flagged(where(flag, *values[2:]), is_finite)
    if operation in ("max", "min") and (1 if operation == "max" else -1) not in signs:
        value = where(flags[1], where(flags[0], build(operation, *values), values[1]), values[0])
        is_finite = build("max", *flags) if all(signs) else simplifier.constant(1)
        return Flagged(value, is_finite)
    if operation in ("max", "min") and signs[0] == -signs[1]:
        raise InputError(f"the {operation} in this loop may compare inf with -inf")
    is_scaled = operation in ("multiply", "divide") and is_constant(term.operands[1])
    if is_scaled or operation in ("add", "max", "min"):
        return Flagged(build(operation, *values), build("min", *flags))
    raise InputError(f"the operation {operation!r} of this loop may be given an infinite number")
