"""Applies a saved model to one list, graph or prompt, and prints its outputs."""

from collections.abc import Sequence

import numpy as np

import posjax
from posjax.cli.flags import Flags
from posjax.errors import InputError, RunError, named
from posjax.kinds import KINDS
from posjax.predictor import parts_of


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "the folder of a run", required=True)
    input_flags = {flag.name: flag for kind in KINDS for flag in kind.reads.flags}
    for flag in input_flags.values():
        flags.add(*flag)
    flags.add("seed", int, "which seed of a --num_seeds run; default the first")
    flags.parse(arguments)
    predictor = posjax.load(flags["workdir"], flags["seed"])
    spec = parts_of(predictor)[0].spec
    given = {flag.name: flags[flag.name] for flag in spec.flags}
    strays = [name for name in input_flags if name not in given and flags[name] is not None]
    if None in given.values() or strays:
        wanted = f"{' and '.join(map(named, given))} {'is' if len(given) == 1 else 'are'}"
        unwanted = f", which takes no {' or '.join(map(named, strays))}" if strays else ""
        raise InputError(f"{wanted} required by this model{unwanted}")
    try:
        outputs = predictor(spec.parse(*given.values()))
    except InputError as error:
        # Do not repeat a text input, because the error already quotes the part that is wrong.
        shown = (named(k) if isinstance(v, str) else named(k, v) for k, v in given.items())
        raise InputError(f"{' '.join(shown)}: {error}") from error
    if np.isnan(outputs).any():
        raise RunError("the model's answer is not a number")
    classes = predictor.classes
    for row in np.atleast_2d(outputs if classes is None else classes[outputs.argmax(axis=-1)]):
        print(",".join(map(_digits if classes is None else str, row)))


def _digits(value: np.floating | np.integer) -> str:
    """Formats a number with the fewest digits that parse back to the same value."""
    if 1e-4 <= abs(value) < 1e16 or value == 0:
        return np.format_float_positional(value, trim="-")
    return np.format_float_scientific(value, trim="-")
