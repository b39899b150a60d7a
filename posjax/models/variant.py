"""Attention variants: a user's own attention layer inside one of posjax's Transformers.

A run's config holds only the variant's name. As with a user's whole module (see `custom.py`), the
run also stores a fingerprint of the model's outputs, to detect edited code, and an exported copy of
the model, so that it loads without that code.
"""

import ast
import dataclasses
import functools
import importlib
import re
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from posjax.config.attention import BUILT_IN_ATTENTION, join_name, split_name
from posjax.errors import InputError, named, users_code
from posjax.layers.attention import ATTENTION_TYPES
from posjax.layers.dense import AttentionLike, check_attention
from posjax.models.base import Model, exact_float32
from posjax.models.exporting import PROBED_OUTPUTS, files_of_custom_code
from posjax.storage.fingerprints import agree, coarsest_dtype
from posjax.trees import random_like
from posjax.types import Array, Params, Tree

_HOW_IT_IS_USED = (
    "failed in the model. It must be a Linen module that is built and called as "
    "posjax.PositionalAttention is, which a subclass of that layer does, and whose only variables "
    "are parameters"
)


class Variant(NamedTuple):
    """The parsed value of the `attention` argument.

    Attributes:
        name: the text that identifies the layer in the run's config.
        layer: the `attention` argument of the Transformer's blocks. It is a built-in layer's name,
            or the user's class or function.
    """

    name: str
    layer: AttentionLike

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.layer, str)


def read_variant(attention: "AttentionLike | Variant") -> Variant:
    """Parses the `attention` argument.

    It may be a layer's class, a `functools.partial` of a class, a built-in layer's name, or a
    "module:name" string, in which case the module is imported.
    """
    if isinstance(attention, Variant):
        return attention
    if isinstance(attention, str) and ":" in attention:
        return _imported(attention)
    try:
        check_attention(attention)
    except ValueError as error:
        raise InputError(f"{error}. From a file, name it as module:name") from None
    for name, layer in ATTENTION_TYPES.items():
        # Replace a built-in layer's class by its name, because the network uses the faster folded
        # path only for a layer that is given by name.
        if attention in (name, layer):
            return Variant(name, name)
    function, fields = attention, {}
    if isinstance(attention, functools.partial):
        if attention.args:
            raise InputError("attention: give functools.partial its fields by keyword")
        function = attention.func
        fields = {name: _as_source(value) for name, value in attention.keywords.items()}
    qualified_name = getattr(function, "__qualname__", type(function).__qualname__)
    return Variant(join_name(f"{function.__module__}:{qualified_name}", fields), attention)


def is_custom(attention: str | None) -> bool:
    """Says whether this value of the `attention` setting names a user's own layer."""
    return attention not in (None, *BUILT_IN_ATTENTION)


@dataclasses.dataclass(frozen=True, eq=False)
class VariantModel(Model):
    """A mixin for a model whose attention layer is the user's own code."""

    variant: Variant

    def fold(self, params: Params) -> Tree:
        """Returns the parameters as they are, since only the built-in layers can be folded."""
        return params

    def apply(self, weights: Tree, inputs: Tree, lengths: Array, key: Array = None) -> jax.Array:
        with users_code(self._complaint):
            return super().apply(super().fold(weights), inputs, lengths, key)

    @functools.cached_property
    def fingerprint(self) -> list[float]:
        """Some outputs for fixed random weights. Computing them also checks the user's layer."""
        with users_code(self._complaint):
            params = random_like(self.param_shapes())
        with exact_float32():
            apply = jax.jit(self.apply)
            alone, beside_another = (
                np.resize(apply(params, *self._batch(differ))[0], PROBED_OUTPUTS).tolist()
                for differ in (False, True)
            )
        # A layer that mixes examples is refused. The exported copy runs one example at a time, so
        # it would give different answers from the model.
        if not agree(alone, beside_another, self.dtype):
            raise InputError(
                f"{named('attention', self.variant.name)}: mixes the examples of a batch; "
                "x is [batch, nodes, features], and each example's output must depend on it alone"
            )
        return alone

    @functools.cached_property
    def dtype(self) -> str:
        return coarsest_dtype(self.apply, self.param_shapes(), *self._batch(differ=False))

    @functools.cached_property
    def files(self) -> Mapping[str, bytes]:
        return files_of_custom_code(self, "attention")

    @property
    def _complaint(self) -> str:
        return f"{named('attention', self.variant.name)}: {_HOW_IT_IS_USED}"

    def _batch(self, differ: bool) -> tuple[Tree, Array]:
        """Returns a batch of two examples: the spec's example, and then a second one.

        The second is a copy of the first, unless `differ` is true.
        """
        example = self.spec.example()
        other = example[:, ::-1] // 2 if differ else example
        return self.filled(np.concatenate([example, other]), None)


def with_variant(model: Model, variant: Variant) -> VariantModel:
    """Adds the `VariantModel` mixin to a model whose module already has the user's layer."""
    kind_of_model: type = type(model)
    mixed = _variant_class(kind_of_model)(model.module, model.spec, model.footprint, variant)
    with users_code(mixed._complaint), exact_float32():
        # Build the model now, so that a broken layer gets an error that names it.
        mixed.param_shapes()
    return mixed


@functools.cache
def _variant_class(base: type) -> type[VariantModel]:
    """Returns a subclass of `base` with the `VariantModel` mixin.

    The class is cached, because two models can share compiled programs only if they have the same
    class.
    """
    return type(f"{base.__name__}Variant", (VariantModel, base), {})


def _imported(text: str) -> Variant:
    target, sources = split_name(text)
    module_name, _, attribute = target.partition(":")
    with users_code(f"{named('attention', text)}: each field must be a Python literal, like 0.5"):
        fields = {name: ast.literal_eval(source) for name, source in sources.items()}
    with users_code(f"{named('attention', text)}: must be an importable module:name"):
        layer = getattr(importlib.import_module(module_name), attribute)
        check_attention(layer)
        variant = read_variant(functools.partial(layer, **fields) if fields else layer)
    return variant if variant.is_built_in else variant._replace(name=join_name(target, sources))


def _as_source(value: object) -> str:
    """Returns the text that stands for a field's value in a variant's name.

    A plain value is written as a Python literal. Any other value is written as its `__name__`, or
    as the name of its type if it has none.
    """
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim:
        value = value.item()
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_as_source, value))}{',' * (len(value) == 1)})"
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    return re.sub(r"\W", "_", getattr(value, "__name__", type(value).__name__))
