"""`QuantileAlgorithm`, which runs a learned algorithm for a running quantile."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from posjax.algorithms.algorithm import ListAlgorithm, X
from posjax.algorithms.snapping import as_fraction
from posjax.algorithms.symbolic.expressions import Expression
from posjax.algorithms.tables import running
from posjax.algorithms.tables.diagram import table_figure
from posjax.algorithms.tables.quantiles.positions import ROUNDINGS, QuantilePosition
from posjax.algorithms.tables.quantiles.writing import (
    ABOVE,
    CELL_NAMES,
    DIAGONAL,
    module_text,
    pseudocode,
)
from posjax.algorithms.tables.rounds import WORDS, Held, Job, Value, gathered, run_round
from posjax.algorithms.tables.rules import decoded, encoded, evaluate, is_unbounded, variables_in
from posjax.errors import InputError
from posjax.limits import check_count
from posjax.models.base import check_between
from posjax.protocols.domains import Domain
from posjax.protocols.protocol import Protocol
from posjax.types import Array, Json, Params

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LONGEST_LIST = 65_536
# Lists run in batches of about this many items, so that their sorted rows fit in a core's cache.
_ITEMS_AT_ONCE = 2**14
_LARGEST_PROTOCOL, _DRAWN_ITEMS = 128, 6


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantileAlgorithm(ListAlgorithm):
    """Computes a running quantile, in the manner of insertion sort.

    It keeps a row with one cell for each item seen so far. Each new item updates all the cells at
    once, and the answer is then read from the row at `position`. If the learned step is correct,
    the row always holds those items in sorted order.

    Attributes:
        step: a cell's next value, as an expression in its current value, its left neighbour's
            current value and the new item.
        ends: the sentinel values before the row's first cell and after its last. Each is inf or
            -inf.
    """

    step: Expression
    ends: tuple[float, float]
    position: QuantilePosition

    def checked(self, values: Array, lengths: Array, shortest: int = 1) -> tuple[Array, Array]:
        x, lengths = super().checked(values, lengths, shortest)
        check_between(x.shape[-1], 1, LONGEST_LIST)
        return x, lengths

    def on_rows(self, lists: np.ndarray) -> np.ndarray:
        """Computes every prefix's answer for finite lists [count, n], in float32 or float64."""
        (count, n), is_single = lists.shape, lists.dtype == np.float32
        outputs = np.empty(lists.shape, np.float32 if is_single else float)
        with running.concretely(in_float64=not is_single):
            for rows in running.in_batches_of(-(-_ITEMS_AT_ONCE // n), np.arange(count)):
                shape = running.padded_shape(len(rows), n, n)[:2]
                padded = running.resized(lists[rows].astype(outputs.dtype), *shape)
                outputs[rows] = np.asarray(self.module.of_prefixes(padded))[: len(rows), :n]
        return outputs

    def outputs(self, x: np.ndarray, domain: Domain) -> np.ndarray:
        row: list[Any] = []
        answers = []
        for n, item in enumerate(np.split(x, x.shape[-1], axis=-1), start=1):
            neighbours = itertools.pairwise([self.ends[0], *row, self.ends[1]])
            row = [
                self.next({DIAGONAL: low, ABOVE: own, X: item}, domain) for low, own in neighbours
            ]
            answer = _interpolated(row, self.position(n), domain)
            answers.append(
                np.full(item.shape, answer) if is_unbounded(answer) else answer + 0 * item
            )
        return np.concatenate(answers, axis=-1)

    def next(self, operands: Mapping[str, Any], domain: Domain) -> Any:
        return evaluate(self.step, operands, domain)

    def source(self) -> str:
        """Returns the text of a module that imports only JAX and defines `run(x)`."""
        return module_text(self.step, self.ends, self.position, self.per_example, self.limits)

    def protocol(self, n: int) -> Protocol:
        """Returns the algorithm as a protocol for lists of n items.

        Machine k holds cell k of the row, and each round inserts one item.
        """
        protocol = Protocol(check_count("n", n, _LARGEST_PROTOCOL))
        items, row = protocol.input("values"), list[Value]()
        lower, upper, weights = {}, {}, np.zeros(n)
        for at in range(n):
            neighbours = itertools.pairwise([self.ends[0], *row, self.ends[1]])
            jobs = {
                k: Job(self._next_words, {DIAGONAL: low, ABOVE: own, X: Held(items, at)})
                for k, (low, own) in enumerate(neighbours)
            }
            row = [cell for _, (cell,) in sorted(run_round(protocol, jobs).items())]
            position = self.position(at + 1)
            lower[at], upper[at] = row[math.floor(position)], row[math.ceil(position)]
            weights[at] = position % 1
        if any(map(is_unbounded, [*lower.values(), *upper.values()])):
            raise InputError("some of this table's answers are infinite, which no word can be")
        low, high = gathered(protocol, {"lower": lower, "upper": upper}).values()
        protocol.output(low + (high - low) * protocol.constant(weights))
        return protocol

    def diagram(self, task_name: str) -> "Figure":
        offsets, read = {ABOVE: (1, 0), DIAGONAL: (1, 1)}, variables_in(self.step)
        reads = {CELL_NAMES[name]: offset for name, offset in offsets.items() if name in read}
        is_inner = np.pad(np.tri(_DRAWN_ITEMS, dtype=bool), (1, 0))
        labels = "items read; each cell also reads the newest", "k + 1, along the row"
        return table_figure(is_inner, reads, labels, f"{task_name}: the cells that each cell reads")

    def __str__(self) -> str:
        return pseudocode(self.step, self.ends, self.position, self.per_example, self.limits)

    def stored(self) -> tuple[Json, Params]:
        """Returns the algorithm's structure as JSON, and all its numbers as one float32 array."""
        weights: list[Any] = [*self.ends, self.position.quantile, self.position.offset]
        sizes = {"step": encoded(self.step, weights), "rounding": self.position.rounding}
        return sizes | {"weights": len(weights)}, {"weights": np.array(weights, np.float32)}

    @classmethod
    def from_stored(cls, sizes: Json, params: Params, per_example: bool) -> Self:
        try:
            before, after, *finite = np.asarray(params["weights"]).tolist()
            quantile, offset, *others = map(as_fraction, finite)
            step = decoded(sizes["step"], iter(others), {ABOVE, DIAGONAL, X})
            if sizes["rounding"] not in ROUNDINGS or not all(map(math.isinf, (before, after))):
                raise ValueError("its rounding or its borders are not ones that posjax writes")
        except (LookupError, TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise InputError(f"the stored table is damaged ({error})") from None
        position = QuantilePosition(quantile, offset, sizes["rounding"])
        return cls(per_example, step, (before, after), position)

    def _next_words(self, operands: Mapping[str, Any]) -> list[Any]:
        return [self.next(operands, WORDS)]

    def _on_host(self, x: np.ndarray) -> np.ndarray:
        check_between(n := x.shape[-1], 1, LONGEST_LIST)
        if x.dtype == object:
            return super()._on_host(x)
        return self.answer(self.on_rows(x.reshape(-1, n)).reshape(x.shape))


def _interpolated(row: list[Any], position: Any, domain: Domain) -> Any:
    low, high, weight = row[math.floor(position)], row[math.ceil(position)], position % 1
    if unbounded := [cell for cell in (low, high) if is_unbounded(cell)]:
        return sum(unbounded)
    return low + (high - low) * domain.number(weight) if weight else low
