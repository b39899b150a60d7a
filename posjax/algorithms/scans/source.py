"""Generates the source of a standalone module that runs a scan and imports only JAX.

A family supplies a few small functions, as `Definitions`. The code around them handles batches,
padding and the direction of reading, and is shared by all families. Each generated module contains
only the parts of that code that it needs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from posjax.algorithms.symbolic.writing import function_text, indented, module_text
from posjax.tasks.lists.item_limits import ItemLimits
from posjax.tasks.lists.prefixes import ALL, SUFFIX

# Why a parallel form is not the default.
GROWS = "long products of its maps may grow, and lose precision"
COSTS_MUCH = "a merge takes far more work than a step"


class Definitions(NamedTuple):
    """The source of the functions that a family supplies for a scan, and facts about them.

    The functions work elementwise on arrays of a common shape. A state is a tuple of such arrays,
    one for each register.

    Attributes:
        loop: defines `start(shape, dtype)`, `step(state, x)` and `output(state)`.
        maps: defines `element(x, like)`, `merge(earlier, later)` and `apply(maps, state)`, or is
            empty if there is no parallel form.
        memory: if not 0, the state depends only on the last `memory` items. The parallel form then
            needs no maps.
        why_sequential: the reason why the parallel form is never used by default. It is "" if the
            parallel form can be the default.
        has_gain: whether `maps` also defines `gain(x)`, a bound on how much an item scales the
            state. The parallel form is then the default only if every item in the batch has a gain
            of at most 1.
        first_differs: whether the first item of a list needs special handling. If so, the parallel
            form processes that item with `step`, and uses maps only for the later items.
        marks_unknown: whether `step` and `element` handle an out-of-range symbol themselves, so
            that the surrounding code need not check for one.
        gives_scores: whether `output` gives a score for each class, rather than a class index.
        has_alphabet: whether the items are numbers from a finite set. If so, `loop` also defines
            `symbols_of(x)`, which converts those numbers to symbols.
    """

    loop: Sequence[str]
    maps: Sequence[str] = ()
    memory: int = 0
    why_sequential: str = ""
    has_gain: bool = False
    first_differs: bool = False
    marks_unknown: bool = False
    gives_scores: bool = False
    has_alphabet: bool = False

    @property
    def has_parallel_form(self) -> bool:
        return bool(self.maps or self.memory)


class Layout(NamedTuple):
    """A scan's inputs and outputs. Each field is the `Scan` attribute of the same name."""

    over: str
    per_example: bool
    gives_classes: bool
    num_symbols: int | None
    in_features: int | None
    num_outputs: int
    limits: ItemLimits | None


_SEQUENTIAL = """
def in_sequence(state, items, is_real):
    def advance(state, item):
        x, is_real = item
        following = step(state, x)
        if is_real is not None:
            following = tuple(jnp.where(is_real, *pair) for pair in zip(following, state))
        return following, output(following)

    axis = state[0].ndim
    steps = jax.tree.map(lambda array: jnp.moveaxis(array, axis, 0), (items, is_real))
    state, answers = jax.lax.scan(advance, state, steps{direction})
    return state, jnp.moveaxis(answers, 0, axis)
"""
_BACKWARDS = '''
def backwards(array, is_real, axis):
    """Reverses each list. Its padding stays at the end."""
    if is_real is None:
        return jnp.flip(array, axis)
    position = jax.lax.broadcasted_iota(jnp.int32, is_real.shape, axis)
    order = jnp.where(is_real, is_real.sum(axis, keepdims=True) - 1 - position, position)
    return jnp.take_along_axis(array, jnp.expand_dims(order, range(axis + 1, array.ndim)), axis)
'''
_UNLESS_GROWING = """
def in_parallel_unless_growing(state, items, is_real):
    is_stable = (gain(items) <= 1).all()
    return jax.lax.cond(is_stable, in_parallel, in_sequence, state, items, is_real)
"""
_RUN = """
def run(x, lengths=None, parallel=None):
    return scan(x, None, parallel, lengths)[0]
"""


def scan_source(definitions: Definitions, layout: Layout) -> str:
    direction = ", reverse=True" if layout.over == SUFFIX else ""
    parts = [*definitions.loop, *definitions.maps, _SEQUENTIAL.format(direction=direction)]
    if definitions.has_parallel_form:
        parts.append(_in_parallel(definitions, layout))
    if definitions.has_gain:
        parts.append(_UNLESS_GROWING)
    if definitions.has_parallel_form and layout.over == SUFFIX:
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
    elif layout.limits:
        notes.append(f"It takes only {layout.limits}. Any other item gives {mark} from there on.")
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
    features = ", :" if layout.in_features else ""
    shape = "items.shape[:-1]" if layout.in_features else "items.shape"
    known = "first" if definitions.first_differs else "state"
    body = [
        f"before = tuple(jnp.broadcast_to(register[..., None], {shape}) for register in {known})",
        "maps = jax.lax.associative_scan(merge, element(items, before[0]), axis=state[0].ndim)",
        "states = apply(maps, before)",
    ]
    if definitions.memory:
        body = [
            f"states = tuple(jnp.broadcast_to(register[..., None], {shape}) for register in state)",
            f"for _ in range({definitions.memory}):  # No state depends on more items than this.",
            "    pairs = zip(state, states)",
            "    before = [jnp.concatenate([a[..., None], b[..., :-1]], -1) for a, b in pairs]",
            "    states = step(before, items)",
        ]
    elif definitions.first_differs:
        body = [
            f"first, items = step(state, items[..., 0{features}]), items[..., 1:{features}]",
            *body,
            "states = tuple(jnp.concatenate([a[..., None], b], -1) for a, b in zip(first, states))",
        ]
    answers = "output(states)"
    if layout.over == SUFFIX:
        body.insert(0, "items = backwards(items, is_real, state[0].ndim)")
        answers = f"backwards({answers}, is_real, state[0].ndim)"
    return function_text(
        "in_parallel(state, items, is_real)",
        *body,
        f"answers = {answers}",
        "if is_real is None:",
        "    return tuple(register[..., -1] for register in states), answers",
        "last = is_real.sum(-1, keepdims=True) - 1",
        "ends = (jnp.take_along_axis(register, last, -1)[..., 0] for register in states)",
        "return tuple(jnp.where(is_real[..., 0], *pair) for pair in zip(ends, state)), answers",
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
    """Returns the opening lines of the generated `scan`, which prepare its input.

    They set `x`, `shape` (the shape of `x` without a feature axis), `position`, `is_real` (a mask
    that is False on padding) and `before` (the initial state).
    """
    dtype = "jnp.float32" if layout.num_symbols else "x.dtype"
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
        ]
    return [
        *lines,
        f"shape, is_real = x.shape{'[:-1]' if layout.in_features else ''}, None",
        "position = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)",
        "if lengths is not None:",
        "    is_real = position < jnp.broadcast_to(jnp.asarray(lengths)[..., None], shape)",
        f"    x = jnp.where(is_real{_for_last_axis(layout.in_features)}, x, 0)",
        f"before = start(shape[:-1], {dtype}) if state is None else state",
    ]


def _choice_of_form(definitions: Definitions) -> list[str]:
    arguments = "before, x, is_real"
    if not definitions.has_parallel_form:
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
    default = "in_parallel_unless_growing" if definitions.has_gain else "in_parallel"
    return [
        "if parallel is None and not jax.export.is_symbolic_dim(shape[-1]):",
        f'    forms = {{"cpu": in_sequence, "default": {default}}}',
        f"    state, answers = jax.lax.platform_dependent({arguments}, **forms)",
        "else:",
        *indented([as_asked]),
    ]


def _answering(definitions: Definitions, layout: Layout) -> list[str]:
    last_axis = _for_last_axis(layout.num_outputs > 1)
    is_one_answer = layout.per_example or layout.over == ALL
    lines = ["answers = output(state)"] if is_one_answer else []
    if is_taken := _test_of_items(definitions, layout):
        end, read_later = "spoiled[..., -1]", ">= jnp.where(is_known, shape[-1], position).min"
        if layout.over == SUFFIX:
            end, read_later = "spoiled[..., 0]", "<= jnp.where(is_known, -1, position).max"
        spoiled = end if is_one_answer else "spoiled"
        lines += [
            f"is_known = {is_taken} & ~jnp.isnan(before[0])[..., None]",
            f"spoiled = position {read_later}(-1, keepdims=True)",
            f"state = tuple(jnp.where({end}, jnp.nan, register) for register in state)",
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
        axis = -2 if last_axis else -1
        lines.append(f"answers = jnp.expand_dims(answers, {axis}).repeat(shape[-1], {axis})")
    return [
        *lines,
        "if lengths is not None:",
        f"    answers = jnp.where(is_real{last_axis}, answers, 0)",
        "return answers, state",
    ]


def _test_of_items(definitions: Definitions, layout: Layout) -> str | None:
    """Returns a JAX expression for the mask of valid items in `x`, or None if none is needed."""
    if layout.num_symbols:
        return None if definitions.marks_unknown else f"(x >= 0) & (x < {layout.num_symbols})"
    if layout.limits is None:
        return None
    features = [f"x[..., {at}]" for at in range(layout.in_features or 0)] or ["x"]
    test = " & ".join(layout.limits.tests_in_jax(features))
    return f"({test} | (False if is_real is None else ~is_real))"


def _for_last_axis(has_one: object) -> str:
    return "[..., None]" if has_one else ""
