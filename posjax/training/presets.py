"""The two recipes, and the config that a user's choices make of them."""

from collections.abc import Mapping
from typing import Any

from posjax.errors import InputError
from posjax.tasks.list_tasks import TASKS, find_task
from posjax.training.config import Config, check_settings

DEFAULTS: dict[str, Any] = {
    "task": None,
    "model": "positional",
    "preset": "fast",
    "seed": 0,
    "num_seeds": 1,
    "n": 8,
    "variable_length": False,
    "train_samples": 30_000,
    "eval_samples": 1000,
    "scales": tuple(map(float, range(1, 11))),
    "strict_ood": False,
    "dataset": None,
    "input_feature": "inputs",
    "target_feature": "targets",
    "encoding": "one_hot",
}
_PAPER_EPOCHS = 2001


def make_config(equivariant: bool | None = None, /, **choices: Any) -> Config:
    """The preset's settings, with these choices in place of its own.

    `equivariant` comes from a dataset that knows its task's symmetry, whose function then
    need not be importable.
    """
    check_settings(Config, choices)
    chosen = DEFAULTS | choices
    if chosen["task"] is None and chosen["dataset"] is None:
        raise InputError(f"--task is required: one of {', '.join(TASKS)}, or module:function")
    if chosen["task"] is not None and equivariant is None:
        task = find_task(chosen["task"])
        chosen["task"], equivariant = task.name, task.scale_equivariant
    chosen["scales"] = tuple(sorted({float(scale) for scale in chosen["scales"]}))
    chosen.setdefault("positions_in_input", chosen["model"] in ("standard", "normalized"))

    if chosen["preset"] == "paper":
        if chosen["variable_length"]:
            chosen["train_samples"] = choices.get("train_samples", 500_000)
        return Config(**_paper(chosen) | chosen)
    return Config(**_fast(chosen, bool(equivariant)) | chosen)


def _paper(chosen: Mapping[str, Any]) -> dict[str, Any]:
    batch_size = chosen.get("batch_size", 2048 if chosen["variable_length"] else 1000)
    return {
        "num_layers": chosen["n"].bit_length(),  # floor(log2 n) + 1
        "width": 64,
        "mlp_width": 64,
        "num_heads": 2,
        "residual": False,
        "use_bias": True,
        "steps": _PAPER_EPOCHS * -(-chosen["train_samples"] // batch_size),
        "batch_size": batch_size,
        "optimizer": "adam",
        "learning_rate": 1e-4 if chosen["variable_length"] else 5e-4,
        "schedule": "plateau",
        "warmup_steps": 0,
        "clip_norm": 0.0,
        "weight_decay": 0.0,
    }


def _fast(chosen: Mapping[str, Any], equivariant: bool) -> dict[str, Any]:
    return {
        "num_layers": 3 * chosen["n"].bit_length(),
        "width": 16,
        "mlp_width": 32,
        "num_heads": 2,
        "residual": True,
        # Only the positional model gains the task's symmetry by losing its biases.
        "use_bias": not (equivariant and chosen["model"] == "positional"),
        "steps": 10_000,
        "batch_size": 128,
        "optimizer": "soap",
        "learning_rate": 1.4e-2,
        "schedule": "linear",
        "warmup_steps": 200,
        "clip_norm": 1.0,
        "weight_decay": 0.0,
    }
