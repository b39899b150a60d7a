"""Which recipe a run gets when it names none."""

from posjax.models.configs import Config, make_config
from posjax.models.kind import ATTENTION_OF
from posjax.tasks.lists.task import ListTask
from posjax.types import Values

# These say which problem, model, seeds and tests a run has, and nothing of how it trains.
_NEUTRAL = {
    "task",
    "n",
    "model",
    "use_bias",
    "seed",
    "num_seeds",
    "scales",
    "eval_samples",
    "strict_ood",
}


def quick_config(config: Config, choices: Values) -> Config | None:
    """The same run under `quick`, if it is one that `quick` was tuned for.

    That is positional attention on a function of the paper's lists, with the squared error.
    Any choice of the network or its training was made with `fast` in mind, so it keeps `fast`.
    """
    task = config.task
    tuned_for = (
        ATTENTION_OF.get(config.run.model) == "positional"
        and choices.keys() <= _NEUTRAL
        and isinstance(task, ListTask)
        and task.has_papers_lists
        and not (task.custom_loss or task.stored or task.settings.num_classes)
    )
    return make_config(task, **choices, preset="quick") if tuned_for else None
