"""A user's own function as a task."""

import functools
import importlib
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from posjax.errors import InputError, describe, named
from posjax.tasks.lists import ListTask

_DECLARATION = "_posjax_scale_equivariant"

ListFunction = Callable[..., ArrayLike]


def scale_equivariant(function: ListFunction) -> ListFunction:
    """Declares that a task's function satisfies f(c x) = c f(x) for every c > 0.

    The `fast` preset then trains the positional model without biases, which gives it the
    same symmetry. The claim is checked on sample lists before training.
    """

    # A wrapper, since built-in and jitted functions may refuse new attributes.
    @functools.wraps(function)
    def declared(*args: object, **kwargs: object) -> ArrayLike:
        return function(*args, **kwargs)

    setattr(declared, _DECLARATION, True)
    return declared


def imported_task(name: str, equivariant: bool | None = None) -> ListTask:
    @functools.cache
    def function() -> ListFunction:
        module_name, _, function_name = name.partition(":")
        try:
            return getattr(importlib.import_module(module_name), function_name)
        except Exception as error:  # Importing runs the user's code, which may raise anything.
            raise InputError(
                f"{named('task', name)}: must be an importable module:function ({describe(error)})"
            ) from error

    def one_target(values: np.ndarray) -> np.ndarray:
        call = function()
        try:
            # A copy, in case the function sorts or edits its argument in place.
            target = np.asarray(call(values.copy()), np.float64)
        except Exception as error:
            raise InputError(
                f"{named('task', name)}: failed on {values.tolist()} ({describe(error)})"
            ) from error
        if target.shape != values.shape:
            raise InputError(
                f"{named('task', name)}: must return one value per input, "
                f"but gave shape {target.shape} for a list of {len(values)}"
            )
        return target

    if equivariant is None:
        equivariant = getattr(function(), _DECLARATION, False)
    batched = functools.partial(np.apply_along_axis, one_target, -1)
    return ListTask(name=name, function=batched, scale_equivariant=bool(equivariant))
