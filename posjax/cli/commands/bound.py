"""Prints a saved model's norms, its capacity term and measured gap, and its Lipschitz bound."""

from collections.abc import Sequence

from posjax.cli.flags import Flags
from posjax.loading import load
from posjax.theory.bounds.report import bound_report


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "the folder of a run", required=True)
    flags.add("seed", int, "which seed of a --num_seeds run; default the first")
    flags.parse(arguments)
    print(bound_report(load(flags["workdir"], flags["seed"])))
