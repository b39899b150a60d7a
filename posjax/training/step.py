"""The compiled training program: pmap over devices, scan over steps, vmap over members.

Shapes: D local devices, K members on each, S steps a dispatch, B examples for each device.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from posjax.distributed.devices import DEVICE_AXIS, Placement
from posjax.storage.state import TrainState
from posjax.training.data_order import DataOrder
from posjax.training.job import Job, Member
from posjax.training.update import side_by_side, take_step
from posjax.trees import stacked_shapes, unstack
from posjax.types import Array, Tree

Dispatch = Callable[..., tuple[TrainState, jax.Array]]
# What is compiled, for later members of the same shape: by the first step of its leg, and layout.
Programs = dict[int, dict[Placement, Dispatch]]


def make_dispatch(job: Job, layout: Placement) -> Dispatch:
    """Returns `dispatch(members, states, indices, steps) -> (states, losses)`.

    members and states have leaves [D, K, ...], and the parameters are stacked.
    indices [D, K, S, B] pick each device's examples,
    and steps [D, K, S] number each member's steps. A step that is negative, as it must then be for
    all, is skipped, so that one program serves a dispatch of any length.
    losses is [D, K, S].
    """

    each_member = side_by_side(functools.partial(take_step, job, layout), layout.at_once)

    def take_turn(members: Member, states: TrainState, indices: Array, steps: Array) -> Tree:
        def step_unless_skipped(states: TrainState, inputs: tuple[Array, Array]) -> Tree:
            rows, numbers = inputs
            return jax.lax.cond(
                numbers[0] >= 0,
                lambda: each_member(members, states, rows, numbers),
                lambda: (states, jnp.zeros(len(numbers))),
            )

        by_step = indices.swapaxes(0, 1), steps.T
        states, losses = jax.lax.scan(step_unless_skipped, states, by_step)
        return states, losses.T

    def dispatch(*arguments: Tree) -> Tree:
        chex.assert_tree_shape_prefix(arguments, (layout.slots,))
        turns = layout.slots // layout.at_once
        by_turn = jax.tree.map(lambda a: a.reshape(turns, layout.at_once, *a.shape[1:]), arguments)
        outputs = jax.lax.map(lambda turn: take_turn(*turn), by_turn)
        return jax.tree.map(lambda a: a.reshape(layout.slots, *a.shape[2:]), outputs)

    # pmap stays outermost: under jit or scan, the mean would silently skip the other hosts.
    return jax.pmap(dispatch, DEVICE_AXIS, devices=layout.devices)


def dispatch_shapes(job: Job, layout: Placement, num_steps: int) -> Tree:
    """The arguments of `make_dispatch`'s function as shapes, if one host had all the devices."""
    task, shape = job.config.task, jax.ShapeDtypeStruct
    few = vars(task.settings) | {"train_samples": 16, "eval_samples": 1, "lengths": ()}
    sample = job.objective.arrays(task.with_settings(few).splits(0).train.rows(slice(16)))
    rows, share = task.settings.train_samples, job.config.recipe.batch_size // layout.parts
    examples = jax.tree.map(lambda array: shape((rows, *array.shape[1:]), array.dtype), sample)
    state = jax.tree.map(lambda leaf: shape(leaf.shape[1:], leaf.dtype), job.state_shapes)
    one_member = (
        Member(examples, shape((), np.uint32), shape((), np.float32)),
        state._replace(params=jax.eval_shape(job.stacking.stack, state.params)),
        shape((num_steps, share), np.int32),
        shape((num_steps,), np.int32),
    )
    return stacked_shapes(stacked_shapes(one_member, layout.slots), len(layout.devices))


def compile_dispatch(job: Job, layout: Placement, num_steps: int) -> Any:
    """Ahead of time, for devices that need not be real."""
    dispatch: Any = make_dispatch(job, layout)
    return dispatch.lower(*dispatch_shapes(job, layout, num_steps)).compile()


class Dispatcher:
    """Members and their states on the devices. A call takes up to `max_steps` steps."""

    def __init__(
        self,
        job: Job,
        members: Sequence[Member],
        state: TrainState,
        max_steps: int,
        devices: Sequence[Any] | None = None,
        programs: dict[Placement, Dispatch] | None = None,
    ) -> None:
        """`programs` keeps what is compiled, for later members of the same shape."""
        sizes = job.config.task.settings.train_samples, job.config.recipe.batch_size
        # Devices that are left over each take a group of a member's candidates, as a member.
        spare = max(1, len(devices or jax.devices()) // len(members))
        self._groups = math.gcd(job.candidates or 1, spare)
        members = [member for member in members for _ in range(self._groups)]
        self._count, self._max_steps, self._stacking = len(members), max_steps, job.stacking
        self._orders = [DataOrder(int(member.seed), *sizes) for member in members]
        self._layout = layout = job.layout(len(members), devices)
        programs = {} if programs is None else programs
        self._dispatch = programs.setdefault(layout, make_dispatch(job, layout))
        layout.meet()
        self._members = layout.spread(len(members), lambda index, _: members[index])
        self.load(state)

    def load(self, state: TrainState) -> None:
        """`state` has a leading axis of members."""
        state = _regrouped(state._replace(params=self._stacking.stack(state.params)), self._count)
        self._states = self._layout.spread(self._count, lambda index, _: unstack(state, index))

    def advance(self, first_step: Array, num_steps: int) -> tuple[TrainState, np.ndarray]:
        """Returns a host copy of the new state, and the losses [num_steps, members].

        `first_step` is one number, or one for each member.
        """
        layout, skipped = self._layout, (0, self._max_steps - num_steps)
        members = self._count // self._groups
        firsts = np.broadcast_to(first_step, members).repeat(self._groups).tolist()

        @functools.cache
        def batches(index: int) -> list[np.ndarray]:
            whole = self._orders[index].batches(firsts[index], num_steps)
            return np.split(np.pad(whole, (skipped, (0, 0))), layout.parts, axis=1)

        def by_step(index: int, part: int) -> Tree:
            numbers = firsts[index] + np.arange(num_steps, dtype=np.int32)
            return batches(index)[part], np.pad(numbers, skipped, constant_values=-1)

        outputs = self._dispatch(self._members, self._states, *layout.spread(self._count, by_step))
        self._states = outputs[0]
        state, losses = layout.collect(self._count, outputs)
        least = np.fmin.reduce(losses.reshape(members, self._groups, -1), axis=1)
        state = _regrouped(state, members)
        return state._replace(params=self._stacking.unstack(state.params)), least.T[:num_steps]


def _regrouped(state: TrainState, count: int) -> TrainState:
    """The same candidates in the same order, shared among this many members."""
    return jax.tree.map(
        lambda a: a if len(a) == count else a.reshape(count, -1, *a.shape[2:]), state
    )
