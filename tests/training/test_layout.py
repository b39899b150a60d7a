"""Seeds and batches over devices."""

import json
import re

import jax
import numpy as np
import pytest

from posjax.config.process import Options
from posjax.distributed.devices import DEVICE_AXIS, Placement
from posjax.training.search import between_stages
from posjax.training.setup import prepare
from posjax.training.step import Dispatcher, compile_dispatch
from posjax.trees import unstack
from support import TINY_CHOICES, job_of, relative_distance, run_python

SGD = TINY_CHOICES | {"optimizer": "sgd", "learning_rate": 0.1}
COLLECTIVE = r"all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"


class Chip:
    platform, process_index = "tpu", 0


@pytest.mark.parametrize(
    ("members", "devices", "batch", "team", "parts", "slots"),
    [
        (1, 3, 128, 3, 2, 1),
        (1, 16, 1000, 16, 10, 1),
        (1, 256, 1000, 256, 250, 1),
        (1, 4, 31, 1, 1, 1),
        (2, 6, 1000, 2, 2, 1),
        (3, 16, 128, 4, 4, 1),
        (10, 256, 32, 16, 16, 1),
        (16, 16, 1000, 1, 1, 1),
        (50, 16, 2048, 1, 1, 4),
    ],
)
def test_members_are_spread_before_a_batch_is_split(members, devices, batch, team, parts, slots):
    layout = Placement.of(members, batch, [Chip()] * devices)
    assert layout[1:] == (team, parts, slots, slots)


@pytest.mark.parametrize(("members", "devices"), [(1, 3), (2, 4), (3, 4), (5, 3)])
def test_what_is_spread_is_collected(members, devices):
    layout = Placement.of(members, 32, jax.devices()[:devices])
    spread = layout.spread(members, lambda member, _: np.float32([member, -member]))
    assert layout.collect(members, spread).tolist() == [[m, -m] for m in range(members)]


def test_the_mean_is_of_one_team_even_under_vmap():
    layout = Placement.of(2, 32)
    mean = jax.pmap(jax.vmap(layout.mean), DEVICE_AXIS)
    assert mean(np.float32([[1, 0], [3, 2], [10, 0], [30, 4]])).tolist() == [
        *[[2, 1]] * 2,
        *[[20, 2]] * 2,
    ]


def moves(devices, **choices):
    job, data = prepare(SGD | choices, Options())
    start = job.initial_state()
    dispatcher = Dispatcher(job, job.members(data), start, 3, jax.devices()[:devices])
    return jax.tree.map(np.subtract, dispatcher.advance(0, 3)[0].params, start.params)


@pytest.mark.parametrize(
    ("seeds", "devices", "side_by_side"),
    [(1, 3, False), (2, 4, False), (3, 2, False), (3, 2, True)],
)
def test_a_seed_moves_as_it_does_alone_on_one_device(seeds, devices, side_by_side, monkeypatch):
    alone = moves(1, seed=7)
    if side_by_side:  # As on an accelerator.
        of = Placement.of
        monkeypatch.setattr(Placement, "of", lambda *args: of(*args)._replace(at_once=2))
    together = moves(devices, seed=8 - seeds, num_seeds=seeds)
    assert relative_distance(unstack(together, -1), unstack(alone, 0)) < 1e-5


def test_a_searchs_candidates_move_alike_when_spare_devices_share_them():
    looped = {"task": "cummin", "model": "looped", "n": 2, "optimizer": "sgd", "num_seeds": 2}
    job, data = prepare(looped | {"train_samples": 64, "lengths": ()}, Options())
    leg = job.legs[0]
    start = leg.part_of(between_stages(job, 0, job.initial_state()))
    (shared, least), (together, losses) = (
        Dispatcher(leg.job, job.members(data), start, 3, jax.devices()[:count]).advance(0, 3)
        for count in (4, 2)
    )
    moved = [jax.tree.map(np.subtract, end.params, start.params) for end in (shared, together)]
    assert relative_distance(*moved) < 1e-3
    np.testing.assert_allclose(least, losses, rtol=1e-5)


@pytest.mark.parametrize(("seeds", "collectives"), [(2, True), (4, False), (6, False)])
def test_no_gradient_crosses_a_link_once_each_device_has_a_seed(seeds, collectives):
    job = job_of(**SGD, num_seeds=seeds)
    text = compile_dispatch(job, job.layout(seeds), num_steps=2).as_text()
    assert bool(re.search(COLLECTIVE, text)) == collectives


def test_a_device_holds_only_the_examples_of_its_own_seeds():
    job, data = prepare(SGD | {"num_seeds": 8}, Options())
    members = job.members(data)
    placed = job.layout(8).spread(8, lambda index, _: members[index].examples)
    held = sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(placed))
    assert held == 2 * SGD["train_samples"] * (8 * SGD["n"] + 4)


ON_16_DEVICES = """
import json, sys, jax
jax.config.update("jax_num_cpu_devices", 16)
from posjax.models.configs import make_config
from posjax.tasks.registry import TASKS
from posjax.training.job import Job
from posjax.training.step import compile_dispatch, dispatch_shapes, make_dispatch
job = Job(make_config(TASKS["sort"], preset="paper", num_seeds=int(sys.argv[1])))
layout = job.layout(job.config.run.num_seeds)
layout = layout._replace(at_once=layout.slots)
export = jax.export.export(jax.jit(make_dispatch(job, layout)), platforms=["tpu"])
lowered = export(*dispatch_shapes(job, layout, 250))
texts = lowered.mlir_module(), compile_dispatch(job, layout, 250).as_text()
print(json.dumps([lowered.nr_devices, "all_reduce" in texts[0], "all-reduce" in texts[1]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 3, 16, 50])
def test_the_papers_step_compiles_for_16_devices_and_lowers_for_as_many_tpus(seeds):
    assert json.loads(run_python(ON_16_DEVICES, seeds)[0]) == [16, seeds < 16, seeds < 16]
