"""`Scan`, the base class of every algorithm that carries a state along the list."""

import abc
import dataclasses
import functools
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from posjax.algorithms.algorithm import PARTNER, STATE, ListAlgorithm, X, executed
from posjax.algorithms.scans.printing import PrintedLoop
from posjax.algorithms.scans.protocols import WordMaps, scan_protocol
from posjax.algorithms.scans.source import Definitions, Layout, scan_source
from posjax.algorithms.symbolic.fold import Fold
from posjax.algorithms.symbolic.writing import indented
from posjax.algorithms.wiring import LOWER, UPPER, wiring_figure
from posjax.errors import InputError
from posjax.layers.looped.partner import HALVES
from posjax.layers.looped.wiring import FIRST, LAST
from posjax.protocols.domains import Domain
from posjax.protocols.protocol import Protocol
from posjax.tasks.lists.prefixes import ALL, SUFFIX
from posjax.types import Array, Tree

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ASSOCIATIVE = ("max({}, {})", "min({}, {})", "{} + {}")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scan(ListAlgorithm):
    """An algorithm that loops along the list and updates a state at each item.

    Each item defines a *map*, the function from the old state to the new state. If those maps can
    be composed, the scan also has a *parallel form*, an associative scan of logarithmic depth.

    Attributes:
        over: which items the output at a position depends on: "prefix", "suffix" or "all", as for a
            `Fold`.
        gives_classes: whether an answer is the index of a class.
    """

    over: str
    gives_classes: bool

    @property
    @abc.abstractmethod
    def fold(self) -> Fold:
        """The loop as a `Fold` on real numbers. Proofs are about this fold."""

    @property
    @abc.abstractmethod
    def num_outputs(self) -> int:
        """The number of outputs at each position, before any argmax over class scores."""

    @property
    def has_parallel_form(self) -> bool:
        return self._definitions.has_parallel_form

    def outputs(self, x: np.ndarray, domain: Domain) -> np.ndarray:
        return self.fold.outputs(x, domain)

    def scan(
        self, x: Array, state: Tree = None, parallel: bool | None = None, lengths: Array = None
    ) -> tuple[jax.Array, Tree]:
        """Returns the answers and the final state, from which a later call can continue.

        Args:
            x: the next items of each list. An algorithm on suffixes reads a list from its end, so
                pass it the last chunk of the list first.
            state: the state that the previous call returned, or None on the first call.
            parallel: whether to use the parallel form. By default it is used on an accelerator,
                unless it is less accurate or far more work than the loop.
            lengths: the number of items in each list, not counting padding. A length may be 0.
        """
        if parallel and not self.has_parallel_form:
            raise InputError("parallel=True: this algorithm has no parallel form")
        x, lengths = self.checked(x, lengths, shortest=0)
        return self.module.scan(x, state, None if parallel is None else bool(parallel), lengths)

    def source(self) -> str:
        return scan_source(self._definitions, self._layout)

    @functools.cached_property
    def sequential_module(self) -> types.ModuleType:
        """Like `module`, but with only the sequential loop.

        It is far quicker to generate, because the parallel form does not have to be derived.
        """
        return executed(scan_source(self._loop_definitions(), self._layout))

    def __str__(self) -> str:
        before, body, output = self._printed()
        items = "reversed(items)" if self.over == SUFFIX else "items"
        head = f"for at, {X} in enumerate({items}):" if not before else f"for {X} in {items}:"
        end = f"return {output}" if self.over == ALL else f"    yield {output}"
        lines = [*before, head, *indented(body), end]
        if self.over != SUFFIX and (merge := _merge_of_states(body, output)):
            lines += [
                "",
                "In parallel, for blocks of 2, 4, 8, ... items:",
                f"    {PARTNER} = the state of the last node in the lower half",
                f"    {HALVES[UPPER]} half: {STATE} = {merge}",
            ]
        elif self._definitions.memory:
            lines += ["", "In parallel: each answer is computed from the latest few items."]
        elif self.has_parallel_form:
            lines += ["", f"In parallel: each item is {self._kind_of_map}, and a scan merges them."]
            if why := self._definitions.why_sequential:
                lines.append(f"That is never the default, as {why}.")
        if self.limits:
            lines += ["", f"It takes only {self.limits}."]
        return "\n".join(lines)

    def diagram(self, task_name: str) -> "Figure | None":
        if not self.has_parallel_form or self._definitions.memory:
            return None
        place, side = (FIRST, LOWER) if self.over == SUFFIX else (LAST, UPPER)
        label = f"{HALVES[side]} half: merge({PARTNER}, {STATE})"
        return wiring_figure((place,), {side: label}, [side], task_name)

    def protocol(self, n: int) -> Protocol:
        """Returns the scan as a parallel `Protocol` for lists of n items, one on each machine.

        If the scan computes a score for each class, the protocol outputs all the scores, and not
        their argmax.
        """
        return scan_protocol(self._word_maps(), n, self.over, self.num_symbols, self.in_features)

    def _on_host(self, x: np.ndarray) -> np.ndarray:
        outputs = self.answer(self.fold(x), self.fold.num_outputs > 1)
        return outputs.astype(int) if self.gives_classes else outputs

    @functools.cached_property
    def _definitions(self) -> Definitions:
        return self._with_maps(self._loop_definitions())

    @property
    def _layout(self) -> Layout:
        return Layout(*(getattr(self, name) for name in Layout._fields))

    @property
    @abc.abstractmethod
    def _kind_of_map(self) -> str:
        """Describes an item's map, in words that complete "each item is ..."."""

    @abc.abstractmethod
    def _printed(self) -> PrintedLoop: ...

    @abc.abstractmethod
    def _loop_definitions(self) -> Definitions: ...

    @abc.abstractmethod
    def _with_maps(self, definitions: Definitions) -> Definitions:
        """Returns `definitions` with the functions of the parallel form added, if there is one."""

    @abc.abstractmethod
    def _word_maps(self) -> WordMaps: ...


def _merge_of_states(body: Sequence[str], output: str) -> str | None:
    """Returns the merge of two states, if the step is one associative operation on the item.

    The state of a block is then a single number, and the same operation merges two blocks.
    """
    for operation in _ASSOCIATIVE:
        steps = [[f"{STATE} = {operation.format(*order)}"] for order in ((STATE, X), (X, STATE))]
        if list(body) in steps and output == STATE:
            return operation.format(STATE, PARTNER)
    return None
