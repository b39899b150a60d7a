"""A function of a list as a task, and the paper's five."""

import dataclasses
from collections.abc import Callable

import numpy as np

from posjax.errors import InputError, named
from posjax.tasks import targets
from posjax.tasks.examples import Splits, SplitSpec
from posjax.tasks.forms import Arrays
from posjax.tasks.list_splits import length_tests, sample_splits
from posjax.tasks.task import Task


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ListTask(Task):
    """Lists from the paper's sampler, with targets from a function.

    Attributes:
        function: maps float64 [count, n] to [count, n].
        pad_with_max: whether filling a list up with its largest value changes no target.
        one_number_suffices: whether a parallel algorithm is known that keeps one number a node.
        looks_ahead: whether a target is known to depend on later values.
    """

    function: Callable[[np.ndarray], np.ndarray]
    pad_with_max: bool = False
    one_number_suffices: bool = False
    looks_ahead: bool = False

    @property
    def form(self) -> Arrays:
        return Arrays(self.settings.n, self.settings.variable_length, self.pad_with_max)

    def sample(self, spec: SplitSpec) -> Splits:
        splits = sample_splits(self.targets, spec)
        if self.scale_equivariant:
            self._check_symmetry(splits.validation.inputs[:100])
        return splits._replace(others=length_tests(self.targets, spec, self.settings.lengths))

    def targets(self, lists: np.ndarray) -> np.ndarray:
        """Computed in float64 and rounded once, to float32."""
        with np.errstate(all="ignore"):
            result = self.function(lists.astype(np.float64)).astype(np.float32)
        finite = np.isfinite(result).all(axis=-1)
        if not finite.all():
            culprit = lists[np.argmin(finite)].tolist()
            raise self._refusal(f"targets must be finite, but not for {culprit}")
        return result

    def _check_symmetry(self, lists: np.ndarray) -> None:
        expected = self.targets(lists)
        for factor in (0.25, 8):
            actual = self.targets(factor * lists) / factor
            if not np.allclose(actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max()):
                raise self._refusal(
                    f"is declared scale_equivariant, but f({factor} x) is not {factor} f(x); "
                    "remove the declaration"
                )

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{named('task', self.name)}: {reason}")


LIST_TASKS = {
    function.__name__: ListTask(
        name=function.__name__,
        function=function,
        scale_equivariant=True,
        pad_with_max=True,
        one_number_suffices=function in (targets.cumsum, targets.cummin, targets.sort),
        looks_ahead=function is targets.sort,
    )
    for function in (
        targets.cumsum,
        targets.cummin,
        targets.cummedian,
        targets.sort,
        targets.maxsubarray,
    )
}
