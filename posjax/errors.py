"""Errors whose message is the whole story: the command line prints them without a traceback."""


class InputError(ValueError):
    """A flag, value, file or folder that posjax cannot use."""


class RunError(RuntimeError):
    """A run that began and could not go on."""
