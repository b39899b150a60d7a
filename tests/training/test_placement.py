"""Seeds and batches over devices."""

import json
import re

import jax
import numpy as np
import pytest

from posjax.distributed.devices import DEVICE_AXIS, Placement
from posjax.training.dispatch import compile_program
from posjax.training.restarts import RestartDispatcher, trainers_of
from posjax.trees import stack, unstack
from support import TINY_CHOICES, dispatcher_of, relative_distance, run_of, run_python, training_of

SGD = TINY_CHOICES | {"optimizer": "sgd", "learning_rate": 0.1}
COLLECTIVE = r"all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"


class Chip:
    platform, process_index = "tpu", 0


@pytest.mark.parametrize(
    ("replicas", "devices", "batch", "team", "parts", "slots"),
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
def test_replicas_are_spread_before_a_batch_is_split(replicas, devices, batch, team, parts, slots):
    placement = Placement.of(replicas, batch, [Chip()] * devices)
    assert placement[1:] == (team, parts, slots, slots)


@pytest.mark.parametrize(("replicas", "devices"), [(1, 3), (2, 4), (3, 4), (5, 3)])
def test_what_is_spread_is_collected(replicas, devices):
    placement = Placement.of(replicas, 32, jax.devices()[:devices])
    spread = placement.spread(replicas, lambda replica, _: np.float32([replica, -replica]))
    assert placement.collect(replicas, spread).tolist() == [[m, -m] for m in range(replicas)]


def test_the_mean_is_of_one_team_even_under_vmap():
    placement = Placement.of(2, 32)
    mean = jax.pmap(jax.vmap(placement.mean), DEVICE_AXIS)
    assert mean(np.float32([[1, 0], [3, 2], [10, 0], [30, 4]])).tolist() == [
        *[[2, 1]] * 2,
        *[[20, 2]] * 2,
    ]


def moves(devices, **choices):
    run = run_of(**SGD | choices)
    dispatcher = dispatcher_of(run, 3, devices)
    dispatcher.advance(0, 3)
    return jax.tree.map(np.subtract, dispatcher.collect().params, run.initial_state().params)


@pytest.mark.parametrize(
    ("seeds", "devices", "side_by_side"),
    [(1, 3, False), (2, 4, False), (3, 2, False), (3, 2, True)],
)
def test_a_seed_moves_as_it_does_alone_on_one_device(seeds, devices, side_by_side, monkeypatch):
    alone = moves(1, seed=7)
    if side_by_side:  # Map over seeds with vmap, as on an accelerator.
        of = Placement.of
        monkeypatch.setattr(Placement, "of", lambda *args: of(*args)._replace(at_once=2))
    together = moves(devices, seed=8 - seeds, num_seeds=seeds)
    assert relative_distance(unstack(together, -1), unstack(alone, 0)) < 1e-5


def test_a_searchs_restarts_move_alike_when_spare_devices_share_them():
    run = run_of(
        "sort", model="looped", n=2, optimizer="sgd", num_seeds=2, train_samples=64, lengths=()
    )
    trainer, stage = trainers_of(run.objective, run.search)[0], run.search.stages[0]
    start = stack([trainer.init(stage.initial_params(jax.random.key(s), None)) for s in run.seeds])
    replicas = list(map(trainer.replica, run.data, run.seeds))

    def train_on(devices):
        dispatcher = RestartDispatcher(trainer, replicas, start, 3, jax.devices()[:devices])
        losses = dispatcher.advance(0, 3).loss
        return jax.tree.map(np.subtract, dispatcher.collect().params, start.params), losses

    (shared, least), (together, losses) = map(train_on, (4, 2))
    assert relative_distance(shared, together) < 1e-3
    np.testing.assert_allclose(least, losses, rtol=1e-5)


@pytest.mark.parametrize(("seeds", "collectives"), [(2, True), (4, False), (6, False)])
def test_no_gradient_crosses_a_link_once_each_device_has_a_seed(seeds, collectives):
    (trainer,) = trainers_of(*training_of(**SGD, num_seeds=seeds))
    text = compile_program(trainer, trainer.placement(seeds), num_steps=2).as_text()
    assert bool(re.search(COLLECTIVE, text)) == collectives


def test_a_device_holds_only_the_examples_of_its_own_seeds():
    replicas = run_of(**SGD, num_seeds=8).replicas()
    placed = Placement.of(8, SGD["batch_size"]).spread(8, lambda index, _: replicas[index].train)
    held = sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(placed))
    assert held == 2 * SGD["train_samples"] * (8 * SGD["n"] + 4)


ON_16_DEVICES = """
import json, sys, jax
jax.config.update("jax_num_cpu_devices", 16)
from posjax.config.process import Options
from posjax.training.dispatch import argument_shapes, compile_program, make_program
from posjax.training.preparation.resolve import Request
from posjax.training.restarts import trainers_of
from posjax.training.preparation.setup import build_training
request = Request.of({"task": "sort", "preset": "paper"}, Options())
(trainer,) = trainers_of(*build_training(request, request.resolve()))
placement = trainer.placement(int(sys.argv[1]))
placement = placement._replace(at_once=placement.slots)
export = jax.export.export(jax.jit(make_program(trainer, placement)), platforms=["tpu"])
lowered = export(*argument_shapes(trainer, placement, 250))
texts = lowered.mlir_module(), compile_program(trainer, placement, 250).as_text()
print(json.dumps([lowered.nr_devices, "all_reduce" in texts[0], "all-reduce" in texts[1]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 3, 16, 50])
def test_the_papers_step_compiles_for_16_devices_and_lowers_for_as_many_tpus(seeds):
    assert json.loads(run_python(ON_16_DEVICES, seeds)[0]) == [16, seeds < 16, seeds < 16]
