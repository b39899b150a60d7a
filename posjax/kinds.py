"""The registry of model kinds, and `build_model`, which builds a model from a run's config."""

from posjax.algorithms import kinds as looped
from posjax.config.recipe import Recipe
from posjax.config.run import RunSettings
from posjax.config.schema import GROUPS, Config
from posjax.config.tasks import SCALINGS
from posjax.errors import InputError, named
from posjax.models import custom, khop, transformer
from posjax.models.base import Model
from posjax.models.exporting import computes_as_trained, open_exported
from posjax.models.graphs import transformer as graph_transformer
from posjax.models.kind import Blueprint, ModelKind
from posjax.models.looped import heads
from posjax.models.prompts import gpt2
from posjax.models.prompts import transformer as prompt_transformer
from posjax.models.variant import Variant, is_custom, with_variant
from posjax.tasks.arrays.scaling import Scaling
from posjax.tasks.base import BaseTask
from posjax.tasks.registry import stored_task
from posjax.tasks.specs import ArraySpec
from posjax.types import Json, Module, StoredPath, Values

# If several kinds share a name, the first is the default.
KINDS: list[ModelKind] = [
    transformer.KIND,
    *looped.KINDS,
    heads.KIND,
    graph_transformer.KIND,
    khop.KIND,
    prompt_transformer.KIND,
    gpt2.KIND,
]


def model_names() -> list[str]:
    return list(dict.fromkeys(name for kind in KINDS for name in kind.names))


def is_pretrained(model: str | None) -> bool:
    return any(kind.pretrained and model in kind.names for kind in KINDS)


def kind_for(task: BaseTask, values: Values) -> ModelKind:
    """Returns the kind that the settings `model` and `block` pick for this task."""
    model = values["model"]
    if ":" in model:
        return custom.KIND
    able = [kind for kind in KINDS if kind.reads is task.SpecType]
    if not (kinds := [kind for kind in able if model in kind.names]):
        examples = named("task", task.name) if task.name else "these examples"
        scope = f"for {examples}, " if model in model_names() else ""
        names = dict.fromkeys(name for kind in able for name in kind.names)
        raise InputError(f"{named('model', model)}: {scope}must be one of {', '.join(names)}")
    return next((kind for kind in kinds if kind.block == values.get("block")), kinds[0])


def build_model(
    config: Config,
    task: BaseTask,
    module: Module | None = None,
    folder: StoredPath | None = None,
    variant: Variant | None = None,
    architecture: Json | None = None,
) -> Model:
    """Builds a run's model.

    A stored model may need files from its `folder`. A config holds only the name of a user's code,
    so the caller passes the code itself: a whole Flax module as `module`, or an attention layer as
    `variant`. If the caller passes neither, the folder's exported copy of the model is used.
    `architecture` describes the network that a search found.
    """
    kind, name = kind_for(task, config.values), config.run.model
    # `name_of` is called only because it raises an error if `module` is not a Flax module. The name
    # that it returns is not compared with the stored name, because the class may have moved to
    # another file. Instead, `kind.build` compares the module's outputs with those that the run
    # stored.
    if module is not None and custom.name_of(module) and kind is not custom.KIND:
        raise InputError(f"model: this run trained {name!r}, not a module; drop it")
    spec = task.with_settings(config.values).spec
    if folder and any(config.values.get(setting) for setting in SCALINGS):
        spec = ArraySpec.of(config.task, scaling=Scaling.read(folder))
    attention = config.values.get("attention")
    blueprint = Blueprint(name, config.model, spec, folder, module, architecture=architecture)
    if is_custom(attention):
        return _with_custom_attention(kind, blueprint, attention, variant)
    if variant is not None and variant.name != (attention or name):
        raise InputError(f"attention: this run did not train {variant.name}; drop it")
    return kind.build(blueprint._replace(attention=attention))


def _with_custom_attention(
    kind: ModelKind, blueprint: Blueprint, name: str | None, variant: Variant | None
) -> Model:
    folder = blueprint.folder
    if variant is None:
        if folder is None:
            raise InputError(f"{named('attention', name)}: pass the layer itself")
        remedy = f"pass the layer, {name}, to posjax.load as attention="
        return open_exported(folder, blueprint.spec, kind.build(blueprint).footprint, remedy)
    model = with_variant(kind.build(blueprint._replace(attention=variant.layer)), variant)
    if folder and not computes_as_trained(model, folder):
        raise InputError(
            f"{named('attention', variant.name)}: computes something else than {name} did when "
            "it was trained"
        )
    return model


def read_config(stored: Json) -> tuple[Config, BaseTask]:
    """Parses a stored config, and returns it with its task.

    No user code is imported. So if the run trained on a user's own task, the task that this returns
    cannot sample examples.
    """
    try:
        run = RunSettings(**stored["run"])
        task = stored_task(run.task, stored["task"])
        kind = kind_for(task, stored["run"] | stored["model"])
        owners: tuple[type, ...] = RunSettings, task.Settings, kind.settings, Recipe
        groups = {
            group: owner(**stored[group]) for group, owner in zip(GROUPS, owners, strict=True)
        }
        return Config(**groups, chosen=frozenset(stored["chosen"])), task
    except (KeyError, TypeError, InputError) as error:
        raise InputError(
            f"config.json is not that of a training run that this posjax knows ({error})"
        ) from error
