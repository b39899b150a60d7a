"""Explains what a trained model does, as text and a diagram, for `posjax explain`."""

import contextlib
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from flax import traverse_util
from matplotlib.figure import Figure

from posjax.algorithms.extract import extract
from posjax.algorithms.prove import prove
from posjax.errors import InputError, named
from posjax.predictor import Predictor, parts_of
from posjax.reporting.diagram import MOST_WIRES, network_figure
from posjax.reporting.tables import format_table, heading
from posjax.storage.saved import Origin
from posjax.tasks.automata import AutomatonTask
from posjax.tasks.base import BaseTask
from posjax.tasks.examples import Examples
from posjax.tasks.io.opening import dataset_task
from posjax.tasks.lists.task import UNDEFINED
from posjax.tasks.registry import TASKS
from posjax.tasks.specs import InputSpec
from posjax.theory.compiler.execution import CheckedModel, hardened
from posjax.trees import checksum
from posjax.types import Params

_PROBED_STRINGS = 1000
_MOST_DATASET_GB = 8.0


class ModuleText(NamedTuple):
    """The algorithm as a Python module that imports only JAX."""

    text: str


def explain(
    predictor: Predictor, task: BaseTask | None, seconds: float
) -> Iterator[str | Figure | ModuleText]:
    """Yields the explanation's paragraphs, figures and code, each as soon as it is ready.

    `task` defaults to the model's own task, if that is built in.
    """
    model, origin = parts_of(predictor)
    task = task or TASKS.get(origin.settings.get("task", ""))
    yield origin.title if origin.seed is None else f"{origin.title}, seed {origin.seed}"

    try:
        algorithm = extract(predictor, _allowed_strings(task, model.spec))
    except InputError as refusal:
        yield textwrap.fill(f"{str(refusal)[0].upper()}{str(refusal)[1:]}.", 96)
        yield from _about_heads(predictor, task)
        return
    yield str(algorithm)
    with contextlib.suppress(InputError):  # A user's own algorithm may have no source code.
        yield ModuleText(f"{algorithm.source()}\n\n{_provenance(origin.task_name, model.spec)}")
    if figure := algorithm.diagram(origin.task_name):
        yield figure
    if task is None:
        yield f"Not checked: give the task's meaning with {named('task', 'module:name')}."
    else:
        yield str(prove(algorithm, task, seconds=seconds))


def _provenance(task_name: str, spec: InputSpec) -> str:
    """Returns lines for the end of a generated module, which say what it was learned from.

    The module will be executed, so names that come from the user go in only as string literals.
    """
    lines = [f"TASK = {str(task_name)!a}"]
    if spec.labels:
        lines.append(f"LABELS = {[str(label) for label in spec.labels]!a}  # Of the classes.")
    if limits := getattr(spec, "item_limits", None):
        lines.append(f"EXACT_ONLY_ON = {str(limits)!a}")
    return "\n".join(lines) + "\n"


def _allowed_strings(task: BaseTask | None, spec: InputSpec) -> np.ndarray | None:
    """Samples valid input strings for `extract`, if the task is an automaton that forbids some.

    The model never saw the forbidden strings, so its outputs on them mean nothing. For any other
    task this returns None, and `extract` picks its own inputs.
    """
    if not (isinstance(task, AutomatonTask) and (task.transitions == UNDEFINED).any()):
        return None
    if task.transitions.shape[1] != getattr(spec, "num_symbols", None):
        return None
    return task.draw(np.random.default_rng(0), _PROBED_STRINGS, spec.n)


def _about_heads(predictor: Predictor, task: BaseTask | None) -> Iterator[str | Figure]:
    (model, origin), params = parts_of(predictor), predictor.variables["params"]
    weights = model.attention(params, model.spec.example())
    senders, (num_layers, num_heads, *_) = weights.argmax(axis=-1), weights.shape
    layers = model.layer_names(params) or [f"layer {index}" for index in range(num_layers)]
    heads = list(np.ndindex(num_layers, num_heads))
    columns = {
        "": [layers[layer] for layer, _ in heads],
        "head": [str(head) for _, head in heads],
        "main senders": [" ".join(f"{s:2}" for s in senders[at][:MOST_WIRES]) for at in heads],
        "weight": [f"{weights[at].max(axis=-1).mean():.2f}" for at in heads],
    }
    notes = [
        "Main senders are the nodes that nodes 0, 1, ... attend to most, on one random input. "
        "Any scratch node is the last. The weight is their mean share of the attention."
    ]
    if len(paths := attention_layers(params)) == num_layers:
        variants = [without_head(params, paths[layer], head, num_heads) for layer, head in heads]
        try:
            score, (trained, hard, *ablated) = _scores(
                predictor, task, [params, hardened(params), *variants]
            )
        except InputError as cause:
            notes.append(f"No errors were measured: {cause}.")
        else:
            columns[f"{score} without it"] = ablated
            notes.append(f"Validation {score}: {trained} as it is, {hard} with hard attention.")
    yield format_table([list(columns), *zip(*columns.values(), strict=True)])
    yield "\n".join(textwrap.fill(note, 96) for note in notes)
    by_head = {f"head {head}": senders[:, head] for head in range(num_heads)}
    yield network_figure(by_head, layers, f"{origin.title}: main senders")


def attention_layers(params: Params) -> list[str]:
    """Returns the parameter paths of the attention layers, in the order of `Model.attention`."""
    flat = traverse_util.flatten_dict(params, sep="/")
    paths = [path.removesuffix("query/kernel") for path in flat if path.endswith("query/kernel")]
    ours = [path for path in paths if np.ndim(flat.get(f"{path}value/kernel")) == 2]
    return sorted(ours, key=lambda path: [part.zfill(9) for part in re.split(r"(\d+)", path)])


def without_head(params: Params, layer: str, head: int, num_heads: int) -> Params:
    """Ablates a head by zeroing its value weights. Shapes are unchanged, so nothing recompiles."""

    def silenced(path: tuple, leaf: np.ndarray) -> np.ndarray:
        if not "/".join(path).startswith(f"{layer}value/"):
            return leaf
        return np.where(np.arange(leaf.shape[-1]) * num_heads // leaf.shape[-1] == head, 0, leaf)

    return traverse_util.path_aware_map(silenced, params)


def _scores(
    predictor: Predictor, task: BaseTask | None, variants: list[Params]
) -> tuple[str, list[str]]:
    """Returns a metric's name and its validation value for each set of parameters.

    Raises InputError if there are no validation examples.
    """
    model, origin = parts_of(predictor)
    task, examples = _validation(model.spec, origin, task)
    # A compiled model's `predict` checks its outputs, and would refuse those of an ablated network.
    if isinstance(model, CheckedModel):
        outputs = [np.array(model.unchecked(each, examples.inputs))[..., 0] for each in variants]
    else:
        outputs = [model.predict(each, examples.inputs, examples.lengths) for each in variants]
    scores = [task.metrics(each, examples) for each in outputs]
    name = "accuracy" if "accuracy" in scores[0] else "mse"
    return heading(name), [f"{score[name]:.3g}" for score in scores]


def _validation(
    spec: InputSpec, origin: Origin, task: BaseTask | None
) -> tuple[BaseTask, Examples]:
    config = origin.settings
    if config.get("dataset"):
        task = dataset_task(config | {"task": None}, _MOST_DATASET_GB).with_settings(config)
        if checksum(splits := task.splits(0)) != config["dataset_checksum"]:
            raise InputError(f"{config['dataset']} has changed since the run")
        return task, splits.validation
    if task is None:
        raise InputError(f"give the task, which is not built in, as {named('task', 'module:name')}")
    facts = task.facts(config) if isinstance(spec, task.SpecType) else None
    if facts is None or any(getattr(spec, name, value) != value for name, value in facts.items()):
        raise InputError(f"the examples of {named('task', task.name)} do not suit this model")
    task = task.with_settings(config | {"train_samples": 1, "lengths": ()})
    return task, task.splits(origin.seed or 0).validation
