"""Symbolic loops and expressions, which can be evaluated on floats, on fractions or in Z3.

They are built from *terms*. A `Term` (see `protocols/terms.py`) is a node of an expression graph,
which records the arithmetic done on it, much as a JAX tracer does.
"""
