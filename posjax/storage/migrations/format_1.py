"""Upgrades the configs, results and sweep plans that were stored in format 1.

Format 1 stored a config as one flat dict, which held the settings of every kind of task and model.
It did not record which of the settings the user chose.
"""

import dataclasses
import math
import shlex
from collections.abc import Callable, Sequence

import numpy as np

from posjax.config import models, tasks
from posjax.config.fields import Settings
from posjax.config.recipe import Recipe
from posjax.config.run import RunSettings
from posjax.config.schema import GROUPS, settings_of
from posjax.storage.state import Checkpoint, State
from posjax.types import Json, Values

_RENAMED = {
    "paired_start": "paired_init",
    "attention_rate": "attention_lr_factor",
    "bias_rate": "bias_lr_factor",
}
_LIST_TASKS = ("cumsum", "cummin", "cummedian", "sort", "maxsubarray")
# The values that format 1's presets set. A stored value that differs from these must have been
# chosen by the user.
_LOOPED_LENGTHS = [16, 64, 256, 1000, 4096]
_QUICK = dict(num_heads=4, key_width=4, steps=5500, schedule="eased")
_KHOP: Values = dict(n=32, train_samples=50_000, width=48, mlp_width=96, num_heads=6, steps=4000)
_KHOP |= dict(batch_size=32, learning_rate=0.02, weight_decay=0.1, adam_b2=0.95)
_PROMPTS = dict(train_samples=50_000, text_gain=5, steps=12_000, learning_rate=5e-3)
_GPT2: Values = dict(train_samples=50_000, eval_samples=32, pretrained="distilbert/distilgpt2")
_GPT2 |= dict(loss_on_prompt=False, steps=60, batch_size=8, optimizer="adam")
_GPT2 |= dict(learning_rate=2e-4, warmup_steps=5)
_NUMBERS: Values = dict(lengths=_LOOPED_LENGTHS, num_layers=3, width=8, mlp_width=16, candidates=4)
_NUMBERS |= dict(relu_penalty=3e-4, steps=30_000, batch_size=32, learning_rate=0.02)
_NUMBERS |= dict(schedule="quadratic")
_CLASSES: Values = dict(lengths=[41, 100, 250, 500, 4096], num_layers=1, width=32, mlp_width=192)
_CLASSES |= dict(steps=5000, batch_size=12, learning_rate=0.01, weight_decay=0.3)


def upgraded_config(config: Json) -> Json:
    """Converts a config of any format to the current format."""
    if config.get("kind") == "compiled":  # Compiled models had their own layout, with no checksum.
        return {"kind": "saved", "of": config, "seed": None, "checksum": None}
    if "of" in config:
        return config | {"of": _upgraded_settings(config["of"])}
    return _upgraded_settings(config)


def upgraded_paths(arrays: dict[str, np.ndarray], config: Json) -> dict[str, np.ndarray]:
    """Renames a saved model's weights to the current parameter paths, given its upgraded config."""
    if config["checksum"] is not None:
        return arrays
    return {f"network.{path.replace('/', '.')}": array for path, array in arrays.items()}


def _upgraded_settings(config: Json) -> Json:
    if "kind" in config or "recipe" in config:
        return config
    values = {"block": "heads"} | {_RENAMED.get(k, k): v for k, v in config.items()}
    task, (model, preset) = _task_settings(values), _model_settings(values)
    groups: Json = {"chosen": {}}
    owners: list[type[Settings]] = [RunSettings, task, model, Recipe]
    for group, owner in zip(GROUPS, owners, strict=True):
        fields = [field for field in dataclasses.fields(owner) if field.name in values]
        groups[group] = {field.name: values[field.name] for field in fields}
        for field in fields:
            value, default = values[field.name], preset.get(field.name, field.default)
            # For a run with the `paper` preset, treat every value as one that the user chose. This
            # is harmless, because that preset's defaults never change.
            was_chosen = values["preset"] == "paper" or not np.array_equal(value, default)
            if was_chosen and field.metadata["help"]:
                groups["chosen"][field.name] = value
    return groups


def upgraded_results(results: Json) -> Json:
    if results["format_version"] > 1 or "config" not in results:
        return results
    return results | {"config": settings_of(_upgraded_settings(results["config"]))}


def upgraded_entry(entry: Values) -> Values:
    """Upgrades a row of a sweep's plan or table, so that its command still reproduces its run."""
    bare, quoted = (f" --task={name} " for name in (entry["task"], shlex.quote(entry["task"])))
    # Plans written by an early version (commit ff35f98) lack shell quotes around the task's name.
    command = entry["command"].replace(bare, quoted)
    if command and " --preset=" not in command:  # Sweeps used to have a different default preset.
        command += f" --preset={entry['recipe'].partition('-')[0]}"
    return entry | {"command": command}


def is_report_of_format_1(page: bytes) -> bool:
    """Returns whether an old `posjax report` wrote this page. Those pages had no marker."""
    return b'initial-scale=1">\n<title>posjax report</title>' in page


def _task_settings(values: Values) -> type[Settings]:
    if values["task"] in ("mixed_min", "mixed_sum", "mixed_minmax"):
        return tasks.MixedSettings
    return tasks.KHopSettings if values["task"] == "khop" else tasks.ArraySettings


def _model_settings(values: Values) -> tuple[type[Settings], Values]:
    """Returns the class of the run's model settings, and the defaults that applied to the run."""
    model, task = values["model"], _task_settings(values)
    # The defaults of these settings depended on other settings, or on the task's symmetry, which
    # was not stored. So assume that the run left each of them at its default.
    implied = ["preset", "block", "paired_init", "root_loss", "bias_decay", *_RENAMED.values()]
    symmetric = values["task"] in _LIST_TASKS and model in ("positional", "looped")
    preset = {"use_bias": not symmetric, "positions_in_input": model in ("standard", "normalized")}
    if ":" in (values["task"] or ""):
        implied.append("use_bias")
    preset |= {name: values[name] for name in implied if name in values}

    if ":" in model:
        return Settings, preset
    if model == "gpt2":
        return models.GPT2Settings, preset | _GPT2
    if task is tasks.KHopSettings:
        return models.StackSettings, preset | _KHOP
    if task is tasks.MixedSettings:
        sizes = {"use_bias": False} if values["gate_layers"] else {"width": 32, "mlp_width": 64}
        gates = {"gate_layers": int(model == "positional")}
        return models.PromptSettings, preset | _PROMPTS | sizes | gates
    if model != "looped":
        depth = {"num_layers": 3 * values["n"].bit_length()}
        return models.ListSettings, preset | depth | (_QUICK if values["preset"] == "quick" else {})
    if values["block"] == "partner":
        shared = dict(n=16, train_samples=20_000, families=values["families"], warmup_steps=50)
        recipe = _CLASSES if values.get("num_classes") else _NUMBERS
        return models.PartnerSettings, preset | shared | recipe
    return models.HeadsSettings, preset


def scores_as_logged(
    checkpoint: Checkpoint, history: Sequence[Json], validate: Callable[[State], float]
) -> bool:
    """Returns whether a checkpoint still reaches the validation MSE that was logged for it.

    Checkpoints written by an early version (commit ff35f98) have no fingerprint of the user's code,
    so this is the only way to detect that their task was edited. For a checkpoint that has a
    fingerprint, the result is always True.
    """
    logged = [row for row in history if row["step"] == checkpoint.step]
    if "fingerprint" in checkpoint.notes or not logged:
        return True
    return math.isclose(
        validate(checkpoint.state), logged[0]["validation_mse"], rel_tol=0.1, abs_tol=1e-6
    )
