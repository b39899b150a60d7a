"""One `Experiment` for each kind of run, so that the trainer never asks which it has."""

from etils import epath

from posjax.training.config import Config
from posjax.training.experiments.base import Experiment
from posjax.training.experiments.gpt2 import GPT2Experiment
from posjax.training.experiments.khop import KHopExperiment
from posjax.training.experiments.lists import ListExperiment
from posjax.training.experiments.looped import LoopedExperiment
from posjax.training.experiments.mixed import MixedExperiment


def experiment_for(config: Config, workdir: epath.Path | None = None) -> Experiment:
    """`workdir` is that of a saved run, which holds the experiment's `files`."""
    if config.kind == "gpt2":
        return GPT2Experiment(config, workdir)
    kinds = {
        "lists": ListExperiment,
        "looped": LoopedExperiment,
        "khop": KHopExperiment,
        "mixed": MixedExperiment,
    }
    return kinds[config.kind](config)  # type: ignore[abstract]
