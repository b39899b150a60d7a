"""The rules of a clamped recurrence, and how a run stores them."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from posjax.algorithms.snapping import as_fraction
from posjax.algorithms.steps.max_min import MaxMin
from posjax.types import Json, Params

# A hidden register is a number of the state that is not an answer. The hidden registers hold either
# the previous item or the running total of the items. They come after the answers in the state, and
# there is one for each of an item's numbers.
MEMORIES = PREVIOUS, TOTAL = "previous", "total"

# `steps[symbol][i]` is the function that computes answer i when the item is `symbol`. If the items
# are numbers, `symbol` is always 0.
Steps: TypeAlias = Sequence[Sequence[MaxMin]]
# An initial state. Each entry is a `Fraction`, or a float if it is infinite.
Start: TypeAlias = tuple[Fraction | float, ...]


class ClampRules(NamedTuple):
    """How each answer follows from the previous answers and the item.

    A step's operands are the previous answers, then the hidden registers, then the item's numbers.

    Attributes:
        memory: what the hidden registers hold, if there are any: the previous item, or the total of
            the items before this one. They start at 0.
        start: the answers before the first item, or None if no initial state reproduces the first
            answers.
        first: if `start` is None, separate steps that give the answers for the first item. They
            read only the item.
    """

    steps: Steps
    memory: str | None
    start: Start | None
    first: Steps | None

    def stored(self) -> tuple[Json, Params]:
        """Returns the rules' structure as JSON, and their weights.

        The weights have one row for each distinct affine function (`Form`). A step is a maximum of
        minima of those functions, so the JSON lists the indices of the rows in each minimum.
        """
        every_step = [step for row in (*self.steps, *(self.first or ())) for step in row]
        forms = sorted({form for step in every_step for form in step.forms})
        rows = {form: row for row, form in enumerate(forms)}

        def as_rows(steps: Steps) -> list[list[list[list[int]]]]:
            return [[[[rows[f] for f in g] for g in step.groups] for step in row] for row in steps]

        sizes = {
            "memory": self.memory,
            "forms": len(forms),
            "steps": as_rows(self.steps),
            "first": self.first and as_rows(self.first),
        }
        params = MaxMin.of([forms]).stored()[1]
        return sizes, params | ({"start": np.array(self.start, np.float32)} if self.start else {})

    @staticmethod
    def shapes(sizes: Json, item_size: int) -> dict[str, tuple[int, ...]]:
        answers = len(sizes["steps"][0])
        operands = answers + item_size * (2 if sizes["memory"] else 1)
        shapes = {"factors": (sizes["forms"], operands), "constants": (sizes["forms"], 1)}
        return shapes | ({} if sizes["first"] else {"start": (answers,)})

    @classmethod
    def from_stored(cls, sizes: Json, params: Params) -> Self:
        def steps(name: str) -> Steps:
            return [[MaxMin.from_stored(groups, params) for groups in row] for row in sizes[name]]

        if sizes["first"]:
            return cls(steps("steps"), sizes["memory"], None, steps("first"))
        start = tuple(as_fraction(x) if np.isfinite(x) else x for x in params["start"].tolist())
        return cls(steps("steps"), sizes["memory"], start, None)
