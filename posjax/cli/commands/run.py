"""Trains a model, tests it at each scale and plots it. Repeat the command to resume the run."""

from collections.abc import Sequence

from posjax.cli.flags import Flags
from posjax.config.fields import check_limits
from posjax.config.process import Cluster, Options
from posjax.config.run import OF_A_RUN


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "the run's folder, local or gs://; default runs/<its name>")
    flags.add("init_from", str, "a run's folder, whose weights to start from")
    flags.add_config()
    for owner in (Options, Cluster):
        flags.add_settings(owner)
    flags.parse(arguments)
    cluster, settings = Cluster(**flags.given(Cluster)), flags.choices() | flags.given(Options)
    check_limits(settings, [*OF_A_RUN, Options])

    # Imported after the flags are checked, because JAX takes seconds to import.
    from posjax.cli.training import train_and_print

    train_and_print(cluster, flags["workdir"], flags["init_from"], settings)
