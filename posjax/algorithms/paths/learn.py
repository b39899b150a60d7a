"""Training a `PairNetwork` by gradient descent, with soft attention and soft maxima."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from posjax.algorithms.paths.model import PairModel
from posjax.models.objective import Objective
from posjax.tasks.examples import Examples
from posjax.tasks.graphs.task import GraphTask, without_infinities
from posjax.types import Array, Params

_SMALL_GRAPH = 3  # The number of vertices in the smaller training graphs.
# Each head's choice of which entry of d to read starts as a softmax. It is sharpened to a hard
# choice between these two fractions of the training steps. The temperature of the soft maxima falls
# throughout training.
_HARDENING, _HARDEST = (0.3, 0.7), 20.0
_FIRST_TEMPERATURE, _COOLING = 0.5, 6.0
# Where a target is infinite, the loss pushes the output beyond this multiple of the mean target
# magnitude.
_FAR = 5.0


class PathObjective(Objective):
    """The loss of a `PairNetwork`, which is computed on graphs of two sizes.

    The number of rounds equals the number of vertices. With only one size, a wrong step could fit
    too: it could multiply every entry by a constant in each round, and the initial values could be
    scaled to compensate.
    """

    model: PairModel
    task: GraphTask

    @functools.cached_property
    def units(self) -> tuple[float, ...]:
        """The mean magnitudes of the edge weights and of the targets, ignoring 0 and infinity.

        Training divides the data by these, so the same hyperparameters suit data of any scale.
        """
        drawn = self.task.draw(np.random.default_rng(0), 100, self.model.spec.n)
        sizes = (np.abs(x[np.isfinite(x) & (x != 0)]) for x in self.task.examples(drawn)[:2])
        return tuple(float(each.mean()) if each.size else 1.0 for each in sizes)

    def training_arrays(self, examples: Examples) -> list[Examples]:
        n, rng = min(_SMALL_GRAPH, self.model.spec.n - 1), np.random.default_rng(0)
        smaller = self.task.examples(self.task.draw(rng, len(examples.inputs), n))
        return [self.validation_arrays(each) for each in (examples, smaller)]

    def validation_arrays(self, examples: Examples) -> Examples:
        return Examples(examples.inputs / self.units[0], examples.targets / self.units[1])

    def in_the_tasks_units(self, params: Params) -> Params:
        (weight, target), start = self.units, params["start"]
        scaled = {"kernel": start["kernel"] * target / weight, "bias": start["bias"] * target}
        return params | {"start": scaled}

    def loss(self, weights: Params, batch: list[Examples], key: Array, step: Array = 0) -> Array:
        """Returns the RMSE per graph, averaged within each graph size and summed over the sizes.

        Unlike the MSE, the RMSE keeps a large gradient near an exact fit.
        """
        progress = step / max(self.recipe.steps, 1)
        sharpness = _HARDEST ** jnp.interp(progress, np.array(_HARDENING), np.array([0.0, 1.0]))
        softness = sharpness, _FIRST_TEMPERATURE * jnp.exp(-_COOLING * progress)

        def of_one_size(graphs: Examples) -> jax.Array:
            outputs: Array = self.model.module.apply(
                {"params": weights}, graphs.inputs, *softness, method="soft"
            )
            # An infinite target gets a hinge loss, which pushes the output beyond `_FAR` in the
            # target's direction. An infinite target on the diagonal gets no loss, because pushing
            # that output would distort the values of the paths.
            off_diagonal = ~np.eye(outputs.shape[-1], dtype=bool)[None]
            short = off_diagonal * jax.nn.relu(_FAR - jnp.sign(graphs.targets) * outputs)
            near = outputs - without_infinities(graphs.targets)
            errors = jnp.where(jnp.isinf(graphs.targets), short, near)
            return jnp.sqrt((errors**2).mean(axis=(1, 2)) + 1e-12).mean()

        return sum(map(of_one_size, batch))
