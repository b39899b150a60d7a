"""Type aliases that are used throughout posjax."""

from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias, Union

if TYPE_CHECKING:
    from flax import linen, nnx

Array: TypeAlias = Any  # A NumPy or JAX array, which may be traced.
Tree: TypeAlias = Any  # Arrays in nested containers, as `jax.tree` walks them.
Params: TypeAlias = Tree  # A Flax module's "params" collection, or a part of it.
Variables: TypeAlias = dict[str, Params]  # What `module.apply` takes.
Module: TypeAlias = Union["linen.Module", "nnx.Module"]
Json: TypeAlias = dict[str, Any]  # The contents of a stored file.
Values: TypeAlias = dict[str, Any]  # Settings, keyed by flag name.


class StoredPath(Protocol):
    """A read-only view of a path on a disk or in a bucket."""

    def __truediv__(self, name: str) -> Self: ...

    def read_bytes(self) -> bytes: ...
