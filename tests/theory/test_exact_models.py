"""The five exact models, against the tasks' oracles."""

import jax
import numpy as np
import pytest

import posjax
from posjax.tasks.lists.sampling import sample_lists
from posjax.tasks.lists.task import LIST_TASKS
from posjax.theory import exact_model

TOLERANCE = 1e-5


def hard_lists(n, count=40):
    """The paper's lists, then ties, ordered lists and outliers, at scales 1 and 1,000."""
    rng = np.random.default_rng(n)
    uniform = rng.uniform(-2, 2, (count, n))
    lists = np.concatenate(
        [
            sample_lists(rng, count, n),
            uniform,
            rng.choice([-1.7, -0.3, 0, 0.3, 1.1], (count, n)),
            uniform[:, :1] * np.ones(n),
            np.sort(uniform),
            -np.sort(uniform),
            uniform / 100 - 1.9,
            uniform * np.where(rng.random((count, n)) < 0.1, 1, 1e-4),
        ]
    )
    return np.concatenate([lists, 1000 * lists]).astype(np.float32)


def worst_error(task, lists, outputs):
    """Returns the largest error, relative to each list's largest input or output magnitude."""
    assert outputs.dtype == np.float32
    targets = LIST_TASKS[task].function(lists.astype(np.float64))
    sizes = np.abs(np.hstack([lists, targets])).max(axis=1, keepdims=True)
    return (np.abs(outputs - targets) / np.where(sizes > 0, sizes, 1)).max()


def test_the_flax_module_and_a_shorter_list_agree_with_the_oracle():
    exact, lists = exact_model("cummedian", 3), hard_lists(3)
    outputs = jax.jit(exact.model.apply)(exact.variables, lists)
    assert worst_error("cummedian", lists, np.asarray(outputs)) < TOLERANCE
    assert worst_error("cummedian", lists[:, :2], exact(lists[:, :2])) < TOLERANCE


@pytest.mark.parametrize("task", LIST_TASKS)
@pytest.mark.parametrize(
    "lengths",
    [(1, 2, 3, 8, 13, 64), pytest.param(range(1, 65), marks=pytest.mark.slow)],
    ids=["some", "all"],
)
def test_the_weights_agree_with_the_oracle(task, lengths):
    for n in lengths:
        lists = hard_lists(n, count=5)
        assert worst_error(task, lists, exact_model(task, n)(lists)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("task", LIST_TASKS)
def test_the_predictor_and_the_plain_network_agree_with_the_oracle_at_every_size(task):
    errors = []
    for n in (1, 2, 3, 5, 8, 13, 32, 64):
        exact, lists = exact_model(task, n), hard_lists(n)
        for outputs in (exact(lists), exact.model.apply(exact.variables, lists)):
            errors.append(worst_error(task, lists, np.asarray(outputs)))
    print(f"\n{task}: worst error {max(errors):.1e}")
    assert max(errors) < TOLERANCE


@pytest.mark.parametrize(("n", "log"), [(2, 1), (13, 4), (64, 6)])
def test_depths(n, log):
    networks = {task: exact_model(task, n).model.network for task in LIST_TASKS}
    assert all(type(network) is posjax.PositionalTransformer for network in networks.values())
    assert {task: network.num_layers for task, network in networks.items()} == {
        "cumsum": log,
        "cummin": log,
        "maxsubarray": log,
        "sort": log * (log + 1) // 2,
        "cummedian": n,
    }


def test_a_looser_error_gives_softer_attention():
    lists, soft = hard_lists(5), exact_model("min", 5, error=0.01)
    assert 1e-4 < worst_error("cummin", lists, soft(lists)) < 0.01


@pytest.mark.parametrize(
    ("task", "n", "message"),
    [
        ("khop", 8, "task='khop': has no exact model"),
        ("numpy:cumsum", 8, "has no exact model"),
        ("sort", 0, "n=0: must be a whole number"),
        ("sort", 2.5, "n=2.5: must be a whole number"),
        ("sort", 129, "n=129: must be at most 128"),
    ],
)
def test_refusals(task, n, message):
    with pytest.raises(ValueError, match=message):
        exact_model(task, n)
