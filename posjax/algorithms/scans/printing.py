"""Prints a recorded loop as readable Python pseudo-code."""

from collections.abc import Sequence
from typing import NamedTuple

from posjax.algorithms.algorithm import X
from posjax.algorithms.scans.loop import RecordedLoop
from posjax.algorithms.symbolic.writing import assignments, expression, indented, number_text
from posjax.protocols.terms import Term, constant


class PrintedLoop(NamedTuple):
    """The printed parts of a loop: the lines before it, its body, and its output expression.

    If `before` is empty, the state is not initialised ahead of the loop. The body then tests the
    index `at` to treat the first item separately.
    """

    before: list[str]
    body: list[str]
    output: str


def printed_loop(recorded: RecordedLoop, gives_classes: bool) -> PrintedLoop:
    registers = dict(zip(recorded.names, recorded.state, strict=True))
    output = ", ".join(expression(term, registers) for term in recorded.outputs)
    if gives_classes and len(recorded.outputs) > 1:
        output = f"argmax([{output}])"
    body = _branches(recorded, recorded.steps)
    if recorded.start is None:
        first = _branches(recorded, recorded.firsts)
        return PrintedLoop([], ["if at == 0:", *indented(first), "else:", *indented(body)], output)
    values = [number_text(constant(value).value, is_jax=False) for value in recorded.start]
    if len(set(values)) == 1:
        return PrintedLoop([" = ".join([*recorded.names, values[0]])], body, output)
    return PrintedLoop([f"{', '.join(recorded.names)} = {', '.join(values)}"], body, output)


def _branches(recorded: RecordedLoop, cases: Sequence[list[Term]]) -> list[str]:
    """Writes an `if` branch for each group of symbols that have the same step."""
    known = dict(zip(recorded.names, recorded.state, strict=True)) | recorded.item_names()
    symbols: dict[tuple[str, ...], list[int]] = {}
    for symbol, terms in enumerate(cases):
        updates = assignments(dict(zip(recorded.names, terms, strict=True)), known)
        symbols.setdefault(tuple(updates) or ("pass",), []).append(symbol)
    if len(symbols) == 1:
        return list(*symbols)
    lines: list[str] = []
    for branch, (symbol, *more) in symbols.items():
        test = f"in {symbol, *more}" if more else f"== {symbol}"
        lines += [f"{'elif' if lines else 'if'} {X} {test}:", *indented(branch)]
    return lines
