"""The presets: for each kind of model, named tables of default settings.

A preset is a function from a `Problem` to a dict of settings. It omits the settings that keep their
field's default.

A preset may depend on the task and its data. But when a user overrides one setting, the preset's
other values stay as they are, with three exceptions: the number of heads is chosen to divide the
width, the `paper` preset computes its steps from its number of epochs, and biases are kept if
`symmetries` is off.

A stored run resumes with the values that it began with, so a preset may be improved at any time.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

from posjax.config.symmetry import EQUIVARIANT, Standardization, Symmetries
from posjax.config.tasks import SCALINGS
from posjax.types import Values

_HOLDOUT, _FEWEST_STEPS = 0.1, 600
# With at least this many examples and per-node targets, a user's data gets the same deep network as
# the paper's tasks.
_MANY_EXAMPLES = 5000
# In an input longer than this, neighbouring values are grouped into one node (one position of the
# network's input). The first limit is for a user's own data with one target per example, and the
# second is for all other tasks.
_LONG_SERIES, _LONG_LIST = 64, 256
_PAPER_EPOCHS = 2001
_PAPER_ADAM: Values = {
    "optimizer": "adam",
    "learning_rate": 5e-4,
    "schedule": "plateau",
    "warmup_steps": 0,
    "clip_norm": 0.0,
}


@dataclasses.dataclass(frozen=True)
class Problem:
    """The facts about a task and a model that a preset may depend on.

    Each boolean field mirrors the task's attribute of the same name.

    Attributes:
        given: the settings that are already decided, either by the user or by the task's data.
        find_symmetries: tests the task for symmetries. It is a callback, so that the test runs only
            if a preset needs it: the test may call a user's function many times.
        standardization: returns whether the sampled inputs and targets need to be standardised, for
            a model with the given symmetries.
    """

    model: str
    given: Values
    find_symmetries: Callable[[], Symmetries]
    standardization: Callable[[Symmetries], Standardization]
    stored: bool
    custom_loss: bool
    has_papers_lists: bool
    has_own_data: bool
    has_other_lengths: bool
    follows_a_trend: bool
    inputs_need_scaling: bool
    inputs_may_be_ids: bool
    targets_need_scaling: bool

    @property
    def levels(self) -> int:
        """floor(log2 n) + 1, which is the paper's number of layers."""
        return self.given.get("n", 8).bit_length()

    @property
    def has_classes(self) -> bool:
        return bool(self.given.get("num_classes"))

    @property
    def needs_positions(self) -> bool:
        """Whether the positional encodings P must be appended to the input.

        Standard attention has no other way to see the order of the nodes.
        """
        return self.model in ("standard", "normalized")

    def symmetries(self, by_default: bool) -> Values:
        wanted = self.given.get("symmetries", by_default)
        return {"symmetries": wanted} | (self.found._asdict() if wanted else {})

    @property
    def list_symmetries(self) -> Values:
        """The symmetry, standardisation and bias settings of a Transformer on lists.

        The standardisation is chosen so that it preserves the symmetries. By default, symmetries
        are enforced only for the `positional` and `normalized` models. A positional model becomes
        scale-equivariant simply by dropping its biases.
        """
        row = self.symmetries(by_default=self.model in ("positional", "normalized"))
        needed = self.standardization(self.found if row["symmetries"] else Symmetries())
        row |= needed.symmetries._asdict() | needed.settings
        is_scale_equivariant = (
            self.model == "positional" and row.get("scale_symmetry") == EQUIVARIANT
        )
        return row | {"use_bias": not is_scale_equivariant}

    @property
    def looped_symmetries(self) -> Values:
        """The symmetry settings of a looped model.

        The only symmetry that it can have is scale equivariance, which comes from dropping its
        biases. The other symmetries would require normalising the input, and that would obscure the
        algorithm that is extracted from the trained model.
        """
        row = self.symmetries(by_default=True)
        equivariant = row.get("scale_symmetry") == EQUIVARIANT
        scale = EQUIVARIANT if equivariant and not self.given.get("use_bias") else None
        return row | Symmetries(scale)._asdict() | {"use_bias": not equivariant}

    def shapes(self, in_training: bool) -> Values:
        """Returns the settings that add non-uniform lists, such as those with heavy tails or ties.

        The model is tested on such lists, and with `in_training` it is trained on them too. Both
        settings are off unless the task draws its lists from the paper's sampler.
        """
        applies = self.has_papers_lists and not self.stored
        return {"mixed_shapes": applies and in_training, "shape_tests": applies}

    @functools.cached_property
    def found(self) -> Symmetries:
        return self.find_symmetries()

    def epochs(self, count: int, train_samples: int, batch_size: int) -> Values:
        sizes = {"train_samples": train_samples, "batch_size": batch_size}
        samples, batch = (self.given.get(name, size) for name, size in sizes.items())
        return sizes | {"steps": count * math.ceil(samples / batch)}


Presets = Mapping[str, Callable[[Problem], Values]]


def default_preset(presets: Presets, model: str) -> str:
    """Returns `quick` for the positional model, if `presets` has it, and otherwise `fast`.

    The `quick` preset was tuned for positional attention only.
    """
    return "quick" if "quick" in presets and model == "positional" else "fast"


def _on_own_data(problem: Problem, most_steps: int) -> Values:
    """Returns the settings for training on a user's own arrays, or nothing for other tasks.

    These settings standardise the data if needed, choose the number of steps from the number of
    examples, and turn on early stopping.
    """
    if not problem.has_own_data:
        return {}
    samples = problem.given["train_samples"]
    steps = min(max(2 * samples, _FEWEST_STEPS), most_steps)
    return {
        "holdout": _HOLDOUT,
        "standardize_inputs": problem.inputs_need_scaling,
        "standardize_targets": problem.targets_need_scaling,
        "steps": steps,
        "patience": steps // 2,
        **({"batch_size": 32, "warmup_steps": 30} if samples < _MANY_EXAMPLES else {}),
    }


def _sized(problem: Problem, most_steps: int) -> Values:
    """Returns the settings that adapt a Transformer to a user's own arrays or to long lists.

    They override the preset's usual values. For any other task, the result is empty.
    """
    n, per_example = problem.given.get("n", 8), problem.given.get("per_example")
    row = _on_own_data(problem, most_steps)
    if row and (per_example or problem.given["train_samples"] < _MANY_EXAMPLES):
        row |= _for_real_data(problem)
    if n <= (_LONG_SERIES if row and per_example else _LONG_LIST):
        return row
    # Use about sqrt(n) nodes of sqrt(n) values each. If every value has its own target, the
    # network's width must be large enough for a node to carry all of its values.
    patch_size = math.isqrt(n - 1) + 1
    width = 32 if per_example else 2 ** (2 * patch_size - 1).bit_length()
    sizes = {"patch_size": patch_size, "width": width, "mlp_width": 2 * width, "batch_size": 32}
    sampled = {"train_samples": 2**23 // n, "eval_samples": 2**18 // n, "num_layers": 4}
    if row and per_example and problem.has_classes and not problem.custom_loss:
        # Without label smoothing, overconfident predictions raise the validation loss, and early
        # stopping ends training long before the accuracy peaks.
        row["label_smoothing"] = 0.1
    return sizes | sampled | row | ({"pooling": "mean"} if per_example else {})


def _for_real_data(problem: Problem) -> Values:
    """Returns the settings of a shallow network, for training on a user's own arrays.

    They are used if there are few examples, or if there is one target per example. In the second
    case, a linear skip connection (`linear_path`) is added too.
    """
    given = problem.given
    row = {
        "num_layers": min(max(given["train_samples"] // 1000, 2), 3 * problem.levels),
        "num_heads": math.gcd(4, given.get("width", 16)),
        "key_width": 4,
        "paired_init": True,
        "schedule": "linear",
        "weight_decay": 0.1,
        "attention_lr_factor": 5.0 if problem.model == "positional" else 1.0,
        "bias_lr_factor": 1.0,
        "bias_decay": 0.0,
    }
    # The settings below make the model accept only inputs of its training length. So skip them if a
    # held-out split has another length.
    if problem.has_other_lengths:
        return row
    # Only the linear skip connection can extrapolate a trend past the training range.
    if problem.follows_a_trend:
        row |= dict.fromkeys(SCALINGS, True)
    if not given["per_example"]:
        return row
    return row | {
        "standardize_inputs": True,
        "standardize_targets": not problem.has_classes,
        "linear_path": True,
        "positions_in_input": True,
        "pooling": "mean" if given["variable_length"] else "all",
    }


LISTS: Presets = {
    "quick": lambda problem: {
        "num_layers": 3 * problem.levels,
        "num_heads": math.gcd(4, problem.given.get("width", 16)),
        "key_width": 4,
        **problem.list_symmetries,
        **problem.shapes(in_training=True),
        "positions_in_input": problem.needs_positions,
        "paired_init": True,
        # `root_loss` minimises the square root of each example's loss. It is off for a custom loss,
        # which may be negative. It is also off for a user's data, because a model trained with it
        # predicts the median of noisy targets instead of their mean.
        "root_loss": not (problem.custom_loss or problem.has_own_data or problem.has_classes),
        "steps": 5500,
        "schedule": "eased",
        "attention_lr_factor": 3.0,
        # On large inputs the biases become negligible, so a solution that relies on them does not
        # extrapolate. Keep them small, so that the network relies on its weights.
        "bias_lr_factor": 0.1,
        "bias_decay": 0.2,
        **_sized(problem, most_steps=5500),
    },
    "fast": lambda problem: {
        "num_layers": 3 * problem.levels,
        **problem.list_symmetries,
        **problem.shapes(in_training=True),
        "positions_in_input": problem.needs_positions,
        **_sized(problem, most_steps=10_000),
    },
    "paper": lambda problem: {
        "holdout": _HOLDOUT if problem.has_own_data else None,
        "num_layers": problem.levels,
        "width": 64,
        "mlp_width": 64,
        "residual": False,
        **problem.symmetries(by_default=False),
        **problem.shapes(in_training=False),
        "positions_in_input": problem.needs_positions,
        **_PAPER_ADAM,
        **(
            {**problem.epochs(_PAPER_EPOCHS, 500_000, 2048), "learning_rate": 1e-4}
            if problem.given.get("variable_length")
            else problem.epochs(_PAPER_EPOCHS, 30_000, 1000)
        ),
    },
}

KHOP: Presets = {
    # With the paper's 3 heads and no weight decay, the standard model stalls near 98% accuracy.
    "fast": lambda problem: {
        "n": 32,
        "random_codes": True,
        "train_samples": 50_000,
        "width": 48,
        "mlp_width": 96,
        "num_heads": 6,
        "positions_in_input": problem.needs_positions,
        "steps": 4000,
        "batch_size": 32,
        "learning_rate": 2e-2,
        "weight_decay": 0.1,
        "adam_b2": 0.95,
    },
    "paper": lambda problem: {
        "n": 99,
        "train_samples": 50_000,
        "width": 60,
        "mlp_width": 240,
        "num_heads": 3,
        "positions_in_input": problem.needs_positions,
        **_PAPER_ADAM,
        "steps": 100_000,
        "batch_size": 64,
        "schedule": "constant",
        "clip_norm": 1.0,
        "weight_decay": 0.1,
        "adam_b2": 0.95,
    },
}

PROMPTS: Presets = {
    "fast": lambda problem: {
        "train_samples": 50_000,
        "random_codes": True,
        **(
            {"gate_layers": 1, "use_bias": False}
            if problem.model == "positional"
            # Only the positional model has a separate network (`gate_layers`) that reads the names.
            # In the other models, one network must carry both names and values, so it is wider.
            else {"width": 32, "mlp_width": 64}
        ),
        "positions_in_input": problem.needs_positions,
        # With a gain of 1, the loss stalls for thousands of steps at the best MSE that is possible
        # without reading the query.
        "text_gain": 5.0,
        "steps": 12_000,
        "learning_rate": 5e-3,
    },
    "paper": lambda problem: {
        "unseen_names": True,
        "layout": "characters",
        "width": 32,
        "residual": False,
        "positions_in_input": problem.needs_positions,
        **_PAPER_ADAM,
        **problem.epochs(_PAPER_EPOCHS, 50_000, 1000),
        "plateau_patience": 10,
    },
}

GPT2: Presets = {
    "fast": lambda problem: {
        "train_samples": 50_000,
        "eval_samples": 32,
        "random_codes": True,
        "pretrained": "distilbert/distilgpt2",
        "loss_on_prompt": False,
        "steps": 60,
        "batch_size": 8,
        "optimizer": "adam",
        "learning_rate": 2e-4,
        "warmup_steps": 5,
    },
    "paper": lambda problem: {
        "unseen_names": True,
        "pretrained": "openai-community/gpt2-large",
        "loss_on_prompt": True,
        **problem.epochs(3, 50_000, 16),
        "optimizer": "adam",
        "learning_rate": 2e-5,
        "warmup_steps": 100,
    },
}

_PARTNER_ON_NUMBERS: Values = {
    "lengths": (16, 64, 256, 1000, 4096),
    "num_layers": 3,
    "width": 8,
    "mlp_width": 16,
    "relu_penalty": 3e-4,
    "steps": 10_000,
    "batch_size": 32,
    "learning_rate": 0.02,
    "schedule": "quadratic",
}
_PARTNER_ON_CLASSES: Values = {
    "lengths": (41, 100, 250, 500, 4096),
    "num_layers": 1,
    "width": 32,
    "mlp_width": 192,
    "steps": 6500,
    "batch_size": 12,
    "learning_rate": 0.01,
    "weight_decay": 0.3,
}
PARTNER: Presets = {
    "fast": lambda problem: {
        "n": 16,
        "train_samples": 20_000,
        "families": problem.has_papers_lists,
        **problem.shapes(in_training=False),
        "semirings": True,
        **problem.looped_symmetries,
        "warmup_steps": 50,
        **(_PARTNER_ON_CLASSES if problem.has_classes else _PARTNER_ON_NUMBERS),
        **({"lengths": ()} if problem.stored else {}),
        **({"holdout": _HOLDOUT} if problem.has_own_data else {}),
    }
}

_GRAPH_DATA: Values = {
    "train_samples": 10_000,
    "eval_samples": 250,
    "scales": (1, 3, 10, 100, 1000),
}
PAIRS: Presets = {
    "fast": lambda problem: {
        **_GRAPH_DATA,
        "lengths": (8, 16, 64, 256),
        "restarts": 64,
        "steps": 1500,
        "batch_size": 8,
        "optimizer": "adam",
        "adam_b2": 0.99,
        "learning_rate": 0.03,
        "warmup_steps": 20,
        # The network learns a bias as the starting value for a pair of vertices with no edge. That
        # bias may need to grow very large, so biases get a higher learning rate.
        "bias_lr_factor": 3.0,
    }
}
GRAPHS: Presets = {
    "fast": lambda problem: {
        **_GRAPH_DATA,
        "num_layers": 6,
        "positions_in_input": problem.needs_positions,
        "steps": 5000,
        "batch_size": 32,
        "learning_rate": 0.01,
    }
}


def _for_a_users_module(problem: Problem) -> Values:
    """Returns the settings for training a user's own Flax module.

    Inputs that might be integer ids are not standardised, since the module may use them to index an
    embedding.
    """
    needed = problem.standardization(Symmetries())
    row = needed.settings | problem.shapes(in_training=True)
    row |= _on_own_data(problem, most_steps=10_000)
    may_be_ids = problem.inputs_may_be_ids or needed.inputs_may_be_ids
    return row | ({"standardize_inputs": False} if may_be_ids else {})


# The presets for learning a dynamic program on two sequences. The search for the program samples
# its own pairs of sequences, and fits the answers for their prefixes. So the examples that are
# configured here are used only for scoring.
TABLES: Presets = {
    "fast": lambda problem: {
        "train_samples": 200,
        "eval_samples": 200,
        "scales": (1, 10, 1000),
        "lengths": (64, 256),
    }
}

CUSTOM: Presets = {"fast": _for_a_users_module}
