"""Writes a task's splits as a versioned TFDS dataset."""

import dataclasses
import json
import os
import posixpath
import re
import tempfile
import zlib
from collections.abc import Iterator

import jax
import tensorflow_datasets as tfds

from posjax.config.tasks import SHAPES
from posjax.paths import Path, as_path, reading, writing
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples, Splits
from posjax.tasks.io.schema import (
    DATASET_VERSION,
    INFO_FILE,
    METADATA_KEY,
    as_record,
    other_split,
    scale_split,
)
from posjax.types import Tree


def build_dataset(task: BaseTask, seed: int, splits: Splits, data_dir: str) -> str:
    """Writes the dataset unless it is already there, and returns its folder."""
    plan = task.split_plan(seed)
    shapes = {name: value for name, value in task.facts(vars(task.settings)).items() if value}
    # The metadata is hashed into the folder's name. The `SHAPES` settings, which add non-uniform
    # lists, are left out when they are off, so that they then have no effect on the name.
    drawn = {k: v for k, v in dataclasses.asdict(plan).items() if v or k not in SHAPES}
    metadata = {
        "settings": {"task": task.name, **drawn, **shapes},
        "scale_equivariant": task.scale_equivariant,
        "others": list(splits.others),
    }
    # Hash the targets too, so that an edited task does not reuse its old dataset.
    digest = zlib.crc32(splits.train.targets.tobytes(), zlib.crc32(json.dumps(metadata).encode()))
    named = {"train": splits.train, "validation": splits.validation}
    named |= {scale_split(scale): examples for scale, examples in splits.tests.items()}
    named |= {other_split(path): examples for path, examples in splits.others.items()}

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        name = "posjax_" + re.sub(r"[^a-z0-9]+", "_", str(task.name).lower())
        VERSION = tfds.core.Version(DATASET_VERSION)

        def _info(self) -> tfds.core.DatasetInfo:
            features = jax.tree.map(
                lambda array: tfds.features.Tensor(shape=array.shape[1:], dtype=array.dtype.type),
                as_record(splits.train),
            )
            return tfds.core.DatasetInfo(
                builder=self,
                description=f"Inputs and targets of the task {task.name}, with n = {plan.n}.",
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("inputs", "targets"),
                disable_shuffling=True,  # Keep the sampler's order.
                metadata=tfds.core.MetadataDict({METADATA_KEY: metadata}),
            )

        def _split_generators(self, _: object) -> dict[str, Tree]:
            return {name: self._generate_examples(split) for name, split in named.items()}

        def _generate_examples(self, split: Examples) -> Iterator[tuple[int, Tree]]:
            for index in range(len(split.targets)):
                yield index, as_record(split.rows(index))

    config = tfds.core.BuilderConfig(name=f"n{plan.n}_seed{plan.seed}_{digest:08x}")
    Builder.BUILDER_CONFIGS = [config]
    root, folder = as_path(data_dir), f"{Builder.name}/{config.name}/{DATASET_VERSION}"
    if root.is_local:
        with writing(root):
            _prepare(Builder, root)
    else:
        _prepare_in_a_bucket(Builder, root, folder)
    return posixpath.join(os.path.expanduser(data_dir), folder)


def _prepare(builder: type[tfds.core.DatasetBuilder], local_root: Path) -> None:
    """Builds the dataset on a local disk. TFDS renames the finished folder into place."""
    # Without these two settings TFDS looks for the dataset online.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    instance = builder(data_dir=local_root.text, file_format="array_record")
    instance.download_and_prepare(download_config=offline)


def _prepare_in_a_bucket(builder: type[tfds.core.DatasetBuilder], root: Path, folder: str) -> None:
    """Builds the dataset locally and uploads it, since ArrayRecord cannot write to a bucket."""
    target = root / folder
    with reading(target):
        if (target / INFO_FILE).exists():
            return
    with writing(target), tempfile.TemporaryDirectory() as staging:
        _prepare(builder, as_path(staging))
        built = as_path(staging) / folder
        # A bucket cannot rename a finished folder into place. Instead, upload `INFO_FILE` last:
        # without that file, a partial upload does not count as a dataset.
        built.copy_to(target, set(built.files()) - {INFO_FILE})
        built.copy_to(target, [INFO_FILE])
