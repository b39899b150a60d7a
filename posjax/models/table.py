"""The kinds of model. A new one is a file and a row."""

from posjax.errors import InputError, named
from posjax.models import causal, gpt2, looped, own, prompts, transformer
from posjax.models.kind import ModelKind
from posjax.tasks.task import Task

KINDS: list[ModelKind] = [transformer.KIND, looped.KIND, causal.KIND, prompts.KIND, gpt2.KIND]


def model_names() -> list[str]:
    return list(dict.fromkeys(name for kind in KINDS for name in kind.names))


def kind_for(model: str, task: Task) -> ModelKind:
    if ":" in model:
        return own.KIND
    able = {name: kind for kind in KINDS if kind.reads is task.FormType for name in kind.names}
    if model not in able:
        which = named("task", task.name) if task.name else "these examples"
        scope = f"for {which}, " * (model in model_names())
        raise InputError(f"{named('model', model)}: {scope}must be one of {', '.join(able)}")
    return able[model]


def is_pretrained(model: str | None) -> bool:
    return any(kind.pretrained and model in kind.names for kind in KINDS)
