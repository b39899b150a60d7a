"""Applies a saved model to one list or one prompt, and prints its outputs."""

from collections.abc import Sequence

import numpy as np

import posjax
from posjax.cli.flags import Flags
from posjax.errors import InputError, RunError
from posjax.models.predictor import parts_of
from posjax.tasks.mixed_task import Questions
from posjax.tasks.prompt_text import EXAMPLE


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "the folder of a run", required=True)
    flags.add("values", tuple[float, ...], "the list, like 3,1,2; for khop, ids like 1,4,5,4")
    flags.add("prompt", str, f"for a mixed-type task, like '{EXAMPLE}'")
    flags.add("seed", int, "which seed of a --num_seeds run; default the first")
    flags.parse(arguments)
    predictor = posjax.load(flags["workdir"], flags["seed"])
    takes_text = isinstance(parts_of(predictor)[0].form, Questions)
    name, other = ("prompt", "values") if takes_text else ("values", "prompt")
    if flags[name] is None or flags[other] is not None:
        raise InputError(f"--{name} is required by this model, which takes no --{other}")
    try:
        outputs = np.atleast_1d(predictor(flags[name]))
    except InputError as error:
        given = "" if takes_text else "=" + ",".join(f"{value:g}" for value in flags[name])
        raise InputError(f"--{name}{given}: {error}") from error
    if np.isnan(outputs).any():
        raise RunError("the model's answer is not a number")
    if outputs.ndim == 2:  # Logits.
        outputs = outputs.argmax(axis=-1)
    print(",".join(f"{value:.6g}" for value in outputs))
