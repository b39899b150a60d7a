"""A kind of task and a kind of model, added from outside the package."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import posjax
from posjax.cli.main import main
from posjax.config.fields import Settings, setting
from posjax.config.run import OF_A_RUN
from posjax.config.tasks import ArraySettings
from posjax.kinds import KINDS
from posjax.models.base import Footprint, Model
from posjax.models.kind import ModelKind
from posjax.tasks.examples import TRAIN, VALIDATION, Examples, Splits
from posjax.tasks.registry import TASKS
from posjax.tasks.specs import ArraySpec
from support import tiny_fit, validation


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotationSettings(ArraySettings):
    places: int = setting("how far to rotate", 1, between=(0, 8))


class Rotation(posjax.Task):
    Settings, criterion = RotationSettings, "worst"

    def sample(self, spec):
        def draw(split, count):
            x = spec.rng(split).normal(size=(count, spec.n)).astype(np.float32)
            return Examples(x, np.roll(x, self.settings.places, axis=1))

        return Splits(draw(TRAIN, spec.train_samples), draw(VALIDATION, spec.eval_samples), {}, {})

    def loss(self, outputs, batch):
        return jnp.abs(outputs - batch.targets).mean()

    def metrics(self, outputs, examples):
        return {"worst": float(np.abs(outputs - examples.targets).max())}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChainSettings(Settings):
    links: int = setting("matrices in a row", 1, between=(1, 4))


def build_chain(blueprint):
    spec, links = blueprint.spec, blueprint.settings.links
    module = nn.Sequential(tuple(nn.Dense(spec.n) for _ in range(links)))
    return Model(module, spec, Footprint.of(spec.n, spec.n))


CHAIN = ModelKind(
    ["chain"], ArraySpec, ChainSettings, build_chain, {"fast": lambda *_: {"steps": 300}}
)


@pytest.fixture(autouse=True)
def two_new_rows(monkeypatch):
    monkeypatch.setitem(TASKS, "rotation", Rotation(name="rotation"))
    KINDS.append(CHAIN)
    OF_A_RUN.extend([RotationSettings, ChainSettings])
    yield
    del OF_A_RUN[-2:]
    KINDS.remove(CHAIN)


def test_both_train_from_the_command_with_their_own_flags(tmp_path, capsys, refusal):
    flags = ["--task=rotation", "--model=chain", "--n=3", "--places=2", "--links=2"]
    assert main(["run", *flags, "--learning_rate=0.05", f"--workdir={tmp_path}"]) == 0
    assert "worst" in capsys.readouterr().out
    predictor = posjax.load(tmp_path)
    np.testing.assert_allclose(predictor([1, 2, 3]), [2, 3, 1], atol=0.02)
    assert (predictor.results["steps"], len(predictor.variables["params"])) == (300, 2)
    assert "--width=3: does not apply" in refusal("run", *flags, "--width=3")
    assert "--links=9: must be from 1 to 4" in refusal("run", *flags, "--links=9")


@pytest.mark.slow
def test_each_works_with_what_is_built_in():
    untrained, trained = (
        tiny_fit("rotation", steps=steps, learning_rate=0.05) for steps in (0, 180)
    )
    assert validation(trained, "worst") < validation(untrained, "worst") / 4
    assert validation(posjax.fit("cumsum", model="chain", n=3, learning_rate=0.05)) < 0.01
