"""Rejects Python functions that could behave differently on numbers than when they were traced.

A function takes the same path on symbolic terms as on numbers, unless it tests an argument's type
or identity, handles an exception, or depends on something that changes between calls. Such code is
detected by inspecting its bytecode. Testing would not be enough, because the difference may show
only on inputs that no sample would reach.
"""

import dis
import gc
import inspect
import itertools
import logging
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from posjax.errors import InputError
from posjax.protocols.terms import Term

# The code of these modules is not checked. They inspect a term's type only to dispatch arithmetic,
# or to store the term in a container.
_TRUSTED = (
    "posjax.algorithms.",
    "posjax.protocols.",
    "numpy.",
    "fractions.",
    "abc.",
    "collections.",
    "copy.",
)
_REFUSED_INSTRUCTIONS = {
    "IS_OP": "`is`, `case True` or `case False`; use `==` or `if`",
    "MATCH_CLASS": "a class as a `case`; use `==` or `if`",
    "PUSH_EXC_INFO": "`try` or `with`; test for the case with `if`",
}
_LOAD_NONE = "LOAD_CONST", None
_TYPE_TESTS = (
    *(isinstance, type, id, hasattr, getattr, dir, vars, eval, exec),
    *(operator.is_, operator.is_not, np.isscalar),
)
_TYPE_ATTRIBUTES = {"__class__", "dtype", *(test.__name__ for test in _TYPE_TESTS)} - {"id", "type"}
_CHANGING_MODULES = {"random", "numpy.random", "secrets", "time", "datetime", "os"}
_PLAIN_VALUES = (int, float, complex, str, bytes, np.generic)


def inspected(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function so that its bytecode is checked for refused constructs when it is called.

    If the function passes a term to another function, that function is checked too.
    """
    checked: set[types.CodeType] = set()

    def on_call(frame: types.FrameType, *_: object) -> None:
        if frame.f_code in checked or _is_trusted(frame.f_globals.get("__name__")):
            return
        arguments = list(frame.f_locals.values())
        if any(isinstance(value, Term) for value in _reachable(arguments, _held_by)):
            checked.add(frame.f_code)
            if (construct := _refused_construct(frame, arguments)) is not None:
                raise InputError(f"{frame.f_code.co_name} uses {construct}")

    def call(*arguments: object) -> Any:
        earlier = sys.gettrace()  # A debugger or a coverage tool may have set one.
        sys.settrace(on_call)
        try:
            return function(*arguments)
        finally:
            sys.settrace(earlier)

    return call


def outside_state(functions: Iterable[object]) -> list[object]:
    """Returns a snapshot of everything that the functions can read besides their arguments.

    This includes their globals, closures and default values.
    """
    return [_description(value) for value in _reachable(functions, _read_by)]


def _refused_construct(frame: types.FrameType, arguments: list[object]) -> str | None:
    named = list(arguments)
    for previous, instruction in itertools.pairwise(dis.get_instructions(frame.f_code)):
        operation, name = instruction.opname, instruction.argval
        is_none_test = operation == "IS_OP" and (previous.opname, previous.argval) == _LOAD_NONE
        if operation in _REFUSED_INSTRUCTIONS and not is_none_test:
            return _REFUSED_INSTRUCTIONS[operation]
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and name in _TYPE_ATTRIBUTES:
            return f"`{name}`, but it may depend only on the values of its numbers"
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and name == "random":
            return "`random`, but it must depend on its arguments alone"
        if operation == "LOAD_GLOBAL":
            named.append(frame.f_globals.get(name, frame.f_builtins.get(name)))
    for value in _reachable(named, _held_by):
        if any(value is test for test in _TYPE_TESTS):
            return f"`{value.__name__}`, but it may depend only on the values of its numbers"
        module = value if inspect.ismodule(value) else None
        module = inspect.getmodule(value) if inspect.isbuiltin(value) else module
        if module and module.__name__ in _CHANGING_MODULES:
            return f"`{module.__name__}`, but it must depend on its arguments alone"
    return None


def _is_trusted(module: str | None) -> bool:
    return f"{module}.".startswith(_TRUSTED)


def _reachable(roots: Iterable[object], parts: Callable[[Any], Iterable[object]]) -> Iterator[Any]:
    pending, seen = list(roots), {}
    while pending:
        value = pending.pop()
        if isinstance(value, _PLAIN_VALUES):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value  # Keep the object alive, so that its id is not reused.
            yield value
            pending.extend(parts(value))


def _held_by(value: Any) -> Iterable[object]:
    """Returns the data that an object holds, without following functions, classes or modules."""
    if isinstance(value, Term | type | types.ModuleType | types.FunctionType | logging.Logger):
        return ()
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    if isinstance(value, dict):
        return [*value, *value.values()]
    if inspect.isgenerator(value):
        return list(inspect.getgeneratorlocals(value).values())
    # Skip the contents of a `functools.cache`. They change as it fills, but the function's results
    # do not.
    if hasattr(type(value), "cache_info"):
        return [getattr(value, "__wrapped__", None)]
    # Python creates an object's `__dict__` lazily. Accessing it first forces that creation, so that
    # `gc.get_referents` returns the same objects on every call.
    return [getattr(value, "__dict__", None), *gc.get_referents(value)]


def _read_by(value: Any) -> Iterable[object]:
    """Like `_held_by`, but also follows a function's variables and a class's attributes."""
    if not isinstance(value, type | types.FunctionType):
        return _held_by(value)
    package = str(value.__module__).partition(".")[0]
    if _is_trusted(value.__module__) or package in sys.stdlib_module_names:
        return ()
    if isinstance(value, type):
        # Skip private attributes other than methods. Python may add those by itself, for example
        # when an instance is first copied.
        return [v for k, v in vars(value).items() if callable(v) or not k.startswith("_")]
    codes = _reachable([value.__code__], lambda code: filter(inspect.iscode, code.co_consts))
    names = sorted({name for code in codes for name in code.co_names})
    named = [value.__globals__.get(name) for name in names]
    modules = [vars(each) for each in named if inspect.ismodule(each)]
    attributes = [module.get(name) for module in modules for name in names]
    data = [each for each in attributes if not callable(each)]
    return [*named, *data, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]


def _description(value: Any) -> object:
    if isinstance(value, _PLAIN_VALUES):
        return value if value == value else "nan"
    if isinstance(value, np.ndarray | bytearray):
        return value.tobytes() if isinstance(value, np.ndarray) else bytes(value)
    if isinstance(value, random.Random):
        return random.Random.getstate(value)
    if isinstance(value, np.random.BitGenerator):
        return repr(value.state)
    if isinstance(value, Iterator):  # The repr of an `itertools.count` shows its position.
        return repr(value), operator.length_hint(value)
    return type(value)
