"""A run's config as it is stored: one flat table of settings, whose digest names the run."""

import json
import re
import zlib

from posjax.errors import show
from posjax.types import Values

# Format 1 stores every setting of every kind. Where a run has no use for one, it stores these.
_FILLERS: Values = {
    "n": 8,
    "variable_length": False,
    "scales": (),
    "strict_ood": False,
    "input_feature": "inputs",
    "target_feature": "targets",
    **dict.fromkeys(("num_layers", "width", "mlp_width", "num_heads"), 1),
    "encoding": "one_hot",
    "positions_in_input": False,
    "residual": True,
    "use_bias": True,
}
# The same, but at these values a setting is also left out of the digest.
_NEUTRAL: Values = {
    **dict.fromkeys(("task", "dataset", "dataset_checksum", "pretrained")),
    **dict.fromkeys(("families", "unseen_names", "inner_loop", "loss_on_prompt"), False),
    "lengths": (),
    "layout": "compact",
    "gate_layers": 0,
    "text_gain": 1.0,
    "relu_penalty": 0.0,
    "trials": 0,
    "adam_b2": 0.999,
    "plateau_patience": 50,
}
# Settings from after the first release. At these values they are not stored at all.
_LATER: Values = {
    **dict.fromkeys(("num_classes", "num_symbols", "in_features", "out_features", "init_checksum")),
    "per_example": False,
    "block": "heads",
    "candidates": 1,
    "key_width": None,
    "paired_start": False,
    "root_loss": False,
    "attention_rate": 1.0,
    "bias_rate": 1.0,
    "bias_decay": 0.0,
    "random_codes": False,
}
UNUSED = _FILLERS | _NEUTRAL | _LATER


def former_defaults(stored: Values) -> Values:
    """What keeps the command that made this run the same run, though a default has changed."""
    return {} if "block" in stored else {"block": _LATER["block"]}


def stored_form(values: Values) -> Values:
    """Of a run's settings, or of a `config.json` that an earlier release wrote."""
    filled = values | {name: value for name, value in UNUSED.items() if name not in values}
    kept = {k: v for k, v in filled.items() if (k, v) not in _LATER.items()}
    return {k: tuple(v) if isinstance(v, list) else v for k, v in kept.items()}


def run_name(config: Values) -> str:
    """Ends in a digest of the whole config, so that different runs do not collide."""
    telling = {k: v for k, v in config.items() if (k, v) not in _NEUTRAL.items()}
    digest = zlib.crc32(json.dumps(telling, sort_keys=True).encode())
    task = re.sub(r"\W", "_", config["task"] or "dataset")
    return f"{task}-{config['model']}-{digest:08x}"


def differences(there: Values, here: Values) -> list[str]:
    """How a stored run differs from this one. A dataset may move, if its contents stay."""
    if there.get("kind") != here.get("kind"):
        return [f"a {there['kind']} model" if "kind" in there else "a training run"]
    there, here = stored_form(there), stored_form(here)
    return [
        f"{name} is {show(there.get(name))} there and {show(here.get(name))} here"
        for name in here | there
        if there.get(name) != here.get(name) and name != "dataset"
    ]
