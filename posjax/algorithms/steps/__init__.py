"""Piecewise-linear steps, shared by clamps, tables and path algorithms, and how to fit them."""
