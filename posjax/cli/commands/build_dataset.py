"""Writes a task's train, validation and test splits as a TFDS dataset, and prints its folder."""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Sequence

from posjax.cli.flags import Flags
from posjax.config.process import Options
from posjax.config.tasks import SCALINGS, SHAPES
from posjax.errors import InputError, named
from posjax.tasks.examples import SplitPlan
from posjax.tasks.io.installed import check_tfds_installed
from posjax.training.preparation.memory import check_data_memory
from posjax.training.preparation.resolve import Request


def main(arguments: Sequence[str]) -> None:
    flags = Flags(__doc__)
    flags.add(
        "data_dir",
        str,
        "the TFDS root, local or gs://; default data",
        default="data",
    )
    flags.add_config(only=["task", *(field.name for field in dataclasses.fields(SplitPlan))])
    flags.add_settings(Options, ["max_memory_gb"])
    flags.parse(arguments)
    options = Options(**flags.given(Options))
    request = Request.of(flags.choices(), options)
    if request.task.SpecType.may_be_infinite:
        name = named("task", request.task.name)
        raise InputError(f"{name}: no dataset can be built, as its values may be infinite")
    config = request.resolve()
    # A dataset holds the sampled values unscaled, since the run that reads it does its own scaling.
    # By default the dataset must be the paper's benchmark, which has only lists of uniformly drawn
    # values. The settings in `SHAPES` add other kinds of lists, so turn them off unless the user
    # gave them.
    off = [*SCALINGS, *(name for name in SHAPES if name not in config.chosen)]
    task = request.task.with_settings(config.values | dict.fromkeys(off, False))
    seed = config.run.seed
    check_data_memory(config, task, options)
    check_tfds_installed()
    # Imported after the check, which gives a clear error if TFDS is missing.
    import tensorflow_datasets as tfds

    from posjax.tasks.io.building import build_dataset

    splits = task.splits(seed)
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    # Hide TFDS's misleading message that it is downloading.
    with contextlib.redirect_stdout(io.StringIO()):
        folder = build_dataset(task, seed, splits, flags["data_dir"])
    print(folder)
