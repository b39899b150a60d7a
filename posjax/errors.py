"""posjax's errors. Their messages are self-contained, so commands print them with no traceback."""

import contextlib
import contextvars
import dataclasses
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator

# The exceptions to catch around a user's code. They include SystemExit, so that `sys.exit(0)` in a
# user's code does not look like a finished run.
USERS_ERRORS = (Exception, SystemExit)
_in_a_command = contextvars.ContextVar("in_a_command", default=False)


class InputError(ValueError):
    """An argument, flag, file or folder that posjax cannot use."""


class RunError(RuntimeError):
    """A run failed after it had started."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and its state is saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"stopped and saved at step {step}; {same_again()} resumes")
        self.signal_number = signal_number


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    """Makes error messages name settings as flags (`--n=4`) instead of arguments (`n=4`)."""
    token = _in_a_command.set(True)
    try:
        yield
    finally:
        _in_a_command.reset(token)


def named(name: str, value: object = dataclasses.MISSING) -> str:
    """Formats a setting for an error message, as the user would have written it.

    That is `task='sort'` in Python, and `--task=sort` in a command.
    """
    if value is dataclasses.MISSING:
        return f"--{name}" if _in_a_command.get() else name
    return f"--{name}={show(value)}" if _in_a_command.get() else f"{name}={value!r}"


def same_again() -> str:
    return "the same command" if _in_a_command.get() else "the same call"


def show(value: object) -> str:
    """Formats a value as it would be written in a flag."""
    if isinstance(value, tuple):
        return ",".join(show(item).removesuffix(".0") for item in value)
    return str(value)


def warn(message: str) -> None:
    """Issues a warning that is attributed to the nearest caller outside posjax."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = itertools.takewhile(
        lambda f: f.f_globals.get("__name__", "").startswith("posjax."), frames
    )
    warnings.warn(message, stacklevel=len(list(ours)) + 1)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def in_words(error: BaseException) -> str:
    """Returns an error's message, prefixed by its type unless it is one of posjax's own errors."""
    return str(error) if isinstance(error, InputError | RunError) else describe(error)


@contextlib.contextmanager
def users_code(complaint: str) -> Iterator[None]:
    """Turns any error from a user's code into an InputError that begins with `complaint`."""
    try:
        yield
    except USERS_ERRORS as error:
        raise InputError(f"{complaint} ({describe(error)})") from error
