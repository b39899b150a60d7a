"""A user's function as a task, with the paper's sampler or a custom one."""

import abc
import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from posjax.config.symmetry import Symmetries
from posjax.config.tasks import SHAPES, ArraySettings
from posjax.errors import USERS_ERRORS, InputError, describe, named, users_code
from posjax.tasks.arrays.classes import class_numbers
from posjax.tasks.arrays.reader import Reader
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples, SplitPlan
from posjax.tasks.lists.sampling import sample_symbols, sample_vectors
from posjax.tasks.lists.task import ListTask
from posjax.tasks.numbers import fits_float32, padded_batch, real_numbers
from posjax.tasks.specs import MOST_SYMBOLS, as_ids, axis_of
from posjax.types import Array, Values

_DECLARATION = "_posjax_scale_equivariant"

ListFunction = Callable[..., Array]


def scale_equivariant(function: ListFunction) -> ListFunction:
    """Declares that a task's function satisfies f(c x) = c f(x) for every c > 0.

    posjax detects this symmetry by itself, so the declaration is needed only if the symmetry fails
    on extreme values, as when a tiny constant guards a division. The declaration is checked only
    near the training range.

    Args:
        function: maps one list to its targets.

    Example:
        >>> @scale_equivariant
        ... def running_maximum(values):
        ...     return np.maximum.accumulate(values)
    """

    # Record the declaration on a wrapper, since built-in and jitted functions may not accept new
    # attributes.
    @functools.wraps(function)
    def declared(*args: object, **kwargs: object) -> Array:
        return function(*args, **kwargs)

    setattr(declared, _DECLARATION, True)
    declared.__module__, declared.__qualname__ = name_of(function).split(":", 1)
    return declared


class BatchFunction(abc.ABC):
    """A function that accepts either one list or a batch of lists, such as `theory.Fold`.

    It also declares what its items are: symbols if `num_symbols` is set, vectors if `in_features`
    is set, and otherwise plain numbers.
    """

    name: str
    num_symbols: int | None = None
    in_features: int | None = None

    @abc.abstractmethod
    def __call__(self, values: Array) -> np.ndarray: ...

    @abc.abstractmethod
    def as_floats(self, values: Array) -> np.ndarray:
        """Like `__call__`, but rounds the results to floats. Exact results may be huge integers."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FunctionTask(ListTask):
    """A list task whose `function` takes one input at a time.

    Attributes:
        declared: the values of `num_classes` and `per_example` that the user passed. A value that
            the user left out is None.
        tests: extra test inputs, keyed by their path in the metrics.
    """

    sampler: Callable[[np.random.Generator, int, int], Array] | None = None
    num_symbols: int | None = None
    declared: Values = dataclasses.field(default_factory=dict)
    tests: Mapping[str, Array] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, function: ListFunction, equivariant: bool | None = None, **fields: Any) -> Self:
        if not callable(function):
            raise InputError(f"f={function!r}: must be a function of one list")
        if equivariant is None:
            equivariant = getattr(function, _DECLARATION, False)
        fields.setdefault("name", name_of(function))
        fields |= _items_of(function, fields.get("num_symbols"), fields.get("sampler"))
        return cls(function=function, scale_equivariant=bool(equivariant), **fields)

    def facts(self, choices: Values) -> Values:
        """Returns the settings that the function determines, such as the shape of its targets.

        The shapes are found by calling the function on one sampled input.
        """
        if self.stored:
            return self.stored.settings
        given = choices | {k: v for k, v in self.declared.items() if v is not None}
        settings = ArraySettings.of(given)
        (example,) = self.draw(np.random.default_rng(0), 1, settings.n)
        with on_the_cpu():
            shape = self._call(example).shape
        per_example = given.get("per_example", shape == ())
        rest = shape if per_example and not isinstance(self.function, BatchFunction) else shape[1:]
        if len(rest) > (settings.num_classes is None):
            raise self._wrong_shape(shape, settings.n)
        facts = {
            "in_features": example.shape[1] if example.ndim == 2 else None,
            "out_features": rest[0] if rest else None,
            "num_classes": settings.num_classes,
            "per_example": per_example,
        }
        if self.num_symbols:
            facts |= {"num_symbols": self.num_symbols, "scales": (1,)}
            given |= facts
        # Scaling a custom sampler's inputs may be meaningless, so other scales are tested only on
        # request.
        if self.sampler:
            facts |= {"scales": given.get("scales", (1,)), "families": False, "strict_ood": False}
            facts |= dict.fromkeys(SHAPES, False)
        return facts

    def find_symmetries(self) -> Symmetries:
        """Detects the function's symmetries, unless the examples come from a stored dataset.

        With a stored dataset, the function's code may be unavailable, so only a declared symmetry
        is used.
        """
        return BaseTask.find_symmetries(self) if self.stored else super().find_symmetries()

    @property
    def has_papers_lists(self) -> bool:
        return self.sampler is None

    def draw_unrounded(
        self, rng: np.random.Generator, count: int, n: int, scale: float = 1, strict: bool = False
    ) -> np.ndarray:
        if self.sampler is None:
            return super().draw_unrounded(rng, count, n, scale, strict)
        with users_code(f"sampler(rng, {count}, {n}) failed"), on_the_cpu():
            drawn = self.sampler(rng, count, n)
        inputs = real_numbers(drawn, "the sampler's inputs")
        if inputs.shape[:2] != (count, n) or inputs.ndim > 3:
            raise InputError(
                f"sampler(rng, {count}, {n}) must give shape [{count}, {n}] or [{count}, {n}, d], "
                f"but gave {inputs.shape}; the setting n picks the length"
            )
        return self._as_inputs(inputs if scale == 1 else scale * inputs, "the sampler's inputs")

    def tested_lengths(self) -> set[int]:
        shapes = (padded_batch(given, path)[0].shape for path, given in self.tests.items())
        return super().tested_lengths() | {shape[1] for shape in shapes if len(shape) > 1}

    def other_tests(self, plan: SplitPlan) -> dict[str, Examples]:
        return super().other_tests(plan) | self._custom_tests()

    def targets(self, lists: np.ndarray) -> np.ndarray:
        targets = super().targets(lists)
        if classes := self.settings.num_classes:
            return class_numbers(targets, classes, f"the targets of {named('task', self.name)}")
        return targets

    def evaluate(self, lists: np.ndarray) -> np.ndarray:
        if isinstance(self.function, BatchFunction):
            targets = self.function.as_floats(lists)
            return targets[:, -1] if self.settings.per_example else targets
        n, answer = lists.shape[1], axis_of(self.settings.out_features)
        expected = answer if self.settings.per_example else (n, *answer)
        targets = np.empty((len(lists), *expected))
        with on_the_cpu():
            for index, values in enumerate(lists):
                target = self._call(values)
                if target.shape != expected:
                    raise self._wrong_shape(target.shape, n)
                targets[index] = target
        return targets

    def _call(self, values: np.ndarray) -> np.ndarray:
        function = self.function
        function = function.as_floats if isinstance(function, BatchFunction) else function
        try:
            # Pass a copy, in case the function sorts or edits its argument in place.
            target = function(values.astype(int if values.dtype.kind in "iu" else float))
            return real_numbers(target, "its targets")
        except USERS_ERRORS as error:
            raise self._refusal(f"failed on {values.tolist()} ({describe(error)})") from error

    def _custom_tests(self) -> dict[str, Examples]:
        settings, tests = self.settings, {}
        reader = Reader(per_example=settings.per_example)
        for path, given in self.tests.items():
            inputs, lengths = padded_batch(given, path)
            if inputs.ndim < 2 or inputs.shape[2:] != axis_of(settings.in_features):
                raise InputError(f"{path} must be a batch of inputs, but has shape {inputs.shape}")
            if lengths is not None and not settings.variable_length:
                raise InputError(f"{path} is ragged, so it needs {named('variable_length', True)}")
            cuts = [None] * len(inputs) if lengths is None else lengths
            inputs = self.rounded(self._as_inputs(inputs, path))
            rows = [row[:cut] for row, cut in zip(inputs, cuts, strict=True)]
            targets = [self.targets(row[None])[0] for row in rows]
            x, y, lengths, _ = reader.examples(path, (rows, targets))[0]
            tests[path] = Examples(x, y.astype(targets[0].dtype), lengths)
        return tests

    def _as_inputs(self, inputs: np.ndarray, name: str) -> np.ndarray:
        if not fits_float32(inputs).all():
            raise InputError(f"{name} must be finite in float32")
        if self.num_symbols and inputs.ndim > 2:
            raise InputError(f"{name} must be symbols [count, n], but have shape {inputs.shape}")
        return as_ids(inputs, self.num_symbols) if self.num_symbols else inputs

    def _wrong_shape(self, shape: tuple[int, ...], n: int) -> InputError:
        return self._refusal(
            f"must return one value per input or one number, always in the same way, but gave "
            f"shape {shape} for a list of {n}. For a vector that is about the whole list, "
            f"pass {named('per_example', True)}"
        )


def imported_task(name: str, equivariant: bool | None = None) -> BaseTask:
    """Returns the task named "module:name", which may refer to a task or to a function.

    `equivariant` says whether the function is scale-equivariant. If it is None, the function is
    imported at once, to see whether it has the `scale_equivariant` decorator. Otherwise the import
    is deferred until the function is first called.
    """

    @functools.cache
    def imported() -> ListFunction:
        module_name, _, function_name = name.partition(":")
        with users_code(f"{named('task', name)}: must be an importable module:function"):
            return getattr(importlib.import_module(module_name), function_name)

    found = imported() if equivariant is None else lambda values: imported()(values)
    return found if isinstance(found, BaseTask) else FunctionTask.of(found, equivariant, name=name)


@contextlib.contextmanager
def on_the_cpu() -> Iterator[None]:
    """Runs a user's `jax.numpy` code on the CPU, with matrix products at full precision.

    The code is typically called once for each example, and such small calls are fast on the CPU.
    """
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    device = jax.default_device("cpu" if has_cpu else None)
    with device, jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        yield


def name_of(function: ListFunction) -> str:
    """Returns the name `module:function`, which cannot clash with that of a built-in task."""
    if isinstance(function, BatchFunction):
        return function.name
    module = getattr(function, "__module__", None) or type(function).__module__
    return f"{module}:{getattr(function, '__qualname__', type(function).__qualname__)}"


def _items_of(function: ListFunction, num_symbols: Any, sampler: object) -> Values:
    """Returns the task's `num_symbols`, and a sampler that suits the function's item type."""
    in_features = None
    if isinstance(function, BatchFunction):
        if num_symbols not in (None, function.num_symbols):
            raise InputError(f"num_symbols={num_symbols}: a fold has its own, so give it there")
        num_symbols, in_features = function.num_symbols, function.in_features
    if num_symbols not in (None, *range(1, MOST_SYMBOLS + 1)):
        raise InputError(f"num_symbols={num_symbols!r}: must be from 1 to {MOST_SYMBOLS}")
    if num_symbols:
        sampler = sampler or functools.partial(sample_symbols, num_symbols=int(num_symbols))
    elif in_features:
        sampler = sampler or functools.partial(sample_vectors, features=in_features)
    return {"num_symbols": num_symbols and int(num_symbols), "sampler": sampler}
