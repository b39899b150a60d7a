"""A run's settings in words, for the legends of figures."""

import re
from collections.abc import Sequence

from posjax.config.attention import split_name
from posjax.config.run import RunSettings, run_flags
from posjax.config.schema import settings_of
from posjax.errors import show
from posjax.types import Json, Values

# How each setting is worded, with its value in place of {}. A setting that is in none of the tables
# below is written as its name and its value, such as "learning rate 0.01".
_PHRASES = {
    "attention": "{} attention",
    "preset": "{} preset",
    "schedule": "{} schedule",
    "encoding": "{} encoding",
    "pooling": "{} pooling",
    "layout": "{} layout",
    "n": "length {}",
    "lengths": "tested at lengths {}",
    "scales": "tested at scales {}",
    "mlp_width": "MLP width {}",
    "adam_b2": "Adam β₂ {}",
    "clip_norm": "gradient norm clipped at {}",
    "attention_lr_factor": "attention learning rate ×{}",  # noqa: RUF001
    "bias_lr_factor": "bias learning rate ×{}",  # noqa: RUF001
}
# These are counts, and are written as "1 layer" or "2 layers".
_COUNTED = {
    "num_layers": "layer",
    "num_heads": "head",
    "gate_layers": "gate layer",
    "steps": "step",
    "warmup_steps": "warm-up step",
    "train_samples": "training sample",
    "eval_samples": "test sample",
    "parameters": "parameter",
    "trials": "trial",
    "restarts": "restart",
}
# These are switches, and are written as "with biases" or "no biases".
_SWITCHED = {
    "use_bias": "biases",
    "residual": "residual connections",
    "positions_in_input": "positions in the input",
    "paired_init": "paired initialisation",
    "standardize_inputs": "standardised inputs",
    "standardize_targets": "standardised targets",
    "families": "extra list families",
    "mixed_shapes": "lists of mixed shapes",
}
_OPTIMISERS = {"soap": "SOAP", "adam": "Adam", "sgd": "SGD"}
# The most differing settings that a legend entry names. Longer entries would cover the curves.
_MAX_NAMED = 4


def label_of(model: str, settings: Values) -> str:
    """Returns a label as `results.csv` stores it, such as "positional num_layers=2"."""
    in_order = sorted(settings, key=lambda name: (name != "attention", name))
    return " ".join([model.rpartition(":")[2], *(f"{k}={_text(settings[k])}" for k in in_order)])


def settings_in(label: str) -> dict[str, str]:
    """Parses the settings out of a label that `label_of` made."""
    _, *parts = re.split(r" ([\w.]+)=", label)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def in_words(label: str) -> str:
    """Turns a label such as "positional num_layers=2" into "positional, 2 layers"."""
    model, settings = label.partition(" ")[0], settings_in(label)
    phrases = [_phrase(name, value) for name, value in settings.items()]
    # Leave out the default model's name if the label names an attention layer, because
    # "positional, standard attention" would read as a contradiction.
    layer_says_it = "attention" in settings and model == RunSettings.model
    return ", ".join(phrases if layer_says_it else [model, *phrases])


def attention_facts(settings: Values) -> Values:
    """Returns the name of a run's attention layer, if it chose one, and that layer's fields."""
    if not settings.get("attention"):
        return {}
    target, fields = split_name(settings["attention"])
    facts = {f"attention_{k}" if k in settings else k: v.strip("'") for k, v in fields.items()}
    return facts | {"attention": target.rpartition(":")[2].rpartition(".")[2]}


def differing_settings(configs: Sequence[Json]) -> set[str]:
    """Returns the settings to name in a legend that compares runs with these stored configs.

    These are the settings whose values differ between the runs, with two exceptions. If the presets
    differ, a preset's name stands for all of its defaults, so only the preset, the symmetries and
    the settings that the user chose can be returned. Default model sizes are compared only between
    models of the same kind, because "3 layers" means something different for each kind.
    """
    tables = [settings_of(config) for config in configs]
    names = set(run_flags()).intersection(*tables) - {
        "task",
        "model",
        "seed",
        "num_seeds",
        "dataset",
    }
    chosen = {name for config in configs for name in config.get("chosen", ())}
    if len({table.get("preset") for table in tables}) > 1:
        names &= {"preset", "symmetries", *chosen}
    elif "preset" in names and len({frozenset(config["model"]) for config in configs}) > 1:
        names -= configs[0]["model"].keys() - {"symmetries", *chosen}
    return {name for name in names if len({_text(table[name]) for table in tables}) > 1}


def legend_entries(configs: Sequence[Json]) -> list[str]:
    """Returns a legend entry for each stored config: its model, and the settings that differ."""
    tables = [settings_of(config) for config in configs]
    first = ("preset", "symmetries")
    differing = sorted(differing_settings(configs), key=lambda name: (name not in first, name))
    named, others = differing[:_MAX_NAMED], len(differing) - _MAX_NAMED
    ending = f", and {others} more difference{'s' * (others > 1)}" if others > 0 else ""
    entries = []
    for table in tables:
        settings = {name: table[name] for name in named if table[name] is not None}
        label = label_of(table.get("model", "exact"), settings | attention_facts(table))
        entries.append(in_words(label) + ending)
    return entries


def _text(value: object) -> str:
    """Formats a setting. A list is formatted as a tuple, because JSON turns tuples into lists."""
    return show(tuple(value) if isinstance(value, list) else value)


def _phrase(name: str, value: str) -> str:
    words = re.sub(r"[_.]", " ", name)
    if value in ("True", "False"):
        return f"{'with' if value == 'True' else 'no'} {_SWITCHED.get(name, words)}"
    if name in _COUNTED and value.isdecimal():
        return f"{int(value):,} {_COUNTED[name]}{'' if value == '1' else 's'}"
    if name == "optimizer":
        return _OPTIMISERS.get(value, value)
    if name == "encoding":
        value = value.replace("_", "-")
    return _PHRASES.get(name, f"{words} {{}}").format(value or "none")
