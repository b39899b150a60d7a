"""What a run is: every setting that its result depends on, and the values each may take."""

import dataclasses
import json
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

from posjax.errors import InputError
from posjax.models.layouts import LAYOUTS
from posjax.models.list_model import ENCODINGS, MODELS
from posjax.models.looped_model import MAX_LENGTH
from posjax.tasks import khop
from posjax.tasks.examples import SplitSpec
from posjax.tasks.mixed import MIXED_TASKS
from posjax.tasks.sampling import check_scale
from posjax.training.settings import check_settings, setting, show

_MAX_TESTS = 100
_MAX_DENSE_LENGTH = 4096
_NETWORK = {"num_layers", "width", "mlp_width", "num_heads", "use_bias"}
_LISTS = {"n", "scales", "strict_ood", "families", "lengths", "input_feature", "target_feature"}
_OWN_SETTINGS = {
    "lists": _NETWORK | _LISTS | {"variable_length", "encoding", "positions_in_input", "residual"},
    "looped": _NETWORK | _LISTS | {"inner_loop", "relu_penalty", "trials"},
    "khop": _NETWORK | {"n", "positions_in_input"},
    "mixed": _NETWORK
    | {"scales", "unseen_names", "layout", "gate_layers", "text_gain"}
    | {"positions_in_input", "residual"},
    "gpt2": {"scales", "unseen_names", "pretrained", "loss_on_prompt"},
}
UNUSED_SETTINGS = {
    kind: set().union(*_OWN_SETTINGS.values()) - own for kind, own in _OWN_SETTINGS.items()
}


def kind_of(task: str | None, model: str) -> str:
    """Which of `UNUSED_SETTINGS` this is. Raises InputError if the model cannot do the task."""
    if task == khop.NAME:
        kinds = dict.fromkeys(("positional", "standard", "rope", "hybrid"), "khop")
    elif task in MIXED_TASKS:
        kinds = dict.fromkeys(MODELS, "mixed") | {"gpt2": "gpt2"}
    else:
        kinds = dict.fromkeys(MODELS, "lists") | {"looped": "looped"}
    if model not in kinds:
        which = f"--task={task}" if task else "a dataset of lists"
        raise InputError(f"--model={model}: for {which}, must be one of {', '.join(kinds)}")
    return kinds[model]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Two runs with equal configs are the same run.

    A field added after a release needs a default that keeps older runs' meaning.
    """

    task: str | None = setting("a built-in task, or module:function for your own")
    model: str = setting("the kind of network", choices=(*MODELS, "looped", "gpt2"))
    preset: str = setting("the recipe that other flags override", choices=("fast", "paper"))
    seed: int = setting("seeds the data, its order and the weights", between=(0, 2**31 - 1))
    num_seeds: int = setting("consecutive seeds to train in one program", between=(1, 1024))

    n: int = setting("values in a list, or tokens for khop", between=(1, 256))
    variable_length: bool = setting("train and test on lengths 1 to n in equal shares")
    train_samples: int = setting("examples to train on", between=(1, 10**8))
    eval_samples: int = setting("examples for validation and for each test", between=(1, 10**6))
    scales: tuple[float, ...] = setting("scales c to test at, with commas between")
    strict_ood: bool = setting("also reject test lists that lie wholly in the training range")
    families: bool = setting("train on zero-mean lists and random walks too", default=False)
    lengths: tuple[int, ...] = setting("list lengths to test at, with commas between", default=())
    unseen_names: bool = setting("report unseen names as the main test for c > 1", default=False)
    dataset: str | None = setting("folder of a prepared TFDS dataset, in place of the sampler")
    input_feature: str = setting("the dataset's feature that holds the lists")
    target_feature: str = setting("the dataset's feature that holds the targets")

    num_layers: int = setting(
        "blocks; for looped, the hidden layers of its one MLP", between=(1, 64)
    )
    width: int = setting("width of the stream", between=(1, 4096))
    mlp_width: int = setting("hidden width of each MLP", between=(1, 16384))
    num_heads: int = setting("attention heads; must divide --width", between=(1, 64))
    encoding: str = setting("the kind of P", choices=ENCODINGS)
    positions_in_input: bool = setting("also append P to the input")
    residual: bool = setting("add each block's input to its output")
    use_bias: bool = setting("give every Dense a bias")
    inner_loop: bool = setting("after each level, run the lower ones again", default=False)
    layout: str = setting("how a prompt lies on the nodes", choices=LAYOUTS, default="compact")
    gate_layers: int = setting(
        "blocks of a second network, which reads the names and gates the values; 0 for none",
        between=(0, 64),
        default=0,
    )
    text_gain: float = setting("multiplies a prompt's one-hot text", between=(0, 100), default=1.0)
    pretrained: str | None = setting("a GPT-2's Hugging Face name, or its folder", default=None)
    loss_on_prompt: bool = setting("train GPT-2 on the prompt's tokens too", default=False)

    steps: int = setting("optimiser steps", between=(0, 10**9))
    batch_size: int = setting("examples a step, over all devices", between=(1, 2**20))
    optimizer: str = setting("the update rule", choices=("soap", "adam", "sgd"))
    learning_rate: float = setting("the peak rate", between=(0, 10**30))
    schedule: str = setting("how the rate falls", choices=("linear", "plateau", "constant"))
    warmup_steps: int = setting("steps over which the rate rises", between=(0, 10**9))
    clip_norm: float = setting("largest gradient norm; 0 for no clipping", between=(0, 10**30))
    weight_decay: float = setting("decoupled, and of matrices only", between=(0, 1))
    relu_penalty: float = setting(
        "on the squared weights of looped's ReLUs", between=(0, 1), default=0.0
    )
    trials: int = setting(
        "short starts of looped, which share 70% of the steps; the best gets the rest",
        between=(0, 100),
        default=0,
    )
    adam_b2: float = setting("decay of Adam's second moment", between=(0, 0.99999), default=0.999)
    plateau_patience: int = setting(
        "epochs with no gain that the plateau schedule allows", between=(0, 10**6), default=50
    )

    dataset_checksum: int | None = setting("set from the dataset's contents", default=None)

    def __post_init__(self) -> None:
        check_settings(self, vars(self))
        if self.width % self.num_heads and self.kind != "looped":
            divisors = [heads for heads in range(1, 65) if self.width % heads == 0]
            raise InputError(
                f"--num_heads={self.num_heads}: must divide --width={self.width}, "
                f"so one of {', '.join(map(str, divisors))}"
            )
        if self.kind in ("khop", "looped") and self.n < 2:
            raise InputError(f"--n={self.n}: must be 2 or more for {self.kind}")
        if self.kind == "looped" and (self.task is None or self.variable_length):
            raise InputError(
                "--model=looped: cuts lists of one length into shorter ones and needs their "
                "targets, so it must have a task, and no --variable_length"
            )
        if self.dataset is None and self.kind != "khop":
            if not 1 <= len(self.scales) <= _MAX_TESTS:
                raise InputError(f"--scales: got {len(self.scales)}, must be 1 to {_MAX_TESTS}")
            for scale in self.scales:
                check_scale(scale)
        if self.lengths:
            self._check_lengths()

    def _check_lengths(self) -> None:
        any_length = self.model == "rope" or self.encoding == "sinusoidal"
        if self.kind == "looped":
            shortest, longest, hint = 1, MAX_LENGTH, ""
        else:
            shortest = 1 if self.variable_length else self.n
            stretches = any_length and not self.positions_in_input and self.encoding != "learned"
            longest = _MAX_DENSE_LENGTH if stretches else self.n
            hint = (
                ". Shorter lists need --variable_length, and longer ones --model=looped, "
                "--model=rope or --encoding=sinusoidal, with no P in the input"
            )
        if self.dataset is not None:
            raise InputError(f"--lengths={show(self.lengths)}: needs the sampler, not --dataset")
        if len(self.lengths) > _MAX_TESTS:
            raise InputError(f"--lengths: got {len(self.lengths)}, must be up to {_MAX_TESTS}")
        if not shortest <= min(self.lengths) <= max(self.lengths) <= longest:
            raise InputError(
                f"--lengths={show(self.lengths)}: must be from {shortest} to {longest:,}{hint}"
            )

    @property
    def kind(self) -> str:
        return kind_of(self.task, self.model)

    @property
    def run_name(self) -> str:
        """Ends in a digest of the whole config, so that different runs do not collide."""
        task = re.sub(r"\W", "_", self.task or "dataset")
        # Settings at their field's default are left out, so that a new field renames no run.
        settings = {k: v for k, v in vars(self).items() if v != getattr(Config, k, None)}
        digest = zlib.crc32(json.dumps(settings, sort_keys=True).encode())
        return f"{task}-{self.model}-{digest:08x}"

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.num_seeds)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.train_samples / self.batch_size)

    def split_spec(self, seed: int) -> SplitSpec:
        names = [field.name for field in dataclasses.fields(SplitSpec)]
        spec = SplitSpec(**{name: getattr(self, name) for name in names})
        return dataclasses.replace(spec, seed=seed)

    def differences(self, saved: "Config") -> list[str]:
        """How a saved run differs from this one. A dataset may move, if its contents stay."""
        return [
            f"{name} is {show(getattr(saved, name))} there and {show(value)} here"
            for name, value in vars(self).items()
            if value != getattr(saved, name) and name != "dataset"
        ]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Config":
        if "kind" in stored:
            raise InputError(f"--workdir holds a {stored['kind']} model, not a training run")
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        try:
            return cls(**fields)
        except (TypeError, InputError) as error:
            raise InputError(
                f"config.json is not that of a training run that this posjax knows ({error})"
            ) from error


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How a run is carried out. These may change when it resumes."""

    checkpoint_every: int = setting("steps between checkpoints", between=(1, 10**9), default=5000)
    log_every: int = setting(
        "steps per dispatch and per line of metrics.jsonl", between=(1, 10_000), default=250
    )
    max_memory_gb: float = setting(
        "refuse a run estimated to need more memory than this", between=(0, 10**6), default=8.0
    )
    tensorboard: bool = setting("write scalars to WORKDIR/tensorboard", default=False)
    profile: bool = setting("trace one dispatch to WORKDIR/profile", default=False)

    def __post_init__(self) -> None:
        check_settings(self, vars(self))
