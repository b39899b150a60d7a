"""Writes a task's splits as a versioned TFDS dataset."""

import dataclasses
import json
import re
import zlib
from collections.abc import Iterator

import jax
import tensorflow_datasets as tfds
from etils import epath

from posjax.errors import RunError
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples, Splits
from posjax.tasks.io.schema import (
    DATASET_VERSION,
    METADATA_KEY,
    as_record,
    other_split,
    scale_split,
)
from posjax.types import Tree


def build_dataset(task: BaseTask, seed: int, splits: Splits, data_dir: str) -> epath.Path:
    """Writes the dataset, and returns its folder.

    TFDS renames it into place once it is complete.
    """
    plan = task.split_plan(seed)
    shapes = {name: value for name, value in task.facts(vars(task.settings)).items() if value}
    metadata = {
        "settings": {"task": task.name, **dataclasses.asdict(plan), **shapes},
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

    Builder.BUILDER_CONFIGS = [
        tfds.core.BuilderConfig(name=f"n{plan.n}_seed{plan.seed}_{digest:08x}")
    ]
    # Without these two settings TFDS looks for the dataset online.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    try:
        builder = Builder(data_dir=data_dir, file_format="array_record")
        builder.download_and_prepare(download_config=offline)
    except OSError as error:
        raise RunError(f"could not write to --data_dir={data_dir}: {error}") from error
    return epath.Path(builder.data_dir)
