"""The kinds of model. A new one is a file and a row."""

from posjax.errors import InputError, named
from posjax.models import custom as own
from posjax.models import khop as causal
from posjax.models import transformer
from posjax.models.kind import ModelKind
from posjax.models.looped import heads as looped
from posjax.models.looped import stages as ladder_search
from posjax.models.prompts import gpt2
from posjax.models.prompts import transformer as prompts
from posjax.tasks.base import Task
from posjax.types import Values

KINDS: list[ModelKind] = [
    transformer.KIND,
    looped.KIND,
    ladder_search.KIND,
    causal.KIND,
    prompts.KIND,
    gpt2.KIND,
]


def model_names() -> list[str]:
    return list(dict.fromkeys(name for kind in KINDS for name in kind.names))


def kind_for(model: str, task: Task, values: Values) -> ModelKind:
    if ":" in model:
        return own.KIND
    kinds = [kind for kind in KINDS if kind.reads is task.SpecType]
    able = dict.fromkeys(name for kind in kinds for name in kind.names)
    if model not in able:
        which = named("task", task.name) if task.name else "these examples"
        scope = f"for {which}, " * (model in model_names())
        raise InputError(f"{named('model', model)}: {scope}must be one of {', '.join(able)}")
    return next(kind for kind in kinds if model in kind.names and kind.is_meant(values))


def is_pretrained(model: str | None) -> bool:
    return any(kind.pretrained and model in kind.names for kind in KINDS)
