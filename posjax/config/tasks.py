"""The settings of a run's data: how many examples there are, and how they are drawn or read."""

import dataclasses

from posjax.config.fields import Settings, setting
from posjax.errors import InputError, named

MOST_NODES, _MOST_TOKENS = 16_384, 256
STANDARDIZATIONS = ("standardize_inputs", "standardize_targets")
# The settings that add non-uniform lists (see `tasks/lists/shapes.py`). They modify the output of
# the paper's sampler, and so apply only to a task that uses that sampler.
SHAPES = ("mixed_shapes", "shape_tests")
SCALINGS = (*STANDARDIZATIONS, "linear_path", "detrend")
_MOST_TESTS = 100
# The limits on an out-of-distribution (OOD) scale, which is a multiple of the training range.
# Test lists are drawn again until they reach outside the training range, so at a scale between 1
# and the minimum almost every list would be rejected. Above the maximum, attention logits overflow
# float32.
MIN_OOD_SCALE = 1.05
MAX_SCALE = 1e12


def check_scale(scale: float) -> None:
    """Raises InputError unless lists can be sampled at this scale."""
    if scale != 1 and not MIN_OOD_SCALE <= scale <= MAX_SCALE:
        why = "lies inside the training range, so no OOD list can be drawn; it "
        why = why if scale < 1 else ""
        raise InputError(
            f"{named('scales')}: {scale} {why}must be 1, or from {MIN_OOD_SCALE} to {MAX_SCALE:g}"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    """The settings that every task has."""

    train_samples: int = setting("examples to train on", 30_000, between=(1, 10**8))
    eval_samples: int = setting(
        "examples to validate on, and in each test", 1000, between=(1, 10**6)
    )
    dataset: str | None = setting("an .npz file or a TFDS folder, in place of the sampler", None)
    dataset_checksum: int | None = setting(None, default=None)

    def check_sampling(self, sampled: bool) -> None:
        """Raises InputError if the settings do not suit the source of the examples.

        `sampled` is True if the examples are sampled, and False if they are stored.
        """


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaleSettings(DataSettings):
    scales: tuple[float, ...] = setting(
        "scales c to test at, as multiples of the training range", tuple(range(1, 11))
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "scales", tuple(sorted(set(self.scales))))

    def check_sampling(self, sampled: bool) -> None:
        if sampled and not 1 <= len(self.scales) <= _MOST_TESTS:
            count = len(self.scales)
            raise InputError(f"{named('scales')}: got {count}, must be 1 to {_MOST_TESTS}")
        for scale in self.scales if sampled else ():
            check_scale(scale)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArraySettings(ScaleSettings):
    n: int = setting("values in a list, tokens, or vertices", 8, between=(1, MOST_NODES))
    variable_length: bool = setting("train and test on lengths 1 to n", default=False)
    strict_ood: bool = setting("reject test lists that lie wholly in the training range", False)
    families: bool = setting("also train on zero-mean lists and random walks", default=False)
    mixed_shapes: bool = setting("train on lists of many shapes, not only on uniform ones", False)
    shape_tests: bool = setting("test heavy tails, ties, an outlier and nearly sorted lists", False)
    lengths: tuple[int, ...] = setting("lengths, or numbers of vertices, to test at", default=())
    input_feature: str = setting("the dataset's feature that holds the inputs", default="inputs")
    target_feature: str = setting("the dataset's feature that holds the targets", default="targets")
    num_classes: int | None = setting("the targets are this many classes", None, between=(2, 2**16))
    per_example: bool = setting("the targets are for whole examples, not for each node", False)
    holdout: float | None = setting(
        "fraction of your examples to validate on; duplicates stay on the same side",
        None,  # With None, a random tenth is held out, regardless of duplicates and classes.
        between=(0, 0.9),
    )
    standardize_inputs: bool = setting("bring the inputs to unit size", False)
    standardize_targets: bool = setting("have the network predict standardised targets", False)
    linear_path: bool = setting("add a ridge regression's output to the network's", False)
    detrend: bool = setting("subtract each input's own mean before the network reads it", False)
    label_smoothing: float = setting(
        "fraction of each training label spread over all classes", 0.0, between=(0, 1)
    )
    labels: tuple[object, ...] | None = setting(None, None)
    columns: tuple[str, ...] | None = setting(None, None)
    target_columns: tuple[str, ...] | None = setting(None, None)
    # Whether, in fine-tuning, the new data's classes and columns were matched by name to those of
    # the starting model. If False, they were matched by position.
    matched_by_name: bool = setting(None, False)
    column_order: tuple[int, ...] | None = setting(None, None)
    transitions: str | None = setting(None, None)
    num_symbols: int | None = setting(None, None)
    in_features: int | None = setting(None, None)
    out_features: int | None = setting(None, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "lengths", tuple(sorted(set(self.lengths))))

    @property
    def scalings(self) -> dict[str, bool]:
        """The settings that add a scaling or a skip connection around the network."""
        return {name: getattr(self, name) for name in SCALINGS}

    def check_sampling(self, sampled: bool) -> None:
        super().check_sampling(sampled)
        if self.lengths and not sampled:
            raise InputError(f"{named('lengths', self.lengths)}: needs a sampler, not stored data")
        if len(self.lengths) > _MOST_TESTS:
            count = len(self.lengths)
            raise InputError(f"{named('lengths')}: got {count}, must be up to {_MOST_TESTS}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphSettings(ScaleSettings):
    n: int = setting("vertices in a graph", 5, between=(2, 64))
    lengths: tuple[int, ...] = setting("numbers of vertices to test at", ())
    # Lets a stored run of a user's own task be recognised as a graph task when it is loaded.
    of_graphs: bool = setting(None, True)

    def check_sampling(self, sampled: bool) -> None:
        super().check_sampling(sampled)
        if not sampled:
            raise InputError(f"{named('dataset')}: a graph task draws its own graphs; drop it")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Renamable(Settings):
    """The settings of a task that is invariant to renaming its symbols."""

    random_codes: bool = setting("randomly rename each training example's symbols", False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KHopSettings(DataSettings, Renamable):
    n: int = setting("tokens in an input", between=(2, _MOST_TOKENS))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedSettings(ScaleSettings, Renamable):
    unseen_names: bool = setting("report unseen names as the main test for c > 1", default=False)
