"""Base classes of the NNX modules, with their common settings and their Linear layers."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer, PrecisionLike

from posjax.layers.dense import DenseByName, DenseSpecs, operands, product_by_rows
from posjax.types import Array


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class DenseOwner(nnx.Module):
    """The base of every module that has Linear layers, with the settings of those layers."""

    rngs: dataclasses.InitVar[nnx.Rngs]
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None

    def _build(self, specs: DenseSpecs, rngs: nnx.Rngs) -> None:
        """Builds the Linear layers, and then sets the module's `*_init` fields to None.

        Call it last in `__post_init__`, after anything else that needs those initialisers.
        """
        for name, dense in specs.items():
            linear = nnx.Linear(
                dense.in_features,
                dense.out_features,
                use_bias=self.use_bias,
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                precision=self.precision,
                kernel_init=dense.kernel_init,
                bias_init=dense.bias_init,
                promote_dtype=_operands,
                dot_general=product_by_rows,
                rngs=rngs,
            )
            setattr(self, name, linear)
        self._dense_names = tuple(specs)
        for field in dataclasses.fields(self):
            if field.name.endswith("_init"):
                # An initialiser would be part of the module's pytree structure, and functions
                # compare by identity. So two modules with the same settings could have unequal
                # structures if they kept their initialisers.
                setattr(self, field.name, None)
            elif isinstance(widths := getattr(self, field.name), list):
                # NNX needs static attributes to be hashable.
                setattr(self, field.name, tuple(widths))

    def _dense(self) -> DenseByName:
        return {name: getattr(self, name) for name in self._dense_names}


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class AttentionOwner(DenseOwner):
    """The base of every module that contains attention.

    It holds all the attention settings except `num_heads`, which each subclass declares.
    """

    qkv_features: int | None = None
    key_features: int | None = None
    dropout_rate: float = 0.0
    decode: bool = False
    deterministic: bool | None = None
    broadcast_dropout: bool = True
    out_kernel_init: Initializer | None = None
    bias_init: Initializer | None = None
    out_bias_init: Initializer | None = None

    def set_view(self, deterministic: bool | None = None, decode: bool | None = None) -> None:
        """Switches dropout and decoding on or off. `nnx.view` calls this."""
        if deterministic is not None:
            self.deterministic = deterministic
        if decode is not None:
            self.decode = decode


def check_features(name: str, array: Array, features: int) -> None:
    if array.shape[-1] != features:
        raise ValueError(
            f"this module was built for {name} with {features} features, got shape {array.shape}"
        )


def _operands(arrays: tuple[Array, ...], /, *, dtype: Dtype = None, inexact: bool = True) -> Array:
    return operands(*arrays, dtype=dtype)
