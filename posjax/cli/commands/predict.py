"""Applies a saved model to one list or one prompt, and prints its outputs."""

from collections.abc import Sequence

import numpy as np

import posjax
from posjax.cli.flags import Flags
from posjax.errors import InputError, RunError, named
from posjax.predictor import parts_of
from posjax.tasks.tokens.mixed_task import PromptSpec
from posjax.tasks.tokens.prompt_text import EXAMPLE
from posjax.types import Array


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "the folder of a run", required=True)
    flags.add("values", tuple[float, ...], "the list, like 3,1,2; for khop, ids like 1,4,5,4")
    flags.add("prompt", str, f"for a mixed-type task, like '{EXAMPLE}'")
    flags.add("seed", int, "which seed of a --num_seeds run; default the first")
    flags.parse(arguments)
    predictor = posjax.load(flags["workdir"], flags["seed"])
    spec = parts_of(predictor)[0].spec
    name, other = ("prompt", "values") if isinstance(spec, PromptSpec) else ("values", "prompt")
    given = flags[name]
    if given is None or flags[other] is not None:
        raise InputError(f"--{name} is required by this model, which takes no --{other}")
    try:
        outputs = predictor(_by_node(given, getattr(spec, "in_features", None)))
    except InputError as error:
        raise InputError(
            f"{named(name) if name == 'prompt' else named(name, given)}: {error}"
        ) from error
    if np.isnan(outputs).any():
        raise RunError("the model's answer is not a number")
    classes = predictor.classes
    for row in np.atleast_2d(outputs if classes is None else classes[outputs.argmax(axis=-1)]):
        print(",".join(map(_digits if classes is None else str, row)))


def _by_node(values: Array, features: int | None) -> Array:
    if features and len(values) % features:
        raise InputError(f"must be {features} values for each node, node after node")
    return np.reshape(values, (-1, features)) if features else values


def _digits(value: np.floating | np.integer) -> str:
    """Writes the fewest digits that read back as the same number."""
    if 1e-4 <= abs(value) < 1e16 or value == 0:
        return np.format_float_positional(value, trim="-")
    return np.format_float_scientific(value, trim="-")
