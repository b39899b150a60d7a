"""Times the training step, inference and the attention layer, each against its baselines."""

import dataclasses
from collections.abc import Iterator, Sequence

from posjax.algorithms.extract import extract
from posjax.algorithms.paths.algorithm import PairAlgorithm
from posjax.benchmarks import bucket, graphs, layer, looped, models, tables, timing, whole_runs
from posjax.benchmarks.algorithms import measuring
from posjax.cli.flags import Flags
from posjax.config.fields import Settings, setting
from posjax.config.process import Cluster
from posjax.distributed import hosts
from posjax.distributed.environment import environment
from posjax.errors import InputError
from posjax.reporting.tables import format_table
from posjax.training.fit import fit

_OF_MODELS = ("step", "inference", "samples", "seeds", "looped")
_OF_LAYERS = ("layer", "flax", "decode", "network", "long")
_OF_COMMANDS = ("runs", "answers", "bucket")  # These are slow, so they run only with --only.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Plan(Settings):
    only: str | None = setting(
        "run only this part",
        choices=(*_OF_MODELS, *_OF_LAYERS, *_OF_COMMANDS, "graphs", "algorithms", "tables"),
        default=None,
    )
    rival: str | None = setting(
        "another checkout of posjax to compare with, for --only=runs or answers", default=None
    )
    rounds: int = setting("timings to take the median of", between=(1, 1000), default=9)
    n: int | None = setting("one list length, in place of 8 and 32", between=(1, 256), default=None)
    batch_size: int = setting("lists in a batch", between=(1, 2**20), default=1000)
    max_nodes: int = setting(
        "the most nodes to time the layer on", between=(64, 8192), default=8192
    )
    long_nodes: int = setting("nodes when timing masks", between=(64, 65_536), default=1024)


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add_settings(_Plan)
    flags.add_settings(Cluster, ["cpu_devices"])
    flags.parse(arguments)
    plan = _Plan(**flags.given(_Plan))
    # These benchmarks time subprocesses that may need the accelerator, so run them before this
    # process claims it.
    if plan.only in _OF_COMMANDS:
        return _time_commands(plan)
    if plan.rival is not None:
        raise InputError("--rival: must be given with --only=runs or --only=answers")
    hosts.start(Cluster(**flags.given(Cluster)), plan.batch_size)
    print(", ".join(f"{name} {value}" for name, value in environment().items()))
    if plan.only == "graphs":  # It trains a model, so it runs only with --only.
        return _time_graphs(plan)
    if plan.only == "tables":
        return _show("Learned tables", [tables.HEADER, *tables.time_tables(plan.rounds)])
    if plan.only == "algorithms":  # It trains models, so it runs only with --only.
        title = "Learned algorithms, as multiples of the same functions written by hand"
        return _show_row_by_row(title, measuring.compare_all(plan.rounds))
    if not timing.HAS_TORCH:
        print("PyTorch is left out: install the `benchmark` extra to compare with it.")

    cases = [("positional", plan.n or 8), ("standard", plan.n or 8)]
    cases += [("positional", 32)] * (plan.n is None)
    header = ["", "ms", "speed over PyTorch"]
    for model, n in cases:
        title = f"{model}, n = {n}, batch {plan.batch_size:,}"
        if plan.only in (None, "step"):
            rows = models.time_step(model, n, plan.batch_size, plan.rounds)
            _show(f"Training step, {title}", [[*header, "share of matmul rate"], *rows])
        if plan.only in (None, "inference"):
            rows = models.time_inference(model, n, plan.batch_size, plan.rounds)
            _show(f"Inference, {title}", [header, *rows])
    if plan.only in (None, "samples"):
        header = ["samples", "set-up s", "data MB", "ms a step"]
        _show(
            "The fast recipe, by training samples", [header, *models.time_data_sizes(plan.rounds)]
        )
    if plan.only in (None, "seeds"):
        header = ["seeds", "devices", "ms a step", "over one seed on one device"]
        _show("The fast recipe, by seeds and devices", [header, *models.time_seeds(plan.rounds)])
    if plan.only in (None, "looped"):
        rows = looped.time_lengths(plan.rounds)
        _show("The looped model on one list", [["n", "ms", "peak MB"], *rows])
    _time_layers(plan)


def _time_commands(plan: _Plan) -> None:
    sources = whole_runs.checkouts(plan.rival)
    owners = ["", "rival's "][: len(sources)]
    if plan.only == "bucket":
        title = f"A sweep of {bucket.RUNS} runs, at {1000 * bucket.LATENCY:.0f} ms a request"
        _show(title, [["", "s", "over local", "requests"], *bucket.time_sweeps()])
    elif plan.only == "runs":
        header = [owner + name for owner in owners for name in ("s", "peak MB", "MSE at c = 10")]
        _show("The default run", [["", *header], *whole_runs.time_runs(sources, seeds=3)])
    else:
        rows = whole_runs.time_answers(sources, plan.rounds)
        _show("Commands that only answer", [["", *(f"{owner}s" for owner in owners)], *rows])


def _time_graphs(plan: _Plan) -> None:
    predictor = fit("shortest_paths", model="looped", lengths=(), progress=False)
    algorithm = extract(predictor)
    assert isinstance(algorithm, PairAlgorithm)
    rows = graphs.time_sizes(predictor, algorithm, plan.rounds)
    _show("Shortest paths in a complete graph", [["", "vertices", "ms", "peak MB"], *rows])
    shares = [["off the diagonal", "all"], graphs.right_predecessors(algorithm)]
    _show("Right predecessors, on graphs drawn as CLRS draws them", shares)


def _time_layers(plan: _Plan) -> None:
    sizes = sorted({min(nodes, plan.max_nodes) for nodes in (128, 512, 2048)})
    shape = f"width {layer.WIDTH}, {layer.HEADS} heads, a P of {layer.P_FEATURES}"
    if plan.only in (None, "layer"):
        table = layer.time_against_torch(plan.max_nodes, plan.rounds)
        _show_row_by_row(f"The layer's gradient beside PyTorch's, {shape}", table)
    shape = f"batch {layer.BATCH}, {shape}"
    if plan.only in (None, "flax"):
        rows = [layer.time_against_flax(size, plan.rounds) for size in sizes]
        header = ["N", "ms", "Flax ms", "peak MB", "Flax peak MB"]
        _show(f"The layer's gradient beside Flax's, {shape}", [header, *rows])
    if plan.only in (None, "decode"):
        rows = [layer.time_decoding(size, plan.rounds) for size in sizes]
        _show(f"Microseconds a step of decoding, {shape}", [["N", "posjax", "Flax"], *rows])
    header = ["", "ms", "peak MB"]
    if plan.only in (None, "network"):
        rows = layer.time_network(plan.batch_size, plan.rounds)
        _show(f"The public network's gradient, n = 8, batch {plan.batch_size:,}", [header, *rows])
    if plan.only in (None, "long"):
        rows = layer.time_masks(plan.long_nodes, plan.rounds)
        _show(f"The layer's gradient by mask, N = {plan.long_nodes:,}, {shape}", [header, *rows])


def _show(title: str, rows: list[list[str]]) -> None:
    print(f"\n{title}\n{format_table(rows)}", flush=True)


def _show_row_by_row(title: str, rows: Iterator[list[str]]) -> None:
    """Prints each row as it comes. The header's cells set the widths of the columns."""
    header = next(rows)
    _show(title, [header])
    for row in rows:
        print(format_table([header, row]).splitlines()[-1], flush=True)
