"""Trains a model, tests it at each scale and plots it. The same command resumes it."""

import contextlib
from collections.abc import Sequence

from posjax.cli.flags import Flags
from posjax.cli.progress import Progress
from posjax.reporting.figures import draw_missing_figures
from posjax.reporting.tables import results_table
from posjax.training import hosts
from posjax.training.config import Config, Options
from posjax.training.data import prepare
from posjax.training.loop import train
from posjax.training.run_folder import RunFolder


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "the run's folder, local or gs://; default runs/<its settings>")
    for owner in (Config, Options, hosts.Cluster):
        flags.add_settings(owner)
    flags.parse(arguments)
    options = Options(**flags.given(Options))
    cluster = hosts.Cluster(**flags.given(hosts.Cluster))
    hosts.start(cluster, flags["batch_size"], large_model=flags["model"] == "gpt2")
    experiment, data = prepare(flags.given(Config), options)
    config = experiment.config
    folder = RunFolder(f"runs/{config.run_name}" if flags["workdir"] is None else flags["workdir"])

    with (
        hosts.exit_if_a_host_is_lost(cluster.peer_timeout),
        contextlib.closing(Progress(config.steps)) as progress,
    ):
        train(experiment, data, folder, options, progress)
    if hosts.is_lead() and (results := folder.read_results()):
        print(
            f"{config.task or config.dataset}, {config.model}, {config.preset} preset: "
            f"{results['parameters']:,} parameters, {config.steps:,} steps, "
            f"{results['wall_seconds']:.0f} s\n"
        )
        print(results_table(results), flush=True)
        draw_missing_figures(folder, results)
        print(f"\nWeights, results and figures are in {folder.name}")
