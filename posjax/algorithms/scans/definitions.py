"""Generates the source of small JAX functions for a recorded loop and its parallel form."""

from collections.abc import Mapping, Sequence

from posjax.algorithms.scans.composition import Composition
from posjax.algorithms.scans.linearity import LinearStep
from posjax.algorithms.scans.loop import RecordedLoop
from posjax.algorithms.symbolic.writing import (
    assignments,
    expression,
    function_text,
    indented,
    number_text,
    tuple_text,
    wrapped,
)
from posjax.protocols.terms import Term

_STARTED = "started"
_MATRIX_PRODUCTS = [
    """
def merge(earlier, later):
    return jnp.matmul(later, earlier, precision="highest")
""",
    """
def apply(maps, state):
    column = jnp.stack([*state, jnp.ones_like(state[0])], -1)
    return jnp.unstack((maps * column[..., None, :]).sum(-1), axis=-1)[:-1]
""",
]


class LoopWriter:
    """Writes the source of a loop's JAX functions.

    If the loop treats the first item differently from the rest, the state gets an extra register,
    `started`, which is 0 before the first item and 1 after it.
    """

    def __init__(self, recorded: RecordedLoop) -> None:
        self._recorded, self._item = recorded, recorded.item_names("..., {}")
        self._registers = dict(zip(recorded.names, recorded.state, strict=True))
        self._has_flag = recorded.start is None
        self._names = [*recorded.names, *[_STARTED] * self._has_flag]
        self._like = self._names[0]

    def loop(self, step: Sequence[Term]) -> list[str]:
        """Returns the source of the functions `start`, `step` and `output`."""
        recorded, known = self._recorded, self._registers | self._item
        if self._has_flag:
            simplifier, firsts = recorded.simplifier, recorded.joined(recorded.firsts)
            known[_STARTED] = flag = simplifier.variable()
            pairs = zip(step, firsts, strict=True)
            step = [simplifier.build("if_less", 0, flag, *pair) for pair in pairs]
        start = map(recorded.simplifier.constant, recorded.start or [0] * len(self._names))
        values = tuple_text(number_text(term.value) for term in start)
        values = values if len(self._names) == 1 else f"({values})"
        return [
            function_text(
                "start(shape, dtype)",
                *wrapped("return ", f"tuple(jnp.full(shape, value, dtype) for value in {values})"),
            ),
            function_text("step(state, x)", *self._update(step, known)),
            function_text("output(state)", *self._unpacking(), *self._output()),
        ]

    def maps(self, composition: Composition) -> list[str]:
        """Returns the source of `element`, `merge` and `apply`, with maps as tuples of entries."""
        names = composition.names
        earlier, later = (
            {f"{name}_{side}": entry for name, entry in zip(names, entries, strict=True)}
            for side, entries in (("early", composition.earlier), ("late", composition.later))
        )
        entries = dict(zip(names, composition.later, strict=True))

        def results(terms: Sequence[Term], known: Mapping[str, Term], like: str) -> list[str]:
            lines = assignments(dict(zip(names, terms, strict=True)), known, like)
            return [*lines, *wrapped("return ", tuple_text(names))]

        return [
            function_text("element(x, like)", *results(composition.element, self._item, "like")),
            function_text(
                "merge(earlier, later)",
                *_unpacked(list(earlier), "earlier"),
                *_unpacked(list(later), "later"),
                *results(composition.merged, earlier | later, next(iter(later))),
            ),
            function_text(
                "apply(maps, state)",
                *_unpacked(names, "maps"),
                *self._update(composition.applied, self._registers | entries),
            ),
        ]

    def gain(self, gain: Term) -> str:
        return function_text(
            "gain(x)",
            '"""Bounds how much an item scales the state. Products of maps grow only past 1."""',
            *wrapped("return ", expression(gain, self._item, "x")),
        )

    def matrices(self, linear: LinearStep) -> list[str]:
        """Returns the source of `element`, `merge` and `apply`, with maps as dense matrices.

        This is used for an ordinary linear step that is too large for the method `maps`, which
        writes a separate formula for each matrix entry.
        """
        zero, one = map(self._recorded.simplifier.constant, (0, 1))
        size = len(linear.matrix)
        # Treat the `started` flag as one more register. Its row is 0 except for a 1 in the last
        # column, which holds the constant terms, so every item sets the flag to 1.
        rows = [[*row[:-1], *[zero] * self._has_flag, row[-1]] for row in linear.matrix]
        rows += [[*[zero] * (size + self._has_flag), one]] * (1 + self._has_flag)
        texts = (", ".join(expression(entry, self._item, "like") for entry in row) for row in rows)
        element = function_text(
            "element(x, like)",
            "rows = [",
            *indented(f"[{text}]," for text in texts),
            "]",
            "rows = [[jnp.full_like(like, entry) for entry in row] for row in rows]",
            "return jnp.stack([jnp.stack(row, -1) for row in rows], -2)",
        )
        return [element, *_MATRIX_PRODUCTS]

    def _update(self, terms: Sequence[Term], known: Mapping[str, Term]) -> list[str]:
        terms = [*terms, *[self._recorded.simplifier.constant(1)] * self._has_flag]
        lines = assignments(dict(zip(self._names, terms, strict=True)), known, self._like)
        return [*self._unpacking(), *lines, *wrapped("return ", tuple_text(self._names))]

    def _unpacking(self) -> list[str]:
        return _unpacked(self._names, "state")

    def _output(self) -> list[str]:
        outputs = self._recorded.outputs
        names = [f"y{at}" for at in range(len(outputs))]
        lines = assignments(dict(zip(names, outputs, strict=True)), self._registers, self._like)
        if len(outputs) > 1:
            return [*lines, *wrapped("return ", f"jnp.stack([{', '.join(names)}], -1)")]
        return [line.replace("y0 =", "return") for line in lines]


def _unpacked(names: Sequence[str], source: str) -> list[str]:
    *lines, last = wrapped("", tuple_text(names))
    return [*lines, f"{last} = {source}"]
