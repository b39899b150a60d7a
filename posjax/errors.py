"""Errors whose message is the whole story: the command line prints them without a traceback."""


class InputError(ValueError):
    """A flag, value, file or folder that posjax cannot use."""


class RunError(RuntimeError):
    """A run that began and could not go on."""


class Interrupted(RunError):
    """A signal stopped the run, and its state is saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"stopped and saved at step {step}; the same command resumes")
        self.signal_number = signal_number
