"""Errors whose message is the whole story: the command line prints them without a traceback."""

import contextlib
import contextvars
import dataclasses
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator

USERS_ERRORS = (Exception, SystemExit)  # A `sys.exit(0)` must not pass for a finished run.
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
        return ",".join(show(item).removesuffix(".0") for item in value)
    return str(value)


def warn(message: str) -> None:
    """Of an answer that may be wrong. It points to the caller's line."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = itertools.takewhile(
        lambda f: f.f_globals.get("__name__", "").startswith("posjax."), frames
    )
    warnings.warn(message, stacklevel=len(list(ours)) + 1)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def in_words(error: BaseException) -> str:
    """Ours say it all, and any other needs its kind."""
    return str(error) if isinstance(error, InputError | RunError) else describe(error)


@contextlib.contextmanager
def users_code(complaint: str) -> Iterator[None]:
    """Whatever a user's own code raises within it becomes an InputError."""
    try:
        yield
    except USERS_ERRORS as error:
        raise InputError(f"{complaint} ({describe(error)})") from error
