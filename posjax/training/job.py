"""A config made ready to train: its model, objective and optimiser."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from posjax.distributed.devices import Placement, micro_batch_size
from posjax.errors import InputError, named
from posjax.models.configs import Config
from posjax.models.objective import Stage
from posjax.optim.recipe import make_optimizer
from posjax.optim.stacks import Stacking
from posjax.storage.state import Search, TrainState, Trial
from posjax.tasks.examples import Splits
from posjax.tasks.registry import TASKS
from posjax.trees import checksum, stack, stacked_shapes, unstack
from posjax.types import Array, Json, Params, Tree


class Member(NamedTuple):
    """All that tells apart the seeds and the runs that one compiled program trains."""

    examples: Tree
    seed: Array
    rate: Array


class Leg(NamedTuple):
    """The steps that one compiled program takes: a whole run, or one stage of a search."""

    job: "Job"
    first: int
    end: int
    stage: Stage | None = None

    def part_of(self, state: TrainState) -> TrainState:
        """What its job trains."""
        return state.search.stages[self.stage.name] if self.stage and state.search else state

    def put_into(self, state: TrainState, part: TrainState) -> TrainState:
        if not (self.stage and (search := state.search)):
            return part
        return state._replace(search=Search(search.error, search.stages | {self.stage.name: part}))


class Job:
    candidates: int | None = None  # Of a stage's job: the starts that it trains side by side.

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
        self._stages = self.objective.stages(start)
        lengths = config.stored["lengths"]
        try:
            for length in lengths:
                self.model.check_length(length, in_a_test=True)
        except InputError as error:
            raise InputError(f"{named('lengths', lengths)}: {error}") from None

    @functools.cached_property
    def legs(self) -> list[Leg]:
        legs: list[Leg] = []
        for stage in self._stages:
            first = legs[-1].end if legs else 0
            legs.append(Leg(self._of_stage(stage), first, first + stage.steps, stage))
        return legs or [Leg(self, 0, self.config.recipe.steps)]

    def initial_state(self) -> TrainState:
        """NumPy arrays with a leading axis of seeds. Each seed starts as it would alone."""
        keys = map(jax.random.key, self.config.run.seeds)
        return stack([self.state_of(self._start or self.model.init(key)) for key in keys])

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        """The shapes of `initial_state`, without building it."""
        params = self._param_shapes
        params = stacked_shapes(params, self.candidates) if self.candidates else params
        one_seed = jax.eval_shape(self.state_of, params)
        return stacked_shapes(one_seed, self.config.run.num_seeds)

    @functools.cached_property
    def stacking(self) -> Stacking:
        """Of the parameters, which lie on the devices as stacks."""
        return Stacking(self._param_shapes)

    def members(self, data: list[Splits]) -> list[Member]:
        rate = np.float32(self.config.recipe.learning_rate)
        return [
            Member(self.objective.arrays(splits.train), np.uint32(seed), rate)
            for seed, splits in zip(self.config.run.seeds, data, strict=True)
        ]

    def layout(self, members: int, devices: Sequence[Any] | None = None) -> Placement:
        """A stage shares out its candidates, and never its batch."""
        return Placement.of(
            members, 1 if self.candidates else self.config.recipe.batch_size, devices
        )

    def micro_batch(self, layout: Placement) -> int:
        share = self.config.recipe.batch_size // layout.parts
        on_cpu = layout.devices[0].platform == "cpu"
        return micro_batch_size(share, self.model.footprint.cpu_micro_batch) if on_cpu else share

    def optimizer_at(self, rate: Array) -> optax.GradientTransformationExtraArgs:
        """With a peak rate that may be traced, which a `Recipe`'s own checks would refuse."""
        if self.config.recipe.schedule == "plateau":  # Its floor is worked out from a plain number.
            return self.optimizer
        recipe = copy.copy(self.config.recipe)
        vars(recipe)["learning_rate"] = rate
        return make_optimizer(recipe, self.config.task.settings.train_samples)

    def loss_program(self, examples: Tree) -> str:
        """What training descends on examples of these shapes, as text with all its constants."""

        def descended(params: Params, batch: Tree, key: Array, step: Array) -> Array:
            loss = self.objective.loss(self.model.fold(params), batch, key, step)
            return self.objective.regularised(loss, params, step)

        batch = jax.tree.map(lambda array: array[:2], examples)
        arguments = self._param_shapes, batch, jax.random.key(0), 0
        return jax.jit(descended, keep_unused=True).lower(*arguments).as_text()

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
        if task.custom_loss or task.custom_metrics:
            examples = data[0].validation
            shape = task.spec.output_shape(self.model.nodes(examples.inputs))
            outputs = np.random.RandomState(0).uniform(0.1, 1, (len(examples.targets), *shape))
            scores = jax.tree.leaves(task.metrics(outputs.astype(np.float32), examples))
        # A built-in task is left out, so that its runs outlive a change in NumPy's generator.
        examples_checksum = None if task.name in TASKS else checksum(data)
        return {"data": examples_checksum, "loss": scores, "model": self.model.fingerprint}

    def state_of(self, params: Params) -> TrainState:
        """One seed's, before any step."""
        if self._stages:
            shapes = {leg.stage.name: leg.job.state_shapes for leg in self.legs if leg.stage}
            zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), shapes)
            return TrainState(params, search=Search(np.float32(np.inf), zeros))
        init = jax.jit(jax.vmap(self.optimizer.init) if self.candidates else self.optimizer.init)
        best = Trial(np.float32(np.inf), params) if self.config.recipe.trial_ends else None
        return TrainState(params, init(params), best)

    @functools.cached_property
    def _param_shapes(self) -> Params:
        return self.model.param_shapes()

    def _of_stage(self, stage: Stage) -> "Job":
        job, objective = Job.__new__(Job), stage.objective
        job.config = dataclasses.replace(self.config, recipe=objective.recipe)
        job.model, job.objective, job.candidates = objective.model, objective, stage.candidates
        job.optimizer = make_optimizer(objective.recipe, objective.task.settings.train_samples)
        job._start, job._stages = None, []
        return job
