"""Runs one family's stages by themselves, with no search around them and nothing compiled."""

import types

import numpy as np

import posjax
from posjax.algorithms.family import Evidence, SearchProblem
from posjax.algorithms.registry import family_named
from posjax.config.recipe import Recipe
from posjax.tasks.examples import Examples


def whole(low, high):
    def sampler(rng, count, n):
        return rng.integers(low, high, (count, n, *np.shape(low)), endpoint=True)

    return {"sampler": sampler}


def real(low, high):
    return {"sampler": lambda rng, count, n: rng.uniform(low, high, (count, n, *np.shape(low)))}


def rewards_and_flags(rng, count, n):
    return np.stack([rng.normal(size=(count, n)), rng.random((count, n)) < 0.1], axis=-1)


def of_each_prefix(function):
    return lambda x: np.array([function(x[: end + 1]) for end in range(len(x))])


def task_of(function, **items):
    task = posjax.Task.from_function(function, **items)
    return task.with_settings({"n": 12} | task.facts({"n": 12}))


def first_candidate(family_name, task, counterexamples=(), stage_name=None, seed=0):
    """Returns the first that the family's stages with no descent offer, and their evidence."""
    lists = task.draw(np.random.default_rng(0), 256, 12)
    train = Examples(lists, task.targets(lists), np.full(len(lists), 12))
    evidence = Evidence(seed, train, train, task, tuple(map(task.example_of, counterexamples)))
    problem = SearchProblem(task, types.SimpleNamespace(semirings=True), Recipe())
    for stage in family_named(family_name).stages(problem):
        if stage.descent is None and stage_name in (None, stage.name):
            for candidate in stage.candidates(evidence, ()):
                return candidate, evidence
    return None, evidence


def first_algorithm(family_name, task, *arguments, **options):
    found, _ = first_candidate(family_name, task, *arguments, **options)
    return found and family_named(family_name).algorithm(found.sizes, found.params, task.spec)


def assert_computes(algorithm, task, n=100):
    lists = task.draw(np.random.default_rng(1), 3, n)
    np.testing.assert_allclose(algorithm(lists), task.evaluate(lists), rtol=1e-6, atol=1e-6)
