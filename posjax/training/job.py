"""A config made ready to train: its model, objective and optimiser."""

import dataclasses
import functools
import math

import jax
import numpy as np

from posjax.cluster.devices import micro_batch_size
from posjax.errors import InputError, named
from posjax.models.configs import Config
from posjax.optim.recipe import make_optimizer
from posjax.runs.state import TrainState, Trial
from posjax.runs.trees import checksum, stack, stacked_shapes, unstack
from posjax.tasks.examples import Splits
from posjax.tasks.table import TASKS
from posjax.types import Json, Params


class Job:
    def __init__(self, config: Config, start: Params = None) -> None:
        """`start` has the weights to begin with, in place of fresh ones."""
        if start is not None:
            if config.recipe.trials:
                raise InputError(f"{named('trials')}: would discard {named('init_from')}; drop one")
            run = dataclasses.replace(config.run, init_checksum=checksum(start))
            config = dataclasses.replace(config, run=run)
        self.config, self._start = config, start
        self.model = config.build()
        self.objective = config.kind.objective(
            self.model, config.task, config.network, config.recipe
        )
        self.optimizer = make_optimizer(config.recipe, config.task.settings.train_samples)
        lengths = config.stored["lengths"]
        try:
            for length in lengths:
                self.model.check_length(length, in_a_test=True)
        except InputError as error:
            raise InputError(f"{named('lengths', lengths)}: {error}") from None

    def initial_state(self) -> TrainState:
        """NumPy arrays with a leading axis of seeds. Each seed starts as it would alone."""
        keys = map(jax.random.key, self.config.run.seeds)
        return stack([self._state_of(self._start or self.model.init(key)) for key in keys])

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The shapes of `initial_state`, without building it."""
        one_seed = jax.eval_shape(self._state_of, self.model.param_shapes())
        return stacked_shapes(one_seed, self.config.run.num_seeds)

    def micro_batch(self, num_devices: int, platform: str) -> int:
        ideal = self.model.footprint.cpu_micro_batch if platform == "cpu" else None
        return micro_batch_size(self.config.recipe.batch_size, num_devices, ideal)

    def validate(self, state: TrainState, data: list[Splits]) -> tuple[str, list[float]]:
        """The name under which it is logged, and each seed's score."""
        scores = [
            self.objective.validate(unstack(state.params, index), splits.validation)
            for index, splits in enumerate(data)
        ]
        return f"validation_{scores[0][0]}", [score for _, score in scores]

    def scores_as(self, state: TrainState, data: list[Splits], logged: Json) -> bool:
        """Whether these weights validate as this row of the history says, or near enough."""
        name, scores = self.validate(state, data)
        return math.isclose(np.median(scores), logged[name], rel_tol=0.1, abs_tol=1e-6)

    def fingerprint(self, data: list[Splits]) -> Json:
        """Of the user's own function, sampler, loss, metrics and module, as far as it has any."""
        task, scores = self.config.task, []
        if task.own_loss or task.own_metrics:
            examples = data[0].validation
            shape = task.form.output_shape(self.model.nodes(examples.inputs))
            outputs = np.random.RandomState(0).uniform(0.1, 1, (len(examples.targets), *shape))
            scores = jax.tree.leaves(task.metrics(outputs.astype(np.float32), examples))
        # A built-in task is left out, so that its runs outlive a change in NumPy's generator.
        examples_checksum = None if task.name in TASKS else checksum(data)
        return {"data": examples_checksum, "loss": scores, "model": self.model.fingerprint}

    def _state_of(self, params: Params) -> TrainState:
        best = Trial(np.float32(np.inf), params) if self.config.recipe.trial_ends else None
        return TrainState(params, self.optimizer.init(params), best)
