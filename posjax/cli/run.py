"""Trains a model, tests it at each scale and plots it. The same command resumes it."""

from collections.abc import Sequence

from posjax.cli.figures import draw_figures
from posjax.cli.flags import Flags
from posjax.cluster import hosts
from posjax.loading import load
from posjax.models.table import is_pretrained
from posjax.reporting.tables import results_table
from posjax.runs.config import run_name
from posjax.runs.folder import RunFolder
from posjax.runs.recorder import Recorder
from posjax.training.loop import train
from posjax.training.options import Options
from posjax.training.setup import prepare


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("workdir", str, "the run's folder, local or gs://; default runs/<its settings>")
    flags.add_config()
    for owner in (Options, hosts.Cluster):
        flags.add_settings(owner)
    flags.parse(arguments)
    options = Options(**flags.given(Options))
    cluster = hosts.Cluster(**flags.given(hosts.Cluster))
    hosts.start(cluster, flags["batch_size"], large_model=is_pretrained(flags["model"]))
    job, data = prepare(flags.choices(), options)
    config = job.config.stored
    folder = RunFolder(f"runs/{run_name(config)}" if flags["workdir"] is None else flags["workdir"])

    with hosts.exit_if_a_host_is_lost(cluster.peer_timeout):
        train(job, data, Recorder(folder, options.tensorboard), options)
    if hosts.is_lead() and (results := folder.read_results()):
        print(
            f"{config['task'] or config['dataset']}, {config['model']}, {config['preset']} preset: "
            f"{results['parameters']:,} parameters, {results['steps']:,} steps, "
            f"{results['wall_seconds']:.0f} s\n"
        )
        print(results_table(results), flush=True)
        draw_figures(load(folder.name))
