"""The entry point of the `posjax` command. The scripts in `experiments/` call it too."""

import importlib
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence

from posjax.errors import InputError, Interrupted, RunError, naming_flags
from posjax.libraries import quiet_libraries

_logger = logging.getLogger(__name__)
_COMMANDS = {
    "run": "train, evaluate and plot a model",
    "predict": "apply a saved model to a list",
    "sweep": "make the runs of a grid of settings, or of one of the paper's experiments",
    "report": "write the page, table and figures of a sweep, or of a folder of runs",
    "compile": "write a task's exact model as a run",
    "explain": "print a trained model's algorithm and its proof, or what its heads do",
    "bound": "print a trained model's norms, capacity and Lipschitz bound",
    "build_dataset": "write a task as a TFDS dataset",
    "check": "check the devices, the interconnect and the workdir of a new machine",
    "benchmark": "time the training step, inference and the layer",
    "suites": "learn and prove the tasks of three outside suites of algorithms",
    "compile_for_tpu": "compile the training step for a TPU topology, without one",
}
# These commands stay on the CPU. Initialising an accelerator could fail if a run is using it, or
# could wait for other hosts.
_ON_THE_CPU = ("predict", "report", "compile", "explain", "bound", "build_dataset")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `COMMAND [FLAG...]` and returns the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: posjax COMMAND [--help] [FLAG...]\n")
        print("\n".join(f"  {name:16} {purpose}" for name, purpose in _COMMANDS.items()))
        return 0 if arguments else 2
    _set_up_logging()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # For --task=module:function.
    command, *flags = arguments
    try:
        if command not in _COMMANDS:
            raise InputError(f"unknown command {command}; must be one of {', '.join(_COMMANDS)}")
        if command in _ON_THE_CPU and not os.environ.get("JAX_PLATFORMS"):
            import jax  # Imported here, so that `posjax --help` answers at once.

            jax.config.update("jax_platforms", "cpu")
        with naming_flags(), quiet_libraries(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _logger.warning("%s", message)
            importlib.import_module(f"posjax.cli.commands.{command}").main(flags)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except (InputError, RunError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The pipe's reader, such as `head`, has exited. Redirect stdout, or Python's flush at exit
        # would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _set_up_logging() -> None:
    ours = logging.getLogger("posjax")
    ours.handlers, ours.propagate = [_StandardError()], False
    ours.setLevel(logging.INFO)
    # A failed save leaves behind asyncio tasks and callbacks whose event loop is closed. They log
    # errors when they are garbage-collected, which may be after the command ends. So these loggers
    # stay silenced for the rest of the process.
    for name in ("asyncio", "concurrent.futures"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    # After a failed save, each pending asyncio write raises because its event loop is closed. Hide
    # those errors, since the save's own error is reported.
    frames = [frame for frame, _ in traceback.walk_tb(event.exc_traceback)]
    if not (frames and frames[-1].f_globals.get("__package__") == "asyncio"):
        sys.__unraisablehook__(event)
