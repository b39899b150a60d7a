"""Writing terms as lines of code, in plain Python or on JAX arrays."""

import collections
import graphlib
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from posjax.algorithms.symbolic.simplifying import is_constant, subterms
from posjax.protocols.domains import FUNCTIONS
from posjax.protocols.terms import VARIABLE, Term

# Operator precedences. An operand of lower precedence than required gets brackets.
_CHOICE, _SUM, _PRODUCT, _ATOM = range(4)
_Text = tuple[str, int]

# The longest line in a generated function's body, not counting its indent.
_WIDTH = 96
# A subterm that is used more than once gets its own variable if it has more operations than this.
_MOST_REPEATED = 2

# Every generated module starts with this text, which distinguishes it from a user's own file.
MODULE_OPENING = '"""A learned algorithm.'

# The helper functions that generated JAX code may call, besides those of `jnp`.
_HELPERS = {
    "divide": '''
def divide(a, b):
    """A quotient by 0 is 0, and so is its gradient."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
''',
    "square_root": '''
def square_root(x):
    """Its gradient at 0 is 0, as an infinite one would spoil those of all other items."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
''',
    "look_up": """
def look_up(table, index, like):
    return jnp.array(table, like.dtype).take(index.astype(jnp.int32), mode="clip")
""",
}


def assignments(
    targets: Mapping[str, Term], variables: Mapping[str, Term], like: str | None = None
) -> list[str]:
    """Returns lines of code that have the effect of assigning all the targets simultaneously.

    Every right-hand side sees the values that the variables had before any of the assignments.

    Args:
        targets: maps each name that is to be assigned to the simplified term for its new value. A
            target may have the same name as one of the `variables`, which it then overwrites.
        variables: maps source text, such as `a` or `x[0]`, to the variable that it stands for.
        like: for JAX code, the name of an array whose shape and dtype every target must have. If it
            is None, the lines are plain Python.
    """
    targets = {name: term for name, term in targets.items() if variables.get(name) is not term}
    old_names = {id(variable): name for name, variable in variables.items()}
    try:
        lines = _one_by_one(targets, old_names, like)
    except graphlib.CycleError:
        shared = _shared(list(targets.values()), named=[])
        writer = _Writer(old_names | {id(term): name for name, term in shared.items()}, like)
        lines = [(name, writer.definition(term)) for name, term in shared.items()]
        lines.append((", ".join(targets), ", ".join(map(writer.value, targets.values()))))
    return [line for name, text in lines for line in wrapped(f"{name} = ", text)]


def expression(term: Term, variables: Mapping[str, Term], like: str | None = None) -> str:
    """Returns a term as a single expression, with no temporary variables.

    The arguments `variables` and `like` are as for `assignments`. Unlike there, a constant term is
    written as a plain number, and is not broadcast to the shape of the array `like`.
    """
    return _Writer({id(variable): name for name, variable in variables.items()}, like).operand(term)


def wrapped(head: str, text: str) -> list[str]:
    """Returns `head + text` as lines of code.

    If the result is too long for one line, `text` is put in brackets and wrapped.
    """
    if len(head + text) <= _WIDTH:
        return [head + text]
    body = textwrap.wrap(text, _WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return [f"{head}(", *indented(body), ")"]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def function_text(signature: str, *body: str) -> str:
    return "\n".join([f"def {signature}:", *indented(body)])


def module_text(docstring: str, definitions: Sequence[str]) -> str:
    """Joins definitions into a module that imports only JAX, with the helpers that they call."""
    helpers = [text for name, text in _HELPERS.items() if any(f"{name}(" in d for d in definitions)]
    paragraphs = "\n\n".join(textwrap.fill(part, _WIDTH) for part in docstring.split("\n\n"))
    head = f'{MODULE_OPENING}\n\n{paragraphs}\n"""\n\nimport jax\nimport jax.numpy as jnp'
    return "\n\n\n".join(part.strip() for part in (head, *helpers, *definitions)) + "\n"


def tuple_text(names: Iterable[str]) -> str:
    first, *rest = names
    return ", ".join([first, *rest]) if rest else f"({first},)"


def number_text(value: Any, is_jax: bool = True) -> str:
    if abs(value) == math.inf:
        return f"{'-' if value < 0 else ''}{'jnp.' if is_jax else ''}inf"
    # Write a large integer as a float, or JAX would treat it as an int32 and overflow.
    if value % 1 == 0:
        return repr(float(value)) if is_jax and abs(value) >= 2**31 else str(int(value))
    decimal = repr(float(value))
    if isinstance(value, float) or (is_jax and Fraction(decimal) == value):
        return decimal
    return f"{value.numerator} / {value.denominator}" if is_jax else str(value)


def _one_by_one(
    targets: Mapping[str, Term], old_names: dict[int, str], like: str | None
) -> list[tuple[str, str]]:
    """Orders the assignments so that none overwrites a variable that a later one still reads."""
    results = list(targets.values())
    wanted = {**targets, **_shared(results, named=results)}
    new_names = {id(term): name for name, term in wanted.items() if term.operands}
    writer = _Writer(old_names | new_names, like)
    order = graphlib.TopologicalSorter[str](dict.fromkeys(wanted, ()))
    texts = {}
    for name, term in wanted.items():
        is_defined_here = new_names.get(id(term)) == name
        texts[name] = writer.definition(term) if is_defined_here else writer.value(term)
        for part in subterms(term.operands if is_defined_here else [term], wanted.values()):
            if id(part) in new_names:
                order.add(name, new_names[id(part)])
            elif old_names.get(id(part), name) != name and old_names[id(part)] in wanted:
                order.add(old_names[id(part)], name)
    return [(name, texts[name]) for name in order.static_order()]


def _shared(results: Sequence[Term], named: Sequence[Term]) -> dict[str, Term]:
    """Assigns temporary names (t1, t2, ...) to the repeated subterms that are too large to inline.

    The terms in `named` already have names, and are skipped.
    """
    parts = subterms(results)
    uses = collections.Counter(id(each) for part in parts for each in part.operands)
    uses.update(map(id, results))
    sizes, shared = dict.fromkeys(map(id, named), 0), dict[str, Term]()
    for part in parts:
        size = bool(part.operands) + sum(sizes[id(operand)] for operand in part.operands)
        if id(part) not in sizes and uses[id(part)] > 1 and size > _MOST_REPEATED:
            shared[f"t{len(shared) + 1}"], size = part, 0
        sizes.setdefault(id(part), size)
    return shared


def _is_equality(term: Term) -> bool:
    a, b, unequal, inner = term.operands
    mirrored = zip(inner.operands, (b, a, unequal), strict=False)
    return inner.operation == "if_less" and all(ours is theirs for ours, theirs in mirrored)


def _negation_of(term: Term) -> Term | None:
    is_negated = term.operation == "multiply" and is_constant(term.operands[1], -1)
    return term.operands[0] if is_negated else None


class _Writer:
    """Writes terms as expressions. A term that has a name is written as that name."""

    def __init__(self, names: Mapping[int, str], like: str | None) -> None:
        self._names, self._like = names, like

    def value(self, term: Term) -> str:
        return self._names[id(term)] if id(term) in self._names else self.definition(term)

    def definition(self, term: Term) -> str:
        text = self._spelled_out(term)[0]
        if self._like is None or self._has_a_type(term):
            return text
        return f"jnp.full_like({self._like}, {text})"

    def _has_a_type(self, term: Term) -> bool:
        """Returns whether a term's JAX code has a definite dtype.

        A constant does not, and neither does a `jnp.where` between constants.
        """
        if term.operation in (VARIABLE, "look_up"):
            return True
        operands = reversed(term.operands[-2:])
        return any(id(each) in self._names or self._has_a_type(each) for each in operands)

    def operand(self, term: Term, binding: int = _CHOICE) -> str:
        if id(term) in self._names:
            return self._names[id(term)]
        text, its_binding = self._spelled_out(term)
        return text if its_binding >= binding else f"({text})"

    def _spelled_out(self, term: Term) -> _Text:
        if is_constant(term):
            text = number_text(term.value, is_jax=self._like is not None)
            return text, _PRODUCT if "/" in text else _ATOM
        if term.operation in ("max", "min"):
            return self._extreme(term), _ATOM
        if term.operation in FUNCTIONS:
            return self._function(term)
        return getattr(self, f"_{term.operation}")(term)

    def _add(self, term: Term) -> _Text:
        # Use a loop, since a long sum is nested too deeply for recursion.
        chain = [term]
        while (left := chain[-1].operands[0]).operation == "add" and id(left) not in self._names:
            chain.append(left)
        text = self.operand(left, _SUM)
        for link in reversed(chain):
            right = self.operand(link.operands[1], _PRODUCT)
            text += f" - {right[1:]}" if right.startswith("-") else f" + {right}"
        return text, _SUM

    def _multiply(self, term: Term) -> _Text:
        a, b = term.operands
        if _negation_of(term) is not None:
            return f"-{self.operand(a, _ATOM)}", _PRODUCT
        a, b = (b, a) if is_constant(b) else (a, b)
        return f"{self.operand(a, _PRODUCT)} * {self.operand(b, _ATOM)}", _PRODUCT

    def _divide(self, term: Term) -> _Text:
        a, b = term.operands
        quotient = f"{self.operand(a, _PRODUCT)} / {self.operand(b, _ATOM)}"
        if is_constant(b):
            return quotient, _PRODUCT
        if self._like is None:
            return f"{quotient} if {self.operand(b, _SUM)} else 0", _CHOICE
        return f"divide({self.operand(a)}, {self.operand(b)})", _ATOM

    def _function(self, term: Term) -> _Text:
        if term.operation == "reciprocal":
            return f"1 / {self.operand(term.operands[0], _ATOM)}", _PRODUCT
        name = term.operation
        if self._like is not None:
            name = "square_root" if name == "sqrt" else f"jnp.{name}"
        return f"{name}({self.operand(term.operands[0])})", _ATOM

    def _floor(self, term: Term) -> _Text:
        if self._like is None:
            return f"{self.operand(term.operands[0], _PRODUCT)} // 1", _SUM
        return f"jnp.floor({self.operand(term.operands[0])})", _ATOM

    def _extreme(self, term: Term) -> str:
        a, b = term.operands
        if term.operation == "max" and _negation_of(b) is a:
            return f"abs({self.operand(a)})"
        first, second = self.operand(a), self.operand(b)
        if self._like is not None:
            return f"jnp.{term.operation}imum({first}, {second})"
        head = f"{term.operation}("
        first, second = (
            text[len(head) : -1] if each.operation == term.operation and text[:4] == head else text
            for each, text in ((a, first), (b, second))
        )
        return f"{head}{first}, {second})"

    def _if_less(self, term: Term) -> _Text:
        a, b, then, otherwise = term.operands
        relation = "<"
        if _is_equality(term) and id(otherwise) not in self._names:
            relation, then, otherwise = "==", otherwise.operands[3], then
        elif is_constant(a):
            relation, a, b = ">", b, a
        test = f"{self.operand(a, _SUM)} {relation} {self.operand(b, _SUM)}"
        if self._like is None:
            return f"{self.operand(then, _SUM)} if {test} else {self.operand(otherwise)}", _CHOICE
        return f"jnp.where({test}, {self.operand(then)}, {self.operand(otherwise)})", _ATOM

    def _look_up(self, term: Term) -> _Text:
        is_jax, index = self._like is not None, self.operand(term.operands[0])
        table = ", ".join(number_text(entry, is_jax) for entry in term.value.tolist())
        if is_jax:
            return f"look_up([{table}], {index}, {self._like})", _ATOM
        return f"[{table}][int({index})]", _ATOM
