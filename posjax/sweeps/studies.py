"""The paper's experiments, as grids of runs. A study is one figure."""

import dataclasses
from collections.abc import Mapping, Sequence

from posjax.config.models import ENCODINGS
from posjax.tasks.lists.task import LIST_TASKS
from posjax.tasks.tokens.mixed_task import MIXED_TASKS
from posjax.types import Values

# As in the paper, every variant keeps its biases unless its name says otherwise.
_POSITIONAL: Values = {"model": "positional", "use_bias": True}
_STANDARD: Values = {"model": "standard"}
_BIAS_FREE: Values = {"model": "positional", "use_bias": False}
_RIVALS = {"positional": _POSITIONAL, "standard": _STANDARD, "bias_free": _BIAS_FREE}
_CODES: Values = {"random_codes": True}
_AT_1_AND_3 = ("scale/1", "scale/3")


@dataclasses.dataclass(frozen=True)
class Study:
    """Every task, variant and value of `setting` is a run.

    Attributes:
        experiment: the name that `--experiment` takes.
        variants: the flags of each curve, by the name that `--models` takes.
        setting: the flag that varies along the x axis. Without one, the scale does.
        values: its values in the paper.
        fast_values: those to use with the fast preset, if fewer.
        tests: the figure's rows.
    """

    experiment: str
    title: str
    variants: Mapping[str, Values]
    tasks: Sequence[str] = tuple(LIST_TASKS)
    setting: str | None = None
    values: Sequence[int | None] = (None,)
    fast_values: Sequence[int] = ()
    tests: Sequence[str] = ("scale",)
    metric: str = "mse"


STUDIES = {
    "scale": Study(
        "scale",
        "Error against scale",
        _RIVALS | {name: {"model": name} for name in ("rope", "normalized")},
    ),
    "samples": Study(
        "samples",
        "Error against training samples",
        _RIVALS,
        setting="train_samples",
        values=range(5000, 50_001, 5000),
        fast_values=(5000, 20_000, 50_000),
        tests=_AT_1_AND_3,
    ),
    "length": Study(
        "length",
        "Error against list length",
        _RIVALS,
        setting="n",
        values=(2, 4, 8, 16, 32),
        tests=_AT_1_AND_3,
    ),
    "variable_length": Study(
        "variable_length",
        "Lists of 1 to 8 values",
        {name: {**flags, "variable_length": True} for name, flags in _RIVALS.items()},
    ),
    "encodings": Study(
        "encodings",
        "Positional encodings",
        {name: {**_POSITIONAL, "encoding": name} for name in ENCODINGS},
    ),
    "ablations": Study(
        "ablations",
        "What the attention and the input read",
        {
            **_RIVALS,
            "positional_with_p": {**_POSITIONAL, "positions_in_input": True},
            "standard_without_p": {**_STANDARD, "positions_in_input": False},
            "hybrid": {"model": "hybrid"},
            "normalized": {"model": "normalized"},
        },
    ),
    "small_standard": Study(
        "ablations",
        "Small standard models",
        {f"standard_depth_{depth}": {**_STANDARD, "num_layers": depth} for depth in (1, 4)},
        setting="mlp_width",
        values=(2, 4, 8, 16),
        fast_values=(2, 16),
        tests=_AT_1_AND_3,
    ),
    "khop": Study(
        "khop",
        "k-hop induction heads",
        {name: {"model": name} for name in ("positional", "standard", "hybrid")},
        tasks=("khop",),
        setting="num_layers",
        values=range(1, 9),
        fast_values=range(1, 7),
        tests=("test", "ood/skewed_letters", "ood/three_letters", "ood/unseen_letters"),
        metric="cross_entropy",
    ),
    "mixed": Study(
        "mixed",
        "Mixed-type input",
        _RIVALS | {"gpt2": {"model": "gpt2"}},
        tasks=tuple(MIXED_TASKS),
        tests=("seen_names", "unseen_names"),
    ),
    "khop_codes": Study(
        "codes",
        "k-hop with random codes",
        {name: {"model": name, **_CODES} for name in ("positional", "standard", "hybrid")},
        tasks=("khop",),
        setting="num_layers",
        values=(3,),
        tests=("test", "ood/unseen_letters"),
        metric="cross_entropy",
    ),
    "mixed_codes": Study(
        "codes",
        "Mixed-type input with random codes",
        # A few prompts make most of the error, so it takes many to steady it.
        {name: flags | _CODES | {"eval_samples": 10_000} for name, flags in _RIVALS.items()},
        tasks=tuple(MIXED_TASKS),
        tests=("seen_names", "unseen_names"),
    ),
}
EXPERIMENTS = tuple(dict.fromkeys(study.experiment for study in STUDIES.values()))
