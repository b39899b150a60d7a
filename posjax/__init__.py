"""Positional attention in JAX and Flax.

The names in `__all__` are the public interface. Every other module and name is private.
"""

import lazy_loader

# `__init__.pyi` lists the names. Each is imported when it is first used, so a command starts fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
