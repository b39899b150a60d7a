"""Compiles a run's training step for a TPU topology, with no TPU, and prints what it costs."""

import dataclasses
from collections.abc import Sequence

import jax

from posjax.cli.flags import Flags
from posjax.performance.ahead_of_time import compile_dispatch, tpu_devices
from posjax.performance.timing import compiled_peak_bytes
from posjax.training.config import Config, Options
from posjax.training.experiments import experiment_for
from posjax.training.presets import make_config


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add("topology", str, "VERSION:SHAPE; default v5e:2x2", default="v5e:2x2")
    about_datasets = ("dataset", "input_feature", "target_feature")
    names = [field.name for field in dataclasses.fields(Config) if field.name not in about_datasets]
    flags.add_settings(Config, names)
    flags.parse(arguments)
    experiment = experiment_for(make_config(**flags.given(Config)))
    devices = tpu_devices(flags["topology"])
    compiled = compile_dispatch(experiment, devices, Options().log_every)

    gradient_floats = sum(leaf.size for leaf in jax.tree.leaves(experiment.state_shapes.params))
    print(f"{len(devices)} x {devices[0].device_kind}, batch {experiment.config.batch_size:,}")
    print(f"memory per device: {compiled_peak_bytes(compiled) / 1e6:.1f} MB")
    # XLA counts a loop's body once, so this is one step and not one dispatch.
    print(f"FLOPs per device and step: {compiled.cost_analysis()['flops']:.3g}")
    print(f"gradient: {4 * gradient_floats / 1e6:.2f} MB")
