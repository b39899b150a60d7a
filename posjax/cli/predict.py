"""Applies a saved model to one list, and prints its outputs."""

from collections.abc import Sequence

import posjax
from posjax.cli.flags import Flags
from posjax.errors import InputError


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "the folder of a run", required=True)
    flags.add("values", tuple[float, ...], "the list, like 3,1,2", required=True)
    flags.add("seed", int, "which seed of a --num_seeds run; default the first")
    flags.parse(arguments)
    predictor = posjax.load(flags["workdir"], flags["seed"])
    try:
        outputs = predictor(flags["values"])
    except InputError as error:
        given = ",".join(f"{value:g}" for value in flags["values"])
        raise InputError(f"--values={given}: {error}") from error
    print(",".join(f"{value:.6g}" for value in outputs))
