"""A family of algorithms that is added from outside the package.

Its algorithms count the items above a threshold, which no built-in family does for real numbers.
"""

import dataclasses
import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import posjax
from posjax import theory
from posjax.algorithms import registry
from posjax.algorithms.algorithm import ListAlgorithm
from posjax.algorithms.family import Candidate, Family, Stage
from posjax.algorithms.model import AnyLengthModel, ListNetwork
from posjax.algorithms.proving.lists import prove_on_lists
from posjax.cli.main import main
from posjax.models.base import Footprint
from posjax.tasks.specs import ArraySpec

ABOVE_A_HALF = theory.Fold(lambda count, x: count + (x > 0.5), start=0)


class Counter(ListNetwork):
    @nn.compact
    def outputs(self, inputs, lengths):
        threshold = self.param("threshold", nn.initializers.zeros, ())
        return jnp.cumsum(inputs > threshold, axis=1, dtype=np.float32)[..., None]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CountAbove(ListAlgorithm):
    threshold: float

    @functools.cached_property
    def fold(self):
        threshold = self.threshold
        return theory.Fold(lambda count, x: count + (x > threshold), start=0)

    def __call__(self, values):
        return self.fold(values)

    def outputs(self, x, domain):
        return self.fold.outputs(x, domain)

    def __str__(self):
        return f"count the items above {self.threshold:g}"


class FindThreshold(Stage):
    name, description = "threshold", "a count of the items above a threshold"

    def candidates(self, evidence, restarts):
        is_counted = np.diff(evidence.train.targets, prepend=0) == 1
        threshold = evidence.train.inputs[~is_counted].max(initial=0).round(1)
        yield Candidate("thresholds", {}, {"threshold": threshold})


class Thresholds(Family):
    name, reads, algorithm_type = "thresholds", ArraySpec, CountAbove

    def stages(self, problem):
        return [FindThreshold()]

    def model(self, sizes, spec):
        return AnyLengthModel(Counter(spec), spec, Footprint.of(spec.n, 1))

    def read(self, model, params, inputs):
        return CountAbove(per_example=False, threshold=float(params["threshold"]))

    def prove(self, algorithm, task, budget):
        return prove_on_lists(algorithm, task, budget)


def test_it_is_learned_stored_loaded_printed_and_proved(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(registry, "FAMILIES", [Thresholds(), *registry.FAMILIES])
    sizes = {"train_samples": 200, "eval_samples": 16, "scales": (1,), "lengths": (100,)}
    trained = posjax.fit(ABOVE_A_HALF, model="looped", workdir=tmp_path / "run", **sizes)
    assert trained.results["exact"]
    assert trained.results["families"] == {"0": "thresholds"}

    trained.save(tmp_path / "saved")
    for folder in ("run", "saved"):
        predictor = posjax.load(tmp_path / folder)
        assert predictor([0.4, 0.6, 7, 0.5]).tolist() == [0, 1, 2, 2]
    algorithm = theory.extract(predictor)
    assert theory.prove(algorithm, ABOVE_A_HALF).every_length
    assert theory.prove(algorithm, "cumsum").counterexample is not None

    assert main(["explain", f"--workdir={tmp_path}/run", f"--task={__name__}:ABOVE_A_HALF"]) == 0
    assert "count the items above 0.5\n\nProved for every length" in capsys.readouterr().out

    monkeypatch.undo()
    with pytest.raises(ValueError, match="family of algorithms 'thresholds'"):
        posjax.load(tmp_path / "run")
