"""Trains a model, tests it at each scale and plots it. The same command resumes it."""

from collections.abc import Sequence

from posjax.cli.figures import draw_figures
from posjax.cli.flags import Flags
from posjax.cluster import hosts
from posjax.models.predictor import parts_of
from posjax.models.table import is_pretrained
from posjax.reporting.tables import results_table
from posjax.training.fit import fit
from posjax.training.options import Options
from posjax.training.run import NamedRunIn


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    default = NamedRunIn("runs")
    flags.add("workdir", str, "the run's folder, local or gs://; default runs/<its name>", default)
    flags.add("init_from", str, "a run's folder, whose weights to start from")
    flags.add_config()
    for owner in (Options, hosts.Cluster):
        flags.add_settings(owner)
    flags.parse(arguments)
    cluster = hosts.Cluster(**flags.given(hosts.Cluster))
    hosts.start(cluster, flags["batch_size"], large_model=is_pretrained(flags["model"]))

    with hosts.exit_if_a_host_is_lost(cluster.peer_timeout):
        settings = flags.choices() | flags.given(Options)
        predictor = fit(workdir=flags["workdir"], init_from=flags["init_from"], **settings)
    if hosts.is_lead() and (results := predictor.results):
        origin = parts_of(predictor)[1]
        print(
            f"{origin.task_name}, {origin.model_name}, {origin.config['preset']} preset: "
            f"{results['parameters']:,} parameters, {results['steps']:,} steps, "
            f"{results['wall_seconds']:.0f} s\n\n{results_table(results)}",
            flush=True,
        )
        draw_figures(predictor)
