"""Tables as their stages first propose them. Nothing is judged, so nothing is compiled."""

import functools

import numpy as np

import posjax
from posjax.algorithms.family import Evidence, SearchProblem
from posjax.algorithms.registry import family_named, model_for
from posjax.config.process import Options
from posjax.training.preparation.resolve import Request

DNA = np.array(list("ACGT"))


def proposals(family_name, task, **choices):
    request = Request.of({"task": task, "model": "looped", "lengths": (), **choices}, Options())
    config = request.resolve()
    task, family = request.task.with_settings(config.values), family_named(family_name)
    evidence = Evidence(0, *task.splits(0)[:2], task)
    for stage in family.stages(SearchProblem(task, config.model, config.recipe)):
        for candidate in stage.candidates(evidence, ()):
            yield family.read(model_for(candidate.architecture, task.spec), candidate.params, None)


@functools.cache
def table_of(task):
    return next(proposals("tables", task, train_samples=1, eval_samples=1), None)


def quantile_of(task, **choices):
    sizes = {"train_samples": 64, "eval_samples": 4, "scales": (1,)}
    return next(proposals("quantiles", task, **sizes, **choices), None)


def aligner_task(aligner, letters=DNA):
    def score(a, b):
        return aligner.score("".join(letters[a]), "".join(letters[b]))

    return posjax.Task.from_pair_function(score, num_symbols=len(letters))


def random_pairs(count, longest, num_symbols=None, shortest=0):
    """Every other pair begins alike. Returns the list of each side."""
    rng, sides = np.random.default_rng(longest), ([], [])
    for index in range(count):
        a, b = (
            rng.integers(num_symbols, size=length) if num_symbols else rng.normal(size=length)
            for length in rng.integers(shortest, longest + 1, 2)
        )
        shared = min(len(a), len(b)) * (index % 2)
        b[:shared] = np.where(rng.random(shared) < 0.8, a[-shared or len(a) :], b[:shared])
        sides[0].append(a)
        sides[1].append(b)
    return sides
