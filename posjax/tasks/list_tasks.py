"""List tasks by name: the paper's five, and a user's own."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from posjax.errors import InputError
from posjax.tasks import targets

_DECLARATION = "_posjax_scale_equivariant"


@dataclasses.dataclass(frozen=True)
class ListTask:
    """A function from n values to n values.

    Attributes:
        name: as `--task` takes it.
        function: maps float64 [count, n] to [count, n].
        scale_equivariant: whether f(c x) = c f(x) for every c > 0.
    """

    name: str
    function: Callable[[np.ndarray], np.ndarray]
    scale_equivariant: bool

    def targets(self, lists: np.ndarray) -> np.ndarray:
        """Computed in float64 and rounded once, to float32."""
        with np.errstate(all="ignore"):
            result = self.function(lists.astype(np.float64)).astype(np.float32)
        finite = np.isfinite(result).all(axis=-1)
        if not finite.all():
            culprit = lists[np.argmin(finite)].tolist()
            raise InputError(f"--task={self.name}: targets must be finite, but not for {culprit}")
        return result


TASKS = {
    function.__name__: ListTask(function.__name__, function, scale_equivariant=True)
    for function in (
        targets.cumsum,
        targets.cummin,
        targets.cummedian,
        targets.sort,
        targets.maxsubarray,
    )
}


def scale_equivariant(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declares that a task's function satisfies f(c x) = c f(x) for every c > 0.

    The `fast` preset then trains the positional model without biases, which gives it the
    same symmetry. The claim is checked on sample lists before training.
    """

    # A wrapper, since built-in and jitted functions may refuse new attributes.
    @functools.wraps(function)
    def declared(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    setattr(declared, _DECLARATION, True)
    return declared


def find_task(name: str) -> ListTask:
    """The list task for a canonical name."""
    return _import_task(name) if ":" in name else TASKS[name]


def check_symmetry(task: ListTask, lists: np.ndarray) -> None:
    """Raises InputError if these lists contradict the task's declared symmetry."""
    if not task.scale_equivariant:
        return
    expected = task.targets(lists)
    for factor in (0.25, 8):
        actual = task.targets(factor * lists) / factor
        if not np.allclose(actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max()):
            raise InputError(
                f"--task={task.name}: is declared scale_equivariant, "
                f"but f({factor} x) is not {factor} f(x); remove the declaration"
            )


def _import_task(name: str) -> ListTask:
    module_name, _, function_name = name.partition(":")
    try:
        function = getattr(importlib.import_module(module_name), function_name)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise InputError(
            f"--task={name}: must be an importable module:function ({_describe(error)})"
        ) from error

    def one_target(values: np.ndarray) -> np.ndarray:
        try:
            # A copy, in case the function sorts or edits its argument in place.
            target = np.asarray(function(values.copy()), np.float64)
        except Exception as error:
            raise InputError(
                f"--task={name}: failed on {values.tolist()} ({_describe(error)})"
            ) from error
        if target.shape != values.shape:
            raise InputError(
                f"--task={name}: must return one value per input, "
                f"but gave shape {target.shape} for a list of {len(values)}"
            )
        return target

    return ListTask(
        name,
        lambda lists: np.apply_along_axis(one_target, -1, lists),
        scale_equivariant=getattr(function, _DECLARATION, False),
    )


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
