"""The text of a module that runs a scan, and imports only JAX.

A family supplies a few small functions. The code around them, which handles batches, padding and
the direction of reading, is the same for all, and each module gets only the lines that it needs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from posjax.algorithms.symbolic.writing import function_text, indented, module_text
from posjax.tasks.lists.prefixes import ALL, SUFFIX

# Why a parallel form is not the default.
GROWS = "long products of its maps may grow, and lose precision"
COSTS_MUCH = "a merge takes far more work than a step"


class Definitions(NamedTuple):
    """Functions on arrays of any one shape. A state is a tuple of such arrays.

    Attributes:
        loop: defines `start(shape, dtype)`, `step(state, x)` and `output(state)`.
        maps: defines `element(x, like)`, `merge(earlier, later)` and `apply(maps, state)`, or is
            empty if there is no parallel form.
        why_sequential: why the parallel form is never the default, if that is so.
        first_differs: whether the maps do not hold for the first item of a list.
        marks_unknown: whether `step` and `element` themselves deal with an unknown symbol.
        gives_scores: whether `output` gives a score for each class, and not the class.
        has_alphabet: whether the input is numbers, and `loop` defines `symbols_of(x)` for them.
    """

    loop: Sequence[str]
    maps: Sequence[str] = ()
    why_sequential: str = ""
    first_differs: bool = False
    marks_unknown: bool = False
    gives_scores: bool = False
    has_alphabet: bool = False


class Layout(NamedTuple):
    """What a scan reads and gives. `num_outputs` counts the numbers of `output`."""

    over: str
    per_example: bool
    gives_classes: bool
    num_symbols: int | None
    in_features: int | None
    num_outputs: int


_SEQUENTIAL = """
def in_sequence(state, items, is_real):
    def advance(state, item):
        x, is_real = item
        following = step(state, x)
        if is_real is not None:
            following = tuple(jnp.where(is_real, *pair) for pair in zip(following, state))
        return following, output(following)

    return jax.lax.scan(advance, state, (items, is_real))
"""
_BACKWARDS = '''
def backwards(array, is_real):
    """Reverses each list along the first axis. Its padding stays at the end."""
    if is_real is None:
        return array[::-1]
    position = jax.lax.broadcasted_iota(jnp.int32, is_real.shape, 0)
    order = jnp.where(is_real, is_real.sum(0, keepdims=True) - 1 - position, position)
    return jnp.take_along_axis(array, jnp.expand_dims(order, range(order.ndim, array.ndim)), 0)
'''
_RUN = """
def run(x, lengths=None, parallel=None):
    return scan(x, None, parallel, lengths)[0]
"""


def scan_source(definitions: Definitions, layout: Layout) -> str:
    parts = [*definitions.loop, *definitions.maps, _SEQUENTIAL]
    if definitions.maps:
        parts.append(_in_parallel(definitions, layout))
    if layout.over == SUFFIX:
        parts.append(_BACKWARDS)
    parts += [_scan(definitions, layout), _RUN]
    return module_text(_docstring(definitions, layout), parts)


def _docstring(definitions: Definitions, layout: Layout) -> str:
    items = f"vectors [..., n, {layout.in_features}]" if layout.in_features else "numbers [..., n]"
    notes = []
    mark = "-1" if layout.gives_classes else "NaN"
    if definitions.has_alphabet:
        items = "lists of the items in ALPHABET"
        notes.append(f"Any other item gives {mark} from there on.")
    elif layout.num_symbols:
        items = "symbols [..., n]"
        notes.append(f"A symbol outside 0 to {layout.num_symbols - 1} gives {mark} from there on.")
    if layout.over == SUFFIX:
        notes.append("It reads a list from its end, so the pieces of a stream go in last to first.")
    answers = "one answer for each list" if layout.per_example else "an answer for each item"
    return " ".join(
        [
            f"`run(x)` maps {items} to {answers}.",
            "`scan` also takes and returns the state, to go on with the same lists.",
            "`lengths` are those of a padded batch, and `parallel` picks the form.",
            *notes,
        ]
    )


def _in_parallel(definitions: Definitions, layout: Layout) -> str:
    shape = "items.shape[:-1]" if layout.in_features else "items.shape"
    known = "first" if definitions.first_differs else "state"
    body = [
        f"before = tuple(jnp.broadcast_to(register, {shape}) for register in {known})",
        "states = apply(jax.lax.associative_scan(merge, element(items, before[0])), before)",
    ]
    if definitions.first_differs:
        body = [
            "first, items = step(state, items[0]), items[1:]",
            *body,
            "states = tuple(jnp.concatenate([a[None], b]) for a, b in zip(first, states))",
        ]
    return function_text(
        "in_parallel(state, items, is_real)",
        *body,
        "if is_real is None:",
        "    return tuple(register[-1] for register in states), output(states)",
        "last = is_real.sum(0, keepdims=True) - 1",
        "ends = (jnp.take_along_axis(register, last, 0)[0] for register in states)",
        "return tuple(jnp.where(is_real[0], *pair) for pair in zip(ends, state)), output(states)",
    )


def _scan(definitions: Definitions, layout: Layout) -> str:
    function = function_text(
        "scan(x, state=None, parallel=None, lengths=None)",
        *_reading(definitions, layout),
        *_choice_of_form(definitions),
        *_answering(definitions, layout),
    )
    return f'@jax.jit(static_argnames="parallel")\n{function}'


def _reading(definitions: Definitions, layout: Layout) -> list[str]:
    """Sets `items` [n, ...], their `shape` without any features, `is_real` and `state`."""
    dtype = "jnp.float32" if layout.num_symbols else "items.dtype"
    lines = ["x = jnp.asarray(x)"]
    if definitions.has_alphabet:
        lines.append("x = symbols_of(x)")
    elif layout.num_symbols:
        lines.append("x = jnp.where(x == x.astype(jnp.int32), x.astype(jnp.int32), -1)")
    else:
        lines.append("x = x.astype(jnp.result_type(x, float))")
    if layout.in_features:
        lines += [
            f"if x.shape[-1] != {layout.in_features}:",
            f'    raise ValueError(f"an item has {layout.in_features} numbers, got {{x.shape}}")',
            "items, is_real = jnp.moveaxis(x, -2, 0), None",
        ]
    else:
        lines.append("items, is_real = jnp.moveaxis(x, -1, 0), None")
    return [
        *lines,
        f"shape = items.shape{'[:-1]' if layout.in_features else ''}",
        "position = jax.lax.broadcasted_iota(jnp.int32, shape, 0)",
        "if lengths is not None:",
        "    is_real = position < jnp.broadcast_to(jnp.asarray(lengths), shape)",
        f"    items = jnp.where(is_real{_for_last_axis(layout.in_features)}, items, 0)",
        *(["items = backwards(items, is_real)"] if layout.over == SUFFIX else []),
        f"before = start(shape[1:], {dtype}) if state is None else state",
    ]


def _choice_of_form(definitions: Definitions) -> list[str]:
    arguments = "before, items, is_real"
    if not definitions.maps:
        return [
            "if parallel:",
            '    raise ValueError("this algorithm has no parallel form")',
            f"state, answers = in_sequence({arguments})",
        ]
    as_asked = f"state, answers = (in_parallel if parallel else in_sequence)({arguments})"
    if definitions.why_sequential:
        return [
            f"# The parallel form is never the default: {definitions.why_sequential}.",
            as_asked,
        ]
    return [
        "if parallel is None and not jax.export.is_symbolic_dim(shape[0]):",
        '    forms = {"cpu": in_sequence, "default": in_parallel}',
        f"    state, answers = jax.lax.platform_dependent({arguments}, **forms)",
        "else:",
        *indented([as_asked]),
    ]


def _answering(definitions: Definitions, layout: Layout) -> list[str]:
    last_axis = _for_last_axis(layout.num_outputs > 1)
    is_one_answer = layout.per_example or layout.over == ALL
    lines = ["answers = output(state)"] if is_one_answer else []
    if layout.num_symbols and not definitions.marks_unknown:
        spoiled = "spoiled[-1]" if is_one_answer else "spoiled"
        lines += [
            f"is_known = (items >= 0) & (items < {layout.num_symbols})",
            "is_known &= ~jnp.isnan(before[0])[None]",
            "spoiled = position >= jnp.where(is_known, position[-1:] + 1, position).min(0)[None]",
            "state = tuple(jnp.where(spoiled[-1], jnp.nan, register) for register in state)",
            f"answers = jnp.where({spoiled}{last_axis}, jnp.nan, answers)",
        ]
    if layout.gives_classes and definitions.gives_scores:
        lines.append("answers = jnp.where(jnp.isnan(answers).any(-1), -1, answers.argmax(-1))")
        last_axis = ""
    elif layout.gives_classes and not definitions.marks_unknown:
        lines.append("answers = jnp.where(jnp.isnan(answers), -1, answers).astype(jnp.int32)")
    if layout.per_example:
        return [*lines, "return answers, state"]
    if layout.over == ALL:
        lines.append("answers = jnp.broadcast_to(answers, (shape[0], *answers.shape))")
    if layout.over == SUFFIX:
        lines.append("answers = backwards(answers, is_real)")
    return [
        *lines,
        "if lengths is not None:",
        f"    answers = jnp.where(is_real{last_axis}, answers, 0)",
        f"return jnp.moveaxis(answers, 0, {-2 if last_axis else -1}), state",
    ]


def _for_last_axis(has_one: object) -> str:
    return "[..., None]" if has_one else ""
