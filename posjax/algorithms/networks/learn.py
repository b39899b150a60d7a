"""The training objective of a partner network, and the rounding of its trained weights."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import flatten_util

from posjax.algorithms.networks.model import PartnerModel
from posjax.algorithms.snapping import root_mean_square, snapped
from posjax.config.models import PartnerSettings
from posjax.layers.looped.wiring import count_levels
from posjax.models.objective import Objective
from posjax.tasks.examples import Examples
from posjax.tasks.functions import on_the_cpu
from posjax.tasks.lists.pieces import PieceCutter, Pieces
from posjax.tasks.lists.task import ListTask
from posjax.tasks.numbers import real_nodes
from posjax.types import Array, Params

# The training schedule, in fractions of a stage's steps. Each node's choice of partner starts as a
# softmax, which is sharpened to a hard choice during the interval `_HARDENING`. The L2 penalty on
# the MLP's weights is reduced at `_PENALTY_EASED`. The levels are added to the loss one at a time,
# and the last has been added by `_ALL_LEVELS_ON`.
_HARDENING, _PENALTY_EASED = (0.4, 0.5), 0.8
_ALL_LEVELS_ON, _ALL_LEVELS_ON_FOR_CLASSES = 0.3, 0.8
_HARDEST, _JITTER = 3000.0, 0.05
# Late in training, the L2 penalty is multiplied by this factor. Once the algorithm is found, a
# larger penalty would only distort the algorithm's outputs on rare inputs.
_EASED_PENALTY = 0.05
_MOST_SNAPPED_WEIGHTS = 200
_SMALLEST_SIZE, _TINY_MSE, _LABEL_SMOOTHING = 1e-3, 1e-20, 0.01


def snapped_network(model: PartnerModel, params: Params, examples: Examples) -> Params | None:
    """Rounds the weights to nearby simple numbers that fit the examples exactly.

    Returns None if no such weights are found. It also returns None, without trying, for a
    classifier or for a network of more than `_MOST_SNAPPED_WEIGHTS` weights.
    """
    others = {name: layer for name, layer in params.items() if name != "tables"}
    if model.spec.num_classes or model.count_parameters(others) > _MOST_SNAPPED_WEIGHTS:
        return None
    inputs, targets, lengths = examples[:3]
    counts = True if model.spec.per_example else real_nodes(lengths, targets)
    weighting = counts / (root_mean_square(targets.astype(float)) or 1)
    with jax.enable_x64(), on_the_cpu():  # A TPU only emulates float64.
        start, unravel = flatten_util.ravel_pytree(jax.tree.map(np.float64, others))

        def residuals(weights: Array) -> jax.Array:
            outputs = model.apply(params | unravel(weights), inputs, lengths)
            return jnp.ravel((outputs - targets) * weighting)

        both = jax.jit(lambda weights: (residuals(weights), jax.jacfwd(residuals)(weights)))
        free = np.ones(len(start), bool)
        simple = snapped(lambda w: jax.device_get(both(w)), np.asarray(start), free)
        if simple is None:
            return None
        return params | jax.tree.map(np.float32, unravel(jnp.asarray(simple)))


@dataclasses.dataclass(frozen=True)
class PartnerObjective(Objective):
    """The loss of a partner network, which covers the list lengths 1, 2, 4, ..., n at once.

    After l levels, the network has processed each block of 2^l values as a separate list. So one
    forward pass gives its outputs at every such length.
    """

    model: PartnerModel
    task: ListTask
    settings: PartnerSettings
    cut: PieceCutter

    def training_arrays(self, examples: Examples) -> Pieces:
        return self.cut(examples)

    def loss(self, weights: Params, batch: Pieces, key: Array, step: Array = 0) -> jax.Array:
        classes, x = self.model.spec.num_classes, self.model.module.features(batch.inputs)
        outputs, last_level = self._every_level(weights, x, batch.lengths, key, step)
        if classes:
            # Without label smoothing, the loss would push the logits towards infinity. With it,
            # they have a finite optimum, so all states of one class are pulled to the same logits.
            wanted = optax.smooth_labels(jax.nn.one_hot(batch.targets, classes), _LABEL_SMOOTHING)
            losses = optax.kl_divergence(jax.nn.log_softmax(outputs), wanted)
        else:
            # Divide by each list's mean square, so that lists of small values count as much as
            # others.
            errors = optax.squared_error(outputs, batch.targets.reshape(outputs.shape))
            sizes = jnp.mean(x**2, axis=(1, 2), keepdims=True)
            losses = errors.mean(axis=-1) / (sizes + _SMALLEST_SIZE)
        counted = batch.scored & (np.arange(losses.shape[1])[None, :, None] <= last_level)
        totals = jnp.where(counted, losses, 0).sum(axis=2)
        by_level = totals / jnp.maximum(counted.sum(axis=2), 1)
        # For regression, use the RMSE. Its gradient does not vanish near an exact fit, as the MSE's
        # does, so the small L2 penalty cannot pull the weights away from that fit.
        return jnp.mean(by_level if classes else jnp.sqrt(by_level + _TINY_MSE))

    def regularised(self, loss: jax.Array, params: Params, step: Array) -> jax.Array:
        """Adds an L2 penalty on the weights into and out of the ReLUs.

        Many MLPs fit short lists, and the simplest of them generalises best to long lists.
        """
        eased = jnp.where(self.progress(step) < _PENALTY_EASED, 1, _EASED_PENALTY)
        return loss + self.settings.relu_penalty * eased * self.model.network.relu_size(params)

    def _every_level(
        self, weights: Params, x: Array, lengths: Array, key: Array, step: Array
    ) -> tuple[jax.Array, Array]:
        """Returns the outputs after each level, and the highest level that is trained at this step.

        The outputs have shape [batch, levels + 1, n, k], with k outputs for each node. As a
        curriculum, the levels are added to training one at a time. The soft wiring is annealed to a
        hard one by the middle of training.
        """
        network, spec, progress = self.model.network, self.model.spec, self.progress(step)
        levels = count_levels(spec.n)
        all_on = _ALL_LEVELS_ON_FOR_CLASSES if spec.num_classes else _ALL_LEVELS_ON
        last_level = 1 + progress * levels / all_on // 1
        # A classifier's states should form a finite set, like an automaton's. Add noise to them,
        # because a network that learns to correct the noise does not drift on long strings.
        noise = jax.random.uniform(key, (network.features, 2**levels, len(x)), minval=-1)
        outputs = network.every_level(
            weights,
            x,
            lengths,
            levels=last_level,
            sharpness=_HARDEST ** jnp.interp(progress, np.array(_HARDENING), np.array([0.0, 1.0])),
            jitter=_JITTER * math.sqrt(3) * noise if network.discrete else 0,
        )
        return outputs, last_level
