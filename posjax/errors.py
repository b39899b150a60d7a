"""Errors whose message is the whole story: the command line prints them without a traceback."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import numpy as np

_in_a_command = contextvars.ContextVar("in_a_command", default=False)


class InputError(ValueError):
    """An argument, flag, file or folder that posjax cannot use."""


class RunError(RuntimeError):
    """A run that began and could not go on."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and its state is saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"stopped and saved at step {step}; {same_again()} resumes")
        self.signal_number = signal_number


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    """Within it, messages name flags and not Python's arguments."""
    token = _in_a_command.set(True)
    try:
        yield
    finally:
        _in_a_command.reset(token)


def named(name: str, value: object = dataclasses.MISSING) -> str:
    """A setting as its user wrote it: `task='sort'` in Python, and `--task=sort` in a command."""
    if value is dataclasses.MISSING:
        return f"--{name}" if _in_a_command.get() else name
    return f"--{name}={show(value)}" if _in_a_command.get() else f"{name}={value!r}"


def same_again() -> str:
    return "the same command" if _in_a_command.get() else "the same call"


def show(value: object) -> str:
    """A value as a flag takes it."""
    if isinstance(value, tuple):
        return ",".join(np.format_float_positional(item, trim="-") for item in value)
    return str(value)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
