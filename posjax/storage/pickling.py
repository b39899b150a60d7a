"""Pickling objects that hold Flax modules."""

import io
from typing import Any

import cloudpickle
import flax.linen as nn


def pickled(value: object) -> bytes:
    """Returns bytes for `pickle.loads`.

    Plain pickle cannot store a module's initialisers, which are local functions, so this uses
    cloudpickle.
    """
    _ModulePickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


class _ModulePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # By default, unpickling looks up `__setstate__` on the module before its fields are set. In
        # Flax's NNX bridge, that lookup makes `__getattr__` recurse endlessly. So give pickle an
        # explicit function that sets the fields.
        if isinstance(value, nn.Module):
            return object.__new__, (type(value),), vars(value), None, None, _set_fields
        return super().reducer_override(value)


def _set_fields(module: nn.Module, fields: dict[str, Any]) -> None:
    vars(module).update(fields)
