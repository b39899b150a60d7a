"""Compiles a run's training step for a TPU topology, without a TPU, and prints its cost."""

from collections.abc import Sequence

import jax

from posjax.benchmarks.ahead_of_time import tpu_devices
from posjax.benchmarks.timing import compiled_peak_bytes
from posjax.cli.flags import Flags
from posjax.config.process import Options
from posjax.training.dispatch import compile_program
from posjax.training.preparation.resolve import Request
from posjax.training.preparation.setup import build_training
from posjax.training.restarts import trainers_of


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("topology", str, "VERSION:SHAPE; default v5e:2x2", default="v5e:2x2")
    flags.add_config(without=("dataset", "input_feature", "target_feature"))
    flags.parse(arguments)
    request = Request.of(flags.choices(), Options())
    config = request.resolve()
    trainer = trainers_of(*build_training(request, config))[-1]
    devices = tpu_devices(flags["topology"])
    placement = trainer.placement(config.run.num_seeds, devices)
    compiled = compile_program(trainer, placement, Options().log_every)

    gradient_floats = sum(leaf.size for leaf in jax.tree.leaves(trainer.state_shapes.params))
    print(f"{len(devices)} x {devices[0].device_kind}, batch {config.recipe.batch_size:,}")
    print(f"seeds per device: {placement.slots}; devices per seed: {placement.parts}")
    print(f"memory per device: {compiled_peak_bytes(compiled) / 1e6:.1f} MB")
    # XLA counts a loop's body once, so these are the FLOPs of a single step.
    print(f"FLOPs per device and step: {(compiled.cost_analysis() or {})['flops']:.3g}")
    print(f"gradient per seed: {4 * gradient_floats / 1e6:.2f} MB")
