"""The paper's Transformers on lists."""

import dataclasses
import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from posjax.config import presets
from posjax.config.models import ListSettings
from posjax.config.symmetry import EQUIVARIANT, INVARIANT, Symmetries
from posjax.errors import InputError, named
from posjax.layers.encodings import (
    FIXED_ENCODINGS,
    LearnedPositions,
    append_positions,
    sinusoidal_positions,
)
from posjax.layers.fast.folded import Folded, apply_folded, fold
from posjax.layers.transformer import PositionalTransformer
from posjax.models.base import Model, check_between, filled_with_max
from posjax.models.kind import (
    ATTENTION_OF,
    Blueprint,
    ModelKind,
    footprint_of,
    network_of,
)
from posjax.models.objective import Objective
from posjax.models.paired_init import paired_init
from posjax.tasks.numbers import is_traced, pad_nodes, real_nodes
from posjax.tasks.specs import ArraySpec, node_features
from posjax.types import Array, Params, Tree

# The longest list on which these models are tested, as they build N x N attention matrices.
_LONGEST_TEST = 4096
_TINY_LOSS = 1e-14  # Added under a square root, whose gradient is infinite at 0.


class ListModel(nn.Module):
    """Runs `network` on lists, with positional encodings P and a scratch node.

    The *scratch node* is an extra node after the list's own, whose input is zero. The network can
    use it as working space, or to hold an answer for the whole list.

    Attributes:
        network: the Transformer, which maps each node's input features to its output features.
        n: the maximum list length.
        encoding: the kind of P: "one_hot", "binary", "sinusoidal" or "learned".
        positions_in_input: whether P is also appended to the network's input.
        symmetries: the symmetries to enforce by normalising the input. For a shift symmetry, each
            list's mean is subtracted. For a scale symmetry, each list is divided by its largest
            magnitude. If the symmetry is an equivariance, the output is then multiplied by that
            magnitude, or has that mean added back. If it is an invariance, the output is left as it
            is.
        sinusoids: the number of columns of a sinusoidal P, which by default is the number of nodes.
            Set it to run weights that were trained with a different n.
        vectors_in: whether the input has a last axis of features.
        vectors_out: whether the output has a last axis of features.
        per_example: whether there is one output for the whole list, instead of one for each value.
        num_symbols: if given, the input holds integer symbols, which are one-hot encoded.
        patch_size: how many neighbouring values each node holds.
        pooling: how a whole list's output is computed. "scratch" reads the scratch node. "mean"
            applies a Dense layer with `answer_size` outputs to the mean of the nodes, and "all"
            applies it to their concatenation.
    """

    network: PositionalTransformer
    n: int
    encoding: str = "one_hot"
    positions_in_input: bool = False
    symmetries: Symmetries = Symmetries()
    sinusoids: int | None = None
    vectors_in: bool = False
    vectors_out: bool = False
    per_example: bool = False
    num_symbols: int | None = None
    patch_size: int = 1
    pooling: str = "scratch"
    answer_size: int = 1

    @property
    def nodes(self) -> int:
        return math.ceil(self.n / self.patch_size) + 1

    def setup(self) -> None:
        if self.encoding == "learned":
            self.positions = LearnedPositions(self.nodes, self.nodes)
        if self.pooling != "scratch":
            zeros = nn.initializers.zeros
            self.readout = nn.Dense(self.answer_size, self.network.use_bias, kernel_init=zeros)

    def __call__(
        self, values: jax.Array, lengths: jax.Array | None = None, folded: Folded | None = None
    ) -> jax.Array:
        """Maps lists of numbers [..., n] to outputs [..., n]. The batch axes are optional.

        `vectors_in` and `vectors_out` add a last axis of features, and `per_example` removes the
        output's axis of length n.

        Args:
            values: the lists.
            lengths: each list's length, [...]. Nodes past the length are masked out, so a shorter
                list uses the first rows of P, and the scratch node keeps the last row.
            folded: the result of `fold`. If it is given, the faster folded path is used (see
                `layers/fast/folded.py`), which sows no attention weights.
        """
        x = node_features(values, self.vectors_in, self.num_symbols)
        if x.shape[-2:-1] != (self.n,):
            raise InputError(f"expected {self.n} nodes, got shape {jnp.shape(values)}")
        batch, p = x.shape[:-2], self._positions()
        x, visible = x.reshape(-1, *x.shape[-2:]), None
        real = None if lengths is None else real_nodes(jnp.reshape(jnp.asarray(lengths), -1), x)
        if real is not None:
            visible = jnp.pad(real[:, :: self.patch_size, 0], ((0, 0), (0, 1)), constant_values=1)
        x, gain, offset = _normal_form(x, real, self.symmetries)
        x = pad_nodes(x, self.nodes * self.patch_size)
        x = x.reshape(len(x), self.nodes, self.patch_size * x.shape[-1])
        if self.positions_in_input:
            x = append_positions(x, p)

        if folded is not None:
            y = apply_folded(folded, x, visible)
        else:
            mask = None if visible is None else visible[:, None, None, :]
            y = self.network(x, p, mask, deterministic=not self.has_rng("dropout"))
        y = gain * self._answers(y, visible) + offset
        y = y[:, 0] if self.per_example else y
        y = y if self.vectors_out else y[..., 0]
        return y.reshape(batch + y.shape[1:])

    def fold(self) -> Folded:
        """Precomputes the folded matrices, which do not depend on the batch."""
        return fold(self.network, self.variables["params"]["network"], self._positions())

    def _answers(self, y: jax.Array, visible: jax.Array | None) -> jax.Array:
        """Turns the network's output at each node into the answers for a batch of B lists.

        The result is [B, n, answer_size]. With `per_example`, the nodes are pooled, and it is
        [B, 1, answer_size].
        """
        if not self.per_example:
            values = self.nodes * self.patch_size
            return y.reshape(len(y), values, y.shape[-1] // self.patch_size)[:, : self.n]
        if self.pooling == "scratch":
            return y[:, -1:]
        real = None if visible is None else visible[..., None]
        if self.pooling == "mean":
            return self.readout(y.mean(axis=1, keepdims=True, where=real))
        y = y if real is None else y * real
        return self.readout(jax.lax.collapse(y, 1)[:, None] / math.sqrt(self.nodes))

    def _positions(self) -> jax.Array:
        if self.encoding == "learned":
            return self.positions()
        with jax.enable_x64(False):  # P is float32, as it was in training.
            if self.encoding == "sinusoidal":
                return sinusoidal_positions(self.nodes, self.sinusoids)
            return FIXED_ENCODINGS[self.encoding](self.nodes)


def _normal_form(x: jax.Array, real: Array, symmetries: Symmetries) -> tuple[Array, Array, Array]:
    """Normalises lists [B, N, d], as the `symmetries` attribute of `ListModel` describes.

    Returns the normalised lists, and the gain and offset that turn the network's output y into the
    answer, `gain * y + offset`.
    """
    scale, shift = symmetries
    gain: Array = 1
    offset: Array = 0
    x = x if real is None else jnp.where(real, x, 0)
    if shift:
        mean = x.mean(axis=(1, 2), keepdims=True, where=real)
        x = x - mean if real is None else jnp.where(real, x - mean, 0)
        offset = mean if shift == EQUIVARIANT else offset
    if scale:
        magnitude = jnp.abs(x).max(axis=(1, 2), keepdims=True)
        x = x / jnp.where(magnitude > 0, magnitude, 1)
        gain = magnitude if scale == EQUIVARIANT else gain
    return x, gain, offset


class ListTransformer(Model):
    module: ListModel
    spec: ArraySpec

    def fold(self, params: Params) -> Tree:
        if not isinstance(self.module.network.attention, str):  # A user's layer cannot be folded.
            return params, None
        folded = self.module.apply({"params": params}, method="fold")
        # `folded` replaces the parameters of `network`. The others are kept: they are the learned
        # positional encodings and the readout layer, if the model has them.
        return {name: tree for name, tree in params.items() if name != "network"}, folded

    def apply(self, weights: Tree, inputs: Array, lengths: Array, key: Array = None) -> Array:
        params, folded = weights
        # The built-in layers use no dropout here. The key is passed for a user's attention layer,
        # which may.
        rngs = None if key is None else {"dropout": key}
        return self.module.apply({"params": params}, inputs, lengths, folded, rngs=rngs)

    def filled(self, inputs: Array, lengths: Array) -> tuple[Array, Array]:
        if self.spec.variable_length or inputs.shape[1] == self.spec.n:
            return super().filled(inputs, lengths)
        return filled_with_max(inputs, self.spec.n), None

    def predict(self, params: Params, inputs: Array, lengths: Array = None) -> Array:
        n, length = self.spec.n, inputs.shape[1]
        if length <= n:
            return super().predict(params, inputs, lengths)
        padded = lengths is not None and not is_traced(lengths) and bool((lengths < length).any())
        spec = dataclasses.replace(self.spec, n=length, variable_length=padded)
        module = self.module.clone(n=length, sinusoids=self.module.nodes)
        return ListTransformer(module, spec, self.footprint).predict(params, inputs, lengths)

    def check_length(self, length: int, in_a_test: bool = False) -> None:
        spec, module = self.spec, self.module
        shortest = 1 if spec.variable_length or (spec.pad_with_max and not in_a_test) else spec.n
        needs_no_p = module.network.attention == "rope" and not module.positions_in_input
        stretches = module.encoding == "sinusoidal" or (needs_no_p and module.encoding != "learned")
        hint = (
            f". Shorter lists need {named('variable_length', True)}, and longer ones "
            f"{named('model', 'looped')}, {named('encoding', 'sinusoidal')}, or "
            f"{named('model', 'rope')} with no P in the input"
        )
        longest = _LONGEST_TEST if stretches and in_a_test and module.pooling != "all" else spec.n
        check_between(length, shortest, longest, hint if in_a_test else self._room_for(length))


class _PairedTransformer(ListTransformer):
    def init(self, key: jax.Array) -> Params:
        return paired_init(self.param_shapes(), key, functools.partial(Model.init, self))

    def param_shapes(self) -> Params:
        return self._shapes

    @functools.cached_property
    def _shapes(self) -> Params:
        return jax.eval_shape(lambda: Model.init(self, jax.random.key(0)))


class _ListObjective(Objective):
    settings: ListSettings

    def loss(self, weights: Tree, batch: Tree, key: Array, step: Array = 0) -> jax.Array:
        """Returns the loss on one batch.

        With the `root_loss` setting, the returned value is still the usual loss, but its gradient
        is replaced by the gradient of mean(sqrt(loss of each example)). The square root keeps a few
        badly wrong lists from dominating the gradient, so lists that are nearly right keep
        improving.
        """
        if not self.settings.root_loss:
            return super().loss(weights, batch, key, step)
        if self.task.loss_needs_whole_batch:
            raise InputError(
                f"{named('root_loss', True)}: your loss is no mean over examples; drop it"
            )
        alone = jax.tree.map(lambda x: x[:, None], (self.outputs(weights, batch, key), batch))
        losses = jax.vmap(self.task.training_loss)(*alone)
        # Each loss has already been multiplied by its example's weight. Multiplying by the weight
        # again makes the square root proportional to the weight.
        weighted = losses if batch.weights is None else losses * batch.weights
        roots = jnp.sqrt(weighted + _TINY_LOSS).mean()
        return jax.lax.stop_gradient(losses.mean()) + (roots - jax.lax.stop_gradient(roots))


def _build(blueprint: Blueprint[ListSettings, ArraySpec]) -> ListTransformer:
    name, settings, spec, *_ = blueprint
    answer_size = math.prod(spec.answer_shape)
    pooling = settings.pooling if spec.per_example else "scratch"
    outputs_per_node = answer_size if spec.per_example else answer_size * settings.patch_size
    network = network_of(settings, name).clone(
        out_features=outputs_per_node if pooling == "scratch" else settings.width,
        key_features=settings.key_width,
        attention=blueprint.attention or ATTENTION_OF[name],
    )
    module = ListModel(
        network,
        spec.n,
        settings.encoding,
        settings.positions_in_input,
        _symmetries_to_enforce(network, blueprint),
        vectors_in=spec.in_features is not None,
        vectors_out=bool(spec.answer_shape),
        per_example=spec.per_example,
        num_symbols=spec.num_symbols,
        patch_size=settings.patch_size,
        pooling=pooling,
        answer_size=answer_size,
    )
    shared = network.attention == "positional" and not spec.variable_length
    model = _PairedTransformer if settings.paired_init else ListTransformer
    footprint = footprint_of(settings, module.nodes, shared)
    # If all examples share their attention weights, the folded path vectorises across the batch,
    # and runs faster with micro-batches of twice the usual size.
    if shared:
        footprint = footprint._replace(cpu_micro_batch=2 * footprint.cpu_micro_batch)
    return model(module, spec, footprint)


def _symmetries_to_enforce(
    network: PositionalTransformer, blueprint: Blueprint[ListSettings, ArraySpec]
) -> Symmetries:
    """Returns the symmetries that must be enforced by normalising the network's input.

    A positional network is already scale-equivariant if it has no biases and no positional
    encodings in its input, so it needs no normalisation for that symmetry. The "normalized" model
    always divides its input by the largest magnitude, whether or not the task has a scale symmetry.
    """
    name, settings, spec, *_ = blueprint
    scale, shift = settings.built_in
    if name == "normalized":
        scale = scale or (INVARIANT if spec.num_classes else EQUIVARIANT)
    constants = settings.use_bias or settings.positions_in_input
    is_scale_equivariant = (
        scale == EQUIVARIANT and network.attention == "positional" and not constants
    )
    return Symmetries(
        None if is_scale_equivariant else scale, shift or (INVARIANT if spec.detrend else None)
    )


KIND = ModelKind(ATTENTION_OF, ArraySpec, ListSettings, _build, presets.LISTS, _ListObjective)
