"""Compiles a run's training step for a TPU topology, with no TPU, and prints what it costs."""

from collections.abc import Sequence

import jax

from posjax.benchmarks.ahead_of_time import tpu_devices
from posjax.benchmarks.timing import compiled_peak_bytes
from posjax.cli.flags import Flags
from posjax.config.process import Options
from posjax.models.configs import make_config
from posjax.training.job import Job
from posjax.training.setup import task_of
from posjax.training.step import compile_dispatch


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("topology", str, "VERSION:SHAPE; default v5e:2x2", default="v5e:2x2")
    flags.add_config(without=("dataset", "input_feature", "target_feature"))
    flags.parse(arguments)
    job = Job(make_config(task_of(flags.choices(), Options()), **flags.choices())).legs[-1].job
    devices = tpu_devices(flags["topology"])
    seeds = job.config.run.num_seeds
    layout = job.layout(seeds, devices)
    compiled = compile_dispatch(job, layout, Options().log_every)

    gradient_floats = sum(leaf.size for leaf in jax.tree.leaves(job.state_shapes.params)) // seeds
    print(f"{len(devices)} x {devices[0].device_kind}, batch {job.config.recipe.batch_size:,}")
    print(f"seeds per device: {layout.slots}; devices per seed: {layout.parts}")
    print(f"memory per device: {compiled_peak_bytes(compiled) / 1e6:.1f} MB")
    # XLA counts a loop's body once, so this is one step and not one dispatch.
    print(f"FLOPs per device and step: {compiled.cost_analysis()['flops']:.3g}")
    print(f"gradient per seed: {4 * gradient_floats / 1e6:.2f} MB")
