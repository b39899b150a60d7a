"""The part of `posjax run` that needs JAX: training, and printing the results."""

from posjax.cli.figures import draw_figures
from posjax.config.process import Cluster
from posjax.distributed import hosts
from posjax.kinds import is_pretrained
from posjax.predictor import parts_of
from posjax.reporting.tables import results_table
from posjax.training.fit import fit
from posjax.training.preparation.setup import NamedRunIn
from posjax.types import Values


def train_and_print(
    cluster: Cluster, workdir: str | None, init_from: str | None, settings: Values
) -> None:
    large_model = is_pretrained(settings.get("model"))
    hosts.start(cluster, settings.get("batch_size"), large_model=large_model)
    with hosts.exit_if_a_host_is_lost(cluster.peer_timeout):
        folder = NamedRunIn("runs") if workdir is None else workdir
        predictor = fit(workdir=folder, init_from=init_from, **settings)
    if hosts.is_process_zero() and (results := predictor.results):
        origin = parts_of(predictor)[1]
        print(
            f"{origin.task_name}, {origin.model_name}, {origin.settings['preset']} preset: "
            f"{results['parameters']:,} parameters, {results['steps']:,} steps, "
            f"{results['wall_seconds']:.0f} s\n\n{results_table(results)}",
            flush=True,
        )
        if "exact" in results:
            print("\nIt is exact on every test." if results["exact"] else "\nIt is not exact.")
        draw_figures(predictor)
