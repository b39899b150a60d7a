"""The two recipes of each kind of run, and the config that a user's choices make of them."""

from collections.abc import Callable, Mapping
from typing import Any

from posjax.errors import InputError
from posjax.tasks.list_tasks import find_task
from posjax.tasks.names import BUILT_IN, canonical_name
from posjax.training.config import UNUSED_SETTINGS, Config, kind_of
from posjax.training.settings import check_settings, show

DEFAULTS: dict[str, Any] = {
    "task": None,
    "model": "positional",
    "preset": "fast",
    "seed": 0,
    "num_seeds": 1,
    "variable_length": False,
    "scales": tuple(map(float, range(1, 11))),
    "strict_ood": False,
    "dataset": None,
    "input_feature": "inputs",
    "target_feature": "targets",
    "encoding": "one_hot",
}
_Settings = dict[str, Any]
_LIST_SIZES = {"n": 8, "train_samples": 30_000, "eval_samples": 1000}
_TOKEN_SIZES = _LIST_SIZES | {"train_samples": 50_000}
_SOAP = {
    "optimizer": "soap",
    "schedule": "linear",
    "warmup_steps": 200,
    "clip_norm": 1.0,
    "weight_decay": 0.0,
}


def make_config(equivariant: bool | None = None, /, **choices: Any) -> Config:
    """The preset's settings, with these choices in place of its own.

    `equivariant` comes from a dataset that knows its task's symmetry, whose function then
    need not be importable.
    """
    check_settings(Config, choices)
    if choices.get("task") is not None:
        choices["task"] = canonical_name(choices["task"])
    elif choices.get("dataset") is None:
        raise InputError(f"--task is required: one of {', '.join(BUILT_IN)}, or module:function")
    if "scales" in choices:
        choices["scales"] = tuple(sorted({float(scale) for scale in choices["scales"]}))
    if "lengths" in choices:
        choices["lengths"] = tuple(sorted(set(choices["lengths"])))
    chosen = DEFAULTS | choices
    kind = kind_of(chosen["task"], chosen["model"])
    if kind in ("lists", "looped") and chosen["task"] is not None and equivariant is None:
        equivariant = find_task(chosen["task"]).scale_equivariant
    if (kind, chosen["preset"]) not in _RECIPES:
        raise InputError(f"--preset=paper: the paper has no --model={chosen['model']}; use fast")

    recipe = _RECIPES[kind, chosen["preset"]](chosen | {"equivariant": bool(equivariant)})
    by_model = {"positions_in_input": chosen["model"] in ("standard", "normalized")}
    settings: _Settings = DEFAULTS | by_model | recipe
    for name in UNUSED_SETTINGS[kind] & choices.keys():
        if choices[name] != settings.get(name, getattr(Config, name, None)):
            raise InputError(
                f"--{name}={show(choices[name])}: does not apply to --task={chosen['task']} "
                f"--model={chosen['model']}; drop it"
            )
    return Config(**settings | choices)


def _paper_lists(chosen: _Settings) -> _Settings:
    variable = chosen["variable_length"]
    sizes = _LIST_SIZES | {"train_samples": 500_000 if variable else 30_000}
    sizes |= {"batch_size": 2048 if variable else 1000}
    return sizes | {
        "num_layers": chosen.get("n", 8).bit_length(),  # floor(log2 n) + 1
        "width": 64,
        "mlp_width": 64,
        "num_heads": 2,
        "residual": False,
        "use_bias": True,
        "steps": _steps(2001, sizes | chosen),
        "optimizer": "adam",
        "learning_rate": 1e-4 if variable else 5e-4,
        "schedule": "plateau",
        "warmup_steps": 0,
        "clip_norm": 0.0,
        "weight_decay": 0.0,
    }


def _fast_lists(chosen: _Settings) -> _Settings:
    return {
        **_LIST_SIZES,
        **_SOAP,
        "num_layers": 3 * chosen.get("n", 8).bit_length(),
        "width": 16,
        "mlp_width": 32,
        "num_heads": 2,
        "residual": True,
        # Only the positional model gains the task's symmetry by losing its biases.
        "use_bias": not (chosen["equivariant"] and chosen["model"] == "positional"),
        "steps": 10_000,
        "batch_size": 128,
        "learning_rate": 1.4e-2,
    }


def _fast_looped(chosen: _Settings) -> _Settings:
    # Spare heads and several starts make it likely that the one exact algorithm is found.
    # Sums and minima need neither, and sorting's inner loop leaves no time for them.
    search = {"num_heads": 8, "trials": 3, "steps": 56_000, "train_samples": 100_000}
    plain = {"num_heads": 4, "steps": 30_000}
    return {
        **_LIST_SIZES,
        **_SOAP,
        "n": 16,
        "families": True,
        "lengths": () if chosen["dataset"] else (16, 64, 256, 1000, 4096),
        "encoding": "binary",
        "inner_loop": chosen["task"] == "sort",
        "num_layers": 2,
        "width": 6,
        "mlp_width": 24,
        "residual": True,
        "use_bias": not chosen["equivariant"],
        **(plain if chosen["task"] in ("cumsum", "cummin", "sort") else search),
        "batch_size": 32,
        "learning_rate": 1e-2,
        "relu_penalty": 1e-3,
    }


def _paper_khop(chosen: _Settings) -> _Settings:
    return _TOKEN_SIZES | {
        "n": 99,
        "scales": (),
        "encoding": "learned",
        "num_layers": 3,
        "width": 60,
        "mlp_width": 240,
        "num_heads": 3,
        "residual": True,
        "use_bias": True,
        "steps": 100_000,
        "batch_size": 64,
        "optimizer": "adam",
        "adam_b2": 0.95,
        "learning_rate": 5e-4,
        "schedule": "constant",
        "warmup_steps": 0,
        "clip_norm": 1.0,
        "weight_decay": 0.1,
    }


def _fast_khop(chosen: _Settings) -> _Settings:
    sizes = {"n": 32, "width": 48, "mlp_width": 96, "steps": 4000, "batch_size": 32}
    # With the paper's 3 heads and no decay, the standard model stalls near 98% accuracy.
    tuned = {"num_heads": 6, "learning_rate": 2e-2, "weight_decay": 0.1}
    return _paper_khop(chosen) | _SOAP | sizes | tuned


def _paper_mixed(chosen: _Settings) -> _Settings:
    return _paper_lists(_TOKEN_SIZES | chosen) | {
        **_TOKEN_SIZES,
        "layout": "characters",
        "unseen_names": True,
        "num_layers": 3,
        "width": 32,
        "mlp_width": 32,
        "plateau_patience": 10,
    }


def _fast_mixed(chosen: _Settings) -> _Settings:
    gate_layers = 1 if chosen["model"] == "positional" else 0
    gated = chosen.get("gate_layers", gate_layers) > 0
    return {
        **_TOKEN_SIZES,
        **_SOAP,
        "gate_layers": gate_layers,
        # At 1, training stays for thousands of steps at the query-blind floor.
        "text_gain": 5.0,
        "num_layers": 3,
        # Without gates, the one network needs room for the names too.
        "width": 16 if gated else 32,
        "mlp_width": 32 if gated else 64,
        "num_heads": 2,
        "residual": True,
        "use_bias": not (gated and chosen["model"] == "positional"),
        "steps": 12_000,
        "batch_size": 128,
        "learning_rate": 5e-3,
    }


def _paper_gpt2(chosen: _Settings) -> _Settings:
    sizes = _TOKEN_SIZES | {"batch_size": 16}
    return sizes | {
        "pretrained": "openai-community/gpt2-large",
        "loss_on_prompt": True,
        "unseen_names": True,
        # The pretrained model has its own sizes.
        **dict.fromkeys(("num_layers", "width", "mlp_width", "num_heads"), 1),
        "residual": True,
        "use_bias": True,
        "steps": _steps(3, sizes | chosen),
        "optimizer": "adam",
        "learning_rate": 2e-5,
        "schedule": "linear",
        "warmup_steps": 100,
        "clip_norm": 1.0,
        "weight_decay": 0.0,
    }


def _fast_gpt2(chosen: _Settings) -> _Settings:
    return _paper_gpt2(chosen) | {
        "pretrained": "distilbert/distilgpt2",
        "loss_on_prompt": False,
        "unseen_names": False,
        "eval_samples": 32,
        "steps": 60,
        "batch_size": 8,
        "learning_rate": 2e-4,
        "warmup_steps": 5,
    }


def _steps(epochs: int, settings: Mapping[str, Any]) -> int:
    return int(epochs * -(-settings["train_samples"] // settings["batch_size"]))


_RECIPES: dict[tuple[str, str], Callable[[_Settings], _Settings]] = {
    ("lists", "paper"): _paper_lists,
    ("lists", "fast"): _fast_lists,
    ("looped", "fast"): _fast_looped,
    ("khop", "paper"): _paper_khop,
    ("khop", "fast"): _fast_khop,
    ("mixed", "paper"): _paper_mixed,
    ("mixed", "fast"): _fast_mixed,
    ("gpt2", "paper"): _paper_gpt2,
    ("gpt2", "fast"): _fast_gpt2,
}
