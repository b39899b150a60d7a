"""Positional attention in JAX and Flax.

The names in `__all__` and those of `posjax.sklearn` are the public interface. Every other module
and name is private.
"""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first use, so that commands start
# quickly.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
# `from posjax import *` and `help(posjax)` must work without scikit-learn, which is optional.
__all__.remove("sklearn")


def __dir__() -> list[str]:
    return list(__all__)
