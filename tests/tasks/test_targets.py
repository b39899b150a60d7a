import statistics

import numpy as np
import pytest

from posjax.tasks.lists.task import LIST_TASKS
from posjax.tasks.registry import canonical_name


def best_run(values):
    ends = range(len(values) + 1)
    return max(sum(values[start:stop]) for stop in ends for start in range(stop))


def on_prefixes(function):
    return lambda values: [function(values[: end + 1]) for end in range(len(values))]


ORACLES = {
    "cumsum": on_prefixes(sum),
    "cummin": on_prefixes(min),
    "cummedian": on_prefixes(statistics.median),
    "sort": sorted,
    "maxsubarray": on_prefixes(best_run),
}


@pytest.mark.parametrize("name", LIST_TASKS)
@pytest.mark.parametrize("n", [1, 2, 3, 8, 13])
def test_targets_equal_plain_python(name, n):
    rng = np.random.default_rng(n)
    spread_out = rng.normal(size=(30, n)) * 10.0 ** rng.integers(-6, 6, (30, n))
    with_ties = rng.integers(-2, 3, (30, n))
    lists = np.float32([*spread_out, *with_ties, *-np.abs(spread_out[:5]), np.zeros(n)])
    expected = np.float32([ORACLES[name](values) for values in lists.tolist()])
    np.testing.assert_allclose(LIST_TASKS[name].targets(lists), expected, rtol=2e-7)


@pytest.mark.parametrize("name", LIST_TASKS)
def test_padding_with_the_maximum_changes_no_target(name):
    lists = np.random.default_rng(0).normal(size=(50, 3))
    padded = np.hstack([lists, *[lists.max(axis=1, keepdims=True)] * 5])
    np.testing.assert_array_equal(
        LIST_TASKS[name].targets(padded)[:, :3], LIST_TASKS[name].targets(lists)
    )


def test_the_papers_names_are_aliases():
    names = [canonical_name(alias) for alias in ("sum", "min", "median", "maxsub")]
    assert names == ["cumsum", "cummin", "cummedian", "maxsubarray"]
